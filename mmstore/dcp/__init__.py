"""Storage and planners for `torch.distributed.checkpoint`: atomic, checksummed, with no pickle."""

from mmstore.dcp import _version  # noqa: F401  # first, since the rest would fail to import
from mmstore.dcp._planners import LoadPlanner, SavePlanner
from mmstore.dcp._storage import Reader, Writer

__all__ = ["LoadPlanner", "Reader", "SavePlanner", "Writer"]
