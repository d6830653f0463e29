"""CNTK v2 models and trainer checkpoints, each of which is one protobuf dictionary."""

import re

from mmstore.contents.table import Contents
from mmstore.errors import FormatError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats.base import Locate
from mmstore.formats.lengths import Walk

# There is no magic, so this is a dictionary's version, an entry's length and the tag of its key.
_START = re.compile(
    rb"""\x08\x02 \x12[\x80-\xff]{0,4}[\x01-\x7f] \x0a
    # A TensorFlow SavedModel starts as version 1 does, up to where this has a key's first letter.
    | \x08\x01 \x12[\x80-\xff]{0,4}[\x01-\x7f] \x0a[\x01-\x7f]\w
    # Past 2 GiB a magic and a length come first.
    | ktnc....\x08""",
    re.DOTALL | re.VERBOSE,
)
_VERSION_1 = "BCN".encode("utf-16-le")


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return bool(_START.match(head)) or head.startswith(_VERSION_1)


def length(source: LocalFile, head: bytes) -> int | None:
    """Return where the file ends, if `read` would need its size to tell."""
    return Walk(source).protobuf() if head.startswith(b"\x08") else None


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return a model's tensors by uid, or a trainer's state as it is nested, and the file's end."""
    from mmstore.formats.cntk.dictionary import read_dictionary
    from mmstore.formats.cntk.meaning import contents_of
    from mmstore.formats.protobuf import refusing

    if read_bytes(source, 0, len(_VERSION_1)) == _VERSION_1:
        raise FormatError(
            f"{source.name} is a CNTK v1 (BrainScript) model, which is not supported. "
            "Load it with cntk.load_model and save it again"
        )
    with refusing(source.name, "CNTK file"):
        dictionary, end = read_dictionary(source, locate)
        return contents_of(dictionary, source.name), end
