"""The registry of formats: one `Format` row for each, and detection by content.

A format's module is imported when it is first needed. It defines those of these that its row
calls for:

- `matches(head) -> bool` tells the format by the start of a file.
- `read(file, locate) -> (contents, end)` parses the headers of one file. `file` is a `LocalFile`,
  or if the format `streams`, perhaps a pipe, which can only be read in order.
- `matches_path(path) -> bool` and `read_path(path, mode) -> contents` do the same for a directory,
  a prefix or an index of several files.
- `write(contents, target)` writes one stream, at offsets that only go forward.
- `write_path(contents, path, *, sync)` writes several files, and replaces what is there only once
  they are complete.

Two more are optional:

- `length(file, head) -> int | None` finds the end of a file whose size is not known yet, for a
  `read` that starts from the size. With `None`, `read` is asked.
- `files_at(path) -> list[str]` gives the files besides `path` that `write_path` would replace.
"""

import functools
import importlib
import re
from collections.abc import Container
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import Stream, is_url
from mmstore.native.superblock import DATA_START
from mmstore.system.file import cut_short
from mmstore.system.names import SEPARATORS

HEAD = DATA_START + 8  # a native file's two roots, and the start of its first record
GZIP = b"\x1f\x8b\x08"
ZIP = b"PK\x03\x04"
_STREAM_HEAD = 10  # tells the formats that stream apart; the shortest safetensors file has as many


@dataclass(frozen=True)
class Format:
    """What the rest of mmstore knows about a format without importing its module."""

    name: str
    module_name: str
    _: KW_ONLY
    # "head" calls for `matches` and `read`, and "path" for `matches_path` and `read_path`.
    found_by: Literal["head", "path"] | None = "head"
    # "file" calls for `write`, and "path" for `write_path`.
    writes: Literal["file", "path"] | None = None
    suffix: str | None = None  # which makes `save` choose it
    refused_suffixes: tuple[str, ...] = ()  # of its files that `save` does not write by that name
    # The values of `load(format=)` that accept it, if its own name is not one.
    loads_as: tuple[str, ...] = ()
    streams: bool = False  # its header comes first, so a pipe is read as it arrives
    # Its magic is no accident. Files may follow one another, for `read_all`, and padding may too.
    repeats: bool = False
    urls: bool = False  # though of several files; calls for `read_object(url, mode)`
    # The names of new files that `map_tensor` gives its header: `new_header` and `read_header`.
    mapped_names: str | None = None
    attrs: bool = False  # it holds attributes
    layouts: bool = False  # `write` takes `layouts=`, the `Desc`s that were asked for by name
    direct: bool = False  # `write` takes `direct=`, to use O_DIRECT
    options: bool = False  # `write_path` takes the `options` of `save` as keywords

    @functools.cached_property
    def module(self) -> Any:
        """The code of the format."""
        return importlib.import_module(self.module_name)

    def read(self, local: LocalFile, *, alone: bool) -> tuple[Contents, int]:
        """Return a file's contents and its end. If it is `alone`, nothing may follow."""
        read = self.module.read_all if alone and self.repeats else self.module.read
        contents, end = read(local, functools.partial(FileBuffer, local))
        if (size := local.size()) < end:
            raise cut_short(local.name, size, end)
        if alone and size > end and not self.repeats:
            raise FormatError(
                f"{local.name}: its header accounts for {end:,} bytes, but it has {size:,}. "
                "Copy or download it again"
            )
        return contents, end

    def check_is(self, named: str | None, file: str) -> None:
        """Refuse `file`, which has this format, if the caller has `named` another."""
        if named not in (None, self.name, *self.loads_as):
            raise FormatError(f"{file} has format {self.name!r}, not {named!r}; leave out `format`")


NATIVE = Format(
    "native", "mmstore.formats.native",
    writes="file", suffix=".mms", attrs=True, layouts=True, direct=True,
)  # fmt: skip
ZARR = Format(
    "zarr", "mmstore.formats.zarr",
    found_by="path", writes="path", suffix=".zarr", urls=True, attrs=True, options=True,
)  # fmt: skip
HDF5 = Format("hdf5", "mmstore.formats.hdf5", refused_suffixes=(".h5", ".hdf5"))
RAW = Format("raw", "mmstore.formats.raw", found_by=None, writes="file", layouts=True, direct=True)

# Of two that could claim a file, the first has it.
FORMATS: tuple[Format, ...] = (
    NATIVE,
    Format(
        "safetensors", "mmstore.formats.safetensors",
        writes="file", suffix=".safetensors", streams=True, attrs=True, direct=True,
    ),
    Format(
        "npy", "mmstore.formats.npy",
        writes="file", suffix=".npy", streams=True, repeats=True, mapped_names=r"\.npy\Z",
        layouts=True, direct=True,
    ),
    Format("npz", "mmstore.formats.npz", writes="file", suffix=".npz", attrs=True, layouts=True),
    Format("pytorch", "mmstore.formats.pytorch"),
    Format(
        "mxnet", "mmstore.formats.mxnet",
        writes="file", suffix=".params", refused_suffixes=(".states",),
    ),
    Format("cntk", "mmstore.formats.cntk", refused_suffixes=(".model", ".dnn")),
    Format("gguf", "mmstore.formats.gguf", refused_suffixes=(".gguf",)),
    Format("keras", "mmstore.formats.keras", refused_suffixes=(".keras",)),
    HDF5,
    ZARR,
    Format("sharded", "mmstore.formats.sharded", found_by="path", loads_as=("pytorch",)),
    Format(
        "distcp", "mmstore.formats.distcp",
        found_by="path", refused_suffixes=(".distcp",), loads_as=("pytorch",),
    ),
    Format(
        "hub", "mmstore.formats.huggingface",
        found_by="path", writes="path", suffix=".safetensors.index.json",
        loads_as=("safetensors", "pytorch"), attrs=True, options=True,
    ),
    Format(
        "tensorflow", "mmstore.formats.tensorflow",
        found_by="path", writes="path", refused_suffixes=(".index",), attrs=True,
    ),
    # Its magic is two zero bytes, as at the start of a TensorFlow index.
    Format(
        "idx", "mmstore.formats.idx",
        refused_suffixes=(".idx",), streams=True, mapped_names=r"[.-]idx(\d+-\w+)?$",
    ),
    RAW,
)  # fmt: skip

