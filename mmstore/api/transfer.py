"""`transfer`: copying between any two of tensors, networks and files."""

from typing import Any, TypeVar

from mmstore.api.load import load
from mmstore.api.location import ZarrLocation, locate, reading
from mmstore.api.save import check_apart, save, write
from mmstore.errors import UnsupportedError
from mmstore.interop.detect import is_jax
from mmstore.state.flatten import flatten
from mmstore.state.restore import fill
from mmstore.tensor.arrays import is_array

T = TypeVar("T")


def transfer(source: Any, target: T) -> T:
    """Copy `source` into `target`, and return `target`.

    Either may be a tensor, an array, a network, a path, a `Store` or a binary stream. Layouts
    and dtypes may differ. Writing to a file is `save`, and reading from one is `load(into=)`.
    Between two tensors a cast rounds and saturates, as in `repack`. Any other is as for `load`.
    """
    if target is None:
        raise UnsupportedError("transfer needs a target; `load` returns new objects")
    result: Any = target
    origin, destination = locate(source), locate(target)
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
    return result  # type: ignore[no-any-return]
