"""CNTK v2 models and trainer checkpoints, each of which is one protobuf dictionary.

    Dictionary  2 entries of (1 key, 2 Value)
    Value       2 type, and the value in field type + 2
    Array       1 dtype, 2 storage, 3 shape, and the values in field 1 of one of the fields 4 to 7

Past protobuf's 2 GiB, the message has empty arrays, and their bytes follow it one after another.
"""

import functools
import re
import struct
from typing import Any, TypeVar

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.encoder import Encoder
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import MAX_DEPTH, Node, Path, TensorRef, label
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats.base import Locate
from mmstore.formats.gzip import RecordWalk
from mmstore.formats.protobuf import CutShort, Invalid, Message, Span, refusing, signed
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import Array
from mmstore.native.records import MAX_MANIFEST
from mmstore.system.file import cut_short

# There is no magic, so this is a dictionary's version, an entry's length and the tag of its key.
_START = re.compile(
    rb"""\x08\x02 \x12[\x80-\xff]{0,4}[\x01-\x7f] \x0a
    # A TensorFlow SavedModel starts as version 1 does, up to where this has a key's first letter.
    | \x08\x01 \x12[\x80-\xff]{0,4}[\x01-\x7f] \x0a[\x01-\x7f]\w
    # Past 2 GiB a magic and a length come first.
    | ktnc....\x08""",
    re.DOTALL | re.VERBOSE,
)
_VERSION_1 = "BCN".encode("utf-16-le")
_FRAME = struct.Struct("<4sI")
_MAGIC = b"ktnc"
_BOOL, _INT, _SIZE, _FLOAT, _DOUBLE, _STRING, _SHAPE, _AXIS, _VECTOR, _DICT, _ARRAY = range(1, 12)
# Each code's dtype, and the field that has its values.
_DTYPES = {1: ("float32", 4), 2: ("float64", 5), 4: ("float16", 4), 5: ("int8", 6), 6: ("int16", 7)}
_PIECE = 1 << 20  # elements or bytes decoded at a time
T = TypeVar("T")
_MODEL = {"inputs", "primitive_functions", "root", "type", "uid", "version"}
_TRAINER = {
    "DistributedState": "distributed_state",
    "ExternalState": "external_state",
    "Learners": "learners",
    "Version": "version",
}
_INPUT, _PARAMETER, _CONSTANT = 0, 2, 3
_ROLES = {_PARAMETER: "param", _CONSTANT: "aux"}


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return bool(_START.match(head)) or head.startswith(_VERSION_1)


def length(source: LocalFile, head: bytes) -> int | None:
    """Return where the file ends, if `read` would need its size to tell."""
    return RecordWalk(source).protobuf() if head.startswith(b"\x08") else None


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return a model's tensors by uid, or a trainer's state as it is nested, and the file's end."""

    if read_bytes(source, 0, len(_VERSION_1)) == _VERSION_1:
        raise FormatError(
            f"{source.name} is a CNTK v1 (BrainScript) model, which is not supported. "
            "Load it with cntk.load_model and save it again"
        )
    with refusing(source.name, "CNTK file"):
        dictionary, end = read_dictionary(source, locate)
        return contents_of(dictionary, source.name), end


def read_dictionary(source: LocalFile, locate: Locate) -> tuple[dict[str, Any], int]:
    """Return the dictionary that a file holds, with its keys sorted, and where the file ends."""
    span = Span(0, size := source.size())
    if framed := read_bytes(source, 0, len(_MAGIC)) == _MAGIC:
        span = Span(_FRAME.size, _FRAME.unpack(read_bytes(source, 0, _FRAME.size))[1])
        if size < sum(span):
            raise cut_short(source.name, size, sum(span))
    parser = _Parser(source, locate, sum(span), framed)
    # Mapped, so that the pages of the arrays are never touched.
    dictionary = parser.dictionary(Message(locate(0, sum(span)).data.data, span), 0)
    if size < parser.end:
        raise cut_short(source.name, size, parser.end)
    return dictionary, parser.end


