"""Finding the `root`, `rename` and `exclude` that would mend a mismatch, by trying them."""

import collections
import dataclasses
import glob
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

from mmstore.contents.moves import leaves
from mmstore.contents.names import Names, unwrapped
from mmstore.contents.quantized import is_subclass
from mmstore.contents.select import matcher
from mmstore.contents.tree import label
from mmstore.errors import Error
from mmstore.interop.torch import is_meta
from mmstore.layout.desc import Shape
from mmstore.state.match import RestorePlan
from mmstore.state.targets import is_parameter

_RENAMES, _GLOBS = 4, 8  # more are no help
_RIVALS = 4  # saved names with one ending that are considered for a name of the target
_LAYER = 2  # tensors, which two unrelated heads may well have in one shape
_USE_HF = "For a model of transformers, use mmstore.hf.from_pretrained"
_SEPARATOR = re.compile("[/.]")
_INDEX = re.compile(r"(?<![^/.])[0-9]+(?![^/.])")


def advice(
    plan: RestorePlan, given: Names, planned: Callable[[Names], RestorePlan], verb: str
) -> str | None:
    """Return a sentence with options for which the target does match, if there are any.

    `plan` is what the options `given` came to, and `planned` tries others.
    """
    if plan.refusals:  # such as a shard that is missing, whose weights the target does need
        return None
    found: list[tuple[Names, RestorePlan]] = []
    for index, base in enumerate(starts := [given, Names(given.root), Names()]):
        if base not in starts[:index] and not any(_is_whole(other) for _, other in found):
            with suppress(Error):
                found += _mended(base, planned(base) if index else plan, planned)
    if not found:
        if not (extra := _look_renamed(plan)):
            return None
        return (
            f"{verb} may take it with a function as `rename`, since {len(extra):,} missing names "
            f"have the shapes of extra ones, such as {min(extra)!r}. {_USE_HF}"
        )
    names, best = max(found, key=lambda pair: len(pair[1].loaded()))
    left, filled = len(best.naming.left_out), len(best.loaded())
    if not filled or left > 2 * filled:  # then it is another model
        return None
    if globs := _for_meta_buffers([g for g in names.exclude if g not in given.exclude], best):
        # The load would go ahead without them, and torch computes garbage from a meta index.
        names = dataclasses.replace(
            names, exclude=tuple(g for g in names.exclude if g not in globs)
        )
        return (
            f"{verb} takes it{f' with {names}' if names else ''}, once its buffers are not on the "
            "meta device: build it under accelerate.init_empty_weights(), and tie its weights "
            f"again. {_USE_HF}"
        )
    rest = f". That leaves {left:,} of the target's names as they are" if left else ""
    if hollow := [tensor for _, tensor in best.naming.tensors_left_out() if is_meta(tensor)]:
        rest += ", on the meta device, where they have no values"
        shapes = {dest.desc.shape for _, dest in best.dests}
        if any(tensor.ndim > 1 and tuple(tensor.shape) in shapes for tensor in hollow):
            rest += ". If one is a tied weight, tie it instead"
    if not all(map(is_parameter, hollow)):
        rest += ". Only a constructor that runs on another device gives such buffers their values"
    return f"{verb} takes it with {names or 'no root, rename or exclude'}{rest}"


def _for_meta_buffers(globs: list[str], plan: RestorePlan) -> list[str]:
    """Return the globs that leave out buffers of a module on the meta device, and nothing else."""
    left = plan.naming.left_out if plan.states else {}
    bare = unwrapped(left)
    hollow = {bare[n] for n, value in left.items() if is_meta(value) and not is_parameter(value)}
    found = {text: set(filter(matcher([text]), bare.values())) for text in globs}
    return [text for text, names in found.items() if names and names <= hollow]


def _is_whole(plan: RestorePlan) -> bool:
    return not plan.naming.left_out


def _mended(
    names: Names, plan: RestorePlan, planned: Callable[[Names], RestorePlan]
) -> Iterator[tuple[Names, RestorePlan]]:
    """Yield options that add to `names` and leave no difference, if it finds any."""
    if names.rename is None:
        old, new = next(iter(_renames(plan, bold=True).items()), ("", ""))
        if "/" in old and "/" not in new and not plan.loaded():
            root = "/".join(filter(None, [names.root, old.rpartition("/")[0]]))
            plan = planned(names := dataclasses.replace(names, root=root))
        # Two layers of one shape need not be one layer, unless that explains everything.
        for bold in (True, False):
            with suppress(Error):
                renamed = dataclasses.replace(names, rename=_renames(plan, bold=bold) or None)
                other = planned(renamed) if renamed.rename else plan
                if not bold or other.differences():
                    names, plan = renamed, other
                    break
    if _look_renamed(plan) or _lacks_quantizing(plan):
        return  # to exclude those would throw the model's weights away
    # An optimizer may differ only by a layer's shape, so it is given up last.
    for is_last in (False, True):
        if match := plan.differences():
            break
        mismatched = [name for name in match.mismatched if is_last or name in plan.items]
        if not (globs := _globs([*mismatched, *match.missing, *match.unexpected], plan)):
            continue
        if len(globs) > _GLOBS:
            return
        plan = planned(names := dataclasses.replace(names, exclude=(*names.exclude, *globs)))
    if plan.differences():
        yield names, plan


