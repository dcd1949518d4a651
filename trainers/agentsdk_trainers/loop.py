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
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from agentsdk.agent import Agent
from agentsdk.commands import run_rows
from agentsdk.config import Config
from agentsdk.data import Rows, load_rows
from agentsdk.errors import AgentSDKError, ConfigError
from agentsdk.evaluation import evaluation_metrics, summarize
from agentsdk.log import logger
from agentsdk.records import Rollout
from agentsdk.runner import Runner, check_agents, check_failures
from agentsdk.store import Checkpoint, RunFolder
from agentsdk.threads import in_thread
from agentsdk.trackers import open_trackers
from agentsdk_trainers.advantages import ESTIMATORS, assign_advantages
from agentsdk_trainers.checkpoints import Progress, check_references, identify_references
from agentsdk_trainers.cluster import open_placement
from agentsdk_trainers.loss import LOSSES
from agentsdk_trainers.sampler import Sampler
from agentsdk_trainers.team import Team

Line = dict[str, Any]


@dataclass(frozen=True, slots=True)
class TrainResult:
    metrics: list[Line]
    """Every line of the run, those from before a resume too."""
    model: Path
    """The exported default policy, or the first trained one where the default is not."""
    out: Path


async def run_training(
    config: Config, agent: type[Agent] | None, on_metrics: Callable[[Line], None] | None
) -> TrainResult:
    data = _load_and_check(config, agent)
    fingerprints = {key: rows.fingerprint for key, rows in data.items()}
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(RunFolder(config, "train", fingerprints))
        checkpoint = _rewind(folder, config)
        listeners = [stack.enter_context(open_trackers(config)), *filter(None, [on_metrics])]
        placement = stack.enter_context(open_placement(config))
        team = await stack.enter_async_context(Team(config, placement))
        runner = await stack.enter_async_context(
            (placement.runner if placement else Runner)(
                config, team.engines, agent=agent, started=folder.started
            )
        )
        devices = placement.device_count if placement else 1
        loop = _Loop(config, data, folder, team, runner, listeners, devices)
        with _first_error():
            async with anyio.create_task_group() as tasks:
                if placement:
                    tasks.start_soon(placement.watch)
                tasks.start_soon(loop.run, checkpoint, tasks)
        models = await in_thread(team.export, folder.path)
        return TrainResult(folder.metrics(), models[0], folder.path)


class _Loop:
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
            if name in self._team.engines:
                self._folder.save_tokenizer(name, policy.template.tokenizer)

    async def _step(self, step: int, sampler: Sampler) -> None:
        config, line, began = self._config, Line(), time.perf_counter()
        with _timed(line, "time/sample"):
            kept, replaced = await sampler.sample(step)
        trained = [rollout for group in kept for rollout in group]
        rollouts = trained + [rollout for group in replaced for rollout in group]
        check_failures(rollouts, config)
        line |= summarize(rollouts, config.algorithm.reward_weights)
        if config.rollout.refills:
            line["rollout/groups_replaced"] = len(replaced)
        async with self._team.engines_asleep():
            with anyio.CancelScope(shield=True):  # half a step could not be saved
                await in_thread(self._train, step, trained, rollouts, line)
                self._progress = Progress(
                    step, sampler.position, self._team.versions, self._progress.references, line
                )
                self._unsaved = True
        with _timed(line, "time/publish"):
            await self._team.publish()
        tokens = sum(len(sample.token_ids) for rollout in rollouts for sample in rollout.samples)
        line["time/step"] = time.perf_counter() - began
        line["perf/tokens_per_second_per_device"] = tokens / line["time/step"] / self._devices

    def _train(
        self, step: int, trained: list[Rollout], rollouts: list[Rollout], line: Line
    ) -> None:
        with _timed(line, "time/train"):
            line |= self._team.inspect(trained) | assign_advantages(trained, self._config)
            self._unsaved = False
            line |= self._team.train(trained, step)
        with _timed(line, "time/store"):
            self._folder.write_rollouts(step, rollouts)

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


def _load_and_check(config: Config, agent: type[Agent] | None) -> dict[str, Rows]:
    """The rows by config key, once all is checked that can be before a model loads."""
    if not any(policy.trained for policy in config.all_policies().values()):
        raise ConfigError("No policy can be trained: each is frozen or behind an api.")
    if config.rollout.max_staleness and config.algorithm.importance == "none":
        raise ConfigError('Stale rollouts need algorithm.importance="token" or "sequence".')
    data = {"data.train": load_rows(config.data.train)}
    if config.data.eval is not None:
        data["data.eval"] = load_rows(config.data.eval)
    for rows in data.values():
        check_agents(config, rows, agent)
    # After the agents, whose files may register these.
    ESTIMATORS.resolve(config.algorithm.name)
    LOSSES.resolve(config.algorithm.loss)
    return data


def _rewind(folder: RunFolder, config: Config) -> Checkpoint | None:
    checkpoint = folder.latest_checkpoint()
    if checkpoint and checkpoint.step > config.steps:
        raise ConfigError(
            f"{folder.path} has been trained for {checkpoint.step} steps, but steps is "
            f"{config.steps}. Raise it to go on, or set out= to a new folder."
        )
    folder.rewind(checkpoint.step if checkpoint else 0)
    return checkpoint


@contextmanager
def _timed(line: Line, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    line[name] = time.perf_counter() - began


@contextmanager
def _first_error() -> Iterator[None]:
    """Callers catch RunError, not the group in which a task group wraps it."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__
