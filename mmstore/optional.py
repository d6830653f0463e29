"""Packages that may be missing, and that are slow to import."""

import importlib
import sys
from typing import Any

from mmstore.errors import UnsupportedError


def if_imported(module: str, name: str) -> tuple[type[Any], ...]:
    """Return the class `name`, or none if `module` is not imported, so that it has no instances.

    >>> isinstance(1, if_imported("builtins", "int")), isinstance(1, if_imported("absent", "int"))
    (True, False)
    """
    kind = getattr(sys.modules.get(module), name, None)
    return (kind,) if kind else ()


def import_torch() -> Any:
    """Return the torch module, or raise `UnsupportedError` if it is not installed."""
    try:
        import torch
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            "torch is needed here and is not installed; install it, or load with framework='numpy'"
        ) from error
    return torch


def import_jax() -> Any:
    """Return the jax module, or raise `UnsupportedError` if it is not installed."""
    try:
        return importlib.import_module("jax")
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            "jax is needed here and is not installed; install it, or load with framework='numpy'"
        ) from error


def import_extra(module: str, extra: str, user: str) -> Any:
    """Return a module of an optional extra, or raise `UnsupportedError` that names its `user`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{user} needs {module}, which cannot be imported ({error}); "
            f'install it with `pip install "mmstore[{extra}]"`'
        ) from error
