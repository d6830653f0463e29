"""The constructors for the values of torch and its libraries, which make them without torch."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import Buffer, View, view_of_array
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents
from mmstore.errors import CorruptError, FormatError, LayoutError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.formats.base import CheckedLazyBuffer
from mmstore.formats.pytorch import subclasses
from mmstore.formats.unpickling.builder import (
    Builder,
    Parts,
    Size,
    Table,
    Unknown,
    Whole,
    contents_of,
    held,
    plain,
    typed,
    with_leftovers,
)
from mmstore.formats.unpickling.configs import CONFIGS
from mmstore.formats.unpickling.constructors import NUMPY, PYTHON, mapping
from mmstore.formats.unpickling.parser import PERSISTENT, Parsed
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, NARROW, Array, DType, dtype_name, is_extended
from mmstore.layout.geometry import strided
from mmstore.state.adapters.torch_tensors import COMPRESSED, PER_BYTE, packed_fields
from mmstore.tensor.tensor import Tensor, readable_view

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_ATTRIBUTE_DICTS = (
    *(f"{package}.utilities.parsing.AttributeDict" for package in _LIGHTNING),
    *(f"{name}.utilities.data.AttributeDict" for name in ("lightning.fabric", "lightning_fabric")),
    "easydict.EasyDict",
)
# Before 1.5, Lightning kept the state of each callback under its class.
_CALLBACKS = ("early_stopping.EarlyStopping", "model_checkpoint.ModelCheckpoint", "timer.Timer")
_LIBRARIES = Table(
    dict.fromkeys(_ATTRIBUTE_DICTS, mapping(dict)),
    {
        f"{package}.callbacks.{name}": name.partition(".")[2]
        for package in _LIGHTNING
        for name in _CALLBACKS
    },
).join(CONFIGS)
REMEDY = (
    "If you trust the file, load it with `torch.load(path, weights_only=False)`, and save its "
    "state_dict() or the parts that are data"
)
_TYPED = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
    "Untyped": "uint8",
}
_STORAGES = {
    f"torch.{module}{name}Storage": dtype
    for module in ("", "cuda.", "storage.")
    for name, dtype in _TYPED.items()
}
_DTYPES = (*DTYPES, *NARROW, "complex32", "qint8", "quint8", "qint32", "quint4x2", "quint2x4")
_PACKINGS = {"torch.QUInt4x2Storage": "quint4x2", "torch.QUInt2x4Storage": "quint2x4"}
_PER_CHANNEL = ("torch.per_channel_affine", "torch.per_channel_affine_float_qparams")
_NAMES = (
    *_STORAGES,
    *_PER_CHANNEL,
    *(f"torch.per_{name}" for name in ("tensor_affine", "tensor_symmetric", "channel_symmetric")),
    "torch.Tensor",
)
# Protocol 0 has only text for a persistent id, so it writes what `str` makes of the tuple.
_PRINTED_ID = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[\w:]+', (\d{1,19})[,)]")


class Storages:
    """Makes flat views of the storages of `source`. What is converted is converted once."""

    def __init__(self, source: LocalFile, *, big_endian: bool) -> None:
        self._source, self._big_endian = source, big_endian
        self._derived: dict[tuple[View, str], View] = {}

    def typed(self, buffer: Buffer, offset: int, nbytes: int, name: str) -> View:
        """Return some bytes as the dtype called `name`. complex32 is widened to complex64."""
        dtype = DTYPES["float16" if name == "complex32" else name]
        swapped = self._big_endian and dtype.itemsize > 1
        stored = dtype.newbyteorder(">") if swapped and not is_extended(dtype) else dtype
        view = View(strided((nbytes // dtype.itemsize,), stored, (1,)), buffer, offset)
        if swapped and is_extended(dtype):  # which has no big-endian form
            return self._derive(view, "swap", view.desc, _swap)
        if name == "complex32":
            return self._derive(view, name, Desc(nbytes // 4, "complex64"), _widen)
        return view

    def resolved(self, view: View, flags: dict[str, bool]) -> View:
        """Return the values of a storage that a tensor sees with its lazy `flags`."""
        for flag, function in (("conj", np.conjugate), ("neg", np.negative)):
            if flags.get(flag):
                if dtype_name(view.desc.dtype) == "bool":
                    raise ValueError(f"bool has no {flag}")
                view = self._derive(view, flag, view.desc, function)
        return view

    def values(self, view: View) -> Array:
        """Return the checked elements of a tensor that is part of the structure."""
        if view.desc.nbytes < view.desc.dtype.itemsize * np.prod(view.desc.shape, dtype=object):
            raise ValueError("a tensor that is needed whole is a broadcast")
        if view.buffer.check() is False:
            raise CorruptError(
                f"{self._source.name}: the checksum does not match for the scales of a quantized "
                "tensor or the state of a generator. Copy or download it again"
            )
        return view.array()

    def _derive(
        self, view: View, how: str, desc: Desc, function: Callable[[Array, Array], object]
    ) -> View:
        def fill(out: Array, _: int) -> None:
            function(view.array(), out.view(desc.dtype))

        if (view, how) not in self._derived:
            source = self._source
            buffer = CheckedLazyBuffer(
                source.name, desc.nbytes, source.mode, fill, view.buffer.check
            )
            buffer.is_whole = True
            self._derived[view, how] = View(desc, buffer)
        return self._derived[view, how]


def strided_view(
    storage: View, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> View:
    """Return the part of a flat `storage` that a tensor has. The numbers count elements."""
    dtype = storage.desc.dtype
    if min((offset, *shape, *strides)) < 0:
        raise ValueError("a size, a stride or the offset is negative")
    desc, start = strided(shape, dtype, strides), offset * dtype.itemsize
    if not desc.nbytes:
        return View(desc, storage.buffer)
    if start + desc.nbytes > storage.desc.nbytes:
        raise FormatError(
            f"the tensor ends at byte {start + desc.nbytes:,} of a storage that has "
            f"{storage.desc.nbytes:,}. Save it again; if the storage was freed, gather it first"
        )
    return View(desc, storage.buffer, storage.offset + start)


def _swap(values: Array, out: Array) -> None:
    np.copyto(out.view("<u2"), values.view(">u2"))


def _widen(halves: Array, out: Array) -> None:
    np.copyto(out.view(np.float32), halves[: 2 * out.size])


class StorageId(NamedTuple):
    """A storage of `size` elements. The oldest files may use only a `part`: a start and a size."""

    key: str
    name: str
    size: int
    part: tuple[int, int]
    packing: str | None = None  # the quantized dtype, if a byte has several values

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return DTYPES[self.name]


def storage_id(value: Any) -> StorageId:
    """Return what a persistent id says. The device that the storage was on is of no account."""
    if isinstance(value, str) and (found := _PRINTED_ID.match(value)):
        value = ("storage", found[1], found[2], None, int(found[3]))
    match value:
        case ("storage", str(kind), str(key), _, int(count), *rest) if kind in _STORAGES:
            match rest:
                case [] | [None] if count >= 0:
                    return StorageId(key, _STORAGES[kind], count, (0, count), _PACKINGS.get(kind))
                case [(_, int(start), int(size))] if 0 <= start <= start + size <= count:
                    return StorageId(key, _STORAGES[kind], count, (start, size))
    raise FormatError("the description of a storage is invalid. Copy or download it again")


def _integers(values: Any) -> tuple[int, ...]:
    return tuple([typed(value, int) for value in typed(values, tuple, list)])


def _dtype_name(dtype: Any) -> str:
    return str(typed(dtype, Scalar).text)


def _device(kind: str, index: int | None = None) -> Scalar:
    text = typed(kind, str) if index is None else f"{typed(kind, str)}:{typed(index, int)}"
    return Scalar("torch.device", text)


def _parameter(data: Any, learns: Any = True, hooks: Any = None) -> Any:
    if isinstance(data, Whole):
        return data
    view, kind = readable_view(typed(data, Tensor)), "parameter" if learns else "frozen"
    return Tensor(view, kind=kind, role="param", attrs=data.attrs)


def _old_parameter(parts: Parts) -> Any:
    """torch 0.3 and earlier put the values in the state, which ends in two flags."""
    if parts.state is None:
        return _parameter(*parts.args)
    data, *_, learns, _ = typed(parts.state, tuple)
    return _parameter(data, learns)


def _sparse(layout: str, data: tuple[Any, ...]) -> Whole:
    names = ("indices",) if layout == "torch.sparse_coo" else COMPRESSED[layout]
    fields = {name: typed(data[at], Tensor) for at, name in enumerate((*names, "values"))}
    shape, *flags = data[len(fields) :]
    own = {"coalesced": bool(flags and flags[0])} if layout == "torch.sparse_coo" else {}
    return Whole(layout, {"shape": _integers(shape), **fields, **own})


def _prepacked(parts: Parts) -> Whole:
    state, name = parts.state
    inner = state[-1] if isinstance(state[-1], list) else []
    linears = [(part.fields["weight"], part.fields["bias"]) for part in inner]
    return Whole(*packed_fields(typed(name, str), state, linears))


def _refusing(what: str, remedy: str) -> Callable[[Parts], Any]:
    def refuse(_: Parts) -> Any:
        raise UnsupportedError(f"{what} cannot be read. {remedy}")

    return refuse


class Unpickling:
    """The pickle of `source`. `buffer_of` gives the bytes of the storage that has a key."""

    def __init__(
        self,
        source: LocalFile,
        parsed: Parsed,
        buffer_of: Callable[[str], Buffer],
        *,
        big_endian: bool = False,
    ) -> None:
        self._source, self._root, self._buffer_of = source, parsed.root, buffer_of
        self._buffers: dict[str, Buffer] = {}
        self._defined: dict[str, Tensor] = {}
        self._storages = Storages(source, big_endian=big_endian)
        self._table = PYTHON.join(NUMPY).join(_LIBRARIES).join(self._own())
        self._builder = Builder(parsed, self._table, REMEDY)

    def persistent_id(self, raw: Any) -> Any:
        """Return the value of one of the pickle's `ids`."""
        return self._builder.build(raw)

    def define(self, key: str, storage: Any, *layout: Any) -> None:
        """Let the persistent id `key` stand for a tensor with an offset, a shape and strides."""
        self._defined[key] = self._tensor(self._storage(storage), *layout)

    def contents(self) -> Contents:
        """Return the tensors and their structure. This is the last call."""
        builder = self._builder
        try:
            contents = contents_of(builder.build(self._root), self._source)
            return with_leftovers(contents, builder.dropped)
        finally:
            del self._table, self._builder  # a cycle, which would keep the file open

    def _own(self) -> Table:
        functions: dict[str, Callable[..., Any]] = {
            PERSISTENT: self._storage,
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_bytes,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": _sparse,
            "torch._utils._rebuild_sparse_csr_tensor": _sparse,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": self._parameter_with_attributes,
            # From XLA and other devices that have no storages.
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda t, *_: typed(t, Tensor),
            "torch._utils._rebuild_device_tensor_from_numpy": self._of_array,
            "torch._tensor._rebuild_from_type": self._with_attributes,
            "torch._tensor._rebuild_from_type_v2": self._with_attributes,
            "torch.Size": lambda sizes: Size(_integers(sizes)),
            "torch.device": _device,
            "torch.serialization._get_layout": lambda name: typed(name, str),
            "torch.torch_version.TorchVersion": lambda text: typed(text, str),
        }
        constructors = {
            **{name: plain(function) for name, function in functions.items()},
            "torch.nn.parameter.Parameter": _old_parameter,
            "torch._C.Generator": self._generator,
            "torch.ScriptObject": _prepacked,
            "torch._C.ScriptObject": _prepacked,
            subclasses.MAKER: _refusing("a wrapper tensor with no attributes", REMEDY),
            "torch._utils._rebuild_meta_tensor_no_storage": _refusing(
                "a meta tensor has no values, and", "Give it values, or leave it out"
            ),
            "torch._utils._rebuild_nested_tensor": _refusing(
                "a nested tensor", "Save the list that its `unbind` gives"
            ),
        }
        constants = {f"torch.{name}": Scalar("torch.dtype", name) for name in _DTYPES}
        return Table(constructors, {**constants, **{name: name for name in _NAMES}})

    def _storage(self, value: Any) -> Tensor:
        if isinstance(value, str) and value in self._defined:
            return self._defined[value]
        found = storage_id(value)
        if found.key not in self._buffers:
            self._buffers[found.key] = self._buffer_of(found.key)
        buffer, width = self._buffers[found.key], found.dtype.itemsize
        if buffer.nbytes != found.size * width:
            raise FormatError(
                f"its storage should have {found.size:,} elements of {found.name}, but has "
                f"{buffer.nbytes:,} bytes. Copy or download it again"
            )
        start, count = found.part
        view = self._storages.typed(buffer, start * width, count * width, found.name)
        return Tensor(
            view, kind="torch", attrs={"packing": found.packing} if found.packing else None
        )

    def _tensor(self, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
        """`rest` is `requires_grad`, which only a Parameter keeps, then hooks and lazy flags."""
        view = _flat(storage)
        if flags := rest[2] if len(rest) > 2 else None:
            view = self._storages.resolved(view, typed(flags, dict))
        try:
            view = strided_view(view, typed(offset, int), _integers(shape), _integers(strides))
        except LayoutError as error:
            raise ValueError(str(error)) from None
        return Tensor(view, kind="torch")

    def _tensor_of_bytes(self, storage: Any, *args: Any) -> Tensor:
        raw, name = _flat(storage), _dtype_name(args[5])
        view = self._storages.typed(raw.buffer, raw.offset, raw.desc.nbytes, name)
        return self._tensor(Tensor(view), *args[:5], *args[6:])

    def _of_array(self, array: Any, dtype: Any, *_: Any) -> Tensor:
        """NumPy lacks bfloat16, so the array may be wider than the tensor."""
        self._builder.spend(typed(array, np.ndarray).size)
        view = view_of_array(array.astype(DTYPES[_dtype_name(dtype)], copy=False))
        return Tensor(View(view.desc, held(view.bytes(), self._source)), kind="torch")

    def _with_attributes(self, maker: Any, kind: Any, args: Any, state: Any) -> Any:
        """Return a wrapper tensor, or another without the Python attributes that were set on it."""
        if maker == subclasses.MAKER:
            _, dtype, shape, strides, *_, learns = args
            outside = _dtype_name(dtype), _integers(shape), _integers(strides), bool(learns)
            return subclasses.wrapper(typed(kind, Unknown), state, *outside, self._builder)
        if kind not in ("torch.Tensor", "torch.nn.parameter.Parameter") or "_type" in maker:
            raise TypeError("it is not a tensor")
        self._builder.dropped.append(state)
        parts = Parts(maker, typed(args, tuple), [], [], None, self._builder)
        return typed(self._table.constructors[maker](parts), Tensor, Whole)

    def _parameter_with_attributes(self, data: Any, learns: Any, hooks: Any, state: Any) -> Any:
        self._builder.dropped.append(state)
        return _parameter(data, learns, hooks)

    def _quantized(self, *args: Any) -> Whole:
        storage, offset, shape, strides, (scheme, scale, zero, *rest) = args[:5]
        if scheme in _PER_CHANNEL:
            scale, zero, axis = self._list(scale), self._list(zero), typed(rest[0], int)
        else:
            scale, zero, axis = typed(scale, float), typed(zero, int), None
        fields = {"scale": scale, "zero_point": zero, "axis": axis}
        if (dtype := typed(storage, Tensor).attrs.get("packing")) not in PER_BYTE:
            values = self._tensor(*args[:4])
            return Whole("torch.quantized", {"shape": values.shape, "values": values, **fields})
        shape = _integers(shape)
        if offset or _integers(strides) != Desc(shape).strides:
            raise UnsupportedError(f"a view of a {dtype} tensor has no bytes of its own")
        fields = {"shape": shape, "values": Tensor(_flat(storage), kind="torch"), **fields}
        return Whole("torch.quantized_bits", {**fields, "dtype": dtype})

    def _generator(self, parts: Parts) -> Whole:
        device = typed(parts.args[0], Scalar).text.partition(":")[0]
        state = bytes(self._list(parts.state[2]))
        return Whole("torch.Generator", {"device": device, "state": state})

    def _list(self, value: Any) -> list[Any]:
        if isinstance(value, list):
            return value
        view = readable_view(typed(value, Tensor))
        (count,) = view.desc.shape
        self._builder.spend(count)
        return list(self._storages.values(view).tolist())


def _flat(storage: Any) -> View:
    view = readable_view(typed(storage, Tensor))
    if view.desc.strides != (1,):
        raise TypeError("a tensor stands for a storage")
    return view
