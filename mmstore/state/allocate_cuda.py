"""New arrays on a GPU, each in memory from its own framework."""

from collections.abc import Iterable
from typing import Any

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.devices import allocate
from mmstore.contents.aliasing import Storage
from mmstore.contents.select import only
from mmstore.contents.table import Contents
from mmstore.copy.cuda import is_checked_on_the_way, upload
from mmstore.copy.read import fetch
from mmstore.copy.run import converted, on_host
from mmstore.cuda.driver import check_cupy
from mmstore.errors import StaleError
from mmstore.interop import cuda
from mmstore.interop.jax import jax_device, to_jax
from mmstore.interop.torch import torch_obstacle, view_of_torch
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import packed


def allocate_for(storage: Storage, device: str, frameworks: set[str]) -> tuple[View, Any]:
    """Return where `storage` goes, and the array that owns it if one is all that it needs.

    `frameworks` are those of its tensors. NumPy's are CuPy's here.
    """
    desc = storage.desc
    if "numpy" in frameworks:
        check_cupy("an array on a GPU that is neither torch's nor JAX's (see `framework`)")
    is_one = not storage.lead and {member[1:] for member in storage.members} == {(desc, 0)}
    if is_one and frameworks == {"torch"}:
        new = cuda.new_torch(desc, device)
        return view_of_torch(new), new
    if is_one and frameworks == {"jax"} and cuda.is_worth_sharing(desc):
        view = View(desc, cuda.JaxBuffer(desc, jax_device(device)))
        return view, cuda.jax_array(view)
    flat = Desc(storage.nbytes, "uint8")
    if frameworks == {"jax"}:  # JAX will move it
        return allocate(flat)._replace(desc=desc, offset=storage.lead), None
    if "torch" in frameworks:
        return View(desc, view_of_torch(cuda.new_torch(flat, device)).buffer, storage.lead), None
    return View(desc, allocate(flat, device).buffer, storage.lead), None


def wrap(view: View, device: str, framework: str) -> Any:
    """Return an array of `framework` for part of what `allocate_for` gave."""
    if framework == "jax":
        return to_jax(converted(view, Desc(view.desc.shape, view.desc.dtype)).array(), device)
    # A card faults on an element that is not aligned to its whole size, even a complex one.
    is_aligned, desc = not view.address % view.desc.dtype.itemsize, packed(view.desc)
    if framework == "numpy":
        return cuda.as_cupy(view if is_aligned else converted(view, desc, device))
    if is_aligned and not torch_obstacle(view.desc, view.address):
        return cuda.as_torch(view)
    held = on_host(view.flat())._replace(desc=view.desc)  # torch's copies cannot read it
    return cuda.sent_to_torch(held, desc, device)


def ends(storage: Storage, target: View) -> tuple[View, View]:
    """Return the source and the target of the copy that brings `storage` to `target`."""
    if storage.is_verbatim():
        return storage.source.flat(), target.flat()
    return storage.source, target


def checked_on_the_way(pairs: Iterable[tuple[View, View]]) -> set[Buffer]:
    """Return the buffers that `upload_verified` will check in full."""
    return {source.buffer for source, target in pairs if is_checked_on_the_way(source, target.desc)}


def upload_verified(contents: Contents, pairs: list[tuple[View, View]]) -> None:
    """Copy to GPUs, and raise as `fetch` does if what is `checked_on_the_way` is damaged."""
    if damaged := upload(pairs, verify=True):
        fetch(only(contents, {n for n, i in contents.items.items() if i.view.buffer in damaged}))
        raise StaleError(f"{contents.name} changed while it was being read; load it again")
