"""Repacking on the CPU. Numba is imported when the first kernel is needed."""

from mmstore.kernels.cpu.executor import prepare, prepare_unchecked
from mmstore.kernels.cpu.gather import prepare_gather

__all__ = ["prepare", "prepare_gather", "prepare_unchecked"]
