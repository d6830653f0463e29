"""Opening whatever `load` and `transfer` are given: a path, a channel or a store."""

import builtins
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmstore.api.store import Store, open_engine, path_of
from mmstore.errors import UnsupportedError
from mmstore.formats.detect import channel_format, read_channel
from mmstore.memory.channels import Channel, channel_image, is_channel, spool
from mmstore.memory.contents import Contents
from mmstore.memory.files import File
from mmstore.memory.images import Image, read_bytes
from mmstore.native.one_pass import read_one_pass
from mmstore.native.roots import DATA_START, ONE_PASS, decode_slots, newest


def is_file(value: object) -> bool:
    """Return whether `value` is a path, a channel or a store, and not something to put in one."""
    return isinstance(value, str | os.PathLike | Store) or is_channel(value)


def is_special(path: str) -> bool:
    """Return whether `path` is a pipe or a device, which is streamed and never replaced."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


@contextmanager
def reading(file: Any, at: str | None = None, mode: str = "r") -> Iterator[Contents]:
    """Give the contents of `file`. If the block ends well, a channel is left just past them."""
    if isinstance(file, Store):
        if at is None and mode == "r":
            yield file._contents()
            return
        image, at = Image(file._live().image.file, mode), file._live().at if at is None else at
    elif is_channel(file):
        with _reading_channel(file, at, mode) as contents:
            yield contents
        return
    elif is_special(path := path_of(file)):
        with builtins.open(path, "rb", buffering=0) as stream, reading(stream, at) as contents:
            yield contents
        return
    else:
        image = Image(File.open(path, os.O_RDONLY), mode)
    with _reading_image(image, at, alone=True) as (contents, _):
        yield contents


@contextmanager
def _reading_image(image: Image, at: str | None, *, alone: bool) -> Iterator[tuple[Contents, int]]:
    engine = open_engine(image, at, alone=alone)
    try:
        yield engine.contents(), engine.end
    finally:
        engine.close()


@contextmanager
def _reading_channel(stream: Any, at: str | None, mode: str) -> Iterator[Contents]:
    channel = Channel(stream, "read")
    if image := channel_image(stream, mode):
        with _reading_image(image, at, alone=False) as (contents, end):
            yield contents
        stream.seek(image.base + end)
    elif module := channel_format(channel):
        if at is not None:
            raise UnsupportedError(f"{channel.name} is not a native file, so it has no snapshots")
        yield read_channel(module, channel)
    else:
        head = read_bytes(channel, 0, DATA_START)
        root = newest(decode_slots(head, channel.name), channel.name)
        if root.flags & ONE_PASS and at is None:
            yield read_one_pass(channel, root)
            return
        # A store that has been changed may have its data before its manifest.
        with _reading_image(spool(channel, head, root.end), at, alone=False) as (contents, _):
            yield contents
