"""Loading a delta into the network that is its base, writing only what has changed."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from mmstore.buffers.base import CPU, View, lent_buffer
from mmstore.buffers.devices import allocate
from mmstore.buffers.overlap import Coverage, spans_of
from mmstore.contents.table import Contents, Table
from mmstore.contents.tree import label
from mmstore.copy.base import Base, BaseTensor
from mmstore.copy.decode import decode_into, lineage, patch_all, undecoded, views_read, with_base
from mmstore.errors import Error, MissingBaseError, WrongBaseError
from mmstore.layout.geometry import is_byte_copy
from mmstore.state.grouped import Reshaped
from mmstore.state.match import RestorePlan
from mmstore.state.targets import Destination, Pair
from mmstore.tensor.arrays import Target, source_view


class TargetBase(Base):
    """The target of a load, whose contents `get` gives, in place of a base that is `missing`."""

    def __init__(self, name: str, get: Callable[[], Contents], missing: MissingBaseError) -> None:
        super().__init__(name, get)
        self._missing = str(missing) if missing.is_file else None
        # For each of the delta's tensors: the array that it fills, or else that one's name.
        self._places: dict[str, View | str] = {}

    def follow(self, match: RestorePlan) -> None:
        """Take for each tensor's base the array that it is to fill, whatever that is called."""
        copies = {path for _, state, path in match.states if state.copies}
        for name, dest in match.dests:
            desc, buffer, _ = match.items[name].view
            if isinstance(buffer, Reshaped):
                desc, buffer, _ = buffer.source
            origin = extent.origin if (extent := undecoded(buffer)) else None
            if not origin or desc != origin.desc:
                continue
            if name == origin.tensor or origin.tensor not in self._places:
                is_copy = any(dest.path[:n] in copies for n in range(len(dest.path) + 1))
                place = label(dest.path) if is_copy else self._values(dest)
                self._places[origin.tensor] = place

    def follow_names(self, contents: Contents) -> None:
        """Take for each tensor's base the one that has its name in `contents`."""
        for name, item in contents.items.items():
            origin = extent.origin if (extent := undecoded(item.view.buffer)) else None
            if origin and item.view.desc == origin.desc:
                self._places.setdefault(origin.tensor, name)

    def view(self, tensor: str, source: str) -> View | None:
        place = self._places.get(tensor, tensor)
        if isinstance(place, View):
            return place
        try:
            return super().view(tensor, place) or super().view(tensor, source)
        except Error as error:
            raise self.wrong(f"its values cannot be read ({error})") from None

    def differs(self, source: str, old: BaseTensor) -> Error:
        return self.wrong(f"its {source!r} has other values{old.cast_note()}")

    def wrong(self, cause: str) -> Error:
        if self._missing:
            return MissingBaseError(f"{self._missing}. The target is not that base: {cause}")
        return WrongBaseError(
            f"{self.name} is a delta, and the target is not its base: {cause}. Apply deltas in "
            "order and once each, or pass the network that it was saved against as `base`"
        )

    def _values(self, dest: Destination) -> View:
        try:
            return _memory(dest) if dest.address else source_view(dest.value)
        except Error as error:
            raise self.wrong(f"its {label(dest.path)!r} cannot be read ({error})") from None


def or_target(
    contents: Contents, get: Callable[[], Contents]
) -> tuple[Contents, TargetBase | None]:
    """Return `contents`, over the target that `get` gives if they are a delta with no base."""
    try:
        lineage(contents)
    except MissingBaseError as error:
        base = TargetBase(contents.name, get, error)
        return with_base(contents, base), base
    return contents, None


def set_aside(table: Table, pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs to copy as usual, and those whose destination is its own base.

    Any other tensor whose base is about to be overwritten is decoded now.
    """
    extents = {k: e for k, b in table.unlocated().items() if (e := undecoded(b)) and e.origin}
    if not extents:
        return pairs, []
    memories = [_memory(dest) for _, dest in pairs]
    written = Coverage([span for memory in memories for span in spans_of(memory)])
    numbers = [table.numbers[table.rows[name]] for name, _ in pairs]
    users, usual, own = Counter(numbers), list[Pair](), list[Pair]()
    for pair, number, memory in zip(pairs, numbers, memories, strict=True):
        reads = list(views_read(extents[number])) if number in extents else []
        hits = max([written.count(span) for view in reads for span in spans_of(view)], default=0)
        is_own = hits == users[number] == 1 and reads[0].is_alias(memory)
        if hits and not is_own:
            table.buffers[number].data  # noqa: B018  which keeps the bytes
        (own if is_own else usual).append(pair)
    return usual, own


def patch(table: Table, pairs: Sequence[Pair]) -> None:
    """Give new values to destinations that are their own bases, which have been checked."""
    patches = []
    with ExitStack() as stack:
        for name, dest in pairs:
            source, memory = table[name].view, _memory(dest)
            extent = undecoded(source.buffer)
            assert extent
            old = extent.old
            is_direct = source.desc == old.desc and not undecoded(old.view.buffer)
            # An unchanged block of a located array is passed over anyway, and by the threads.
            may_stay = is_direct and source.desc.dtype == memory.desc.dtype
            is_located = dest.address and source.desc == memory.desc
            if may_stay and not is_located and extent.is_unchanged():
                continue
            if is_direct and memory.buffer.device == CPU and is_byte_copy(old.desc, memory.desc):
                stack.enter_context(memory.writing())
                patches.append((extent, memory.bytes()))
            else:
                give(source, dest.target, at_once=not is_direct)
        patch_all(patches)


def give(source: View, target: Target, *, at_once: bool = False) -> None:
    """Fill `target`, and keep nothing of a coded `source`. See `decode_into`."""
    if not undecoded(source.buffer):
        target.fill(source)
    elif target.put:
        decode_into(source, new := allocate(target.desc))
        target.put(new)
    else:
        decode_into(source, target.view, at_once=at_once)


def _memory(dest: Destination) -> View:
    """Return the bytes that filling `dest` changes."""
    if dest.address:
        return View(dest.desc, lent_buffer(dest.address, dest.desc.nbytes, dest.owner))
    return dest.target.view
