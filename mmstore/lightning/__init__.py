"""Lightning's checkpoints as mmstore files: atomic, checksummed, and with no pickle."""

from mmstore.lightning._checkpoint import CheckpointIO, load_from_checkpoint

__all__ = ["CheckpointIO", "load_from_checkpoint"]
