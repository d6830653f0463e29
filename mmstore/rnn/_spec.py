"""`Spec`, the names and shapes of its weights in PyTorch, and checks of arrays against them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np

from mmstore.copy.run import on_host
from mmstore.errors import DeviceError, LayoutError, MismatchError, UnsupportedError, an
from mmstore.layout.dtypes import Array, DType, native_order
from mmstore.tensor.arrays import source_view
from mmstore.tensor.tensor import Tensor

Shapes: TypeAlias = dict[str, tuple[int, ...]]

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
_SMALLEST = {"input_size": 1, "hidden_size": 1, "num_layers": 1, "proj_size": 0}


@dataclass(frozen=True, slots=True)
class Spec:
    """The sizes of a recurrent network, which packed weights do not record.

    Args:
        cell: `"lstm"`, `"gru"`, or a plain RNN's activation, `"tanh"` or `"relu"`.
        input_size: The features of an input.
        hidden_size: The features of the hidden state.
        num_layers: How many layers are stacked.
        bidirectional: Whether each layer also runs backwards.
        bias: Whether the layers have biases.
        proj_size: The size of an LSTM's projection, below `hidden_size`, or 0 for none.

    Raises:
        LayoutError: A size is out of range.
        UnsupportedError: There is no such cell, or it cannot have a projection.

    >>> Spec("gru", 8, 16, num_layers=2).hidden_size
    16
    """

    cell: Literal["lstm", "gru", "tanh", "relu"]
    input_size: int
    hidden_size: int
    _: KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    proj_size: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.cell, str) or self.cell not in GATES:
            raise UnsupportedError(
                f"cell {self.cell!r} is not supported; use one of {', '.join(map(repr, GATES))}"
            )
        for name, smallest in _SMALLEST.items():
            size = getattr(self, name)
            if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < smallest:
                raise LayoutError(f"{name} must be an integer of at least {smallest}, got {size!r}")
            # A narrow NumPy integer would overflow when the sizes are multiplied.
            object.__setattr__(self, name, int(size))
        for name in ("bidirectional", "bias"):
            flag = getattr(self, name)
            if not isinstance(flag, bool | np.bool_):
                raise UnsupportedError(f"{name} must be True or False, got {flag!r}")
            object.__setattr__(self, name, bool(flag))
        if self.proj_size and self.cell != "lstm":
            raise UnsupportedError(
                f"only an LSTM has a projection; leave proj_size out for a {self.cell} cell"
            )
        if self.proj_size >= self.hidden_size:
            raise LayoutError(
                f"proj_size {self.proj_size} must be smaller than hidden_size {self.hidden_size}; "
                "leave it out if there is no projection"
            )


def layers(spec: Spec) -> list[list[str]]:
    """Return, for each layer, how the names of its weights end in each direction."""
    directions = ("", "_reverse") if spec.bidirectional else ("",)
    return [[f"_l{layer}{way}" for way in directions] for layer in range(spec.num_layers)]


def torch_shapes(spec: Spec) -> Shapes:
    """Return the shape of every weight, in the order of a PyTorch `state_dict`."""
    rows = GATES[spec.cell] * spec.hidden_size
    inputs, outputs = spec.input_size, spec.proj_size or spec.hidden_size
    shapes: Shapes = {}
    for ends in layers(spec):
        for end in ends:
            shapes[f"weight_ih{end}"] = (rows, inputs)
            shapes[f"weight_hh{end}"] = (rows, outputs)
            if spec.bias:
                shapes[f"bias_ih{end}"] = shapes[f"bias_hh{end}"] = (rows,)
            if spec.proj_size:
                shapes[f"weight_hr{end}"] = (spec.proj_size, spec.hidden_size)
        inputs = outputs * len(ends)
    return shapes


def is_bias(name: str) -> bool:
    """Return whether `name`, in any convention, is that of a bias."""
    return name.startswith("bias")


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
