"""MXNet's `.params`, which are arrays and then their names, and its pickled `.states`."""

import re

from mmstore.contents.table import Contents
from mmstore.files.local import LocalFile, Writable, read_bytes
from mmstore.formats.base import Locate
from mmstore.formats.mxnet.records import MAGIC

_DICT = rb"(?:\x80[\x02-\x05](?:\x95.{8})?\}(?:\x94|q.)|\(*\}q.|\(+dp\d\n)"
_NAMES_MXNET = _DICT + rb".*[c\x0d-\x40]mxnet\.(?:ndarray|numpy|optimizer)"
# Plain SGD has no state, so nothing in its file says whose it is.
_ALL_NONE = _DICT + rb"\(?(?:(?:K.|M..|I\d+\n)N(?:s|u\(?)?)+(?:\.|(?<=.{4000}).{0,8})\Z"


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    if head.startswith(MAGIC[:10]):
        return True
    is_pickle = head[:1] in (b"\x80", b"(", b"}")
    return is_pickle and any(re.match(form, head, re.DOTALL) for form in (_NAMES_MXNET, _ALL_NONE))


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return the arrays of either kind of file, and where it ends."""
    from mmstore.formats.mxnet import params, states
    from mmstore.formats.unpickling.builder import naming

    with naming(source):
        module = params if read_bytes(source, 0, 2) == MAGIC[:2] else states
        return module.read(source, locate)  # type: ignore[no-any-return]


def write(contents: Contents, target: Writable) -> None:
    """Write a `.params` file, with one warning of what it cannot hold."""
    from mmstore.formats.mxnet import params

    params.write(contents, target)
