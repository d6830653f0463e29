"""`pack` and `unpack`, which check their arguments and choose the convention."""

from collections.abc import Mapping
from typing import Any

from mmstore.errors import UnsupportedError, an
from mmstore.layout.dtypes import Array
from mmstore.rnn import _flat, _keras, _onednn
from mmstore.rnn._inputs import checked
from mmstore.rnn._spec import Spec, torch_shapes

_CONVENTIONS = ("cudnn", "mxnet", "keras", "onednn")


def pack(weights: Mapping[str, Any], spec: Spec, convention: str, *, moments: bool = False) -> Any:
    """Convert a dict under PyTorch's names and gate order to `convention`.

    The result is one vector for `"cudnn"` and `"mxnet"`, a list for `"keras"` and a dict for
    `"onednn"`, of new row-major NumPy arrays in the dtype given. Every element keeps its bits,
    except that where a convention has one bias for PyTorch's two, it gets their sum. With
    `moments`, the arrays are gradients or an optimizer's averages of them, and such a bias gets
    that of `bias_ih`.

    Raises `MismatchError` if the weights do not fit `spec`, and `UnsupportedError` if the
    convention cannot express the network.

    >>> import numpy as np
    >>> weights = {"weight_ih_l0": np.array([[1.0, 2.0]]), "weight_hh_l0": np.array([[3.0]])}
    >>> pack(weights, Spec("tanh", 2, 1, bias=False), "cudnn")
    array([1., 2., 3., 0., 0.])
    """
    _check_arguments(spec, convention)
    arrays = checked(weights, torch_shapes(spec), spec)
    if convention == "keras":
        return _keras.pack(arrays, spec, moments=moments)
    if convention == "onednn":
        return _onednn.pack(arrays, spec, moments=moments)
    return _flat.pack(arrays, spec)


def unpack(packed: Any, spec: Spec, convention: str, *, moments: bool = False) -> dict[str, Array]:
    """Convert from `convention` to new NumPy arrays, named and ordered as in a PyTorch module.

    Where a convention has one bias for PyTorch's two, `bias_ih` gets it and `bias_hh` is zero; with
    `moments`, both get it. `pack` gives back the bits of `packed`. Raises as `pack` does.

    >>> import numpy as np
    >>> unpack(np.arange(5.0), Spec("tanh", 2, 1), "mxnet")["bias_hh_l0"]
    array([4.])
    """
    _check_arguments(spec, convention)
    if convention == "keras":
        return _keras.unpack(packed, spec, moments=moments)
    if convention == "onednn":
        return _onednn.unpack(packed, spec, moments=moments)
    return _flat.unpack(packed, spec)


def _check_arguments(spec: object, convention: object) -> None:
    if not isinstance(spec, Spec):
        raise UnsupportedError(f"spec must be an mmstore.rnn.Spec, got {an(type(spec).__name__)}")
    if not isinstance(convention, str) or convention not in _CONVENTIONS:
        raise UnsupportedError(
            f"convention {convention!r} is not supported; "
            f"use one of {', '.join(map(repr, _CONVENTIONS))}"
        )
