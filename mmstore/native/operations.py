"""Turning a change to a draft into a call that commits it."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from mmstore.native.draft import Draft
from mmstore.native.writer import Writer

P = ParamSpec("P")


def operation(
    change: Callable[Concatenate[Writer, Draft, P], None],
) -> Callable[Concatenate[Writer, P], None]:
    """Make `change` one atomic edit. Its callers leave out the draft."""

    def call(writer: Writer, /, *arguments: P.args, **options: P.kwargs) -> None:
        writer.edit(lambda draft: change(writer, draft, *arguments, **options))

    functools.update_wrapper(call, change)
    return call
