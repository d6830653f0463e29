"""Making the directory that a durable file is about to be put in."""

import os

from mmstore.memory.files import Directory


def make_durably(directory: str) -> None:
    """Create a directory and its parents so that a power cut keeps them. Others may race to."""
    if not os.path.isdir(directory := os.path.realpath(directory)):
        make_durably(parent := os.path.dirname(directory))
        os.makedirs(directory, exist_ok=True)
        Directory(parent).sync()
