"""A runner whose groups are played by rollout workers, which it replaces when they are lost."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Self

import anyio

from agentsdk.agent.agent import Agent
from agentsdk.common.garbage import collecting_seldom
from agentsdk.common.log import logger
from agentsdk.common.threads import gather
from agentsdk.config import Config
from agentsdk.errors import RunError
from agentsdk.policies.generation import Generator
from agentsdk.records import Rollout
from agentsdk.runner.activity import Activity
from agentsdk.runner.runner import Draw, Runner
from agentsdk.runtime.cluster.driver_code import DriverCode
from agentsdk.runtime.cluster.reservation import Reservation
from agentsdk.runtime.cluster.rollout_worker import (
    VIEWS,
    Opening,
    RolloutWorker,
    pickle_definitions,
)
from agentsdk.runtime.cluster.worker_handle import START_SECONDS, WorkerHandle, WorkerLost

_TRIES = 4
_POLL_SECONDS = 0.1
# Ray queues an actor's calls beyond its limit, and a queued answer would be a deadlock.
_NO_LIMIT = 1_000_000


class RayRunner(Runner):
    def __init__(
        self,
        config: Config,
        engines: Mapping[str, Generator],
        cpus: Sequence[Reservation],
        *,
        agent: type[Agent] | None,
        started: datetime,
    ) -> None:
        super().__init__(config, engines, agent=agent, started=started)
        self._engines = engines
        self._cpus = cpus
        share = math.ceil(config.rollout.concurrency / len(cpus))
        rollout = config.rollout.model_copy(update={"concurrency": share})
        definitions = pickle_definitions(config, self.agents.find(None))
        of_worker = config.model_copy(update={"rollout": rollout})
        self._openings = [
            Opening(of_worker, definitions, started, index / len(cpus))
            for index in range(len(cpus))
        ]
        self._code = DriverCode.collect()
        self._waiting = 0

    async def __aenter__(self) -> Self:
        self._workers = [self._start(index) for index in range(len(self._cpus))]
        try:
            await gather(*(worker.ready() for worker in self._workers))
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, WorkerLost):
                raise RunError(f"A rollout worker died while it started: {error}") from error
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await gather(*(worker.close() for worker in self._workers))

    async def run_group(self, draw: Draw, *, step: int, evaluation: bool = False) -> list[Rollout]:
        for _ in range(_TRIES):
            worker = await self._least_busy()
            try:
                with collecting_seldom():
                    return await worker.run_group(draw, step, evaluation)
            except WorkerLost as error:
                death = error
                await self._replace(worker, error)
        raise RunError(
            f"A rollout worker died in each of {_TRIES} tries of row {draw.row}: {death}"
        )

    async def activity(self, evaluation: bool) -> Activity:
        of_workers = await gather(*(worker.activity(evaluation) for worker in self._workers))
        return Activity(*map(sum, zip(*of_workers, strict=True)))

    async def _least_busy(self) -> WorkerHandle:
        """Of those whose start has ended. If there is none, the first to get a node."""
        if all(worker.is_starting for worker in self._workers):
            await self._wait_for_a_worker()
        return min(self._workers, key=lambda worker: (worker.is_starting, worker.groups))

    async def _wait_for_a_worker(self) -> None:
        if not self._waiting:
            logger.warning(
                f"No rollout worker is left. Waiting at most {START_SECONDS} s for a new one, "
                "which needs a node with a free CPU."
            )
        self._waiting += 1
        try:
            with anyio.move_on_after(START_SECONDS):
                while all(worker.is_starting for worker in self._workers):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                return
        finally:
            self._waiting -= 1
        raise RunError(f"No rollout worker has started in {START_SECONDS} s. Is a node gone?")

    def _start(self, index: int) -> WorkerHandle:
        actor = self._cpus[index].start(
            RolloutWorker, 0, self._code, max_concurrency=_NO_LIMIT, concurrency_groups={VIEWS: 1}
        )
        return WorkerHandle(actor, self._openings[index], self._engines)

    async def _replace(self, worker: WorkerHandle, why: WorkerLost) -> None:
        if worker in self._workers:  # else another of its groups has seen to it
            index = self._workers.index(worker)
            logger.warning(
                "Rollout worker %d was lost, and its rollouts are run again. %s", index, why
            )
            self._workers[index] = self._start(index)
            await worker.kill()
