"""What `into` does with the code in a target, and with the resolvers that a file names."""

import functools
import types

import pytest
import torch
from omegaconf import OmegaConf

import mmstore as mm
from tests.state.support import round_trip
from tests.state.test_config_secrets import calls  # noqa: F401


def test_an_object_keeps_its_function_where_the_source_had_a_partial():
    target = types.SimpleNamespace(act=abs, step=0)
    round_trip(types.SimpleNamespace(act=functools.partial(max, 0), step=1), into=target)
    assert target.act is abs and target.step == 1


@pytest.mark.usefixtures("calls")
def test_a_targets_reference_does_not_call_a_files_resolver(tmp_path, request):
    saved = {"a": "${run:1}", "b": 1, "c": 5, "d": 5, "e": ["${run:2}"], "f": ["${run:2}"]}
    torch.save(OmegaConf.create(saved), path := tmp_path / "a.pt")
    target = OmegaConf.create({"a": 0, "b": "${a}", "c": 0, "d": "${c}", "e": [0], "f": "${e}"})
    mm.load(path, into=target)
    mm.save(target, tmp_path / "again.mms")
    assert not request.getfixturevalue("calls")
    assert OmegaConf.to_container(target) == {**saved, "d": "${c}"}
