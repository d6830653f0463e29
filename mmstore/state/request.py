"""From a source, a target and the options that name things, to a plan or a short error."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from mmstore.contents.names import Exclusion, Names, through_wrappers
from mmstore.contents.select import narrow
from mmstore.contents.table import Contents
from mmstore.copy.read import fetch
from mmstore.state.advice import advice
from mmstore.state.match import Renaming, RestorePlan
from mmstore.state.protocol import NotReceivedError
from mmstore.state.report import Match, as_error


class Request(NamedTuple):
    """`plan` pairs the target with what `names` and `select` leave of `contents`.

    `prepare` is as for `Names.renamed`. `verb` is the call that takes the names, if there is one.
    """

    contents: Contents
    plan: Callable[[Contents, Renaming], RestorePlan]
    names: Names
    select: str | Sequence[str] | None = None
    prepare: Callable[[Contents], Contents] = lambda same: same
    verb: str | None = None

    def checked(self) -> RestorePlan:
        """Return the plan, or raise if the target does not match."""
        plan = self._planned(self.names, may_receive=True)
        if plan.refusals or not plan.differences():
            plan.abandon()
            if plan.refusals:
                raise plan.refusals[0]
            raise as_error(self._explained(plan)) from plan.cause
        return plan

    def match(self) -> Match:
        """Return the differences."""
        return self._explained(self._tried(self.names, may_receive=True))

    def _explained(self, plan: RestorePlan) -> Match:
        match = plan.differences()
        remedy = self.verb and not match and advice(plan, self.names, self._tried, self.verb)
        if not remedy:
            return match
        first = (
            "No name matches. " if match.remedy.startswith("No name") else f"{match.remedy}. Or "
        )
        return dataclasses.replace(match, remedy=first + remedy)

    def _tried(self, names: Names, *, may_receive: bool = False) -> RestorePlan:
        (plan := self._planned(names, may_receive=may_receive)).abandon()
        return plan

    def _planned(self, names: Names, *, may_receive: bool) -> RestorePlan:
        """A channel can be read only once, so only one plan `may_receive` it."""
        # An object is upgraded under its saved names, but only if it is wanted.
        is_early = names.root is not None or names.rename is not None
        contents = renamed = (
            names.renamed(self.contents, self.prepare) if is_early else self.contents
        )
        contents = (exclusion := Exclusion(names.exclude)).without(contents, gaps=True)
        if self.select is not None:
            contents = narrow(contents, through_wrappers(contents, self.select), gaps=True)
        contents = contents if is_early else self.prepare(contents)
        renaming, plan = Renaming(exclusion, names.rename is not None), None
        if may_receive and contents.receive:
            with suppress(NotReceivedError):
                plan = self.plan(contents, renaming)
            if plan is None:
                fetch(contents, verify=False)
        plan = plan or self.plan(contents, renaming)
        exclusion.check(contents.name, renamed.items)
        return plan
