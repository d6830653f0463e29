"""Running one command, and turning whatever stops it into one line and an exit status."""

import contextlib
import importlib
import os
import sys
import warnings
from argparse import Namespace
from typing import NoReturn

import numpy as np

from mmstore.cli._arguments import parse
from mmstore.cli._sources import is_zarr
from mmstore.cli._terminal import complain
from mmstore.errors import Error
from mmstore.layout.dtypes import use_stand_ins
from mmstore.system.process import INTERRUPTED, PIPE_CLOSED, discard_standard_output, share_one_heap

_FAILED = 2


def main() -> NoReturn:
    """Run the command in `sys.argv`, and end the process."""
    share_one_heap()
    if sys.stderr is None:  # it was closed, as by `2>&-`
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    status = run(sys.argv[1:], is_last=True)
    if status > 1:  # Python would try again to write what could not be written, and say so
        discard_standard_output()
    sys.exit(status)


def run(argv: list[str], *, is_last: bool = False) -> int:
    """Run a command, and return its exit status. `is_last` says that the process then ends."""
    # Held back, so that they neither break into a progress bar nor scroll out of sight.
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        warnings.simplefilter("always", RuntimeWarning)
        status, failure = _attempt(argv, is_last)
    with contextlib.suppress(OSError):
        if status != PIPE_CLOSED:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                complain("warning", message)
        if failure:
            complain("error", failure)
    return status


def _attempt(argv: list[str], is_last: bool) -> tuple[int, str | None]:
    if sys.stdout is None:
        return _FAILED, "standard output is closed; redirect it to /dev/null instead"
    try:
        try:
            status = _dispatch(parse(argv), is_last)
        except SystemExit:  # after --help
            status = 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED, "interrupted"
    except BrokenPipeError:
        return PIPE_CLOSED, None
    except Error as error:
        return _FAILED, str(error)
    except OSError as error:
        named = error.strerror and isinstance(error.filename, str)
        return _FAILED, f"{error.filename}: {error.strerror}" if named else str(error)
    except Exception as error:  # left alone it would exit with 1, which means "differs"
        if sys.flags.dev_mode:
            raise
        return _FAILED, f"{type(error).__name__}: {error}"
    return status, None


def _dispatch(args: Namespace, is_last: bool) -> int:
    # Zarr needs the real types to open an array, whose metadata has a value of its type.
    if is_last and args.command == "info" and not is_zarr(args.file):
        use_stand_ins()
    # Each command has a module, which is imported only to be run.
    status: int = importlib.import_module(f"mmstore.cli._{args.command}").run(args)
    return status
