"""Saving and restoring whole training states on all ranks together, for `Checkpoints`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from mmstore.api.sources import reading
from mmstore.contents.table import Contents
from mmstore.contents.tree import encode_attrs
from mmstore.dcp._group import Group
from mmstore.dcp._plan import plan
from mmstore.dcp._restoring import Restoration, check_same
from mmstore.dcp._shares import Share, share_of
from mmstore.formats.sharded.directory import commit, discard, write_rank
from mmstore.formats.sharded.slices import Checkpoint


class Ranks(Group):
    """A group that saves and restores."""

    def stage(self, state: Any, copy: Callable[[Contents], Contents]) -> Share | Exception:
        """Return what `save` takes in place of `state`, which may then change. No rank is asked.

        `copy` puts this rank's slices aside. A failure is returned, so that `save` can raise it
        on every rank.
        """
        try:
            share = share_of(state, self.rank)
            return dataclasses.replace(share, slices=copy(share.slices))
        except Exception as error:
            return error

    def save(self, state: Any, directory: str, attrs: Mapping[str, Any] | None = None) -> None:
        """Replace the checkpoint in `directory` durably, or raise on every rank."""
        directory = os.fspath(directory)

        def describe() -> Share:
            if isinstance(state, Exception):
                raise state
            return state if isinstance(state, Share) else share_of(state, self.rank)

        share = self.together(describe)
        reports = self.gather(self.together(lambda: share.report(self.size)))
        decided = self.together(lambda: reports and plan(reports, encode_attrs(attrs), directory))
        names = self.scatter(decided and decided[1])
        written = []
        try:
            self.together(
                lambda: written.append(write_rank(directory, self.rank, share.chosen(names)))
            )
        except Exception:
            # Safe even if the group has failed: with no word from this rank, there is no commit.
            for file in written:
                discard(directory, self.rank, file.token)
            raise
        files = self.gather(written[0])

        def finish() -> None:
            if decided:
                decided[0].files = files
                commit(directory, decided[0])

        self.together(finish)

    def restore(self, directory: str, into: Any) -> Any:
        """Fill `into` from a sharded checkpoint or a single file, and return it.

        No rank changes anything until all have matched and verified their parts. If one fails,
        all raise its class of error.
        """
        directory = os.fspath(directory)
        with ExitStack() as stack:

            def prepare() -> tuple[Restoration, object]:
                if not os.path.isdir(directory):
                    return Restoration(stack.enter_context(reading(directory)), into), None
                checkpoint = Checkpoint(directory)
                rank = self.rank if checkpoint.world_size == self.size else None
                return Restoration(checkpoint.contents("r", rank), into), checkpoint.index.files[0]

            restoration, seen = self.together(prepare)
            expected = self.broadcast(seen)
            self.together(lambda: check_same(directory, [seen, expected]))
            return self.together(restoration.apply)
