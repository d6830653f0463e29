"""All that the parent of the measured processes does before it forks them."""

import gc

# torch imports its compiler for an optimizer and for the meta device, which takes seconds.
import torch._dynamo  # noqa: F401

import bench.files  # noqa: F401

gc.collect()  # or the imports would leave a full collection due, inside somebody's call
