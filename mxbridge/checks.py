"""The check of whole-number arguments, which every layer takes."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np


def whole(name: str, value: Any, least: int, wrong_type: type[Exception] = TypeError) -> int:
    """An argument as a plain int, checked to be ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        shown = repr(value) if np.isscalar(value) or value is None else f"a {type(value).__name__}"
        raise wrong_type(f"{name} must be an integer, {least} or more, but is {shown}.")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, but is {value}.")
    return int(value)
