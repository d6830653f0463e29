"""Saying what a file or a directory is, when it is in no format that mmstore reads."""

import errno
import os
import re

from mmstore.errors import FormatError, listing
from mmstore.formats.registry import CHECKPOINT_SUFFIXES, GZIP, ZIP, suffixes
from mmstore.native.superblock import DATA_START, MAGIC

_RECORD = b"mms-rec\n"
_READ = (".gguf", ".h5", ".hdf5", ".keras")

# What else is found under a model's name, by how it starts.
_TEXTS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<": "an HTML or XML page, probably an error from a download. Download it again",
    b"{": "JSON text, perhaps an error from a download or an index of other files",
}
_BINARIES = {
    GZIP: "compressed with gzip more than once. Unpack it first",
    ZIP: "a zip archive, but not one of NumPy, PyTorch or Keras, or one that is cut short. "
    "If it is a Zarr, pass its path",
    b"\x89HDF": "an HDF5 file whose start is damaged, as by a copy in text mode. Copy it again",
    b"\x89MMS": "an mmstore file whose start is damaged, as by a copy in text mode. Copy it again",
    **{
        bytes(
            [0x80, protocol, opcode]
        ): "a pickle, which could run code. Load it with its framework"
        for protocol in range(2, 6)
        for opcode in b"\x95(])}c\x8a"
    },
}
# The empty key, and then a header: the number of data files, perhaps a byte order, and version 1.
_TENSORFLOW_INDEX = re.compile(rb"\0\0.{1,4}\x08.{1,3}(\x10\x01)?\x1a\x02\x08\x01", re.DOTALL)
# An `ir_version`, any names of its producer and the like, and then the graph.
_ONNX = re.compile(
    rb"\x08[\3-\x1f]([\x12\x1a\x22\x32][\0-\x7f][ -~]{0,127}?|\x28[\0-\x7f]){0,5}"
    rb"\x3a[\x80-\xff]{0,4}[\0-\x7f][\x0a\x12]"
)
# A map whose keys are text, and in it Flax's extension for an array: its shape, dtype and bytes.
_FLAX = re.compile(
    rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9].*?([\1\3]\x93[\x90-\x9f].{0,40}?[\xa4-\xb2]"
    rb"(b?float|u?int|bool|complex)|__msgpack_chunked_array__)",
    re.DOTALL,
)
_UNREAD = "which mmstore does not read. With its path as `path`, these lines convert it:\n    "
_CONVERSIONS = {
    _ONNX: f"an ONNX model, {_UNREAD}"
    "import mmstore, onnx\n    "
    "weights = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}"
    "\n    mmstore.save(weights, 'model.mms')",
    _FLAX: f"a Flax msgpack file, {_UNREAD}"
    "import flax.serialization, mmstore, pathlib\n    "
    "state = flax.serialization.msgpack_restore(pathlib.Path(path).read_bytes())\n    "
    "mmstore.save(state, 'model.mms')",
}
_KERAS_INDEX = re.compile(rb'"weight_map":\s*\{\s*"[^"]*":[\s\[]*"[^"]*\.weights\.h5"')
_ORBAX = (
    f"is an Orbax checkpoint, {_UNREAD}"
    "import jax, mmstore, numpy, orbax.checkpoint as ocp, os\n    "
    "path, reader = os.path.abspath({item}), ocp.PyTreeCheckpointer()\n    "
    "tree = reader.metadata(path).item_metadata.tree\n    "
    "args = jax.tree.map(lambda m: ocp.RestoreArgs(numpy.ndarray if hasattr(m, 'shape') else None)"
    ", tree)\n    "
    "mmstore.save(reader.restore(path, restore_args=args), 'model.mms')"
)
# What a directory of no known format evidently is, by the name of a file in it.
_DIRECTORIES = {
    r"rank-\d+-\w+\.mms": "is a sharded checkpoint whose save did not finish. Use an earlier one",
    r".*\.distcp": "was written by torch's FileSystemWriter, but has no .metadata: its save did "
    "not finish, or a copy left out that hidden file. Copy it again, or use an earlier one",
}
_CONTROLS = frozenset(range(32)) - set(b"\t\n\r")


