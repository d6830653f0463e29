"""Puts a new interpreter behind the double that its environment names."""

import importlib
import os
import sys

sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
try:
    importlib.import_module("tests.doubles")
except Exception as error:  # `site` would print it, and go on with the real system
    sys.exit(f"the double could not be installed: {error!r}")
