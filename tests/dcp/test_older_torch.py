"""What differs before torch 2.9."""

import runpy

import pytest
import torch
from torch.distributed.checkpoint.planner import SavePlan

import mmstore as mm
from mmstore.dcp import Reader, Writer, _version
from tests.dcp.test_one_process import load, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_a_storage_that_is_not_told_its_rank_works_it_out(tmp_path, monkeypatch):
    for kind, name in ((Writer, "set_up_storage_writer"), (Reader, "set_up_storage_reader")):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args, real=real, **_: real(*args))
    save({"w": torch.ones(2)}, tmp_path)
    assert load({"w": torch.zeros(2)}, tmp_path)["w"].all()


def test_a_rank_that_is_not_where_it_thinks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 3)
    writers = [Writer(tmp_path), Writer(tmp_path)]
    for writer in writers:
        writer.set_up_storage_writer(writer is writers[0])
    plans = [writer.prepare_local_plan(SavePlan([])) for writer in writers]
    with pytest.raises(mm.UnsupportedError, match=r"needs torch 2\.9"):
        writers[0].prepare_global_plan(plans)


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    with pytest.raises(mm.UnsupportedError, match=r"torch 2\.6 or later, and this is 2\.5\.1"):
        runpy.run_path(_version.__file__)
