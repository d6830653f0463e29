"""Recognising another module's objects without the cost of importing it."""

import sys
from typing import Any


def if_imported(module: str, name: str) -> tuple[type[Any], ...]:
    """Return the class `name`, or none if `module` is not imported, so that it has no instances.

    >>> isinstance(1, if_imported("builtins", "int")), isinstance(1, if_imported("absent", "int"))
    (True, False)
    """
    kind = getattr(sys.modules.get(module), name, None)
    return (kind,) if kind else ()
