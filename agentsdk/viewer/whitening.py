"""GDPO ends by shifting and scaling a whole batch. This reads the shift and the scale back."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict


class Whitening(TypedDict):
    mean: float
    std: float


def whitening(
    samples: Iterable[Mapping[str, Any]], weights: Mapping[str, float]
) -> Whitening | None:
    """The one shift and scale that give every stored advantage, or None if there is no such pair.

    There is none if a teacher added to the advantages, or if the weights were not these.
    """
    pairs = [
        (_weighted_sum(dict(sample["baselines"]), weights), sample["advantage"])
        for sample in samples
        if sample["advantage"] is not None and sample["baselines"]
    ]
    if not pairs:
        return None
    (low, lowest), (high, highest) = min(pairs), max(pairs)
    if low == high or lowest >= highest:
        return None
    std = (high - low) / (highest - lowest)
    mean = low - lowest * std
    fits = all(math.isclose((total - mean) / std, given, abs_tol=1e-6) for total, given in pairs)
    return Whitening(mean=round(mean, 12), std=std) if fits else None


def _weighted_sum(
    baselines: Mapping[str, Mapping[str, float]], weights: Mapping[str, float]
) -> float:
    return sum(
        weights.get(name, 1.0) * (baseline["reward"] - baseline["mean"]) / (baseline["std"] + 1e-6)
        for name, baseline in baselines.items()
    )
