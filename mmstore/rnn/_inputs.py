"""Taking a caller's arrays, and checking them against the shapes that a `Spec` implies."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from mmstore.errors import DeviceError, MismatchError, UnsupportedError, an
from mmstore.layout.dtypes import Array, DType, native_order
from mmstore.memory.copying import on_host
from mmstore.memory.exchange import source_view
from mmstore.memory.tensor import Tensor
from mmstore.rnn._spec import Shapes, Spec, is_bias

Arrays: TypeAlias = dict[str, Array]


def as_array(name: str, value: Any) -> Array:
    """Return the values of any framework's array in this machine's byte order, for reading."""
    try:
        array = (
            np.asarray(value) if isinstance(value, Tensor) else on_host(source_view(value)).array()
        )
    except (UnsupportedError, DeviceError) as error:
        raise type(error)(f"{name}: {error}") from None
    return array.astype(native_order(array.dtype), copy=False)


def checked(given: Any, shapes: Shapes, spec: Spec) -> Arrays:
    """Return the arrays of the dict `given`, or raise with every way it differs from `shapes`."""
    if not isinstance(given, Mapping):
        raise UnsupportedError(
            f"expected a dict of arrays under names such as {next(iter(shapes))!r}, "
            f"got {an(type(given).__name__)}"
        )
    arrays = {name: as_array(name, given[name]) for name in shapes if name in given}
    problems = [
        *(f"{name} is missing" for name in shapes if name not in given),
        *(f"{name} is unexpected" for name in given if name not in shapes),
        *(
            f"{name} has shape {array.shape}, not {shapes[name]}"
            for name, array in arrays.items()
            if array.shape != shapes[name]
        ),
    ]
    if problems:
        raise MismatchError(
            f"the weights do not fit {spec}. Correct the Spec, or pass just this network's "
            "weights, with no prefix on their names:\n  " + "\n  ".join(problems)
        )
    # Biases may differ from matrices, as oneDNN's float32 ones do beside bfloat16 weights.
    check_one_dtype({name: array for name, array in arrays.items() if is_bias(name)})
    check_one_dtype({name: array for name, array in arrays.items() if not is_bias(name)})
    return arrays


def check_no_biases(biases: Arrays) -> None:
    """Raise `MismatchError` unless `biases`, which are about to be dropped, are all zero."""
    if lost := [name for name, bias in biases.items() if bias.any()]:
        raise MismatchError(
            f"the Spec has bias=False, but the packed form holds {', '.join(lost)}, which would "
            "be lost; use bias=True"
        )


def check_one_dtype(arrays: Arrays) -> None:
    """Raise `MismatchError` if joining `arrays` would cast some of them."""
    examples: dict[DType, str] = {}
    for name, array in arrays.items():
        examples.setdefault(array.dtype, name)
    if len(examples) > 1:
        found = ", ".join(f"{name} is {dtype}" for dtype, name in examples.items())
        raise MismatchError(f"these weights must have one dtype, but {found}; cast them first")