class DirectoryError(IsADirectoryError, FormatError):
    """A directory is in no format that mmstore reads. Callers catch one of its bases."""

    def __str__(self) -> str:
        return f"{self.filename} {self.strerror}"


def check_not_keras_index(head: bytes, name: str) -> None:
    """Refuse the index of Keras's shards, which looks like that of a model on the hub."""
    if _KERAS_INDEX.search(head):
        raise FormatError(
            f"{name} is the index of Keras's sharded weights, {_UNREAD}"
            "model.load_weights(path)\n    mmstore.save(model, 'model.mms')"
        )


def impostor(head: bytes) -> str | None:
    """Return what a file of no known format evidently is, with the remedy."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if MAGIC in head or head[DATA_START:] == _RECORD:
        return _BINARIES[b"\x89MMS"]
    if _TENSORFLOW_INDEX.match(head):
        return "the index of a TensorFlow checkpoint, whose data is in other files. Pass its path"
    if conversion := next((what for form, what in _CONVERSIONS.items() if form.match(head)), None):
        return conversion
    known, start = (_TEXTS, text) if _is_text(text) else (_BINARIES, head)
    return next((what for magic, what in known.items() if start.startswith(magic)), None)


def _is_text(head: bytes) -> bool:
    return _CONTROLS.isdisjoint(head[:256]) and head[:8].isascii()


def unrecognised(head: bytes, name: str) -> FormatError:
    """Return the error for a file of no known format, which says what it is."""
    if not head:
        return FormatError(f"{name} is empty, or is at its end")
    other = "not an mmstore file, nor in another format that mmstore reads. "
    if name.lower().endswith(tuple({*suffixes(), *CHECKPOINT_SUFFIXES, *_READ} - {".bin"})):
        other += "Going by its name it is damaged, so copy or download it again"
    elif _is_text(head):
        other += "It starts as text. Check the path"
    else:
        other += "Raw bytes need map_tensor with `dtype`, or load with format='raw' and `into`"
    return FormatError(f"{name} is {impostor(head) or other}")


def unrecognised_directory(path: str) -> DirectoryError:
    """Return the error for a directory of no known format, which says what was looked for."""
    names = sorted(os.listdir(path))
    if steps := [name for name in names if re.fullmatch(r"step-[0-9]{12}(\.mms)?", name)]:
        cause = (
            f"is a Checkpoints directory. Pass the path of one step, such as "
            f"{os.path.join(path, steps[-1])}, or call mmstore.Checkpoints({path!r}).load() or "
            ".restore(into) for the latest. `mmstore info` lists the steps"
        )
        return DirectoryError(errno.EISDIR, cause, path)
    if (item := _orbax_item(path, 2)) is not None:
        place = f"os.path.join(path, {item!r})" if item else "path"
        return DirectoryError(errno.EISDIR, _ORBAX.format(item=place), path)
    other = (
        "is a directory with no Zarr store (zarr.json, .zgroup), model (such as model.safetensors) "
        "or checkpoint (an index) at its top. "
        + (f"Pass the path of one of its entries: {listing(names, 5)}" if names else "It is empty")
    )
    found = (what for form, what in _DIRECTORIES.items() for n in names if re.fullmatch(form, n))
    return DirectoryError(errno.EISDIR, next(found, other), path)


def _orbax_item(path: str, depth: int) -> str | None:
    """Return where under `path` Orbax has a tree. Its manager puts those under steps and items."""
    try:
        names = os.listdir(path)
    except OSError:
        return None
    if "_METADATA" in names or "manifest.ocdbt" in names:
        return ""
    steps = sorted(filter(str.isdecimal, names), key=int)[-1:] if depth > 1 else []
    for name in sorted(names) if depth and "_CHECKPOINT_METADATA" in names else steps:
        if (item := _orbax_item(os.path.join(path, name), depth - 1)) is not None:
            return os.path.join(name, item) if item else name
    return None
