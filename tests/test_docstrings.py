"""Each public docstring has its arguments, result, errors and an example, which pytest runs."""

import builtins
import doctest
import importlib
import inspect
import re
import textwrap

import numpy as np
import pytest

import mmstore as mm
from tests.test_docs import MODULES, RESULTS, reference

# These have no errors of their own to tell of.
NO_RAISES = {"descs", "tensors", "networks", "SavePlanner", "CheckpointIO"}


def public():
    """Yield each name of the API reference, with its module."""
    for name in MODULES:
        for code in (code for row in reference(name) for code in row[0]):
            if (dotted := code.partition("(")[0]) != "__version__":
                yield pytest.param(name, dotted, id=f"{name}.{dotted}")


def entries(doc, title):
    """Return the names that a section lists. One entry may have several, as in `a, b: ...`."""
    section = re.search(rf"^{title}:\n((?:    .*\n?)+)", doc, re.M)
    heads = (
        re.findall(r"^([*\w]+(?:, \w+)*):", textwrap.dedent(section[1]), re.M) if section else []
    )
    return [name.lstrip("*") for head in heads for name in head.split(", ")]


def has_example(doc):
    return bool(doctest.DocTestParser().get_examples(doc))


def faults(value, owner=None):
    """Return what is wrong with the docstring of a function, a class, or a method of `owner`."""
    doc = inspect.cleandoc(value.__doc__ or "")
    if not doc:
        return ["no docstring"]
    if isinstance(value, property) or (isinstance(value, type) and issubclass(value, Exception)):
        return []
    found = []
    if not has_example(doc) and not (owner and has_example(owner.__doc__)):
        found.append("no example")
    for name in entries(doc, "Raises"):
        if not (hasattr(mm, name) or hasattr(builtins, name)):
            found.append(f"{name} is no public error")
    if value in (*RESULTS, mm.Match):  # users do not call these
        return found
    signature = inspect.signature(value)
    parameters = [name for name in signature.parameters if name != "self"]
    if (listed := entries(doc, "Args")) != parameters:
        found.append(f"Args has {listed}, not {parameters}")
    if owner and not parameters:  # its summary may say all that there is
        return found
    has_result = not isinstance(value, type) and signature.return_annotation is not None
    if has_result != ("\nReturns:\n" in doc):
        found.append("no Returns" if has_result else "Returns, with no result")
    if not entries(doc, "Raises") and value.__name__ not in NO_RAISES:
        found.append("no Raises")
    return found


@pytest.mark.parametrize(("module", "dotted"), list(public()))
def test_a_public_name_is_documented(module, dotted):
    first, _, member = dotted.partition(".")
    value = getattr(importlib.import_module(module), first)
    if not member:
        assert faults(value) == []
    elif member in inspect.get_annotations(value):  # a field
        assert member in entries(doc := inspect.getdoc(value), "Args") + entries(doc, "Attributes")
    else:
        assert faults(getattr(value, member), value) == []


def test_each_fault_is_found():
    def halve(array, *, exact=True) -> np.ndarray:
        """Halve.

        Args:
            array: What to halve.
            round: A former option.

        Raises:
            StaleError: Never.
        """

    assert faults(halve) == [
        "no example",
        "StaleError is no public error",
        "Args has ['array', 'round'], not ['array', 'exact']",
        "no Returns",
    ]
