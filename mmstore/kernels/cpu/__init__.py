"""Repacking on the CPU. Numba is imported when the first kernel is needed."""

from mmstore.kernels.cpu.executor import prepare, prepare_gather, prepare_unchecked

__all__ = ["prepare", "prepare_gather", "prepare_unchecked"]
