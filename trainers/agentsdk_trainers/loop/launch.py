"""Checks a config, opens all that its run needs, runs the loop and exports the result."""

from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import anyio

from agentsdk.agent.agent import Agent
from agentsdk.common.threads import in_thread
from agentsdk.config import Config
from agentsdk.data import Rows, load_rows
from agentsdk.errors import ConfigError, first_error
from agentsdk.policies.template import load_template
from agentsdk.runner.runner import Runner, check_agents
from agentsdk.store import Checkpoint, RunFolder
from agentsdk.store.trackers import open_trackers
from agentsdk_trainers.algorithms.advantages import ESTIMATORS
from agentsdk_trainers.algorithms.loss import LOSSES
from agentsdk_trainers.cluster import open_placement
from agentsdk_trainers.loop.models import Team
from agentsdk_trainers.loop.run import Line, Loop


@dataclass(frozen=True, slots=True)
class TrainResult:
    metrics: list[Line]
    """Every line of the run, those from before a resume too."""
    model: Path
    """The exported default policy, or the first that was trained where the default was not."""
    out: Path


async def run_training(
    config: Config, agent: type[Agent] | None, on_metrics: Callable[[Line], None] | None
) -> TrainResult:
    data = _load_and_check(config, agent)
    fingerprints = {key: rows.fingerprint for key, rows in data.items()}
    if agent:
        fingerprints["agent"] = agent.__qualname__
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
        loop = Loop(config, data, folder, team, runner, listeners, devices)
        with _ungrouped():
            async with anyio.create_task_group() as tasks:
                if placement:
                    tasks.start_soon(placement.watch)
                tasks.start_soon(loop.run, checkpoint, tasks)
        models = await in_thread(team.export, folder.path)
        return TrainResult(folder.metrics(), models[0], folder.path)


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
    for policy in (policy for base in config.bases() for policy in base.values()):
        load_template(policy, datetime.now())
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
def _ungrouped() -> Iterator[None]:
    """Callers catch RunError, not the group in which a task group wraps it."""
    try:
        yield
    except BaseExceptionGroup as group:
        error = first_error(group)
        raise error from error.__cause__
