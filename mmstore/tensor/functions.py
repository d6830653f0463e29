"""Calling any NumPy function or array method with tensors among its arguments.

NumPy gets a read-only array for each tensor, so a read never unseals a store, and a write that is
not foreseen here raises. The arguments that it is known to write are opened for editing. A result
that turns out to be a view of an argument becomes a tensor again, so that it writes through.
"""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from mmstore.buffers.base import View, has_element_strides
from mmstore.buffers.loans import ReadOnlyStandIn, StoreArray, unguarded
from mmstore.errors import LayoutError, UnsupportedError
from mmstore.layout.desc import Desc, axis_order, tag_strides
from mmstore.layout.dtypes import Array, as_dtype
from mmstore.layout.geometry import strided
from mmstore.layout.tags import Tag
from mmstore.system.mmap import address, bytes_at
from mmstore.tensor.base import TensorBase
from mmstore.tensor.elements import as_users_array, is_array_view

Function: TypeAlias = Callable[..., Any]

# The tables go by name, which a method shares with its function.
_WRITES_FIRST = frozenset(
    {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
    | {"ndarray.fill", "ndarray.partition", "ndarray.put", "ndarray.setfield", "ndarray.sort"}
)
_TRANSPOSES = frozenset({"matrix_transpose", "moveaxis", "rollaxis", "swapaxes", "transpose"})
# Whether these give a view depends on strides, which a copy does not have in common with a tensor.
_MAYBE_VIEWS = frozenset({"ravel", "reshape"})
_READS_NO_VALUES = frozenset(
    {"can_cast", "common_type", "iscomplexobj", "isrealobj", "ndim", "result_type", "shape", "size"}
    | {"empty_like", "full_like", "ones_like", "zeros_like"}
)
_READ_ONLY_VIEWS = frozenset(
    {"broadcast_arrays", "broadcast_to", "diag", "diagonal", "sliding_window_view"}
)
# Before NumPy 2.4, what is written in C has no signature to ask.
_C_PARAMETERS = {
    "byteswap": ("self", "inplace"),
    "concatenate": ("arrays", "axis", "out"),
    "copyto": ("dst",),
    "dot": ("a", "b", "out"),
    "putmask": ("a",),
}
_SEQUENCES = (list, tuple, deque)
_NO_ARRAY = np.empty(0)
_NUMBERS = (bool, int, float, complex)
_INERT = frozenset([*_NUMBERS, str, slice, range, type(None), np.ndarray, np.memmap, StoreArray])


def call_function(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Do the work of `__array_function__`."""
    if function in (np.shares_memory, np.may_share_memory):
        return _shares_memory(function, *args, **kwargs)
    if not any(map(_holds_tensor, (*args, *kwargs.values()))):
        # It came as `like=`, or in a container of the user's, for which NumPy would call us again.
        return _NO_ARRAY.__array_function__(function, (np.ndarray,), tuple(args), dict(kwargs))
    return _call(function, args, kwargs, is_method=False)


def call_method(method: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a method of `np.ndarray`, or the like of one, for the tensor that is `args[0]`."""
    return _call(method, args, kwargs, is_method=True)


def stand_in(tensor: TensorBase) -> Array:
    """Return an array with the shape and dtype of `tensor`, which takes no memory."""
    return np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)


def lends_freely(tensor: TensorBase) -> bool:
    """Return whether `numpy()` is a view that costs nothing, as it is not in a writable store."""
    buffer = tensor._view.buffer
    is_tracked = buffer.tracks_writes and not buffer.why_read_only()
    return is_array_view(tensor._view) and not is_tracked


def is_inert(item: Any) -> bool:
    """Return whether NumPy runs no code of the user's for this argument, as for a callback."""
    if type(item) in _INERT or isinstance(item, TensorBase | np.generic | np.dtype):
        return True
    if isinstance(item, type):
        return item in _NUMBERS or issubclass(item, np.generic)
    return isinstance(item, _SEQUENCES) and all(map(is_inert, item))


def values_for(tensor: TensorBase, *, inert: bool) -> Array:
    """Return the values to read. Only beside `inert` arguments may they be a writer's own mapping.

    Other code could ignore the read-only flag, so it gets what `np.asarray` gives, which is slower.
    """
    if inert or not is_array_view(tensor._view):
        return tensor._values()
    return np.asarray(as_users_array(tensor._view, (), None, None))


def _call(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_method: bool
) -> Any:
    name, parameters = function.__name__, _parameters(function, is_method)
    given = dict(zip(parameters, args, strict=False), **kwargs)
    first = args[0] if args else given.get(parameters[0]) if parameters else None
    if args and isinstance(first, TensorBase) and not is_array_view(first._view):
        if name in _TRANSPOSES and not first._keys:
            return _transposed(first, function, args[1:], kwargs)
        if name in _READS_NO_VALUES:
            args = (stand_in(first), *args[1:])

    changed = [given.get("out"), first if _writes_first(name, is_method, given) else None]
    written = {id(item): item for item in changed if isinstance(item, TensorBase)}
    for tensor in written.values():  # or the first would be unsealed though the second refuses
        tensor._view.buffer.check_writable()
    with ExitStack() as stack:
        arrays = {key: (t, stack.enter_context(t._editing())) for key, t in written.items()}
        target = next(iter(written.values()), None)
        inert = all(map(is_inert, (*args, *kwargs.values())))

        def array_of(item: TensorBase) -> Array:
            if id(item) not in arrays:
                array = _to_read(item, inert)
                arrays[id(item)] = item, array if target is None else target._operand(array)
            return arrays[id(item)][1]

        unwrap = functools.partial(_replace_tensors, array_of)
        if target is not None:
            args = [_beside(target, value) for value in args]
            kwargs = {key: _beside(target, value) for key, value in kwargs.items()}
        result = function(*map(unwrap, args), **{k: unwrap(v) for k, v in kwargs.items()})
    if written:
        return next((tensor for tensor, array in arrays.values() if array is result), result)
    if name in _MAYBE_VIEWS and isinstance(first, TensorBase) and not is_array_view(first._view):
        result.flags.writeable = False
    is_writable = name not in _READ_ONLY_VIEWS or bool(given.get("writeable"))
    return _with_views(result, list(arrays.values()), is_method, is_writable)


def _beside(target: TensorBase, value: Any) -> Any:
    """Return an argument that is safe to read while `target` is written. Tensors come later."""
    if isinstance(value, list | tuple) and _holds_tensor(value):
        parts = [_beside(target, part) for part in value]
        return tuple(parts) if isinstance(value, tuple) else parts
    return value if isinstance(value, TensorBase) else target._operand(value)


@functools.cache
def _parameters(function: Function, is_method: bool) -> tuple[str, ...]:
    """Return the names of the parameters that can be passed by position."""
    if function.__name__ in _C_PARAMETERS:
        return _C_PARAMETERS[function.__name__]
    try:
        signature = inspect.signature(getattr(np, function.__name__) if is_method else function)
    except (AttributeError, TypeError, ValueError):
        return ()
    found = signature.parameters.values()
    names = tuple(p.name for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD)
    # A method has `out` in the same place as its function, but may call the others otherwise.
    return tuple(n if n == "out" else f"_{n}" for n in names) if is_method else names


def _writes_first(name: str, is_method: bool, given: Mapping[str, Any]) -> bool:
    if name == "nan_to_num":
        return not given.get("copy", True)
    if name == "byteswap":
        return bool(given.get("inplace"))
    return "ndarray." * is_method + name in _WRITES_FIRST or bool(given.get("overwrite_input"))


def _to_read(tensor: TensorBase, inert: bool) -> Array:
    """Return the values to read. A copy is read-only, and keeps the order of the axes in memory.

    NumPy then takes a view of it wherever it would of a plain tensor, and never a writable copy.
    """
    view = tensor._view
    if is_array_view(view):
        return values_for(tensor, inert=inert)
    steps = tag_strides(view.desc.shape, Tag(axis_order(view.desc), ()))
    probe = as_strided(_NO_ARRAY, view.desc.shape, steps)  # basic indices read nothing of it
    for key in tensor._keys:
        probe = probe[key]
    order = sorted(range(probe.ndim), key=lambda axis: -abs(probe.strides[axis]))
    if tensor._keys:
        array = np.asarray(tensor._values().transpose(order), order="C")
        array.flags.writeable = False
    else:
        array = _transposed(tensor, np.transpose, (order,), {})._values()
    return array.transpose([order.index(axis) for axis in range(probe.ndim)])


def _replace_tensors(array_of: Callable[[TensorBase], Array], item: Any) -> Any:
    # Not a closure: one that calls itself is a cycle, which would keep the file's bytes pinned.
    if isinstance(item, TensorBase):
        return array_of(item)
    if not _holds_tensor(item):
        return item
    parts = [_replace_tensors(array_of, part) for part in item]
    return tuple(parts) if isinstance(item, tuple) else parts


def _holds_tensor(item: Any) -> bool:
    if isinstance(item, _SEQUENCES):
        return any(map(_holds_tensor, item))
    return isinstance(item, TensorBase)


def _with_views(
    result: Any, sources: list[tuple[TensorBase, Array]], is_method: bool, is_writable: bool
) -> Any:
    """Return `result` with each view of one of the `sources` made as writable as NumPy has it.

    A function gives real arrays where it can: libraries call `np.ravel` just to get one.
    """
    if type(result) in (list, tuple) and result and isinstance(result[0], np.ndarray):
        return type(result)(_with_views(item, sources, is_method, is_writable) for item in result)
    if type(result) is not np.ndarray:
        return result
    # Not `flags.writeable`, which warns when it is asked of what `broadcast_arrays` returns.
    if not result.__array_interface__["data"][1]:
        return result
    if not result.size:
        return result.copy()
    low, high = byte_bounds(result)
    # Tensors may overlap, and NumPy's view of one has the same base as the array it was given.
    for tensor, array in sorted(sources, key=lambda pair: pair[1].base is not result.base):
        start, stop = byte_bounds(array)
        if not (is_array_view(tensor._view) and start <= low < high <= stop):
            continue
        buffer, offset = tensor._view.buffer, tensor._view.offset + low - start
        if (is_writable or result is array) and (desc := _desc_of(result)):
            view = tensor if result is array else tensor._over(View(desc, buffer, offset), ())
            return view.numpy() if not is_method and lends_freely(view) else view
        # Where `np.asarray` has it, so that a write that ignores the flag harms no checksum.
        data = buffer.lend_implicitly(offset, offset + high - low)
        safe = np.ndarray(result.shape, result.dtype, data, address(result) - low, result.strides)
        safe.flags.writeable = False
        return safe.view(StoreArray) if buffer.tracks_writes else safe
    is_of_a_copy = not all(is_array_view(tensor._view) for tensor, _ in sources)
    return result.view(ReadOnlyStandIn) if is_of_a_copy else result


def _desc_of(array: Array) -> Desc | None:
    if not array.itemsize or not has_element_strides(array):
        return None
    strides = tuple([stride // array.itemsize for stride in array.strides])
    try:
        return strided(array.shape, as_dtype(array.dtype), strides)
    except (LayoutError, UnsupportedError):  # too many axes, or a dtype such as a string
        return None


def _transposed(
    tensor: TensorBase, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TensorBase:
    """Reorder the axes of a tensor that is blocked or on a GPU, which needs only a new `Desc`."""
    desc = tensor.desc
    # Each axis is as long as its number, so the shape tells where each has gone.
    order = function(np.broadcast_to(False, tuple(range(len(desc.shape)))), *args, **kwargs).shape
    shape, strides = (
        tuple([sizes[axis] for axis in order]) for sizes in (desc.shape, desc.strides)
    )
    blocks = tuple((order.index(axis), size) for axis, size in desc.blocks)
    return tensor._over(tensor._view._replace(desc=strided(shape, desc.dtype, strides, blocks)), ())


def _shares_memory(function: Function, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Answer for the tensors' own memory, where NumPy would see only copies of some."""
    hidden = [t for t in (a, b) if isinstance(t, TensorBase) and not is_array_view(t._view)]

    if hidden and function is np.may_share_memory:
        # A library asks this of `np.asarray(x)` and `x`, to learn whether it must copy to write.
        read_only = [t for t in (a, b) if isinstance(t, np.ndarray) and not t.flags.writeable]
        if read_only and read_only[0].shape == hidden[0].shape:
            return True
    shares = bool(function(_memory(a), _memory(b), *args, **kwargs))
    if shares and hidden and function is np.shares_memory:
        raise LayoutError(
            f"NumPy cannot tell which elements of {hidden[0].desc} are shared, since it is blocked "
            "or on a GPU; np.may_share_memory compares the bounds"
        )
    return shares


def _memory(item: Any) -> Any:
    """Return `item` at the address that mmstore has it at. A writable store maps its file twice."""
    if not isinstance(item, TensorBase):
        return unguarded(item) if isinstance(item, np.ndarray) else item
    view = item._view
    return item._values() if is_array_view(view) else bytes_at(view.address, view.desc.nbytes)
