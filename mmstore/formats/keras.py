"""Keras's `.keras`: a zip archive of the weights as HDF5, and the model's config as JSON."""

import json

import numpy as np

from mmstore.contents.encoder import encode_attrs
from mmstore.contents.scalars import scalar_node
from mmstore.contents.table import Contents
from mmstore.contents.tree import MappingNode, Node, parts
from mmstore.errors import FormatError
from mmstore.files.local import LocalFile
from mmstore.files.stream import check_metadata
from mmstore.formats.base import Locate
from mmstore.formats.gzip import RecordWalk
from mmstore.formats.registry import ZIP
from mmstore.formats.zip import Archive, Member
from mmstore.system.file import Bytes

_WEIGHTS = "model.weights.h5"
_JSON = {"config.json": "config", "metadata.json": "metadata"}
MAX_OTHERS = 256 << 20  # bytes besides the weights, which are read when the file is opened


def matches(head: bytes) -> bool:
    """Return whether `head` starts a zip archive that begins with one of Keras's files."""
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")].decode("latin1")
    return head.startswith(ZIP) and name in (*_JSON, _WEIGHTS)


def length(source: LocalFile, head: bytes) -> int:
    """Return where the file ends, if `read` would need its size to tell."""
    return RecordWalk(source).zip()


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return the weights, with the config as attributes, and where the file ends."""
    from mmstore.formats.hdf5.reader import read_objects

    name, members = source.name, Archive(source).members
    if (member := members.pop(_WEIGHTS, None)) is None:
        raise FormatError(
            f"{name} is a zip archive, but has no {_WEIGHTS} as Keras's do. Unpack it"
        )
    if (nbytes := sum([other.size for other in members.values()])) > MAX_OTHERS:
        raise FormatError(
            f"{name}: its config and assets are past the limit of {MAX_OTHERS:,} bytes. "
            f"Unpack it, and open its {_WEIGHTS}"
        )
    check_metadata(name, nbytes, source)
    try:
        found = {_JSON[k]: json.loads(members.pop(k).read_all()) for k in _JSON if k in members}
        attrs = encode_attrs(found)
    except FormatError:
        raise
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{name}: its config is invalid: {error}. Save it again") from None
    # One CRC covers every tensor, so they share a buffer, which is checked once.
    weights = _Weights(member)
    contents = read_objects(weights, member.size, source.mode, lambda at, _: (weights.buffer, at))
    contents.attrs = {**contents.attrs, **attrs}
    # Such as a vocabulary. In the structure, a load into a model cannot pass over them.
    files: list[tuple[Node, Node]] = [
        (key.removeprefix("assets/"), scalar_node(other.read_all()))
        for key, other in members.items()
        if key.startswith("assets/") and not key.endswith("/")
    ]
    if files:
        top = parts(contents.structure)
        key = "assets/" if "assets" in top else "assets"
        contents.structure = MappingNode("dict", [*top.items(), (key, MappingNode("dict", files))])
    return contents, source.size()


class _Weights:
    """A member to read at any offset. One that is compressed is inflated once, and kept."""

    def __init__(self, member: Member) -> None:
        self.name, self.buffer, self._member = member.local.name, member.buffer(0), member

    def read_into(self, out: Bytes, offset: int) -> None:
        if self._member.is_stored:
            self._member.read_into(out, offset)
        else:
            np.frombuffer(out, np.uint8)[:] = self.buffer.data[offset : offset + len(out)]
