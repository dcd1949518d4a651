"""Shares the packs of an update out between data-parallel ranks."""

from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np

from agentsdk_trainers.backends.packing.pack import Pack
from agentsdk_trainers.backends.packing.trees import PackPlan, Packs

# In a model of a few billion weights, attending to this many tokens costs as much as the
# rest of one token's pass.
_ATTENTION_PARITY = 16_384


class Share(Sequence[Pack]):
    """The packs of one rank. Those that travel as plans are built when the rank reads them."""

    def __init__(self, parts: list[Pack | PackPlan]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts)

    def __iter__(self) -> Iterator[Pack]:
        return map(_built, self.parts)

    @overload
    def __getitem__(self, place: int) -> Pack: ...
    @overload
    def __getitem__(self, place: slice) -> "Share": ...
    def __getitem__(self, place: int | slice) -> "Pack | Share":
        return Share(self.parts[place]) if isinstance(place, slice) else _built(self.parts[place])


def unbuilt(packs: Sequence[Pack]) -> Sequence[Pack | PackPlan]:
    return packs.plans if isinstance(packs, Packs) else packs


def cost(pack: Pack | PackPlan) -> float:
    """In tokens. A node's position is the number of ancestors that it attends to."""
    if isinstance(pack, PackPlan):
        return pack.nodes + (pack.pairs - pack.nodes) / _ATTENTION_PARITY
    return len(pack.tokens) + int(pack.positions.sum()) / _ATTENTION_PARITY


def plan_shares(costs: Sequence[float], ranks: int) -> list[list[int | None]]:
    """Each rank's packs, by their place in `costs`. None is a pass that trains nothing.

    Ranks meet in every pass, so all get the same number, and each pass takes packs of like cost.
    Within a pass, the costliest pack goes to the rank with the least work so far.
    """
    order = sorted(range(len(costs)), key=lambda place: -costs[place])
    shares: list[list[int | None]] = [[] for _ in range(ranks)]
    work = [0.0] * ranks
    for start in range(0, len(order), ranks):
        places = iter(order[start : start + ranks])
        for rank in sorted(range(ranks), key=work.__getitem__):
            place = next(places, None)
            shares[rank].append(place)
            work[rank] += 0 if place is None else costs[place]
    return shares


def share_packs(packs: Sequence[Pack], share: Sequence[int | None]) -> Share:
    parts = unbuilt(packs)
    return Share([_idle_pack(parts[0]) if at is None else _portable(parts[at]) for at in share])


def _portable(part: Pack | PackPlan) -> Pack | PackPlan:
    return part.portable() if isinstance(part, PackPlan) else part


def _built(part: Pack | PackPlan) -> Pack:
    return part.build() if isinstance(part, PackPlan) else part


def _idle_pack(like: Pack | PackPlan) -> Pack:
    zero, empty = np.zeros(1, dtype=np.int64), np.zeros(0, dtype=np.float32)
    names = like.column_names if isinstance(like, PackPlan) else list(like.columns)
    return Pack(
        tokens=zero,
        parents=zero - 1,
        positions=zero,
        ends=zero + 1,
        samples=zero[:0],
        offsets=zero,
        sources=zero[:0],
        targets=zero[:0],
        temperatures=empty,
        columns=dict.fromkeys(names, empty),
    )
