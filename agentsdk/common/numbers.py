"""The check of a number that user code gives."""

import math
from contextvars import ContextVar
from typing import Any

UNGRADED: ContextVar[bool] = ContextVar("ungraded", default=False)
"""Set in a rollout whose row has no answer: its grades are NaN, and none of them is recorded."""


def finite_number(value: Any, what: str) -> float:
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}: {value!r:.80}")
    if not math.isfinite(value) and not (UNGRADED.get() and math.isnan(value)):
        raise ValueError(f"{what} is {value}. It must be finite, or None where it is unknown.")
    return float(value)
