"""The check of a number that user code gives."""

import math
from typing import Any


def finite_number(value: Any, what: str) -> float:
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}: {value!r:.80}")
    if not math.isfinite(value):
        raise ValueError(f"{what} is {value}. It must be finite, or None where it is unknown.")
    return float(value)
