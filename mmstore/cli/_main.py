"""Running one command, and turning whatever stops it into one line and an exit status."""

import contextlib
import importlib
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from mmstore.cli._arguments import parse
from mmstore.cli._coded import reworded
from mmstore.cli._sources import STANDARD, is_zarr
from mmstore.cli._terminal import complain
from mmstore.errors import Error, UnsupportedError
from mmstore.files.stream import is_url
from mmstore.layout.dtypes import use_stand_ins
from mmstore.system.names import expand_wildcards
from mmstore.system.process import INTERRUPTED, PIPE_CLOSED, share_one_heap
from mmstore.system.terminal import discard_standard_output, is_closed_pipe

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
        return _FAILED, f"standard output is closed; redirect it to {os.devnull} instead"
    try:
        try:
            status = _dispatch(parse(argv), is_last)
        except SystemExit:  # after --help
            status = 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED, "interrupted"
    except Exception as error:  # left alone it would exit with 1, which means "differs"
        return (PIPE_CLOSED, None) if is_closed_pipe(error) else (_FAILED, _explained(error))
    return status, None


def _explained(error: Exception) -> str:
    if isinstance(error, Error):
        return reworded(str(error))
    if isinstance(error, OSError):
        named = error.strerror and isinstance(error.filename, str)
        return f"{error.filename}: {error.strerror}" if named else str(error)
    if sys.flags.dev_mode:
        raise error
    return f"{type(error).__name__}: {error}"


def _dispatch(args: Namespace, is_last: bool) -> int:
    if "files" in args:
        args.files = [
            each for f in args.files for each in ([f] if is_url(f) else expand_wildcards(f))
        ]
    # Zarr needs the real types to open an array, whose metadata has a value of its type.
    if is_last and args.command == "info" and not any(map(is_zarr, args.files)):
        use_stand_ins()
    module = f"mmstore.cli._{args.command}"  # which is imported only to be run
    command: Callable[[Namespace], int] = importlib.import_module(module).run
    if "files" not in args:
        return command(args)
    if len(args.files) == 1:
        return command(Namespace(**vars(args), file=args.files[0]))
    return _run_on_each(command, args)


def _run_on_each(command: Callable[[Namespace], int], args: Namespace) -> int:
    """Return the worst status. A file on which the command cannot run does not stop the rest."""
    if args.files.count(STANDARD) > 1:
        raise UnsupportedError("standard input can be read only once; give '-' once")
    worst, is_apart = 0, args.command == "info" and not args.json
    for at, file in enumerate(args.files):
        sys.stdout.write("\n" * (is_apart and at > 0))
        try:
            worst = max(worst, command(Namespace(**vars(args), file=file)))
        except Exception as error:
            if is_closed_pipe(error):
                raise
            worst, cause = _FAILED, _explained(error)
            sys.stdout.flush()
            complain("error", cause if file in cause else f"{file}: {cause}")
        sys.stdout.flush()  # in order with the errors, and while the next file is read
    return worst
