"""Repacking on the CPU. Numba is imported when the first kernel is needed."""

from mmstore.kernels.cpu.executor import prepare
from mmstore.kernels.cpu.gather import prepare_gather

__all__ = ["prepare", "prepare_gather"]
