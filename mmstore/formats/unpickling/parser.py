"""A pickle's opcodes, of any protocol, to a description of the calls that it asks for.

The standard `Unpickler` is not used, even with `find_class` overridden. It sizes its memo by an
index from the file, sets attributes on whatever it is given, and hashes keys as it goes, where a
tuple of a few hundred bytes can take for ever or overflow the C stack.

What the pickles of a file may cost is limited to a few times what real files of its size need.
One opcode of one byte can make an object of 200, and deflate packs a thousand of those in a byte.
"""

import codecs
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from mmstore.contents.tree import MAX_DEPTH
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.files.stream import packed_size

MAX_OPCODES = 2**25  # about a million tensors
MAX_BYTES = 2**32  # which holds any NumPy arrays too

# Each limit is a base, and so much more for each byte of the file as it is on disk. The pickle of
# a tensor has 30 opcodes and 8 objects in 90 bytes, and in 20 if someone has compressed it.
_BYTES = 16 << 20, 64
_OPCODES = 2**21, 16
_OBJECTS = 2**17, 2
_BYTES_PER_OBJECT = 4  # of the pickle itself, in which each object also has to be memoized
# A value counts each time that it occurs, since a few bytes can name a long list again.
_VALUES = 2**21, 64
_VALUES_PER_BYTE = 4
PERSISTENT = "persistent id"  # no global has this name, since they all have a dot
_MAX_NAME = 256  # bytes of a module's or a global's
_MAX_INTEGER = 16 << 10  # bytes; multiplying and dividing longer ones takes seconds
_MAX_MARKS = 10 * MAX_DEPTH  # that are open at once; a level of nesting takes a few
_ROUND = 4096  # opcodes between looks at the limits
_LARGE = 1024  # fewer bytes than this are not worth leaving in the file
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_U8, _U16, _U32, _U64 = (struct.Struct(f"<{code}") for code in "BHIQ")
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False, b")": ()}
_NUMBERS = {
    pickle.BININT1: _U8,
    pickle.BININT2: _U16,
    pickle.BININT: struct.Struct("<i"),
    pickle.BINFLOAT: struct.Struct(">d"),
}
_PUTS = {pickle.BINPUT: _U8, pickle.LONG_BINPUT: _U32, pickle.PUT: None}
_GETS = {pickle.BINGET: _U8, pickle.LONG_BINGET: _U32, pickle.GET: None}
_TUPLES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_MAKING_NOTHING = frozenset(
    [
        *(pickle.MARK, pickle.POP, pickle.POP_MARK, pickle.DUP, pickle.BUILD, pickle.FRAME),
        *(pickle.APPEND, pickle.APPENDS, pickle.ADDITEMS, pickle.SETITEM, pickle.SETITEMS),
    ]
)


class Limits:
    """Counts what the pickles of `source` have taken. Errors do not name the file."""

    def __init__(self, source: LocalFile) -> None:
        self._source = source
        self._opcodes = self._nbytes = self._objects = self._memoized = 0

    def count(self, opcodes: int, nbytes: int, objects: int, memoized: int) -> None:
        """Add what was just read, and raise `FormatError` if that is too much."""
        self._opcodes += opcodes
        self._nbytes += nbytes
        self._objects += objects
        self._memoized += memoized
        if self._opcodes > (limit := min(MAX_OPCODES, self._scaled(*_OPCODES))):
            raise _past(limit, "opcodes")
        limit = min(self._scaled(*_OBJECTS), _OBJECTS[0] + self._nbytes // _BYTES_PER_OBJECT)
        if max(self._objects, self._memoized) > limit:
            raise _past(limit, "containers and objects")
        self.check_room(0)

    def check_room(self, nbytes: int) -> None:
        """Raise `FormatError` unless `nbytes` more of a pickle may be read into memory."""
        if self._nbytes + nbytes > (limit := self.most_bytes()):
            raise _past(limit, "bytes")

    def most_bytes(self) -> int:
        """Return how long the pickles may be."""
        return min(MAX_BYTES, self._scaled(*_BYTES))

    def most_values(self) -> int:
        """Return how many values the pickles so far may stand for."""
        # The rest of the file counts too, for the scales of quantized tensors, which become lists.
        own = _VALUES[0] + _VALUES_PER_BYTE * self._nbytes + packed_size(self._source)
        return min(own, self._scaled(*_VALUES))

    def _scaled(self, base: int, per_byte: int) -> int:
        return base + per_byte * packed_size(self._source)


def _past(limit: int, what: str) -> FormatError:
    return FormatError(
        f"its pickle is past the limit of {limit:,} {what} for a file of its size. If you trust "
        "it, load it with the framework that wrote it, and save its long lists as arrays"
    )


class Name(str):
    """The dotted name of a class or a function. As a value it is only text."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes that were left where they are in the stream."""

    start: int
    nbytes: int


@dataclass(slots=True, eq=False)
class Call:
    """`name(*args)`, which is then given `items`, keys and values in turn, and `state`."""

    name: str
    args: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)
    state: Any = None


