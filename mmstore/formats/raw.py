"""Raw bytes: tensors one after another with no header, as in Deep Diamond's network files."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from mmstore.errors import Error, FormatError, MismatchError
from mmstore.formats import detect, impostors
from mmstore.formats.base import Locate, row_major
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import packed
from mmstore.memory.contents import Contents, Item
from mmstore.memory.images import Image
from mmstore.memory.streaming import write_in_order
from mmstore.memory.structure import references
from mmstore.memory.view import View
from mmstore.memory.writing import Writable
from mmstore.networks.flatten import flatten

# torch's batch normalization has this beside the four tensors of every other framework's.
_COUNTER = "num_batches_tracked"


class SizeError(MismatchError, FormatError):
    """Raw bytes are not as many as the target's. Either of the two may be the wrong one."""


def write(
    contents: Contents,
    target: Writable,
    *,
    direct: bool = False,
    layouts: Mapping[str, Desc] | None = None,
) -> None:
    """Write the bytes of each tensor, once for each name that it has."""
    descs = {**_descs(contents), **(layouts or {})}
    tensors = [(contents.items[name].view, descs[name]) for name in _names(contents)]
    write_in_order(target, b"", tensors, direct=direct)


class Template:
    """Reads raw bytes as the tensors of `target`, and so stands in for a format's module.

    If `is_named`, the caller has said that the bytes are raw. If `is_described`, the tensors were
    made from `Desc`s, which say exactly how the bytes lie.
    """

    def __init__(self, target: Any, *, is_named: bool, is_described: bool) -> None:
        self._target, self.is_named, self.is_described = target, is_named, is_described
        self._limited = False

    def claims(self, image: Image, head: bytes, *, recognised: bool) -> bool:
        """Return whether to read `image` as raw bytes, even if it might be `recognised`."""
        if self.is_named:
            # Bytes of the wrong size are better explained by what they evidently are.
            is_other = impostors.impostor(head) and not detect.is_native(head)
            return image.size() in self._choices or not is_other
        if not head or (recognised and not self.is_described):
            return False
        is_known = detect.is_native(head) or impostors.impostor(head)
        return not is_known and image.size() in self._choices

    def limit(self, head: bytes) -> int:
        """Return how much of a pipe shows if its size is right, or 0 if it cannot be raw."""
        if not self.is_named and (not head or impostors.impostor(head) or not self._choices):
            return 0
        self._limited = True
        return max(self._choices) + 1

    def difference(self, image: Image) -> str | None:
        """Return how the size of `image` differs from the target's, if the target has one."""
        if not self._choices:
            return None
        size, needed = image.size(), max(self._choices)
        has = "more" if self._limited and size == needed + 1 else f"{size:,}"
        return (
            f"As raw bytes, the {len(self._choices[needed]):,} tensors of the target take "
            f"{needed:,} bytes, but the file has {has}. Check their shapes, dtypes and layouts"
        )

    def read(self, source: Image, locate: Locate) -> tuple[Contents, int]:
        """Return the target's own contents, with the bytes of its tensors in `source`."""
        if (descs := self._choices.get(source.size())) is None:
            raise SizeError(f"{source.name} does not fit the target. {self.difference(source)}")
        items, end = dict(self._contents.items), 0
        for name, desc in descs.items():
            items[name] = items[name]._replace(view=View(desc, locate(end, desc.nbytes)))
            end += desc.nbytes
        return dataclasses.replace(self._contents, items=items, name=source.name), end

    @functools.cached_property
    def _contents(self) -> Contents:
        return flatten(self._target)

    @functools.cached_property
    def _choices(self) -> dict[int, dict[str, Desc]]:
        """The tensors that a file has, by its size."""
        try:
            contents = self._contents
        except Error:
            if self.is_named:
                raise
            return {}
        descs = _descs(contents)
        if self.is_described:
            descs = {name: item.view.desc for name, item in contents.items.items()}
        whole = {name: descs[name] for name in _names(contents)}
        lean = {name: desc for name, desc in whole.items() if not name.endswith(_COUNTER)}
        return {sum([desc.nbytes for desc in kept.values()]): kept for kept in (lean, whole)}


def _names(contents: Contents) -> list[str]:
    """Return the tensors of the state in order, without those that only rebuilding takes."""
    state = set(references(contents.whole_structure(), recipes=False))
    return [name for name in contents.items if name in state]


def _descs(contents: Contents) -> dict[str, Desc]:
    return {name: _desc(item) for name, item in contents.items.items()}


def _desc(item: Item) -> Desc:
    """A tag was chosen by someone. Strides are an accident of an array's history."""
    desc, plain = item.view.desc, row_major(item)
    is_chosen = desc.blocks or isinstance(desc.layout, str)
    return packed(desc, dtype=plain.dtype) if is_chosen else plain