class _Parser:
    def __init__(self, source: LocalFile, locate: Locate, end: int, framed: bool) -> None:
        self._source, self._locate, self._framed = source, locate, framed
        self._text_room = MAX_MANIFEST
        self.end = end

    def dictionary(self, message: Message, depth: int) -> dict[str, Any]:
        found, with_bytes = {}, []
        for entry in message.messages(2):
            if (key := self._text(entry, 1)) in found:
                raise Invalid(f"the key {key[:200]!r} is repeated")
            before = self.end
            found[key] = self._value(entry.message(2), depth + 1)
            if self.end > before:
                with_bytes.append(key)
        if len(with_bytes) > 1:
            # They come in the order of the writer's hash table, which is not that of the message.
            raise UnsupportedError(
                f"{self._source.name} is over 2 GiB and has arrays under both {with_bytes[0]!r} "
                f"and {with_bytes[1]!r}, whose order such a file does not record. Save them apart"
            )
        return {key: found[key] for key in sorted(found)}

    def _text(self, message: Message, number: int) -> str:
        self._text_room -= message.span(number).nbytes
        if self._text_room < 0:
            raise Invalid(f"its text takes more than the limit of {MAX_MANIFEST:,} bytes")
        return message.text(number)

    def _value(self, message: Message, depth: int) -> Any:
        kind = message.integer(2)
        field = kind + 2
        if kind in (_SHAPE, _AXIS, _VECTOR, _DICT) and depth >= MAX_DEPTH:
            raise Invalid(f"it is nested past the limit of {MAX_DEPTH} levels")
        if kind == _BOOL:
            return bool(message.integer(field))
        if kind == _INT:
            return signed(message.integer(field))
        if kind == _SIZE:
            return message.integer(field)
        if kind == _FLOAT:
            return struct.unpack("<f", message.fixed(field, 4))[0]
        if kind == _DOUBLE:
            return struct.unpack("<d", message.fixed(field, 8))[0]
        if kind == _STRING:
            return self._text(message, field)
        if kind == _SHAPE:
            return _shape(message.message(field))
        if kind == _AXIS:
            axis = message.message(field)
            index, ordered = signed(axis.integer(1)), bool(axis.integer(3))
            return {"index": index, "name": self._text(axis, 2), "ordered": ordered}
        if kind == _VECTOR:
            return [self._value(item, depth + 1) for item in message.message(field).messages(1)]
        if kind == _DICT:
            return self.dictionary(message.message(field), depth)
        if kind == _ARRAY:
            return self._array(message.message(field))
        if kind:
            raise Invalid(f"a value has the unknown type {kind}")
        return None

    def _array(self, message: Message) -> View:
        if message.integer(1) not in _DTYPES or message.integer(2):  # CNTK saves no sparse array
            raise Invalid(
                f"an array has dtype {message.integer(1)} and storage {message.integer(2)}"
            )
        dtype, field = _DTYPES[message.integer(1)]
        desc = Desc(_shape(message.message(3)), dtype)
        span, source = message.message(field).span(1), self._source
        least = most = desc.nbytes * 2 if dtype == "float16" else desc.nbytes  # four bytes each
        if dtype == "int16":
            least, most = desc.nbytes // 2, desc.nbytes // 2 * 3
        if outside := self._framed and not span.nbytes:
            if dtype == "int16":
                raise UnsupportedError(
                    f"{source.name} is over 2 GiB and has int16 arrays, which CNTK writes there "
                    "in a form that it cannot read itself. Save them as float32"
                )
            span, self.end = Span(self.end, least), self.end + least
        if not least <= span.nbytes <= most:
            raise Invalid(f"an array of {dtype} with shape {desc.shape} has {span.nbytes:,} bytes")
        buffer: Buffer
        if dtype == "float16":
            narrow = functools.partial(_narrow, source, span.start, outside)
            buffer = LazyBuffer(source.name, desc.nbytes, source.mode, narrow)
        elif dtype == "int16":
            unpack = functools.partial(_unpack, source, span)
            buffer = LazyBuffer.whole(source.name, desc.nbytes, source.mode, unpack)
        else:
            buffer = self._locate(*span)
        return View(desc, buffer)