# What `writable` and `loadable` give, for type checkers.
SaveFormat: TypeAlias = Literal[
    "native", "safetensors", "npy", "npz", "mxnet", "zarr", "hub", "tensorflow", "raw"
]
LoadFormat: TypeAlias = Literal[
    "native", "safetensors", "npy", "npz", "pytorch", "mxnet", "cntk", "gguf", "keras", "hdf5",
    "zarr", "tensorflow", "idx", "raw",
]  # fmt: skip

# Names that promise a format which has no row. A native file under one would mislead.
_OTHER_SUFFIXES = (
    *(".pb", ".tflite", ".onnx", ".msgpack"),
    *(".pkl", ".pickle", ".joblib", ".mat", ".nc", ".json", ".csv", ".txt"),
    *(".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst"),
)
# Libraries choose these names for whatever saves their checkpoints, so they get native files.
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def loadable() -> list[str]:
    """Return the names that `load` takes as `format`."""
    return [format.name for format in FORMATS if not format.loads_as]


def writable() -> dict[str, Format]:
    """Return the formats that `save` writes, by name."""
    return {format.name: format for format in FORMATS if format.writes}


def suffixes() -> list[str]:
    """Return the suffixes that choose a format."""
    return [format.suffix for format in FORMATS if format.suffix]


def by_name(name: str) -> Format | None:
    """Return the format of this name."""
    return next((format for format in FORMATS if format.name == name), None)


def by_suffix(path: str) -> Format:
    """Return the format that a path or a URL is named for.

    >>> [by_suffix(path).name for path in ("a.NPZ", "s3://b/a.zarr/", "a.pt")]
    ['npz', 'zarr', 'native']
    """
    suffix = _suffix(path)
    return next((format for format in FORMATS if format.suffix == suffix), NATIVE)


def format_to_write(path: str, option: str, refused: Container[str] = ()) -> str:
    """Return the name of `by_suffix`, unless the suffix is another program's, or is `refused`.

    `option` says how the caller's user can name a format instead.
    """
    suffix, known = _suffix(path), suffixes()
    if suffix not in known and (_is_foreign(suffix) or suffix in refused):
        raise UnsupportedError(
            f"{path}: this suffix does not name a format that mmstore writes; use "
            f"{', '.join(known[:-1])} or {known[-1]}, or {option}"
        )
    return by_suffix(path).name


def check_store_name(path: str) -> None:
    """Raise unless `save` would write a native file at `path`, as a new store is."""
    suffix = _suffix(path)
    if by_suffix(path) is not NATIVE or (suffix not in suffixes() and _is_foreign(suffix)):
        raise UnsupportedError(
            f"{path}: a new store is a native file, but {suffix} names another format; "
            f"use {NATIVE.suffix}"
        )


def _is_foreign(suffix: str) -> bool:
    return suffix in _OTHER_SUFFIXES or any(suffix in f.refused_suffixes for f in FORMATS)


def _suffix(path: str) -> str:
    name = (path.partition("?")[0] if is_url(path) else path).rstrip(SEPARATORS).lower()
    if whole := [suffix for suffix in suffixes() if name.endswith(suffix)]:
        return max(whole, key=len)
    return "".join(name.rpartition(".")[1:]) if "." in name else ""


def by_mapped_name(path: str) -> Format | None:
    """Return the format whose header `map_tensor` gives a new file at `path`."""
    name = path.lower()
    return next((f for f in FORMATS if f.mapped_names and re.search(f.mapped_names, name)), None)


def head_of(local: LocalFile) -> bytes:
    """Return enough of the start of a file to tell its format."""
    return read_bytes(local, 0, min(local.size(), HEAD))


def detect(head: bytes | None, path: str | None = None) -> Format | None:
    """Return the format of a file. A directory or a prefix has no `head`, and a stream no path."""
    for format in FORMATS:
        if format.found_by == "head" and head is not None and format.module.matches(head):
            return format
        if format.found_by == "path" and path is not None and format.module.matches_path(path):
            return format
    return None


def detect_evident(local: LocalFile, head: bytes, path: str | None) -> Format | None:
    """Return the format of a file that the caller takes for raw bytes, if it has one.

    Numbers may start like most formats by chance, so those count only if they can be read.
    """
    format = detect(head, path)
    if format is None or format is NATIVE or format.found_by == "path":
        return format
    try:
        if not (format.repeats or head.startswith(ZIP)):
            format.read(local, alone=True)
    except FormatError:
        return None
    except UnsupportedError:  # such as a dtype or a class that it names
        pass
    return format


def detect_streaming(stream: Stream) -> Format | None:
    """Return the format that comes next in a stream, if it can be read as it arrives."""
    # What is peeked is gone from the stream, and an IDX file can be shorter than `_STREAM_HEAD`.
    head = stream.peek(8)
    head = head if any(head[4:]) else stream.peek(_STREAM_HEAD)
    return next((f for f in FORMATS if f.streams and f.module.matches(head)), None)
