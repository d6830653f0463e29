"""A sharded checkpoint into tensors of another dtype."""

import pytest
import torch

import mmstore as mm
from mmstore.dcp._group import Ranks
from tests.dcp.test_one_process import failure, load, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def halves():
    return {name: torch.zeros(2, dtype=torch.float16) for name in "ab"}


def test_the_reader_rounds_but_refuses_an_overflow(tmp_path):
    save({"a": torch.ones(2), "b": torch.tensor([0.1, 1e5])}, tmp_path)
    target = halves()
    error = failure(load, target, tmp_path)
    assert isinstance(error, mm.MismatchError) and "'b'" in str(error)
    assert not target["a"].any()
    save({"a": torch.ones(2), "b": torch.tensor([0.1, 1e4])}, tmp_path)
    assert load(target, tmp_path)["b"].equal(torch.tensor([0.1, 1e4]).half())


@pytest.mark.parametrize("write", [mm.save, lambda state, path: Ranks().save(state, path)])
def test_a_restore_refuses_an_overflow(tmp_path, write):
    write({"a": torch.ones(2), "b": torch.tensor([0.1, 1e5])}, tmp_path / "saved")
    target = halves()
    with pytest.raises(mm.MismatchError, match=r"'b'.*100000.*float16"):
        Ranks().restore(tmp_path / "saved", target)
    assert not target["a"].any()
