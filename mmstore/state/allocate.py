"""`Contents` to new arrays that own their memory."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from mmstore.buffers.base import CPU, Buffer, View, lent_buffer, shaped
from mmstore.buffers.mapped import FileBuffer, realign
from mmstore.contents.aliasing import Packing, Storage
from mmstore.contents.select import only
from mmstore.contents.table import Contents
from mmstore.copy.casts import check_chosen
from mmstore.copy.decode import decode_into
from mmstore.copy.read import fetch
from mmstore.copy.run import converted, copy_with_gpu, involves_gpu
from mmstore.errors import DeviceError, UnsupportedError
from mmstore.interop.jax import jax_device, narrowing, to_jax
from mmstore.interop.torch import as_torch, torch_dtype, torch_obstacle
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DType, native_order
from mmstore.layout.geometry import packed
from mmstore.optional import import_torch
from mmstore.state.grouped import fetch_reshaped, own_shapes, regrouped
from mmstore.system.mmap import HUGE_PAGE, prefer_huge_pages

_MKLDNN_DTYPES = tuple(f"torch.{n}" for n in ("float32", "bfloat16", "float16", "int8", "uint8"))
_BARE_KINDS = (None, "numpy", "torch")
Framework: TypeAlias = Literal["numpy", "torch", "jax"]
FRAMEWORKS: tuple[Framework, ...] = get_args(Framework)
TORCH_KINDS = ("torch", "parameter", "frozen", "mkldnn")


class _Made(NamedTuple):
    """Memory for a storage, and the array that owns it if one is all that it needs."""

    storage: Storage
    device: str
    target: View
    owner: Any
    is_filled: bool  # by `fetch`, or by being the file's own mapping


class Arrays:
    """New arrays for the tensors of `contents`. Fetch with `outs`, then call `finish`.

    With `share`, a copy-on-write mapping is not copied, unless it is misaligned for torch.
    `devices` has the names that do not go to the CPU.
    """

    def __init__(
        self,
        contents: Contents,
        framework: str | None = None,
        *,
        share: bool = False,
        devices: Mapping[str, str] | None = None,
    ) -> None:
        table, devices = contents.table, devices or {}
        names, located, sizes = table.names, table.buffers.starts, table.buffers.sizes
        chosen = {kind: _kind(kind, framework) for kind in set(table.kinds)}
        kinds = [chosen[kind] for kind in table.kinds]
        self._kinds = dict(zip(names, kinds, strict=True))
        columns = zip(table.descs, table.casts, strict=True)
        dtypes = [desc.dtype if cast is None else cast for desc, cast in columns]
        firsts = dict(zip(zip(dtypes[::-1], kinds[::-1], strict=True), names[::-1], strict=True))
        for (dtype, kind), name in firsts.items():
            try:
                _check_dtype(native_order(dtype), kind)
            except UnsupportedError as error:
                raise UnsupportedError(f"{contents.name}: tensor {name!r}: {error}") from None
        unpacked = {
            name: Desc(desc.shape, native_order(dtype))
            for name, desc, dtype, kind in zip(names, table.descs, dtypes, kinds, strict=True)
            if desc.blocks or (name in devices and kind == "jax")
        }
        is_on_heap = table.buffers.file is None and any([located[k] for k in table.numbers])  # noqa: C419
        from_file = not is_on_heap and all(
            type(buffer) is not Buffer and buffer.device == CPU
            for buffer in table.unlocated().values()
        )
        # What is not read straight into a new torch tensor or a row-major NumPy array.
        others = {
            name
            for name, desc, kind in zip(names, table.descs, kinds, strict=True)
            if share
            or name in devices
            or kind == "jax"
            or (desc.layout and kind not in TORCH_KINDS)
        }
        packing = Packing(table, unpacked, from_file=from_file, avoid=others)
        rows = [row for number, row in enumerate(packing.firsts) if number not in packing.odd]
        arrays, addresses = _new([table.descs[row] for row in rows], [kinds[row] for row in rows])
        self.outs = dict(zip([table.numbers[row] for row in rows], addresses, strict=True))
        self._arrays = dict(zip([names[row] for row in rows], arrays, strict=True))
        self._made: list[_Made] = []
        for storage in packing.odd.values():
            _, buffer, offset = storage.source
            verbatim = storage.is_verbatim()
            if share and verbatim and isinstance(buffer, FileBuffer) and buffer.local.mode == "c":
                for name, desc, at in storage.members:
                    if self._kinds[name] in TORCH_KINDS:
                        realign(View(desc, buffer, offset + at), is_fresh=True)
                mapped = View(storage.desc, Buffer(buffer.lend(offset, offset + storage.nbytes)))
                self._made.append(_Made(storage, CPU, mapped, None, True))
                continue
            name = storage.members[0].name
            target, owner = self._allocate(storage, device := devices.get(name, CPU))
            number = table.numbers[table.rows[name]]
            whole = buffer is table.buffers[number] and storage.nbytes == sizes[number]
            direct = whole and verbatim and not involves_gpu(storage.source, target)
            if direct := direct and number not in self.outs:
                self.outs[number] = target.buffer.address
            self._made.append(_Made(storage, device, target, owner, direct))

    def gpu_copies(self) -> list[tuple[View, View]]:
        """Return the copies that have a GPU at either end."""
        made = [made for made in self._made if involves_gpu(made.storage.source, made.target)]
        return [_gpu().ends(storage, target) for storage, _, target, *_ in made]

    def finish(self, *, has_gpu_copies: bool = False) -> dict[str, Any]:
        """Convert what could not be read straight into place, and return the arrays by name."""
        copy_with_gpu([] if has_gpu_copies else self.gpu_copies())
        kinds = self._kinds
        arrays = {
            name: array if kinds[name] in _BARE_KINDS else _dress(array, kinds[name])
            for name, array in self._arrays.items()
        }
        for storage, device, target, owner, filled in self._made:
            if not (filled or involves_gpu(storage.source, target)):
                decode_into(storage.source, target)
            made: dict[object, Any] = {}  # names for one and the same view get one object
            for name, desc, offset in storage.members:
                kind = self._kinds[name]
                if (key := (desc, offset, kind)) not in made:
                    part = View(desc, target.buffer, offset)
                    made[key] = _dress(_wrap(part, device, kind) if owner is None else owner, kind)
                arrays[name] = made[key]
        return arrays

    def _allocate(self, storage: Storage, device: str) -> tuple[View, Any]:
        desc = storage.desc
        if device != CPU:
            frameworks = {_framework(self._kinds[member.name]) for member in storage.members}
            placed: tuple[View, Any] = _gpu().allocate_for(storage, device, frameworks)
            return placed
        forms = {(d, at, self._kinds[name] in TORCH_KINDS) for name, d, at in storage.members}
        is_jax = any(self._kinds[member.name] == "jax" for member in storage.members)
        is_numpy = forms == {(desc, 0, False)} and desc.layout is None and not is_jax
        if not storage.lead and (is_numpy or forms == {(desc, 0, True)}):
            (array,), (at,) = _new([desc], [None if is_numpy else "torch"])
            return View(desc, lent_buffer(at, desc.nbytes, array)), array
        return View(desc, Buffer(np.empty(storage.nbytes, np.uint8)), storage.lead), None


def _new(descs: Sequence[Desc], kinds: Sequence[str | None]) -> tuple[list[Any], list[int]]:
    """Return an empty torch tensor or NumPy array for each of `descs`, and its address."""
    dtypes = {d.dtype for d, kind in zip(descs, kinds, strict=True) if kind in TORCH_KINDS}
    theirs = {dtype: torch_dtype(dtype) for dtype in dtypes}
    empty: Any = dtypes and import_torch().empty_strided
    arrays, addresses = [], []
    for desc, kind in zip(descs, kinds, strict=True):
        if kind in TORCH_KINDS:
            array = empty(desc.shape, desc.strides, dtype=theirs[desc.dtype], device=CPU)
            at = array.data_ptr()
            if desc.nbytes >= HUGE_PAGE:
                prefer_huge_pages(at, desc.nbytes)  # as NumPy does for its own
        else:
            array = np.empty(desc.shape, desc.dtype)
            at = array.__array_interface__["data"][0]
        arrays.append(array)
        addresses.append(at)
    return arrays, addresses


def build_arrays(
    contents: Contents,
    framework: str | None,
    *,
    share: bool,
    verify: bool,
    device: str | None = None,
) -> dict[str, Any]:
    """Return a new array on `device` for each tensor of `contents`. Tied tensors stay tied."""
    contents = regrouped(contents, own_shapes(contents.table))
    fetch_reshaped(contents, verify=verify)
    if device not in (None, CPU):
        with releasing():
            return _build_on_gpu(contents, framework, verify, device)
    if device == CPU and "jax" in {_kind(kind, framework) for kind in contents.table.kinds}:
        jax_device(CPU)  # raises, where `to_jax` would take JAX's default device
    arrays = Arrays(contents, framework, share=share)
    fetch(contents, arrays.outs, verify=verify)
    check_chosen(contents)
    return arrays.finish()


@contextmanager
def releasing() -> Iterator[None]:
    """Keep the traceback of a `DeviceError` from holding on to what the block's calls have made.

    A notebook keeps the last traceback, and with it the memory that has just run out.
    """
    try:
        yield
    except DeviceError as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def _build_on_gpu(
    contents: Contents, framework: str | None, verify: bool, device: Any
) -> dict[str, Any]:
    arrays = Arrays(contents, framework, devices=dict.fromkeys(contents.items, device))
    pairs = arrays.gpu_copies()
    fetched = {contents.table.buffers[number] for number in arrays.outs}
    spared = _gpu().checked_on_the_way(pairs) - fetched if verify else set()
    if not spared or contents.receive:
        fetch(contents, arrays.outs, verify=verify)
        check_chosen(contents)
        return arrays.finish()
    others = {name for name, item in contents.items.items() if item.view.buffer not in spared}
    fetch(only(contents, others), arrays.outs)
    _gpu().upload_verified(contents, pairs)
    check_chosen(contents)  # only now, or damage would pass for an overflow
    return arrays.finish(has_gpu_copies=True)


def _gpu() -> Any:
    from mmstore.state import allocate_cuda

    return allocate_cuda


def _kind(saved: str | None, framework: str | None) -> str | None:
    if framework == "torch":
        return saved if saved in TORCH_KINDS else "torch"
    return saved if framework is None else framework


def _framework(kind: str | None) -> str:
    return "torch" if kind in TORCH_KINDS else "jax" if kind == "jax" else "numpy"


def _check_dtype(dtype: DType, kind: str | None) -> None:
    if kind in TORCH_KINDS:
        torch_dtype(dtype)
    elif kind == "jax" and (cause := narrowing(dtype)):
        raise UnsupportedError(cause)


def _wrap(view: View, device: str, kind: str | None) -> Any:
    if device != CPU:
        return _gpu().wrap(view, device, _framework(kind))
    if kind not in TORCH_KINDS:
        array = shaped(view.desc, view.bytes())
        return to_jax(array) if kind == "jax" else array
    if torch_obstacle(view.desc, view.address):
        view = converted(view, packed(view.desc))
    return as_torch(view.desc, view.bytes())


def _dress(array: Any, kind: str | None) -> Any:
    if kind == "mkldnn" and array.is_cpu and str(array.dtype) in _MKLDNN_DTYPES:
        return array.to_mkldnn()
    if kind not in ("parameter", "frozen"):
        return array
    learns = kind == "parameter" and (array.is_floating_point() or array.is_complex())
    return import_torch().nn.Parameter(array, requires_grad=learns)
