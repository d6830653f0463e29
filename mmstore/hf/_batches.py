"""Where a run is in its epoch, and going back there with the same random numbers.

The Trainer restores its generators only once it has fetched the first batch. A collator that
masks at random, an augmentation or a sampler that groups by length then draws other numbers than
it did. So the generators are also noted where the loader used them: as the epoch began, and at the
latest fetch, in which Accelerate collated one batch ahead.
"""

import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmstore.optional import import_torch

# The first fetch collates two batches, so the third is the first to be collated on its own.
_LEAD = 2


class Batches:
    """The batches of one epoch. `collator` may have a generator of its own.

    `count` is how many are done, those that `source` skips included.
    """

    def __init__(self, source: Iterator[Any], collator: Any, skipped: int) -> None:
        self.source, self._collator = source, collator
        self.count, self.is_exhausted = skipped, False
        self._at_start = self._at_fetch = self._generators()

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        before, self.is_exhausted = self._generators(), True
        batch = next(self.source)
        self._at_fetch, self.is_exhausted = before, False
        self.count += 1
        return batch

    def position(self, args: Any) -> dict[str, Any]:
        """Return the state of this process's generators, for `replay` and `restore`."""
        module = import_torch().get_device_module(args.device)
        return {
            "start": self._at_start,
            "fetch": self._at_fetch,
            "now": self._generators(),
            "devices": [module.get_rng_state(device) for device in _accelerators(args)],
        }

    def replay(self, position: dict[str, Any], count: int) -> None:
        """Fetch and drop `count` batches, so that the next is the one that followed `position`."""
        self._at_start = position["start"]
        _set_generators(position["start"], self._collator)
        for left in range(count, 0, -1):
            if left == 1:
                _set_generators(position["fetch"], self._collator)
            next(self, None)

    def _generators(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": import_torch().get_rng_state(),
            "collator": copy.deepcopy(getattr(self._collator, "generator", None)),
        }


def to_replay(done: int, loader: Any) -> int:
    """Return how many of the `done` batches must be fetched again. The others can be skipped."""
    # The generators of worker processes can only be brought back by doing their work again.
    return done if getattr(loader, "num_workers", 0) else min(done, _LEAD)


def restore(position: dict[str, Any], collator: Any, args: Any) -> None:
    """Set the generators to what they were at `position`."""
    _set_generators(position["now"], collator)
    module = import_torch().get_device_module(args.device)
    for device, state in zip(_accelerators(args), position["devices"], strict=False):
        module.set_rng_state(state, device)


def _set_generators(states: dict[str, Any], collator: Any) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    import_torch().set_rng_state(states["torch"])
    if hasattr(collator, "generator"):
        collator.generator = copy.deepcopy(states["collator"])


def _accelerators(args: Any) -> list[Any]:
    if args.device.type == "cpu":
        return []
    return list(range(args.n_gpu)) if args.n_gpu > 1 else [args.device]
