"""Tensors, mappings, operating-system calls and the copy pipeline."""
