"""The one training loop.

    rows ─▶ Sampler ─▶ Runner ─▶ agent ⇄ engine ◀──────────── weights ─────────┐
               │                                                               │
               └─▶ groups ─▶ advantages ─▶ Trainer: loss weights, packs ─▶ back end
                                              │
                          run folder ◀────────┴─ rollouts, metrics, checkpoints, model

A step stores its rollouts, then its metrics, then its checkpoint. A resumed run drops whatever was
stored after its checkpoint, so nothing is missing or doubled.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import anyio
from anyio.abc import TaskGroup

from agentsdk.commands.rollouts import run_rows
from agentsdk.common.log import logger
from agentsdk.common.threads import in_model_thread, in_thread
from agentsdk.config import Config
from agentsdk.data import Rows
from agentsdk.errors import AgentSDKError
from agentsdk.records import Rollout
from agentsdk.runner.metrics import evaluation_metrics, summarize
from agentsdk.runner.runner import Runner, check_failures, check_roles
from agentsdk.store import Checkpoint, RunFolder
from agentsdk_trainers.algorithms.advantages import assign_advantages
from agentsdk_trainers.loop.checkpoints import Progress, check_references, identify_references
from agentsdk_trainers.loop.models import Team
from agentsdk_trainers.loop.schedule import Position, Sampler

Line = dict[str, Any]


class Loop:
    """Runs the steps, on parts that are open already."""

    def __init__(
        self,
        config: Config,
        data: dict[str, Rows],
        folder: RunFolder,
        team: Team,
        runner: Runner,
        listeners: list[Callable[[Line], None]],
        devices: int,
    ) -> None:
        self._config, self._data, self._folder = config, data, folder
        self._team, self._runner, self._listeners, self._devices = team, runner, listeners, devices
        self._progress = Progress()
        self._unsaved = False  # whether the back ends stand at `_progress`, and no checkpoint does

    async def run(self, checkpoint: Checkpoint | None, tasks: TaskGroup) -> None:
        await self._start(checkpoint)
        rows, position = self._data["data.train"], self._progress.position
        sampler = Sampler(self._config, rows, self._runner, tasks, position)
        try:
            if all(line["step"] != self._progress.step for line in self._folder.metrics()):
                await self._report()
            for step in range(self._progress.step + 1, self._config.steps + 1):
                await self._step(step, sampler)
                await self._report()
                if step % self._config.checkpoint.every == 0 or step == self._config.steps:
                    await self._save()
        except BaseException:
            await self._save_on_exit()
            raise
        tasks.cancel_scope.cancel()

    async def _start(self, checkpoint: Checkpoint | None) -> None:
        references = identify_references(self._config)
        if checkpoint:
            self._progress = Progress(**checkpoint.state)
            check_references(self._progress.references, references)
            await in_thread(self._team.load, checkpoint.folder, self._progress.versions)
            logger.info("Resuming after step %d.", checkpoint.step)
        self._progress = replace(self._progress, references=self._progress.references | references)
        await self._team.publish()
        await self._team.verify()
        for name, policy in self._runner.policies.items():
            self._folder.save_tokenizer(name, policy.template.tokenizer)

    async def _step(self, step: int, sampler: Sampler) -> None:
        config, line, began = self._config, Line(), time.perf_counter()
        with _timed(line, "time/sample"):
            kept, replaced = await sampler.sample(step)
        trained = [rollout for group in kept for rollout in group]
        rollouts = trained + [rollout for group in replaced for rollout in group]
        line |= await in_thread(self._assess, trained, rollouts)
        if config.rollout.refills:
            line["rollout/groups_replaced"] = len(replaced)
        async with self._team.engines_asleep():
            await self._train(step, trained, rollouts, sampler.position, line)
        with _timed(line, "time/publish"):
            await self._team.publish()
        tokens = sum(len(sample.token_ids) for rollout in rollouts for sample in rollout.samples)
        line["time/step"] = time.perf_counter() - began
        line["perf/tokens_per_second_per_device"] = tokens / line["time/step"] / self._devices

    def _assess(self, trained: list[Rollout], rollouts: list[Rollout]) -> dict[str, float]:
        check_failures(rollouts, self._config)
        check_roles(rollouts, self._config)
        summary = summarize(rollouts, self._config.algorithm.reward_weights)
        return summary | self._team.inspect(trained) | assign_advantages(trained, self._config)

    async def _train(
        self,
        step: int,
        trained: list[Rollout],
        rollouts: list[Rollout],
        position: Position,
        line: Line,
    ) -> None:
        """Once begun, this is finished even after a signal: half a step could not be saved."""
        await anyio.lowlevel.checkpoint()
        self._unsaved = False
        with anyio.CancelScope(shield=True):
            with _timed(line, "time/train"):
                line |= await in_model_thread(self._team.train, trained, step)
            with _timed(line, "time/store"):
                await in_thread(self._folder.write_rollouts, step, rollouts)
        self._progress = replace(
            self._progress, step=step, position=position, versions=self._team.versions, line=line
        )
        self._unsaved = True

    async def _report(self) -> None:
        """Evaluate if that is due, and write the line of the step."""
        step, every = self._progress.step, self._config.eval.every
        line = dict(self._progress.line)
        due = step in (0, self._config.steps) or (every and step % every == 0)
        if due and "data.eval" in self._data:
            with _timed(line, "time/eval"):
                line |= await self._evaluate(step)
        if line:
            line = {"step": step} | line
            self._folder.write_metrics(line)
            for listener in self._listeners:
                listener(line)

    async def _evaluate(self, step: int) -> dict[str, float]:
        rollouts = await run_rows(self._runner, self._data["data.eval"], step=step, evaluation=True)
        check_failures(rollouts, self._config)
        with anyio.CancelScope(shield=True):
            await in_thread(self._folder.write_rollouts, step, rollouts, True)
        return evaluation_metrics(rollouts, self._config.algorithm.reward_weights)

    async def _save(self) -> None:
        def save() -> None:
            with self._folder.checkpoint(self._progress.step, asdict(self._progress)) as folder:
                self._team.save(folder)

        self._unsaved = False  # a save that fails is not tried again on the way out
        with anyio.CancelScope(shield=True):
            await in_thread(save)

    async def _save_on_exit(self) -> None:
        """Keep the finished steps. If that fails too, the first error is still the one raised."""
        if self._unsaved:
            try:
                await self._save()
            except AgentSDKError as error:
                logger.warning("Step %d could not be saved: %s", self._progress.step, error)
            else:
                logger.warning("Saved step %d. The same command resumes.", self._progress.step)


@contextmanager
def _timed(line: Line, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    line[name] = time.perf_counter() - began
