"""bfloat16 and the 8-bit floats as Zarr data types, under the names that TensorStore uses.

Importing this registers them. Zarr imports it through an entry point, in programs that may never
meet one of these types, so ml_dtypes is left alone until then.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import zarr.dtype
import zarr.errors
from zarr.core.dtype.common import HasEndianness, HasItemSize

from mmstore.layout.dtypes import DTYPES, DType

# Zarr has moved this class, and warns of an import from where 3.1 has it.
_NotThisType: Any = (
    vars(zarr.errors).get("DataTypeValidationError") or zarr.dtype.DataTypeValidationError
)
_WORDS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


@dataclass(frozen=True, kw_only=True)
class _Float(zarr.dtype.ZDType[Any, Any], HasItemSize):
    _zarr_v3_name: ClassVar[str]
    dtype_cls = np.dtype  # Zarr asks only whether it is that of objects

    @classmethod
    def from_native_dtype(cls, dtype: DType) -> Self:
        if dtype.type.__name__ != cls._zarr_v3_name:
            raise _NotThisType(f"{dtype} is not {cls._zarr_v3_name}")
        return cls()

    def to_native_dtype(self) -> DType:
        return DTYPES[self._zarr_v3_name]

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        return cls._from_json_v3(data.get("name") if isinstance(data, dict) else data)

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        if data not in (cls._zarr_v3_name, {"name": cls._zarr_v3_name}):
            raise _NotThisType(f"{data!r} is not {cls._zarr_v3_name}")
        return cls()

    def to_json(self, zarr_format: int) -> Any:
        name = self._zarr_v3_name
        return name if zarr_format == 3 else {"name": name, "object_codec_id": None}

    @property
    def item_size(self) -> int:
        return self.to_native_dtype().itemsize

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: Any) -> Any:
        return self.to_native_dtype().type(float(data))

    def default_scalar(self) -> Any:
        return self.cast_scalar(0)

    def from_json_scalar(self, data: Any, *, zarr_format: int) -> Any:
        if isinstance(data, str) and data.startswith("0x"):
            bits = np.array(int(data, 16), f"u{self.item_size}")
            return bits.view(DTYPES[self._zarr_v3_name])[()]
        return self.cast_scalar(data)

    def to_json_scalar(self, data: object, *, zarr_format: int) -> float | str:
        value = float(self.cast_scalar(data))
        return value if math.isfinite(value) else _WORDS[str(value)]


@dataclass(frozen=True, kw_only=True)
class BFloat16(_Float, HasEndianness):
    """The one that is wider than a byte."""

    _zarr_v3_name = "bfloat16"

    def to_native_dtype(self) -> DType:
        dtype = super().to_native_dtype()
        return dtype.newbyteorder(">") if self.endianness == "big" else dtype


# Each is a name of this module, so that an array of it can be pickled.
_TYPES: dict[str, Any] = {
    name: type(name, (_Float,), {"_zarr_v3_name": name, "__module__": __name__})
    for name in DTYPES
    if name.startswith("float8")
}
globals().update(_TYPES)

for _name, _type in {"bfloat16": BFloat16, **_TYPES}.items():
    if _name not in zarr.dtype.data_type_registry.contents:  # the program may have its own
        zarr.dtype.data_type_registry.register(_name, _type)
