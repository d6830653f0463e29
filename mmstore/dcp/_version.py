"""The oldest torch that has the public DTensor and FSDP2, on which this package is built."""

import torch

from mmstore.errors import UnsupportedError

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 6):
    raise UnsupportedError(
        "mmstore.dcp, and Checkpoints in a torch.distributed job, need torch 2.6 or later, and "
        f"this is {torch.__version__}. Upgrade torch, or call mmstore.save on one rank"
    )
