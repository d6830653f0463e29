"""Hypothesis strategies, and a check that an object survives being saved and loaded."""

from mmstore.testing._round_trip import assert_round_trips
from mmstore.testing._strategies import descs, networks, tensors

__all__ = ["assert_round_trips", "descs", "networks", "tensors"]
