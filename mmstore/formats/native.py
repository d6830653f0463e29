"""The native format as a row of the registry. `mmstore.native` has its storage engine."""

from collections.abc import Mapping

from mmstore.contents.aliasing import Packing
from mmstore.contents.table import Contents
from mmstore.files.local import LocalFile, Writable
from mmstore.layout.desc import Desc
from mmstore.native import edits
from mmstore.native.one_pass import write_one_pass
from mmstore.native.reader import read_root
from mmstore.native.superblock import CODED, MAGIC, SLOTS, decode_slots, is_root
from mmstore.native.writer import Writer


def matches(head: bytes) -> bool:
    """Return whether `head` starts a native file, even one whose first root slot is damaged."""
    return head.startswith(MAGIC) or is_root(head[SLOTS[1] :])


def is_coded(head: bytes, name: str) -> bool:
    """Return whether the native file that starts with `head` is compressed or a delta."""
    return any(root and root.read_features & CODED for root in decode_slots(head, name))


def length(local: LocalFile, head: bytes) -> int:
    """Return where the file's data stops."""
    return read_root(local).end


def write(
    contents: Contents,
    target: Writable,
    *,
    direct: bool = False,
    layouts: Mapping[str, Desc] | None = None,
) -> None:
    """Write a new file, in order."""
    write_one_pass(target, contents, layouts, direct=direct)


def commit(contents: Contents, writer: Writer, layouts: Mapping[str, Desc]) -> None:
    """Replace what an open file holds, in one commit."""
    edits.replace(writer, contents, Packing(contents.table, layouts))
