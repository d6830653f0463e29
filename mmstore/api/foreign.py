"""A foreign file behind the same reading calls as a native one."""

import dataclasses

from mmstore.errors import UnknownNameError
from mmstore.formats.base import Format
from mmstore.formats.detect import read_image
from mmstore.memory.contents import Contents, Item
from mmstore.memory.images import Image
from mmstore.memory.structure import Node


class Foreign:
    """The contents of a file that has no commits and no snapshots. See `Reader` for the calls."""

    at = None

    def __init__(self, module: Format, image: Image, *, alone: bool) -> None:
        self.image = image
        self._contents, self.end = read_image(module, image, alone=alone)

    def names(self) -> list[str]:
        return list(self._contents.items)

    def count(self) -> int:
        return len(self._contents.items)

    def has(self, name: str) -> bool:
        return name in self._contents.items

    def item(self, name: str) -> Item:
        if name not in self._contents.items:
            raise UnknownNameError(f"{self.image.name} has no tensor {name!r}")
        return self._contents.items[name]

    def contents(self) -> Contents:
        return dataclasses.replace(self._contents)

    def attrs(self) -> dict[str, Node]:
        return dict(self._contents.attrs)

    def snapshots(self) -> list[str]:
        return []

    def refresh(self) -> None:
        pass

    def close(self) -> None:
        self.image.close()
