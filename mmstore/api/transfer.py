"""`transfer`: copying between any two of tensors, networks and files."""

from typing import Any, overload

from mmstore.api.load import AnyDesc, Key, T, Untyped, load
from mmstore.api.location import ZarrLocation, locate, reading
from mmstore.api.save import check_apart, save, write
from mmstore.errors import UnsupportedError
from mmstore.interop.detect import is_jax
from mmstore.layout.desc import Desc
from mmstore.state.flatten import flatten
from mmstore.state.restore import fill
from mmstore.tensor.arrays import is_array
from mmstore.tensor.tensor import Tensor


@overload
def transfer(source: Any, target: Untyped) -> Untyped: ...
@overload
def transfer(source: Any, target: Desc) -> Tensor: ...
@overload
def transfer(source: Any, target: list[AnyDesc]) -> list[Tensor]: ...
@overload
def transfer(source: Any, target: tuple[AnyDesc, ...]) -> tuple[Tensor, ...]: ...
@overload
def transfer(source: Any, target: dict[Key, AnyDesc]) -> dict[Key, Tensor]: ...
@overload
def transfer(source: Any, target: T) -> T: ...


def transfer(source: Any, target: Any) -> Any:
    """Copy between any two arrays, networks or files, whose layouts and dtypes may differ.

    Writing to a file is `save`, and reading from one is `load(into=)`. From file to file it
    converts to the format of the target's suffix, and leaves snapshots behind. Between two tensors
    a cast rounds and saturates, as in `repack`. Any other cast may only round a float.

    Args:
        source: An array, a network, or any file that `load` reads.
        target: An array, a network, or any file that `save` writes. A `Store` has its tensors
            replaced in one commit.

    Returns:
        `target`, or for what cannot be filled in place, its replacement, as from `load(into=)`.

    Raises:
        MismatchError: Names or shapes differ, or a cast would change a value that it may not.
        UnsupportedError: Both are the same file, or a value cannot be saved.
        CorruptError: `source` is cut short, or fails a checksum.

    >>> import mmstore as mm, numpy as np
    >>> mm.transfer({"weight": np.arange(3.0)}, "net.mms")
    'net.mms'
    >>> mm.transfer("net.mms", "net.safetensors")
    'net.safetensors'
    >>> mm.transfer("net.safetensors", {"weight": np.zeros(3)})
    {'weight': array([0., 1., 2.])}
    """
    if target is None:
        raise UnsupportedError("transfer needs a target; `load` returns new objects")
    result = target
    origin: Any = locate(source)  # which `load` takes from mmstore alone
    destination = locate(target)
    if origin and destination and not isinstance(destination, ZarrLocation):
        check_apart(origin, destination)
        with reading(origin) as contents:
            write(contents, destination)
    elif destination:
        save(source, target)
    elif origin:
        result = load(origin, into=target)
    else:
        are_tensors = all(is_array(side) or is_jax(side) for side in (source, target))
        result = fill(flatten(source), target, saturate=are_tensors)
    return result
