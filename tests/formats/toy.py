"""A format that mmstore does not have: a magic, a u32 count, and that many float32 values."""

from mmstore.copy.write import write_in_order
from mmstore.files.local import read_bytes
from mmstore.formats.base import lone_tensor
from mmstore.layout.desc import Desc

MAGIC = b"TOY1"


def matches(head):
    return head.startswith(MAGIC)


def read(file, locate):
    count = int.from_bytes(read_bytes(file, 4, 4), "little")
    return lone_tensor(file.name, Desc(count, "float32"), 8, locate)


def write(contents, target):
    (item,) = contents.items.values()
    (count,) = item.view.desc.shape
    header = MAGIC + count.to_bytes(4, "little")
    write_in_order(target, header, [(item.view, Desc(count, "float32"))], direct=False)
