"""What `torch.save` writes: a zip archive, or the five pickles that came before it."""

import struct

_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    if head.startswith(b"PK\x03\x04") and len(head) >= 30:
        return head[30 : 30 + struct.unpack_from("<H", head, 26)[0]].endswith(b"/data.pkl")
    return head.startswith(b"\x80") and _MAGIC in head[:23]
