"""Raw bytes: tensors one after another with no header, as in Deep Diamond's network files."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mmstore.buffers.base import View
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import MappingNode, SequenceNode, references
from mmstore.copy.write import write_in_order
from mmstore.errors import FormatError, MismatchError, UnsupportedError
from mmstore.files.local import LocalFile, Writable
from mmstore.formats import diagnose, native
from mmstore.formats.base import row_major
from mmstore.formats.registry import detect_evident
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import packed
from mmstore.state.flatten import Flattened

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
    """Reads raw bytes as the tensors of `target`.

    Either the caller has said that the bytes are raw, so that it `is_named`, or the tensors were
    made from `Desc`s, so that it `is_described`. Those say exactly how the bytes lie.
    """

    def __init__(self, target: Any, *, is_named: bool, is_described: bool) -> None:
        self.is_named, self._limited = is_named, False
        self._contents = contents = _in_own_order(target)
        views = {name: item.view.desc for name, item in contents.items.items()}
        descs = views if is_described else _descs(contents)
        whole = {name: descs[name] for name in _names(contents)}
        lean = {name: desc for name, desc in whole.items() if not name.endswith(_COUNTER)}
        # The tensors that a file has, by its size.
        self._choices = {sum([d.nbytes for d in kept.values()]): kept for kept in (lean, whole)}

    def claims(self, local: LocalFile, head: bytes, path: str | None) -> bool:
        """Return whether to read `local` as raw bytes."""
        fits = local.size() in self._choices
        if self.is_named:
            # Bytes of the wrong size are better explained by what they evidently are.
            return fits or not diagnose.impostor(head) or native.matches(head)
        if not (head and fits) or diagnose.impostor(head):
            return False
        return detect_evident(local, head, path) is None

    def limit(self, head: bytes) -> int:
        """Return how much of a pipe shows if its size is right, or 0 if it cannot be raw."""
        if not self.is_named and (not head or diagnose.impostor(head)):
            return 0
        self._limited = True
        return max(self._choices) + 1

    def difference(self, local: LocalFile) -> str:
        """Return how the size of `local` differs from the target's."""
        size, needed = local.size(), max(self._choices)
        has = "more" if self._limited and size == needed + 1 else f"{size:,}"
        return (
            f"As raw bytes, the {len(self._choices[needed]):,} tensors of the target take "
            f"{needed:,} bytes, but the file has {has}. Check their shapes, dtypes and layouts"
        )

    def read(self, source: LocalFile) -> tuple[Contents, int]:
        """Return the target's own contents, with the bytes of its tensors in `source`."""
        if (descs := self._choices.get(source.size())) is None:
            raise SizeError(f"{source.name} does not fit the target. {self.difference(source)}")
        items, end = dict(self._contents.items), 0
        for name, desc in descs.items():
            items[name] = items[name]._replace(
                view=View(desc, FileBuffer(source, end, desc.nbytes))
            )
            end += desc.nbytes
        return dataclasses.replace(self._contents, items=items, name=source.name), end


def _in_own_order(target: Any) -> Contents:
    """Return the contents of `target`, unless a framework has chosen their order or their axes."""
    flat = Flattened(target)
    items = flat.contents.items
    # JAX sorts the keys of a dict, and both frameworks put a layer's inputs on the first axis.
    is_jax = any(items[name].kind == "jax" for name in _under_keys(flat.contents))
    if is_jax or any(state.foreign == "Keras" for _, state, _ in flat.objects.values()):
        raise UnsupportedError(
            "raw bytes do not say in which order their tensors and axes lie, and a JAX or Keras "
            "container has its own. Load them into a list of Descs, and assign each to its place"
        )
    return flat.contents


def _under_keys(contents: Contents) -> list[str]:
    """Return the tensors that are in a mapping or an object, and not only in sequences."""
    pending, names = [contents.whole_structure()], []
    while pending:
        if isinstance(node := pending.pop(), MappingNode):
            names += references(node)
        elif isinstance(node, SequenceNode):
            pending += node.items
    return names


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