def _look_renamed(plan: RestorePlan) -> list[str]:
    """Return an extra tensor for each missing one of its shape, if they are too many for chance."""
    match, shapes = plan.differences(spare=False), _target_names(plan)
    wanted = collections.Counter([shapes[name] for name in match.missing if name in shapes])
    offered: dict[Shape, list[str]] = {}
    for name in filter(plan.items.__contains__, match.unexpected):
        offered.setdefault(plan.items.desc(name).shape, []).append(name)
    extra = [name for shape, count in wanted.items() for name in offered.get(shape, [])[:count]]
    return extra if len(extra) > _LAYER and 2 * len(extra) > wanted.total() else []


def _lacks_quantizing(plan: RestorePlan) -> bool:
    names = set(plan.differences().mismatched)
    return any(x.name in names and is_subclass(x.node) for x in leaves(plan.contents.structure))


def _target_names(plan: RestorePlan) -> dict[str, Shape]:
    return {label(d.path): d.desc.shape for d in [*plan.unmatched, *[d for _, d in plan.dests]]}


def _renames(plan: RestorePlan, *, bold: bool) -> dict[str, str]:
    """Return the prefixes that pair the most names. Only if `bold` may one be a single layer."""
    match, shapes = plan.differences(spare=False, strict=True), _target_names(plan)
    ours, theirs = unwrapped(shapes), unwrapped(plan.items)
    wanted = {ours[name]: shapes[name] for name in match.missing if name in shapes}
    offered = {theirs[n]: plan.items.desc(n).shape for n in match.unexpected if n in theirs}
    placed = [theirs[name] for name in plan.loaded()]
    renames: dict[str, str] = {}
    for (old, new), _ in _votes(wanted, offered).most_common(4 * _RENAMES):
        moves = {name: new + name[len(old) :] for name in offered if name.startswith(old)}
        moves = {name: to for name, to in moves.items() if to in wanted}
        is_layer = old and new and not any(_SEPARATOR.search(n, len(old)) for n in moves)
        # What has its place already must stay there.
        kept = {_ending_at(name, len(old)): name for name in placed if name.startswith(old)}
        is_free = old not in renames and not any(name.startswith(tuple(kept)) for name in moves)
        if moves and is_free and (bold or not is_layer) and len(renames) + len(kept) < _RENAMES:
            renames |= {old: new} | {prefix: prefix for prefix in kept}
            for name, to in moves.items():
                del wanted[to], offered[name]
    return renames


def _ending_at(name: str, start: int) -> str:
    found = _SEPARATOR.search(name, start)
    return name[: found.end()] if found else name


def _votes(
    wanted: Mapping[str, Shape], offered: Mapping[str, Shape]
) -> collections.Counter[tuple[str, str]]:
    """Count, for each pair of prefixes, the names that are alike in shape and in all the rest."""
    by_ending: dict[tuple[str, Shape], list[str]] = {}
    for name, shape in offered.items():
        for ending in _endings(name):
            by_ending.setdefault((ending, shape), []).append(name)
    votes = collections.Counter[tuple[str, str]]()
    for name, shape in wanted.items():
        ending = next((e for e in _endings(name) if (e, shape) in by_ending), "")
        for other in by_ending.get((ending, shape), [])[:_RIVALS]:
            votes[other.removesuffix(ending), name.removesuffix(ending)] += other != name
    return +votes


def _endings(name: str) -> list[str]:
    return [name, *[name[found.end() :] for found in _SEPARATOR.finditer(name)]]


def _globs(names: Collection[str], plan: RestorePlan) -> list[str]:
    """Return a few globs that match `names` and nothing else on either side."""
    saved = [leaf.name for leaf in leaves(plan.contents.structure)]
    bare = unwrapped(_target_names(plan)) | unwrapped(saved)
    out = dict.fromkeys([bare.get(name, name) for name in names])
    kept = [name for name in bare.values() if name not in out]
    taken = {name[: found.end()] for name in kept for found in _SEPARATOR.finditer(name)}
    groups: dict[str, list[str]] = {}
    for name in out:
        prefixes = (name[: found.end()] for found in _SEPARATOR.finditer(name))
        prefix = next((prefix for prefix in prefixes if prefix not in taken), None)
        text = glob.escape(name) if prefix is None else f"{glob.escape(prefix)}*"
        groups.setdefault(_INDEX.sub("*", text), []).append(text)
    globs: list[str] = []
    for general, texts in list(groups.items())[: _GLOBS + 1]:
        is_general = len(set(texts)) > 1 and not any(map(matcher([general]), kept))
        globs += [general] if is_general else dict.fromkeys(texts)
    return globs