def _shape(message: Message) -> Shape:
    """Return a shape as Python shows it, slowest axis first. A size left open is negative."""
    if len(sizes := message.packed(1)) > MAX_RANK:
        raise Invalid(f"a shape has {len(sizes):,} axes, past the limit of {MAX_RANK}")
    return tuple([signed(size) for size in reversed(sizes)])


def _narrow(source: LocalFile, start: int, outside: bool, out: Array, offset: int) -> None:
    """Fill `out` with bytes of the float16 values that take four bytes each from `start` on.

    In the message they are float32. `outside` it they are float16 and two stray bytes.
    """
    for at in range(0, out.size, _PIECE):
        piece = out[at : at + _PIECE]
        first, odd = divmod(offset + at, 2)
        wide = np.empty((odd + piece.size + 1) // 2, "<u4" if outside else "<f4")
        source.read_into(wide.view(np.uint8), start + 4 * first)
        with np.errstate(all="ignore"):  # a signalling NaN is a value like any other
            halves = wide.astype(np.uint16 if outside else np.float16)
        piece[:] = halves.view(np.uint8)[odd : odd + piece.size]


def _unpack(source: LocalFile, span: Span, out: Array) -> None:
    """Fill `out` with the int16 values that are stored as zigzag varints."""
    values, at, stop = out.view(np.int16), span.start, sum(span)
    with refusing(source.name, "CNTK file"):
        while at < stop:
            data = np.frombuffer(read_bytes(source, at, min(_PIECE, stop - at)), np.uint8)
            ends = np.flatnonzero(data < 0x80) + 1
            widths = np.diff(ends, prepend=0)
            if not 0 < ends.size <= values.size or widths.max() > 3:
                break
            zigzag = np.zeros(ends.size, np.int32)
            for back in (1, 2, 3):  # the last byte is the most significant
                has = widths >= back
                zigzag[has] = zigzag[has] << 7 | data[ends[has] - back] & 0x7F
            if zigzag.max() >> 16:
                break
            values[: ends.size] = zigzag >> 1 ^ -(zigzag & 1)
            values, at = values[ends.size :], at + int(ends[-1])
        if values.size or at < stop:
            raise Invalid("the values of an int16 array do not fit its shape and dtype")


class _Arrays(Encoder):
    """Adds each array to `items` under its path. Without `refer`, only its name is left behind."""

    def __init__(self, items: dict[str, Item], *, refer: bool) -> None:
        super().__init__()
        self._items, self._refer, self._room = items, refer, MAX_MANIFEST
        self._clashes: dict[str, int] = {}

    def other(self, value: Any, path: Path) -> Node:
        if not isinstance(value, View):
            return super().other(value, path)
        name = wanted = label(path)
        self._room -= len(name)  # one long key above many arrays would fill the memory
        if self._room < 0:
            raise Invalid(f"its names take more than the limit of {MAX_MANIFEST:,} bytes")
        while name in self._items:
            self._clashes[wanted] = self._clashes.get(wanted, 1) + 1
            name = f"{wanted}~{self._clashes[wanted]}"
        self._items[name] = Item(value, role="optimizer" if path[0] == "learners" else None)
        return TensorRef(name) if self._refer else name


def contents_of(dictionary: dict[str, Any], name: str) -> Contents:
    """Return the contents of the file called `name`."""
    # A file that is cut between two entries is a valid dictionary, so only its keys can tell.
    keys = dictionary.keys()
    if dictionary.get("type") == "CompositeFunction" or keys <= {
        *_MODEL,
        "name",
        "stateful_functions",
    }:
        _require(dictionary, _MODEL)
        return _model(dictionary, name)
    if "Learners" in keys or keys <= _TRAINER.keys():
        # The first trainers wrote no version, and no distributed state.
        _require(dictionary, {*_TRAINER} if "Version" in keys else {"Learners", "ExternalState"})
        renamed = {old: new for old, new in _TRAINER.items() if new not in keys}
        dictionary = {renamed.get(key, key): value for key, value in dictionary.items()}
    items: dict[str, Item] = {}
    return Contents(items, _Arrays(items, refer=True).encode(dictionary), name=name)


def _require(dictionary: dict[str, Any], keys: set[str]) -> None:
    if missing := keys - dictionary.keys():
        raise CutShort(f"it lacks {min(missing)!r}, and so is probably cut short")


def _get(owner: Any, key: str, kind: type[T], default: T | None = None) -> T:
    value = owner.get(key, default) if isinstance(owner, dict) else None
    if not isinstance(value, kind):
        raise Invalid(f"a part of its graph has no {kind.__name__} called {key!r}")
    return value


def _model(graph: dict[str, Any], name: str) -> Contents:
    functions = _get(graph, "primitive_functions", list)
    layers = _layers(functions)
    items: dict[str, Item] = {}
    inputs, seen = {}, set()
    for variable in _get(graph, "inputs", list):
        uid, kind = _get(variable, "uid", str), _get(variable, "kind", int)
        own, shape = _get(variable, "name", str, ""), _get(variable, "shape", tuple)
        if uid in seen:
            raise Invalid(f"two variables have the uid {uid!r}")
        seen.add(uid)
        if kind == _INPUT:
            inputs[uid] = {"name": own, "shape": shape}
        elif kind in _ROLES:
            if not isinstance(view := variable.get("value"), View) or not _fits(view, shape):
                raise Invalid(f"variable {uid!r} has no array of its shape {shape}")
            labels = {"name": own, **layers.get(uid, {})}
            items[uid] = Item(view, None, _ROLES[kind], {k: v for k, v in labels.items() if v})
            variable["value"] = uid
    encoder = _Arrays(items, refer=False)
    attrs = {"inputs": encoder.encode(inputs), "graph": encoder.encode(graph, ("graph",))}
    if users := [_reported(f) for f in functions if f.get("type") == "UserDefinedFunction"]:
        attrs["user_functions"] = encoder.encode(users)
    return Contents(items, attrs=attrs, name=name)


def _fits(view: View, shape: Any) -> bool:
    """Return whether the array has the variable's shape, axes of size 1 aside."""
    stored, stated = ([n for n in sizes if n != 1] for sizes in (view.desc.shape, shape))
    return stored == stated or min(stated, default=0) < 0


def _layers(functions: list[Any]) -> dict[str, dict[str, str]]:
    """Return the name and type of each variable's innermost block, or innermost named one."""
    layers: dict[str, dict[str, str]] = {}
    for function in functions:  # a block comes after those inside it
        if kind := _get(function, "block_function_op_name", str, ""):
            layer = {"layer": _get(function, "name", str, ""), "layer_type": kind}
            for uid in _get(function, "inputs", list):
                if not isinstance(uid, str):
                    raise Invalid("a function's input is not a uid")
                if uid not in layers or (layer["layer"] and not layers[uid]["layer"]):
                    layers[uid] = layer
    return layers


def _reported(function: dict[str, Any]) -> dict[str, Any]:
    """Return what names a user function's code. It is text, and nothing is done with it."""
    state = _get(function, "user_defined_state", dict, {})
    native = bool(_get(function, "native", int, False))
    code = ("module", "op", "deserialize_method") if native else ("module", "class")
    names = {key: state[key] for key in code if isinstance(state.get(key), str)}
    uid, name = _get(function, "uid", str), _get(function, "name", str, "")
    return {"uid": uid, "name": name, "native": native, **names}
