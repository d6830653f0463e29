"""The check that `.ci/run` takes from system to system notices a difference."""

import pytest

from tests.system.travel import visit


def test_two_visits_write_the_same_bytes_and_one_more_is_noticed(tmp_path):
    visit(tmp_path, "one")
    assert visit(tmp_path, "two") == ["one", "two"]
    with open(tmp_path / "one" / "store.mms", "ab") as file:
        file.write(b"\0")
    with pytest.raises(AssertionError, match=r"other bytes in \['store.mms'\]"):
        visit(tmp_path, "two")
