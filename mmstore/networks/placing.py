"""New arrays on a GPU, each in memory from its own framework."""

from collections.abc import Iterable
from typing import Any

from mmstore.errors import DeviceError
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import packed
from mmstore.memory.contents import Contents
from mmstore.memory.copying import converted
from mmstore.memory.gpu import arrays
from mmstore.memory.gpu.buffers import gpu_index
from mmstore.memory.gpu.drivers import Scope, check_cupy
from mmstore.memory.gpu.parts import flat_bytes
from mmstore.memory.gpu.uploading import is_checked_on_the_way, upload
from mmstore.memory.reading import StaleError, fetch
from mmstore.memory.ties import Bundle
from mmstore.memory.torch_exchange import import_torch, torch_dtype, torch_obstacle, view_of_torch
from mmstore.memory.view import Memory, View, allocate
from mmstore.networks import jax
from mmstore.networks.selecting import only


def allocate_for(bundle: Bundle, device: str, frameworks: set[str]) -> tuple[View, Any]:
    """Return where `bundle` goes, and the array that owns it if one is all that it needs.

    `frameworks` are those of its tensors. NumPy's are CuPy's here.
    """
    desc = bundle.desc
    if "numpy" in frameworks:
        check_cupy("an array on a GPU that is neither torch's nor JAX's (see `framework`)")
    if "torch" in frameworks and not import_torch().cuda.is_available():
        raise DeviceError(
            f"this build of torch cannot use {device}; install one for CUDA, or load CuPy arrays "
            "with framework='numpy'"
        )
    is_one = not bundle.lead and {member[1:] for member in bundle.members} == {(desc, 0)}
    if is_one and frameworks == {"torch"}:
        with Scope(gpu_index(device)):
            dtype = torch_dtype(desc.dtype)
            new = import_torch().empty_strided(desc.shape, desc.strides, dtype=dtype, device=device)
        return view_of_torch(new), new
    if is_one and frameworks == {"jax"} and arrays.is_worth_sharing(desc):
        view = View(desc, arrays.JaxMemory(desc, jax.jax_device(device)))
        return view, arrays.jax_array(view)
    if frameworks == {"jax"}:  # JAX will move it
        return allocate(Desc(bundle.nbytes, "uint8"))._replace(desc=desc, offset=bundle.lead), None
    return View(desc, allocate(Desc(bundle.nbytes, "uint8"), device).memory, bundle.lead), None


def wrap(view: View, device: str, framework: str) -> Any:
    """Return an array of `framework` for part of what `allocate_for` gave."""
    if framework == "jax":
        return jax.to_jax(converted(view, Desc(view.desc.shape, view.desc.dtype)).array(), device)
    if framework == "numpy":
        return arrays.as_cupy(view)
    if torch_obstacle(view.desc, view.address):
        view = converted(view, packed(view.desc), device)
    return arrays.as_torch(view)


def ends(bundle: Bundle, target: View) -> tuple[View, View]:
    """Return the source and the target of the copy that brings `bundle` to `target`."""
    if bundle.is_verbatim():
        return flat_bytes(bundle.source), flat_bytes(target)
    return bundle.source, target


def checked_on_the_way(pairs: Iterable[tuple[View, View]]) -> set[Memory]:
    """Return the memories that `upload_verified` will check in full."""
    return {source.memory for source, target in pairs if is_checked_on_the_way(source, target.desc)}


def upload_verified(contents: Contents, pairs: list[tuple[View, View]]) -> None:
    """Copy to GPUs, and raise as `fetch` does if what is `checked_on_the_way` is damaged."""
    if damaged := upload(pairs, verify=True):
        fetch(only(contents, {n for n, i in contents.items.items() if i.view.memory in damaged}))
        raise StaleError(f"{contents.name} changed while it was being read; load it again")
