"""What Keras and oneDNN share: a GRU's update gate comes first, and a gate has one bias."""

import numpy as np

from mmstore.errors import UnsupportedError
from mmstore.layout.dtypes import Array, is_float
from mmstore.rnn._spec import Spec


def reordered(array: Array, spec: Spec) -> Array:
    """Return a row-major copy with the gates of the last axis in the other side's order.

    The two orders differ by one swap, so this goes either way.
    """
    result = array.copy()
    if spec.cell == "gru":
        first, second = slice(spec.hidden_size), slice(spec.hidden_size, 2 * spec.hidden_size)
        result[..., first], result[..., second] = array[..., second], array[..., first]
    return result


def merge_biases(ih: Array, hh: Array, end: str, *, moments: bool) -> Array:
    """Return the one bias that acts as the two whose names finish with `end`, or its moment."""
    if moments:
        # A sum and its terms all have the same gradient, so adding their moments would double it.
        return ih
    with np.errstate(all="ignore"):
        total = ih + hh
        if is_float(ih.dtype) or ih.dtype.kind == "c":
            overflowed = np.isfinite(ih) & np.isfinite(hh) & ~np.isfinite(total)
        else:
            overflowed = total.astype(object) != ih.astype(object) + hh.astype(object)
        if overflowed.any():
            raise UnsupportedError(
                f"this convention keeps the sum of bias_ih{end} and bias_hh{end}, which "
                f"overflows {ih.dtype}; cast the biases to a wider dtype first"
            )
        # Adding the zeros of `split_bias` would turn -0.0 into 0.0, and could change a NaN.
        return np.where(hh.astype(bool), total, ih)


def split_bias(bias: Array, *, moments: bool) -> tuple[Array, Array]:
    """Return new input and recurrent biases that `merge_biases` turns back into `bias`."""
    return bias.copy(), bias.copy() if moments else np.zeros(bias.shape, bias.dtype)


def reset_before_error(evidence: str, remedy: str) -> UnsupportedError:
    """Return the error for the kind of GRU that PyTorch and cuDNN do not have."""
    return UnsupportedError(
        f"{evidence}, so this GRU resets its state before the recurrent product. PyTorch's "
        f"resets after it, and no conversion makes the two equal; {remedy}"
    )
