"""Convert the weights of recurrent networks between PyTorch, cuDNN, MXNet, Keras and oneDNN."""

from mmstore.rnn._conventions import pack, unpack
from mmstore.rnn._spec import Spec

__all__ = ["Spec", "pack", "unpack"]
