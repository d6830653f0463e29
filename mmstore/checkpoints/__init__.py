"""Periodic checkpoints of a long run. Users reach the class as `mmstore.Checkpoints`."""

from mmstore.checkpoints.manager import Checkpoints

__all__ = ["Checkpoints"]
