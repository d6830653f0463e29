"""The `mmstore` command. Its flags, JSON and exit codes are supported; its Python is not."""

from mmstore.cli._main import main

__all__ = ["main"]
