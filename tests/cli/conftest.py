import json
from typing import NamedTuple

import pytest

from mmstore.cli._main import run


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        assert self.out.isascii()
        return json.loads(self.out, parse_constant=refuse)

    @property
    def words(self):
        return [line.split() for line in self.out.splitlines()]

    @property
    def error(self):
        """The message of a command that could not run."""
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("mmstore: error: ") and self.err.count("\n") == 1
        return self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status = run([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return call
