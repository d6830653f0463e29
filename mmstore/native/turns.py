"""Which thread or asyncio task a writer's open drafts belong to. They come outermost first."""

import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from mmstore.errors import BusyError
from mmstore.native.draft import Draft
from mmstore.system.signals import interrupting
from mmstore.system.threads import acting_thread

# The outermost drafts that belong to this task. Another thread can have a copy: from
# `asyncio.to_thread`, or because new threads inherit the context, as they can since Python 3.14.
_claims: "ContextVar[tuple[weakref.ref[Draft], ...]]" = ContextVar("claims", default=())


def claim(draft: Draft) -> None:
    """Make an outermost draft the caller's."""
    draft.thread = acting_thread()
    others = [c for c in _claims.get() if (other := c()) and not other.has_ended]
    _claims.set((*others, weakref.ref(draft)))


def is_outside(drafts: Sequence[Draft]) -> bool:
    """Return whether a draft is open that belongs to another thread or task."""
    if not drafts or drafts[0].has_ended:
        return False
    first = drafts[0]
    return first.thread != acting_thread() or not any(c() is first for c in _claims.get())


def own(drafts: Sequence[Draft]) -> Iterator[Draft]:
    """Yield the caller's drafts, innermost first."""
    drafts = tuple(drafts)  # another thread may start one meanwhile
    mine = () if is_outside(drafts) else drafts
    return (draft for draft in reversed(mine) if not draft.has_ended)


def check_turn(drafts: Sequence[Draft], name: str) -> None:
    """Raise `BusyError` unless the caller may start a draft on top of these."""
    if is_outside(drafts):
        raise BusyError(
            f"{name}: another task of this thread has a transaction open, and "
            "this change would share its fate. Do not await inside a transaction"
        )
    check_not_interrupting(drafts, name)


def check_not_interrupting(drafts: Sequence[Draft], name: str) -> None:
    """Raise `BusyError` if the innermost draft is being changed or committed."""
    if drafts and not (drafts[-1].is_open or drafts[-1].has_ended):
        raise interrupting(name, "the store")
