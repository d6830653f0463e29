"""Every oneDNN tag and alias describes what oneDNN says that it does."""

import math

import pytest

from mmstore import Desc
from tests.layout.fixture import DTYPES, ONEDNN


def test_the_fixture_is_whole():
    assert sum(len(tag["cases"]) for tag in ONEDNN["tags"].values()) == 4730
    assert len(ONEDNN["aliases"]) == 798


def check_name(name, record):
    blocks = tuple(zip(record["inner_idxs"], record["inner_blks"], strict=True))
    for dims, nbytes, padded, strides, _ in record["cases"]:
        desc = Desc(dims, "int32", name)
        found = (desc.nbytes, desc.padded_shape, desc.strides, desc.blocks)
        assert found == (nbytes, tuple(padded), tuple(strides), blocks), (name, dims)
        assert Desc.blocked(dims, "int32", strides, blocks) == desc, (name, dims)


def test_every_tag_has_the_size_padding_and_strides_of_onednn():
    for name, record in ONEDNN["tags"].items():
        check_name(name, record)


def test_every_alias_names_the_layout_of_its_tag():
    for alias, name in ONEDNN["aliases"].items():
        check_name(alias, ONEDNN["tags"][name])


@pytest.mark.parametrize("instruction_set", ONEDNN["chosen_by_any"])
def test_what_onednn_picks_for_weights_can_be_described(instruction_set):
    picks = [p for p in ONEDNN["chosen_by_any"][instruction_set] if p.get("kind") == "blocked"]
    assert picks
    for pick in picks:
        dtype, blocks = (
            DTYPES[pick["wei"]],
            zip(pick["inner_idxs"], pick["inner_blks"], strict=True),
        )
        desc = Desc.blocked(pick["dims"], dtype, pick["strides"], blocks)
        assert desc.padded_shape == tuple(pick["padded_dims"]), pick
        if pick.get("tag") in ONEDNN["tags"]:
            assert desc == Desc(pick["dims"], dtype, pick["tag"]), pick
        # A size past the padded elements is either gaps, which strides express, or a trailer.
        elements = math.prod(pick["padded_dims"]) * desc.dtype.itemsize
        assert pick["size"] == elements + pick["extra_bytes"], pick
        assert desc.nbytes == (elements if pick.get("tag") else pick["size"]), pick
