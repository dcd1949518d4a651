"""Put samples into prefix trees, so that each distinct prefix is run once.

In lexicographic order, a sample shares with all the earlier ones no more than it shares with the
one just before it. So a sort and one comparison a sample give the tree, in depth-first order.

`plan_packs` sorts the samples and cuts them into `PackPlan`s. A pack takes ten times the memory of
its plan, so `Packs` builds each one only when a back end reads it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agentsdk.common.log import warn_once
from agentsdk.policies.routing import UNKNOWN
from agentsdk.records import Routing, Sample, Turn, trained_by_turn
from agentsdk_trainers.backends.packing.image_marks import ImageMarks
from agentsdk_trainers.backends.packing.pack import Floats, Ints, Pack

_ID = np.dtype(">u4")  # Big-endian, so that the bytes sort as the ids do.


class _Path(NamedTuple):
    """A sample as the tree needs it. `ids` stops before the last trained token."""

    ids: bytes
    is_source: bytes
    """For each of `ids`, whether the next token is trained."""
    tiebreak: tuple[str, str, int]
    place: int
    last_target: int
    temperatures: list[float]
    """Of each turn that trains tokens, with their number in `turn_sizes`."""
    turn_sizes: list[int]
    columns: Mapping[str, NDArray[Any] | float]
    routing: Routing | None

    @property
    def length(self) -> int:
        return len(self.is_source)

    @property
    def trained(self) -> int:
        return sum(self.turn_sizes)

    def source_mask(self) -> NDArray[np.bool_]:
        return np.frombuffer(self.is_source, np.bool_)

    def targets(self) -> Ints:
        next_ids = np.empty(self.length, np.int64)
        next_ids[:-1], next_ids[-1] = np.frombuffer(self.ids, _ID)[1:], self.last_target
        return next_ids[self.source_mask()]


@dataclass
class PackPlan:
    """The paths of one pack, in order. Its sizes are known without building it."""

    paths: list[_Path]
    shared: list[int]
    """How many nodes each path shares with the one before."""
    marks: ImageMarks
    routed: bool
    """Whether the pack gets the routing of its samples."""
    columns: dict[str, Floats] = field(default_factory=dict)
    """Further columns of the whole pack, such as the scores of an earlier pass."""
    _conflicts: int | None = None

    def build(self) -> Pack:
        pack = self.marks.unmarked(_tree(self))
        self._conflicts = pack.routing_conflicts
        return pack

    def portable(self) -> "PackPlan":
        """A plan of the same pack that holds nothing else, for another process to build."""
        # One array travels faster than one for each path, and one number faster than either.
        arrays = {n for p in self.paths for n, x in p.columns.items() if not isinstance(x, float)}
        paths = [
            path._replace(
                columns={name: x for name, x in path.columns.items() if name not in arrays},
                routing=path.routing if self.routed else None,
            )
            for path in self.paths
        ]
        marks = self.marks.of(np.frombuffer(path.ids, _ID) for path in paths)
        columns = {name: _column(self.paths, name) for name in sorted(arrays)} | self.columns
        return PackPlan(paths, self.shared, marks, self.routed, columns)

    def note_conflicts(self, count: int) -> None:
        """Take `routing_conflicts` from the process that built the pack."""
        self._conflicts = count

    @property
    def routing_conflicts(self) -> int:
        return self.build().routing_conflicts if self._conflicts is None else self._conflicts

    @property
    def column_names(self) -> list[str]:
        return [*self.paths[0].columns, *self.columns]

    @property
    def samples(self) -> list[int]:
        return [path.place for path in self.paths]

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(path.trained for path in self.paths)]

    @property
    def nodes(self) -> int:
        return sum(path.length for path in self.paths) - sum(self.shared)

    @property
    def pairs(self) -> int:
        """Of a node and an ancestor, or of a node and itself."""
        spans = zip(self.shared, (path.length for path in self.paths), strict=True)
        return sum((stop * (stop + 1) - start * (start + 1)) // 2 for start, stop in spans)

    @cached_property
    def sources(self) -> int:
        """How many nodes predict a trained token."""
        is_source = np.zeros(max(p.length for p in self.paths), bool)  # along the latest path
        count = 0
        for path, fork in zip(self.paths, self.shared, strict=True):
            count += int(np.count_nonzero(is_source[fork:]))
            is_source[fork:] = False
            is_source[: path.length] |= path.source_mask()
        return count + int(np.count_nonzero(is_source))


class Packs(Sequence[Pack]):
    """Builds a pack whenever it is read, and keeps none."""

    def __init__(self, plans: list[PackPlan]) -> None:
        self.plans = plans

    def __len__(self) -> int:
        return len(self.plans)

    def __iter__(self) -> Iterator[Pack]:
        return (plan.build() for plan in self.plans)

    @overload
    def __getitem__(self, place: int) -> Pack: ...
    @overload
    def __getitem__(self, place: slice) -> "Packs": ...
    def __getitem__(self, place: int | slice) -> "Pack | Packs":
        return Packs(self.plans[place]) if isinstance(place, slice) else self.plans[place].build()


def plan_packs(
    samples: Sequence[Sample],
    columns: Mapping[str, Sequence[ArrayLike]],
    *,
    budget: int,
    share: bool = True,
) -> Packs:
    """Packs of at most `budget` nodes, whatever the order of `samples`.

    For each sample, a column has an array with one value a trained token, or one float for all. A
    sample longer than the budget gets a pack of its own. One with no trained token is in no pack.
    """
    marks = ImageMarks(samples)
    paths = [
        _path(sample, place, {name: column[place] for name, column in columns.items()}, marks)
        for place, sample in enumerate(samples)
        if np.count_nonzero(sample.compact.loss_mask)
    ]
    plans = []
    for own, shared in _shared_packs(paths, budget) if share else _unshared_packs(paths, budget):
        routed = any(path.routing is not None for path in own)
        plans.append(PackPlan(own, shared, marks, routed))
    return Packs(plans)


def build_packs(
    samples: Sequence[Sample],
    columns: Mapping[str, Sequence[ArrayLike]],
    *,
    budget: int,
    share: bool = True,
) -> list[Pack]:
    """All the packs of `plan_packs` at once, for a few samples."""
    return list(plan_packs(samples, columns, budget=budget, share=share))


def probe_pack(vocabulary: int, length: int) -> Pack:
    """Two roots with three branches each, for the checks at start."""
    rng = np.random.default_rng(0)
    samples = []
    for prompt in rng.integers(vocabulary, size=(2, 3)).tolist():
        for reply in rng.integers(vocabulary, size=(3, length)).tolist():
            samples.append(bare_sample(prompt, reply))
    return build_packs(samples, {}, budget=1024)[0]


def bare_sample(prompt: list[int], reply: list[int]) -> Sample:
    """A sample of no rollout, with only what packing needs."""
    token_ids = prompt + reply
    return Sample(
        rollout_id="",
        chat_id="",
        role="",
        policy="",
        token_ids=token_ids,
        loss_mask=[0] * len(prompt) + [1] * len(reply),
        logprobs=[],
        versions=[],
        turns=[Turn(len(prompt), len(token_ids), temperature=1.0, finish_reason="length")],
    )


def _path(sample: Sample, place: int, values: Mapping[str, ArrayLike], marks: ImageMarks) -> _Path:
    compact = sample.compact
    ids, mask = np.asarray(compact.token_ids), np.asarray(compact.loss_mask, bool)
    trained = mask.nonzero()[0]
    sizes = trained_by_turn(sample)
    temperatures = [t.temperature for t, size in zip(sample.turns, sizes, strict=True) if size]
    columns = {name: x if isinstance(x, float) else np.asarray(x) for name, x in values.items()}
    name = f"Chat {sample.chat_id} of rollout {sample.rollout_id}"
    if trained[0] == 0:
        raise ValueError(f"{name} trains its first token, which nothing predicts.")
    if sum(sizes) != len(trained):
        raise ValueError(f"{name} trains {len(trained)} tokens but has {sum(sizes)} temperatures.")
    for key, column in columns.items():
        if not isinstance(column, float) and column.shape != trained.shape:
            raise ValueError(f"{name} trains {len(trained)} tokens but has {column.size} {key}.")
    if min(temperatures) <= 0:
        raise ValueError(f"{name} trains a greedy turn.")
    for span in sample.images:
        if trained.searchsorted(span.offset) != trained.searchsorted(span.end):
            raise ValueError(f"{name} trains a token of an image.")
    last = int(trained[-1])
    return _Path(
        ids=marks.marked(ids[:last], sample.images).astype(_ID).tobytes(),
        is_source=mask[1 : last + 1].tobytes(),
        tiebreak=(sample.rollout_id, sample.chat_id, sample.part),
        place=place,
        last_target=int(ids[last]),
        temperatures=temperatures,
        turn_sizes=[size for size in sizes if size],
        columns=columns,
        routing=None if sample.routing is None else sample.routing[:last],
    )


def _shared_packs(paths: list[_Path], budget: int) -> Iterator[tuple[list[_Path], list[int]]]:
    """The `paths` and `shared` of each plan."""
    paths = sorted(paths, key=lambda path: (path.ids, path.tiebreak))
    shared = np.array([0, *(_common_length(a, b) for a, b in pairwise(paths))])
    nodes = np.cumsum([0, *(path.length for path in paths)])
    nodes[1:] -= np.cumsum(shared)[: len(paths)]
    start = repeated = 0
    while start < len(paths):
        stop = _cut(nodes, shared, start, budget)
        yield paths[start:stop], [0, *shared[start + 1 : stop].tolist()]
        repeated += shared[start]
        start = stop
    if repeated > nodes[-1]:
        warn_once(
            f"trainer.pack_tokens = {budget} leaves little room beside the shared prefixes, so "
            "more than half of the trainer's work repeats them. Raise it if memory allows."
        )


def _cut(nodes: Ints, shared: Ints, start: int, budget: int) -> int:
    """Where the pack that begins at `start` ends. The first i paths make `nodes[i]` nodes.

    The next pack runs again what is shared across the cut, so once this one is half full, it ends
    where the least is shared: between two groups rather than inside one.
    """
    before = nodes[start] - shared[start]
    half, full = np.searchsorted(nodes, [before + budget // 2, before + budget], side="right")
    last = max(int(full) - 1, start + 1)
    if last == len(shared):
        return last
    first = min(max(int(half), start + 1), last)
    return last - int(shared[first : last + 1][::-1].argmin())


def _unshared_packs(paths: list[_Path], budget: int) -> Iterator[tuple[list[_Path], list[int]]]:
    """Samples of like length, so that a pack also fits the budget as a padded batch."""
    paths = sorted(paths, key=lambda path: (-path.length, path.ids, path.tiebreak))
    start = 0
    while start < len(paths):
        batch = paths[start : start + max(1, budget // paths[start].length)]
        yield batch, [0] * len(batch)
        start += len(batch)


def _common_length(a: _Path, b: _Path) -> int:
    length = min(a.length, b.length)
    differs = np.frombuffer(a.ids, np.uint32, length) != np.frombuffer(b.ids, np.uint32, length)
    first = int(differs.argmax())
    return first if differs[first] else length


def _tree(plan: PackPlan) -> Pack:
    paths, size = plan.paths, plan.nodes
    tokens, positions = np.empty(size, np.int64), np.empty(size, np.int64)
    parents = np.arange(size) - 1
    ends = np.full(size, size)
    node_at = np.empty(max(p.length for p in paths), np.int64)  # By depth, along the latest path.
    sources, routed = [], []
    start = depth = 0  # the nodes so far, and the length of the latest path
    for path, fork in zip(paths, plan.shared, strict=True):
        ends[node_at[fork:depth]] = start  # the branch that this path leaves is complete
        depth = path.length
        stop = start + depth - fork
        if stop > start:
            tokens[start:stop] = np.frombuffer(path.ids, _ID)[fork:]
            positions[start:stop] = np.arange(fork, depth)
            parents[start] = node_at[fork - 1] if fork else -1
            node_at[fork:depth] = np.arange(start, stop)
        source_depths = path.source_mask().nonzero()[0]
        sources.append(node_at[source_depths])
        if plan.routed and path.routing is not None:
            routed.append((path.routing, node_at[: len(path.routing)].copy(), source_depths))
        start = stop
    routing, conflicts = _one_routing(routed, size) if routed else (None, 0)
    temperatures = np.array([each for path in paths for each in path.temperatures], np.float32)
    return Pack(
        tokens=tokens,
        parents=parents,
        positions=positions,
        ends=ends,
        samples=np.array(plan.samples),
        offsets=np.array(plan.offsets),
        sources=np.concatenate(sources),
        targets=np.concatenate([path.targets() for path in paths]),
        temperatures=temperatures.repeat([size for path in paths for size in path.turn_sizes]),
        columns={name: _column(paths, name) for name in paths[0].columns} | plan.columns,
        routing=routing,
        routing_conflicts=conflicts,
    )


def _column(paths: Sequence[_Path], name: str) -> Floats:
    column = np.empty(sum(path.trained for path in paths), np.float32)
    start = 0
    for path in paths:
        column[start : start + path.trained] = path.columns[name]
        start += path.trained
    return column


def _one_routing(paths: Sequence[tuple[Routing, Ints, Ints]], size: int) -> tuple[Routing, int]:
    """Each node's experts, and the count of conflicts, from each path's routing, nodes and sources.

    A shared node is run once, so it has one routing: that of the first path which predicts a
    trained token at it, or else that of the first path which knows one.
    """
    table = np.full((size, *paths[0][0].shape[1:]), UNKNOWN, paths[0][0].dtype)

    def fill(nodes: Ints, routing: Routing) -> None:
        held = table[nodes]
        table[nodes] = np.where(held == UNKNOWN, routing, held)

    for routing, nodes, sources in paths:
        known = sources[sources < len(nodes)]
        fill(nodes[known], routing[known])
    conflicts = 0
    for routing, nodes, _ in paths:
        fill(nodes, routing)
        held = table[nodes]
        differs = ((held != routing) & (routing != UNKNOWN)).any(axis=(1, 2))
        # Only these few are sorted, to see whether more than their order differs.
        held, own = np.sort(held[differs]), np.sort(routing[differs])
        conflicts += int(((held != own) & (own != UNKNOWN)).any(axis=(1, 2)).sum())
    return table, conflicts
