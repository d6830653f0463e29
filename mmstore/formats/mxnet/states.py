"""Reading a `.states` file: a pickle of an optimizer's arrays, and perhaps of the optimizer."""

import dataclasses
import io
from typing import Any

from mmstore.contents.table import Contents
from mmstore.errors import an
from mmstore.files.local import LocalFile
from mmstore.files.stream import FileStream
from mmstore.formats.base import Locate
from mmstore.formats.mxnet.records import Records, invalid
from mmstore.formats.unpickling.builder import (
    Builder,
    Parts,
    Table,
    Untensored,
    contents_of,
    held,
    typed,
)
from mmstore.formats.unpickling.constructors import NUMPY, PYTHON, attributes
from mmstore.formats.unpickling.parser import Limits, Span, parse
from mmstore.tensor.tensor import Tensor

_ARRAYS = (
    "ndarray.NDArray",
    "ndarray.ndarray.NDArray",
    "ndarray.sparse.CSRNDArray",
    "ndarray.sparse.RowSparseNDArray",
    "numpy.ndarray",
)
_OPTIMIZERS = (
    *("AdaDelta", "AdaGrad", "Adam", "Adamax", "ccSGD", "DCASGD", "FTML", "Ftrl", "LAMB", "LARS"),
    *("LBSGD", "Nadam", "NAG", "RMSProp", "SGD", "SGLD", "Signum"),
)
_SCHEDULERS = ("Cosine", "Factor", "MultiFactor", "Poly")
_OBJECTS = (
    *(f"optimizer.{module}{name}" for module in ("", "optimizer.") for name in _OPTIMIZERS),
    *(f"optimizer.{name.lower()}.{name}" for name in _OPTIMIZERS),  # MXNet 2
    "optimizer.contrib.GroupAdaGrad",
    *(f"lr_scheduler.{name}Scheduler" for name in _SCHEDULERS),
)
_REMEDY = (
    "If you trust the file, load it with MXNet, and save the arrays with "
    "`updater.get_states(dump_optimizer=False)`"
)


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return each parameter's state, with any optimizer as an attribute, and the file's end."""
    stream = io.BufferedReader(FileStream(source))
    parsed = parse(stream, source.size(), Limits(source), spans=True)

    def array(parts: Parts) -> Tensor | None:
        record = typed(parts.state["handle"], Span, bytes, bytearray, type(None))
        if record is None:
            return None
        if isinstance(record, Span):
            stream.seek(record.start)
            records = Records(source, stream, record.start + record.nbytes, locate)
        else:
            records = Records(
                source, io.BytesIO(record), len(record), lambda at, n: held(record, source, at, n)
            )
        make = records.array()
        return make and make("optimizer", {})

    own = {
        **{f"mxnet.{name}": array for name in _ARRAYS},
        **{f"mxnet.{name}": _object for name in _OBJECTS},
    }
    table = PYTHON.join(NUMPY).join(Table(own))
    value = Builder(parsed, table, _REMEDY).build(parsed.root)
    states, *optimizer = value if isinstance(value, tuple) and len(value) == 2 else [value]
    if not isinstance(states, dict):
        raise invalid(f"its states are {an(type(states).__name__)}, not a dict")
    place = ("attrs", "optimizer")
    attrs = {"optimizer": Untensored().encode(optimizer[0], place)} if optimizer else {}
    return dataclasses.replace(contents_of(states, source), attrs=attrs), parsed.nbytes


def _object(parts: Parts) -> dict[str, Any]:
    return {**attributes(parts), "class": str(parts.name)}
