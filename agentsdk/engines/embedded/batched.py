"""Runs the uncached tokens of all requests as one flat batch, each distinct prefix once."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from agentsdk.engines.embedded.attention import (
    MAX_QUERIES,
    Block,
    ExactBlock,
    KVCache,
    Layer,
    Pass,
    Run,
    attending,
    plan_blocks,
)
from agentsdk.engines.embedded.decoder import Decoder, Job, Logits
from agentsdk.engines.embedded.few_rows import FEW_ROWS, multiplying_few_rows
from agentsdk.engines.embedded.tree import Path, PrefixTree
from agentsdk.models.devices import HOST

STEP_TOKENS = 2048
"""Tokens a step, which bounds the activations."""
STEP_LOGITS = 256
"""Rows of logits a step."""
TILE = 16
"""Rows of every pass in deterministic mode."""


@dataclass
class Batch:
    """The tokens of one policy in one step. A token comes after its ancestors."""

    run_size: int
    token_ids: list[int] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)
    """By slot."""
    jobs: dict[int, list[Job]] = field(default_factory=lambda: defaultdict(list))
    """By the row that they sample from."""

    def add(self, job: Job, path: Path, start: int) -> None:
        """Run the path's tokens from `start` on. No run crosses a multiple of `run_size` rows."""
        slots = np.array(path.slots)
        while start < len(path):
            row = len(self.token_ids)
            end = min(len(path), start + self.run_size - row % self.run_size)
            self.runs.append(Run(slots[:end], end - start, row))
            self.rows.update(zip(path.slots[start:end], range(row, row + end - start), strict=True))
            self.token_ids += job.token_ids[start:end]
            start = end

    def sample(self, job: Job, path: Path) -> None:
        # Logits are not cached, so a token from an earlier step is run again.
        if path.end.slot not in self.rows:
            self.add(job, path, len(path) - 1)
        self.jobs[self.rows[path.end.slot]].append(job)


class BatchedDecoder(Decoder):
    run_size = MAX_QUERIES

    def __init__(self, model: nn.Module, dtype: torch.dtype, capacity: int) -> None:
        super().__init__(model, dtype)
        self.capacity = capacity
        self.cache = KVCache(capacity, dtype)
        self.layers: list[Layer] = []
        """The attention layers that the last pass went through."""
        self._tree = PrefixTree(capacity)
        self._paths: dict[Job, Path] = {}
        self._linears = [
            layer
            for layer in model.modules()
            if type(layer) is nn.Linear and "forward" not in vars(layer)
        ]

    def step(self, jobs: list[Job]) -> Iterator[Logits]:
        for policy, batch in self._schedule(deque(jobs)).items():
            if batch.runs:
                yield from self._run(policy, batch)

    def release(self, job: Job) -> None:
        if job in self._paths:
            self._tree.release(self._paths.pop(job))

    def forget(self, policy: str | None = None) -> None:
        if policy is None:
            self._tree = PrefixTree(self._tree.capacity)
            self.cache.layers.clear()
        else:
            self._tree.forget(policy)

    def _schedule(self, queue: deque[Job]) -> dict[str, Batch]:
        """Serve the oldest first. Where the cache is full, the youngest give up their place."""
        batches: dict[str, Batch] = defaultdict(lambda: Batch(self.run_size))
        while queue:
            budget = STEP_TOKENS - sum(len(batch.token_ids) for batch in batches.values())
            if budget <= 0 or sum(len(batch.jobs) for batch in batches.values()) >= STEP_LOGITS:
                break
            job = queue.popleft()
            path = self._cached_path(job)
            cached = len(path)
            new = job.token_ids[cached : cached + budget]
            while self._tree.room < len(new) and queue:
                self.release(queue.pop())
            if self._tree.room < len(new):
                break
            self._tree.grow(path, new)
            batch = batches[job.request.policy]
            batch.add(job, path, cached)
            if len(path) == len(job.token_ids):
                batch.sample(job, path)
        return batches

    def _cached_path(self, job: Job) -> Path:
        if job not in self._paths:
            self._paths[job] = self._tree.start(job.request.policy)
        self._tree.follow(self._paths[job], job.token_ids)
        return self._paths[job]

    def _run(self, policy: str, batch: Batch) -> Iterator[Logits]:
        on_host = self.device.type == HOST.type
        # An accelerator does far more pairs than a host in the time that one call takes.
        call_cost = 2_000 if on_host else 2_000_000
        blocks = plan_blocks(batch.runs, call_cost, self.device)
        few = on_host and self.dtype == torch.float32 and len(batch.token_ids) <= FEW_ROWS
        with multiplying_few_rows(self._linears if few else []):
            logits = self._pass(policy, batch.token_ids, batch.runs, blocks, list(batch.jobs))
        yield Logits(logits, list(batch.jobs.values()))

    def _pass(
        self,
        policy: str,
        token_ids: list[int],
        runs: list[Run],
        blocks: list[Block],
        keep: list[int],
    ) -> Tensor:
        """The logits of the rows in `keep`. Tokens beyond the runs are padding."""
        slots = np.concatenate([run.slots[-run.size :] for run in runs])
        positions = np.zeros((1, len(token_ids)), dtype=np.int64)
        positions[0, : len(slots)] = np.concatenate([run.positions for run in runs])
        self.layers = []
        current = Pass(self.cache, torch.from_numpy(slots).to(self.device), blocks, self.layers)
        with attending(self.config, current):
            output = self.forward(
                policy,
                token_ids,
                position_ids=torch.from_numpy(positions).to(self.device),
                logits_to_keep=torch.tensor(keep, dtype=torch.long, device=self.device),
                use_cache=False,
            )
        logits: Tensor = output.logits[0]
        return logits


class TiledDecoder(BatchedDecoder):
    """Gives every matrix product one shape, so that a row's result never depends on its batch."""

    run_size = TILE

    def _run(self, policy: str, batch: Batch) -> Iterator[Logits]:
        tiles = defaultdict(list)
        for run in batch.runs:
            tiles[run.row - run.row % TILE].append(run._replace(row=run.row % TILE))
        for first, runs in tiles.items():
            token_ids = (batch.token_ids[first : first + TILE] + [0] * TILE)[:TILE]
            blocks: list[Block] = [ExactBlock([run], [0], self.device) for run in runs]
            jobs = [batch.jobs.get(first + row, []) for row in range(TILE)]
            keep = list(range(TILE)) if any(jobs) else []
            yield Logits(self._pass(policy, token_ids, runs, blocks, keep), jobs[: len(keep)])
