"""DLPack export, including the types that NumPy will not export."""

import ctypes
from collections.abc import Callable
from typing import Any

from mmstore.layout.dtypes import DTYPES, Array, DType, dtype_name, is_extended, is_opaque

CPU_DEVICE = (1, 0)
CUDA = 2

# DLDataTypeCode, from DLPack 1.1.
_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
    "float4_e2m1fn_x2": 17,
}
# Where each kind of capsule keeps `dl_tensor.dtype.code`, on a 64-bit machine.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


def export(array: Array, options: dict[str, Any]) -> Any:
    """Return a capsule for `array`. `options` are the consumer's arguments to `__dlpack__`."""
    return export_as(array.dtype, array.view, options)


def export_as(dtype: DType, array: Callable[[DType], Any], options: dict[str, Any]) -> Any:
    """Like `export`, for elements of `dtype` that `array` can give as any dtype of their width."""
    if not is_extended(dtype):
        return array(dtype).__dlpack__(**options)
    if (dtype_code := _TYPE_CODES.get(dtype_name(dtype))) is None:
        raise BufferError(f"DLPack cannot share {dtype_name(dtype)}; use torch() or numpy()")
    capsule = array(DTYPES[f"uint{8 * dtype.itemsize}"]).__dlpack__(**options)
    name = _capsule_name(capsule)
    fields = _DataType.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
    fields.code = dtype_code
    if is_opaque(dtype):
        fields.bits, fields.lanes = 4, 2
    return capsule
