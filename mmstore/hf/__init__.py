"""transformers' models in native files, and a Trainer's checkpoints in the background."""

from mmstore.hf._models import from_pretrained, save_pretrained
from mmstore.hf._trainer import TrainerMixin

__all__ = ["TrainerMixin", "from_pretrained", "save_pretrained"]
