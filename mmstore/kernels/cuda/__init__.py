"""Repacking on a CUDA card: the text of kernels, and what to launch them with. Pure."""

from mmstore.kernels.cuda.executor import launches
from mmstore.kernels.cuda.program import ENTRY, OPTIONS, Launch

__all__ = ["ENTRY", "OPTIONS", "Launch", "launches"]
