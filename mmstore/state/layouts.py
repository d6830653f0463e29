"""Which tensors the argument `layouts` of `save` applies to, and the `Desc` that each gets."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmstore.contents.aliasing import places_of, stored_dtype
from mmstore.contents.moves import modules_of
from mmstore.contents.select import names_for
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node, TensorRef, check_depth, named, parts
from mmstore.errors import Error, LayoutError, MismatchError, UnsupportedError, listing
from mmstore.layout.desc import Desc, Layout, Shape
from mmstore.layout.dtypes import dtype_text
from mmstore.layout.geometry import check_copy, says_groups, ungrouped_shape
from mmstore.layout.tags import is_grouped_tag, parse_tag
from mmstore.state.adapters.torch_config import Convolution, convolution_of, join, unwrapped
from mmstore.state.flatten import Flattened
from mmstore.state.grouped import regrouped, was_grouped


class _Weight(NamedTuple):
    """A tensor's `shape` as torch has it, and its `layer` if it may be a convolution's."""

    item: Item
    shape: Shape
    layer: Convolution | None


def convolutions(contents: Contents, live: Flattened | None) -> dict[str, Convolution | None]:
    """Return the layers of weights by name, from the `live` objects or else from their recipes."""
    structure = contents.whole_structure()
    return dict(_live_layers(structure, live) if live else _recorded_layers(structure, 0))


def with_layouts(
    contents: Contents,
    layouts: Mapping[str, Layout | Desc],
    layers: Mapping[str, Convolution | None],
) -> tuple[Contents, dict[str, Desc]]:
    """Return `contents` in the shapes that `layouts` asks for, and the `Desc` of each chosen one.

    `layers` are their `convolutions`. Call `fetch_reshaped` next.
    """
    if not isinstance(layouts, Mapping):
        raise UnsupportedError("`layouts` maps name globs to layouts, as in {'*conv*': 'nhwc'}")

    @functools.cache
    def weight(name: str) -> _Weight:
        item = contents.items[name]
        desc = item.view.desc
        if was_grouped(desc, item.attrs) and (shape := ungrouped_shape(desc)):
            return _Weight(item, shape, Convolution(desc.shape[0], False))
        return _Weight(item, desc.shape, layers.get(name))

    chosen: dict[str, Desc] = {}
    for glob, layout in layouts.items():
        matched = names_for(glob, contents, "layouts")
        applies = all(name in chosen for name in matched)  # earlier globs have left it nothing
        for name in matched:
            try:
                if name in chosen:
                    applies = applies or name == glob or _applies(layout, weight(name))
                elif name == glob or _applies(layout, weight(name)):
                    chosen[name], applies = _described(layout, weight(name)), True
            except Error as error:
                raise named(error, (name,)) from None
        if not applies:
            raise _idle(contents.name, glob, layout, {n: weight(n).shape for n in matched})
    shapes = _new_shapes(contents, chosen)
    for name in [name for name in shapes if name not in chosen]:
        _, own, layer = weight(name)
        if layer and shapes[name] != own and (objection := layer.objection(shapes[name][0])):
            raise MismatchError(
                f"{name!r} is tied to a weight that `layouts` gives the shape {shapes[name]}, "
                f"so it needs a layout of its own: {objection}"
            )
    return regrouped(contents, shapes), chosen


def _applies(layout: Layout | Desc, weight: _Weight) -> bool:
    """Return whether a glob that matches a tensor is meant for it."""
    shape, layer = weight.shape, weight.layer
    groups = layer.groups if layer and not layer.transposed else 1
    if isinstance(layout, Desc):
        is_split = ungrouped_shape(layout) == shape and groups in (0, layout.shape[0])
        return layout.shape == shape or (is_split and groups != 1)
    if not isinstance(layout, str) or layout == "C":
        return not isinstance(layout, tuple | list) or len(layout) == len(shape)
    rank = len(parse_tag(layout).order)
    if layer and is_grouped_tag(layout):
        return (groups != 1 and rank == len(shape) + 1) or (not groups and rank == len(shape))
    return rank == len(shape)


def _described(layout: Layout | Desc, weight: _Weight) -> Desc:
    item, shape, layer = weight
    dtype, stored = stored_dtype(item), item.view.desc.shape
    if isinstance(layout, Desc):
        desc = layout
        if desc.dtype != dtype:
            raise MismatchError(
                f"it would be saved as {dtype_text(dtype)}, but its layout is {desc}; "
                "cast it with `dtype`, or quantize it with mmstore.repack"
            )
    else:
        rank = len(parse_tag(layout).order) if isinstance(layout, str) and layout != "C" else None
        if layer and layer.groups and is_grouped_tag(layout) and rank == len(shape) + 1:
            shape = (layer.groups, shape[0] // layer.groups, *shape[1:])
        elif (len(layout) if isinstance(layout, tuple | list) else rank) == len(stored):
            shape = stored
        desc = Desc(shape, dtype, layout)
    has_groups = says_groups(desc) or (layer and layer.groups)
    is_split = has_groups and ungrouped_shape(desc) == weight.shape
    if is_split and layer and (objection := layer.objection(desc.shape[0])):
        raise MismatchError(f"cannot store it as {desc}: {objection}")
    check_copy(Desc(desc.shape if is_split else weight.shape, item.view.desc.dtype), desc)
    return desc


def _new_shapes(contents: Contents, chosen: Mapping[str, Desc]) -> dict[str, Shape]:
    """Return the shapes that change, with those of the names that are tied and so follow."""
    table = contents.table
    shapes = {name: d.shape for name, d in chosen.items() if d.shape != table.desc(name).shape}
    if not shapes:
        return shapes
    columns = places_of(table).tolist(), table.numbers, table.offsets, table.descs
    ties = {
        name: (place or (number, offset), desc)
        for name, place, number, offset, desc in zip(table.names, *columns, strict=True)
    }
    leaders = {ties[name]: name for name in reversed(table.names) if name in chosen}
    followers = {name: leaders.get(tie) for name, tie in ties.items() if name not in chosen}
    return shapes | {name: shapes[first] for name, first in followers.items() if first in shapes}


def _idle(source: str, glob: str, layout: Any, shapes: Mapping[str, Shape]) -> LayoutError:
    remedy = "Give a layout of their rank, or leave the glob out"
    if isinstance(layout, Desc) or is_grouped_tag(layout):
        remedy = (
            "A glob adds an axis of groups only to the weights of a torch convolution that has "
            "several. Name any other tensor exactly, with a Desc of the grouped shape"
        )
    some = ", ".join(map(str, list(dict.fromkeys(shapes.values()))[:5]))
    return LayoutError(
        f"{source}: the glob {glob!r} in `layouts` matches {listing(list(shapes))}, but {layout!r} "
        f"fits none of their shapes, such as {some}. {remedy}"
    )


def _live_layers(structure: Node, live: Flattened) -> Iterator[tuple[str, Convolution | None]]:
    """Unlike a recipe, a module knows its groups even if its class is not registered."""
    for root, state, path in live.objects.values():
        node = functools.reduce(lambda node, key: parts(node).get(key), path, structure)
        if state.kind == "torch" and (entries := parts(node)):
            for prefix, module in root.named_modules(remove_duplicate=False):
                if isinstance(ref := entries.get(join(unwrapped(prefix), "weight")), TensorRef):
                    yield ref.name, convolution_of(module)


def _recorded_layers(node: Node, depth: int) -> Iterator[tuple[str, Convolution | None]]:
    check_depth(depth)
    entries = parts(node)
    for prefix, module in modules_of(node).items():
        if isinstance(ref := entries.get(join(prefix, "weight")), TensorRef):
            attrs = parts(parts(module).get("attrs"))
            groups, transposed = attrs.get("groups"), attrs.get("transposed")
            if type(groups) is int and groups > 0 and type(transposed) is bool:
                yield ref.name, Convolution(groups, transposed)
            elif "partial" in parts(module):
                yield ref.name, Convolution(0, False)
    for part in entries.values():
        yield from _recorded_layers(part, depth + 1)
