"""Keeps groups in flight, and hands each step those that it trains on.

A group started at step k must be trained by step k + `rollout.max_staleness`. Sampling runs as far
ahead as lets every group meet that date, so none is ever dropped for its age, however slow it is.
With a staleness of 0 nothing runs ahead, and training is synchronous.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

import anyio
from anyio.abc import TaskGroup

from agentsdk.commands.rollouts import shuffle_seed
from agentsdk.config import Config
from agentsdk.data import draw_order
from agentsdk.records import Rollout
from agentsdk.runner.runner import Draw
from agentsdk_trainers.algorithms.advantages import has_signal

Group = list[Rollout]


class Position(TypedDict):
    """Every draw below `drawn` has been trained, but for those in `untrained`."""

    drawn: int
    untrained: list[int]


class RowSource(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: list[int], /) -> list[dict[str, Any]]: ...


class GroupRunner(Protocol):
    async def run_group(self, draw: Draw, *, step: int) -> Group: ...


@dataclass(slots=True)
class _Flight:
    due: int
    group: Group | None = None


class Sampler:
    def __init__(
        self,
        config: Config,
        rows: RowSource,
        runner: GroupRunner,
        tasks: TaskGroup,
        position: Position,
    ) -> None:
        self._config, self._rows, self._runner, self._tasks = config, rows, runner, tasks
        self._drawn = position["drawn"]
        self._unstarted = list(position["untrained"])
        self._flights: dict[int, _Flight] = {}  # by draw, oldest first
        self._landed = anyio.Event()

    @property
    def position(self) -> Position:
        return {"drawn": self._drawn, "untrained": sorted([*self._flights, *self._unstarted])}

    async def sample(self, step: int) -> tuple[list[Group], list[Group]]:
        """The groups that `step` trains on, and those that were replaced for want of signal."""
        rollout = self._config.rollout
        kept: list[Group] = []
        replaced: list[Group] = []
        for refills_left in range(rollout.refills, -1, -1):
            if wanted := rollout.prompts - len(kept):
                for group in await self._take(wanted, step):
                    useless = refills_left and not has_signal(group, self._config)
                    (replaced if useless else kept).append(group)
        return kept, replaced

    async def _take(self, wanted: int, step: int) -> list[Group]:
        rollout = self._config.rollout
        ahead = min(rollout.max_staleness, self._config.steps - step)
        self._start(wanted + ahead * rollout.prompts - len(self._flights), step)
        while (draws := self._choose(wanted, step)) is None:
            await self._landed.wait()
        groups = [self._flights.pop(draw).group or [] for draw in draws]
        for group in groups:
            for outcome in group:
                outcome.step = step
        return groups

    def _choose(self, wanted: int, step: int) -> list[int] | None:
        """The oldest finished groups, if later steps can still train all the others in time."""
        draws = [draw for draw, flight in self._flights.items() if flight.group is not None][
            :wanted
        ]
        if len(draws) < wanted:
            return None
        taken, size = set(draws), self._config.rollout.prompts
        dues = (flight.due for draw, flight in self._flights.items() if draw not in taken)
        return draws if all(step + 1 + i // size <= due for i, due in enumerate(dues)) else None

    def _start(self, count: int, step: int) -> None:
        draws = [self._next_draw() for _ in range(count)]
        for number, draw in zip(draws, self._read(draws), strict=True):
            self._flights[number] = flight = _Flight(step + self._config.rollout.max_staleness)
            self._tasks.start_soon(self._fly, flight, draw, step)

    def _next_draw(self) -> int:
        if self._unstarted:
            return self._unstarted.pop(0)
        self._drawn += 1
        return self._drawn - 1

    def _read(self, draws: Iterable[int]) -> list[Draw]:
        seed = shuffle_seed(self._config)
        places = [draw_order(draw, len(self._rows), seed) for draw in draws]
        rows = self._rows.take([row for _, row in places]) if places else []
        return [Draw(row, epoch, fields) for (epoch, row), fields in zip(places, rows, strict=True)]

    async def _fly(self, flight: _Flight, draw: Draw, step: int) -> None:
        flight.group = await self._runner.run_group(draw, step=step)
        self._landed.set()
        self._landed = anyio.Event()