class Parsed(NamedTuple):
    """A pickle's `root`, its persistent `ids` and its length. Tuples and lists are as they were."""

    root: Any
    ids: list[Any]
    nbytes: int
    limits: Limits


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _old_text(data: bytes) -> str | bytes:
    """Python 2 had one type for both. Encoding the result as UTF-8 gives `data` back."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _long(data: bytes) -> int:
    if len(data) > _MAX_INTEGER:
        raise FormatError(f"its pickle has an integer past the limit of {_MAX_INTEGER:,} bytes")
    return int.from_bytes(data, "little", signed=True)


_COUNTED: dict[bytes, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    pickle.SHORT_BINUNICODE: (_U8, _text),
    pickle.BINUNICODE: (_U32, _text),
    pickle.BINUNICODE8: (_U64, _text),
    pickle.SHORT_BINBYTES: (_U8, bytes),
    pickle.BINBYTES: (_U32, bytes),
    pickle.BINBYTES8: (_U64, bytes),
    pickle.BYTEARRAY8: (_U64, bytearray),
    pickle.SHORT_BINSTRING: (_U8, _old_text),
    pickle.BINSTRING: (_U32, _old_text),
    pickle.LONG1: (_U8, _long),
    pickle.LONG4: (_U32, _long),
}

_LINES: dict[bytes, Callable[[bytes], Any]] = {
    pickle.INT: lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    pickle.LONG: lambda line: int(line.removesuffix(b"L")),
    pickle.FLOAT: float,
    pickle.UNICODE: lambda line: line.decode("raw-unicode-escape"),
    pickle.STRING: lambda line: _old_text(codecs.escape_decode(line[1:-1])[0]),
}


def parse(stream: IO[bytes], size: int, limits: Limits, *, spans: bool = False) -> Parsed:
    """Read the next pickle of `stream`, which ends at `size`. Errors do not name the file.

    With `spans`, long runs of bytes are skipped, and a `Span` stands for each.
    """
    start, machine = stream.tell(), _Machine(stream, size, limits, spans)
    try:
        return Parsed(machine.run(), machine.ids, stream.tell() - start, limits)
    except (FormatError, UnsupportedError):
        raise
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        cause = "is cut short" if stream.tell() >= size else f"is invalid ({error!r:.200})"
        raise FormatError(
            f"its pickle {cause} at byte {stream.tell():,}. Copy or download it again"
        ) from None


class _Machine:
    def __init__(self, stream: IO[bytes], size: int, limits: Limits, spans: bool) -> None:
        self.ids: list[Any] = []
        self._stream, self._size, self._spans = stream, size, spans
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._limits = limits
        self._objects = self._skipped = 0  # in this round; the latter are bytes not to count

    def run(self) -> Any:
        stream, memo = self._stream, self._memo
        while True:
            start, memoized, self._objects, self._skipped = stream.tell(), len(memo), 0, 0
            last = self._round()
            nbytes = stream.tell() - start - self._skipped
            self._limits.count(last or _ROUND, nbytes, self._objects, len(memo) - memoized)
            if len(self._marks) > _MAX_MARKS:
                raise FormatError(f"its pickle is nested past the limit of {MAX_DEPTH} levels")
            if last:
                return self._stack.pop()

    def _round(self) -> int | None:
        """Carry out some opcodes. If they end the pickle, return how many there were."""
        read, stack, push, memo = self._stream.read, self._stack, self._stack.append, self._memo
        for done in range(_ROUND):
            code = read(1)
            if code in _PUTS:
                memo[self._index(_PUTS[code])] = stack[-1]
            elif code in _GETS:
                push(memo[self._index(_GETS[code])])
            elif form := _NUMBERS.get(code):
                push(form.unpack(read(form.size))[0])
            elif code == pickle.MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif code in _COUNTED:
                push(self._counted(*_COUNTED[code]))
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif count := _TUPLES.get(code):
                stack[-count:] = [tuple([stack[at] for at in range(-count, 0)])]
                self._objects += 1
            elif code in _LINES:
                push(_LINES[code](self._line()))
            elif code == pickle.STOP:
                return done + 1
            else:
                self._objects += code not in _MAKING_NOTHING
                self._step(code)
        return None

    def _step(self, code: bytes) -> None:
        stack, push, pop = self._stack, self._stack.append, self._stack.pop
        match code:
            case pickle.MARK:
                self._marks.append(len(stack))
            case pickle.TUPLE:
                push(tuple(self._marked()))
            case pickle.REDUCE | pickle.NEWOBJ:
                args = pop()
                push(_call(pop(), args))
            case pickle.NEWOBJ_EX:
                keywords, args = pop(), pop()
                self._limits.count(len(args), 0, 0, 0)  # which are copied
                push(_call(pop(), (*args, keywords) if keywords.pairs else args))
            case pickle.BINPERSID | pickle.PERSID:
                self.ids.append(pop() if code == pickle.BINPERSID else _text(self._line()))
                push(Call(PERSISTENT, (self.ids[-1],)))
            case pickle.GLOBAL:
                push(self._global())
            case pickle.STACK_GLOBAL:
                name, module = pop(), pop()
                if max(len(name), len(module)) > _MAX_NAME:
                    raise ValueError("a name is too long")
                push(Name(".".join([module, name])))
            case pickle.INST:
                push(_call(self._global(), tuple(self._marked())))
            case pickle.OBJ:
                maker, *rest = self._marked()
                push(_call(maker, tuple(rest)))
            case pickle.EMPTY_LIST | pickle.LIST:
                push(self._marked() if code == pickle.LIST else [])
            case pickle.EMPTY_DICT | pickle.DICT:
                push(Call("builtins.dict", pairs=self._marked() if code == pickle.DICT else []))
            case pickle.EMPTY_SET:
                push(Call("builtins.set"))
            case pickle.FROZENSET:
                push(Call("builtins.frozenset", items=self._marked()))
            case pickle.APPEND | pickle.APPENDS | pickle.ADDITEMS:
                items = [pop()] if code == pickle.APPEND else self._marked()
                (stack[-1] if type(stack[-1]) is list else stack[-1].items).extend(items)
            case pickle.SETITEM | pickle.SETITEMS:
                pairs = [pop(-2), pop()] if code == pickle.SETITEM else self._marked()
                stack[-1].pairs.extend(pairs)
            case pickle.BUILD:
                state = pop()
                if type(stack[-1]) is not Call:
                    raise TypeError("only an object has state")
                stack[-1].state = state
            case pickle.POP if self._marks[-1:] != [len(stack)]:
                pop()
            case pickle.POP | pickle.POP_MARK:
                self._marked()
            case pickle.DUP:
                push(stack[-1])
            case pickle.PROTO:
                if (protocol := self._index(_U8)) > 5:
                    raise UnsupportedError(f"its pickle has protocol {protocol}; upgrade mmstore")
            case pickle.FRAME:
                self._index(_U64)
            case _:  # which leaves the extension registry, and buffers that are not in the file
                raise ValueError(f"opcode {code!r}")

    def _marked(self) -> list[Any]:
        mark = self._marks.pop()
        items, self._stack[mark:] = self._stack[mark:], []
        return items

    def _index(self, form: struct.Struct | None) -> int:
        # Of a bounded size, so that the file cannot choose indices whose hashes collide.
        return form.unpack(self._stream.read(form.size))[0] if form else int(self._line(16))

    def _line(self, limit: int | None = None) -> bytes:
        line = self._stream.readline(limit or _LARGE)
        if len(line) == _LARGE and not line.endswith(b"\n"):
            line += self._stream.readline(self._limits.most_bytes())
            self._count_now(len(line))
        if not line.endswith(b"\n"):
            raise ValueError("a line has no end")
        return line[:-1]

    def _count_now(self, nbytes: int) -> None:
        """Count a long value, of which a round could hold thousands."""
        self._limits.count(0, nbytes, 0, 0)
        self._skipped += nbytes

    def _global(self) -> Name:
        module, name = _text(self._line(_MAX_NAME)), _text(self._line(_MAX_NAME))
        return Name(f"{_PYTHON_2.get(module, module)}.{name}")

    def _counted(self, form: struct.Struct, convert: Callable[[bytes], Any]) -> Any:
        stream, nbytes = self._stream, self._index(form)
        if nbytes >= _LARGE:
            start = stream.tell()
            if start + nbytes > self._size:
                stream.seek(self._size)
                raise ValueError("too long")
            if self._spans and convert in (bytes, bytearray):
                stream.seek(start + nbytes)
                self._skipped += nbytes
                return Span(start, nbytes)
            self._count_now(nbytes)
        return convert(stream.read(nbytes))  # if it is short, there is no next opcode


def _call(maker: Any, args: Any) -> Call:
    if type(args) is not tuple:
        raise TypeError("arguments must be a tuple")
    match maker:
        case Call("builtins.getattr", (Name() as owner, str(method))):  # a class method
            maker = Name(f"{owner}.{method[:_MAX_NAME]}")
    if type(maker) is Call:  # another call's result, or a class that torch saved with its source
        inner = maker.args[0] if maker.name == PERSISTENT else ()
        names = [part for part in inner[:2] if type(part) is Name]
        return Call(names[0] if names else f"a result of {maker.name:.200}", args)
    if type(maker) is not Name:
        raise TypeError("only a global can be called")
    if maker == "copyreg.__newobj__" and args and type(args[0]) is Name:
        return Call(args[0], args[1:])
    if maker == "copyreg._reconstructor":  # how protocols 0 and 1 make an instance
        maker, _, value = args
        if type(maker) is not Name:
            raise TypeError("only a class has instances")
        args = () if value is None else (value,)
    return Call(maker, args)
