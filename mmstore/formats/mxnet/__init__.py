"""MXNet's `.params` and `.states`."""


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return head.startswith(b"\x12\x01" + bytes(8))
