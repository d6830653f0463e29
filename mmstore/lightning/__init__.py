"""Lightning's checkpoints as mmstore files: atomic, checksummed, and with no pickle."""

from mmstore.lightning._modules import load_from_checkpoint
from mmstore.lightning._plugin import CheckpointIO

__all__ = ["CheckpointIO", "load_from_checkpoint"]
