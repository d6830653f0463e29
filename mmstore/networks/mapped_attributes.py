"""Keeping a load from writing through an object's attribute into a file that it has mapped."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmstore.errors import MismatchError
from mmstore.memory.address_space import shared_file_at
from mmstore.memory.contents import Contents
from mmstore.memory.copying import have_same_values
from mmstore.memory.structure import label
from mmstore.memory.torch_exchange import is_torch
from mmstore.memory.view import CPU
from mmstore.memory.windows import place_finder
from mmstore.networks.slots import Slot

# The identity of the file of each open `map_network`, whose network is meant to write to it.
network_files: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


def spared(contents: Contents, attributes: Sequence[tuple[str, Slot]]) -> set[int]:
    """Return the ids of the slots that are files and have their values, or raise if one has not."""
    borrowed = [(name, slot) for name, slot in attributes if _is_borrowed(slot)]
    if not borrowed:
        return set()
    # Asked first, since a `Tensor` is mapped only when its address is wanted.
    addresses = [slot.target.view.address for _, slot in borrowed]
    files, find_place, found = shared_file_at(addresses), place_finder(), set()
    for (name, slot), file in zip(borrowed, files, strict=True):
        view = slot.target.view
        place = view.memory.place() or find_place(view.address)
        if file is None or (place and place[0] in network_files.values()):
            continue
        if not have_same_values(contents.items[name].view, view):
            raise MismatchError(
                f"{contents.name}: {label(slot.path)!r} of the target is mapped from {file}, which "
                "this load would overwrite. If it is a data set, leave it out with "
                "mmstore.register(cls, skip=[...]). To fill it, put the array itself in the target"
            )
        found.add(id(slot))
    return found


def _is_borrowed(slot: Slot) -> bool:
    """Return whether the array may be a mapping, without asking the system."""
    if slot.target.view.memory.device != CPU or not slot.target.view.desc.nbytes:
        return False
    if is_torch(slot.value):
        return not slot.value.untyped_storage().resizable()
    return not (isinstance(slot.value, np.ndarray) and slot.value.flags.owndata)
