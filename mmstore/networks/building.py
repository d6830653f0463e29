"""`Contents` to new arrays that own their memory."""

from typing import Any

import numpy as np

from mmstore.errors import UnsupportedError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, DType
from mmstore.layout.geometry import packed
from mmstore.memory.advice import prefer_large_pages
from mmstore.memory.contents import Contents
from mmstore.memory.copying import converted, copy
from mmstore.memory.images import ImageMemory
from mmstore.memory.reading import fetch
from mmstore.memory.ties import Bundle, bundles
from mmstore.memory.torch_exchange import (
    as_torch,
    import_torch,
    torch_dtype,
    torch_obstacle,
    view_of_torch,
)
from mmstore.memory.view import Memory, View, address, shaped
from mmstore.native.packing import stored_dtype
from mmstore.networks import jax

_MKLDNN_DTYPES = tuple(f"torch.{n}" for n in ("float32", "bfloat16", "float16", "int8", "uint8"))
FRAMEWORKS = ("numpy", "torch", "jax")
TORCH_KINDS = ("torch", "parameter", "frozen", "mkldnn")


class Arrays:
    """New arrays for the tensors of `contents`. Fetch with `outs`, then call `finish`.

    `floats` casts real floating tensors. With `share`, a copy-on-write mapping is not copied.
    """

    def __init__(
        self,
        contents: Contents,
        framework: str | None = None,
        floats: DType | None = None,
        *,
        share: bool = False,
    ) -> None:
        items = contents.items
        self._kinds = {name: _kind(item.kind, framework) for name, item in items.items()}
        views = {name: item.view for name, item in items.items()}
        dtypes = {name: stored_dtype(item, floats) for name, item in items.items()}
        unpacked = {n: Desc(v.desc.shape, dtypes[n]) for n, v in views.items() if v.desc.blocks}
        for name, kind in self._kinds.items():
            try:
                _check_dtype(dtypes[name], kind)
            except UnsupportedError as error:
                raise UnsupportedError(f"{contents.name}: tensor {name!r}: {error}") from None
        fetched = {view.memory for view in views.values()}
        from_file = not any(type(memory) is Memory for memory in fetched)
        self.outs: dict[Memory, Array] = {}
        self._made: list[tuple[Bundle, Array, Any, bool]] = []
        for bundle in bundles(views, dtypes, unpacked, from_file=from_file):
            _, memory, offset = bundle.source
            verbatim = bundle.is_verbatim()
            if share and verbatim and isinstance(memory, ImageMemory) and memory.image.mode == "c":
                self._made.append((bundle, memory.lend(offset, offset + bundle.nbytes), None, True))
                continue
            data, owner = self._allocate(bundle)
            whole = verbatim and bundle.nbytes == memory.nbytes
            if direct := whole and memory in fetched and memory not in self.outs:
                self.outs[memory] = data
            self._made.append((bundle, data, owner, direct))

    def finish(self) -> dict[str, Any]:
        """Convert what could not be read straight into place, and return the arrays by name."""
        arrays = {}
        for bundle, data, owner, filled in self._made:
            if not filled:
                copy(bundle.source, View(bundle.desc, Memory(data), bundle.lead))
            made: dict[object, Any] = {}  # names for one and the same view get one object
            for name, desc, offset in bundle.members:
                kind = self._kinds[name]
                if (key := (desc, offset, kind)) not in made:
                    part = data[offset : offset + desc.nbytes]
                    made[key] = _dress(_wrap(desc, part, kind) if owner is None else owner, kind)
                arrays[name] = made[key]
        return arrays

    def _allocate(self, bundle: Bundle) -> tuple[Array, Any]:
        """Return bytes for `bundle`, and the array that owns them if one is all that it needs."""
        desc = bundle.desc
        forms = {(d, at, self._kinds[name] in TORCH_KINDS) for name, d, at in bundle.members}
        if not bundle.lead and forms == {(desc, 0, True)}:
            dtype = torch_dtype(desc.dtype)
            tensor = import_torch().empty_strided(
                desc.shape, desc.strides, dtype=dtype, device="cpu"
            )
            prefer_large_pages(tensor.data_ptr(), desc.nbytes)  # as NumPy does for its own
            return view_of_torch(tensor).bytes(), tensor
        if not bundle.lead and forms == {(desc, 0, False)} and desc.layout is None:
            array = np.empty(desc.shape, desc.dtype)
            return array.reshape(-1).view(np.uint8), array
        return np.empty(bundle.nbytes, np.uint8), None


def build_arrays(
    contents: Contents, framework: str | None, floats: DType | None, *, share: bool, verify: bool
) -> dict[str, Any]:
    """Return a new array for each tensor of `contents`. Tied tensors stay tied."""
    arrays = Arrays(contents, framework, floats, share=share)
    fetch(contents, arrays.outs, verify=verify)
    return arrays.finish()


def _kind(saved: str | None, framework: str | None) -> str | None:
    if framework == "torch":
        return saved if saved in TORCH_KINDS else "torch"
    return saved if framework is None else framework


def _check_dtype(dtype: DType, kind: str | None) -> None:
    if kind in TORCH_KINDS:
        torch_dtype(dtype)
    elif kind == "jax" and (cause := jax.narrowing(dtype)):
        raise UnsupportedError(cause)


def _wrap(desc: Desc, data: Array, kind: str | None) -> Any:
    if kind not in TORCH_KINDS:
        return shaped(desc, data)
    if torch_obstacle(desc, address(data)):
        view = converted(View(desc, Memory(data)), packed(desc))
        desc, data = view.desc, view.bytes()
    return as_torch(desc, data)


def _dress(array: Any, kind: str | None) -> Any:
    if kind == "jax":
        return jax.to_jax(array)
    if kind == "mkldnn" and str(array.dtype) in _MKLDNN_DTYPES:
        return array.to_mkldnn()
    if kind not in ("parameter", "frozen"):
        return array
    learns = kind == "parameter" and (array.is_floating_point() or array.is_complex())
    return import_torch().nn.Parameter(array, requires_grad=learns)
