"""One step of reinforcement learning: from sampled rollouts to new weights in the engines."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from agentsdk.common.log import warn_once
from agentsdk.common.progress import phase
from agentsdk.common.threads import in_model_thread, in_thread
from agentsdk.config import Config
from agentsdk.errors import RunError
from agentsdk.records import Rollout
from agentsdk_trainers.algorithms.advantages import assign_advantages
from agentsdk_trainers.algorithms.loss import Objective
from agentsdk_trainers.algorithms.turns import has_advantage
from agentsdk_trainers.metrics import Metrics, prefixed, timed
from agentsdk_trainers.models import Models
from agentsdk_trainers.schedule import Position
from agentsdk_trainers.teacher import add_teacher_term, ask_teacher
from agentsdk_trainers.training import Training

_WITH_SIGNAL = "train/groups_with_signal"


@dataclass(frozen=True, slots=True)
class StepInput:
    rollouts: list[Rollout]
    """The groups to train on."""
    replaced: list[Rollout]
    """Those that dynamic sampling replaced. They are only stored."""
    position: Position
    """Where the data stands once this step is done."""


async def train_step(training: Training, sampled: StepInput, metrics: Metrics) -> None:
    """Take one step, and add what it measures to `metrics`."""
    runtime, models, config = training.runtime, training.models, training.config
    rollouts = sampled.rollouts

    metrics |= await in_thread(compute_advantages, rollouts, config)
    taught = await ask_teacher(rollouts, runtime)  # a teacher's own engine is still awake

    async with runtime.engines_asleep():
        metrics |= await in_model_thread(add_teacher_term, taught, models)
        metrics[_WITH_SIGNAL] = await in_thread(count_groups_with_signal, rollouts)
        async with training.committing(rollouts + sampled.replaced, sampled.position, metrics):
            metrics |= await in_model_thread(train_policies, rollouts, models, training.step + 1)

    with timed(metrics, "time/publish"), phase("syncing weights", training.step):
        await runtime.sync_weights()
        await training.opponents.refresh(training.step)


def compute_advantages(rollouts: Sequence[Rollout], config: Config) -> Metrics:
    """Give advantages to the groups in which the user's own loop has set none."""
    given = {
        rollout.group_id
        for rollout in rollouts
        if any(sample.advantage is not None for sample in rollout.samples)
    }
    unset = [rollout for rollout in rollouts if rollout.group_id not in given]
    return assign_advantages(unset, config) if unset else {}


def count_groups_with_signal(rollouts: Sequence[Rollout]) -> int:
    """How many groups have a token whose advantage is not 0."""
    with_signal = {
        rollout.group_id
        for rollout in rollouts
        for sample in rollout.samples
        if sample.advantage is not None and has_advantage(sample)
    }
    return len(with_signal)


def train_policies(rollouts: Sequence[Rollout], models: Models, step: int) -> Metrics:
    """Update each policy on its own samples. This blocks."""
    metrics: Metrics = {}
    began = time.perf_counter()
    for name, trainer in models.trainers.items():
        metrics |= prefixed(name, trainer.update_policy(rollouts, step))
    metrics |= models.measure_usage(time.perf_counter() - began)
    models.free_cache()  # before a colocated server wakes
    if not any(models.versions.values()):
        warn_once(
            "Nothing has been trained yet. Training needs a group whose rewards differ. "
            "Check the rewards, and that rollout.n is above 1 and the temperature is above 0."
        )
    return metrics


def check_trained(training: Training) -> None:
    """At the end of a run: refuse to pass off the model that it began with as a trained one."""
    config = training.config
    lines = [line for line in training.folder.metrics() if line["step"] > 0]
    had_signal = any(line.get(_WITH_SIGNAL, True) for line in lines)  # older lines do not tell
    # An entropy bonus or a loss of the user's needs no advantage. A KL term alone moves nothing.
    without_kl = config.algorithm.model_copy(update={"kl_coef": 0.0})
    needs_signal = Objective(without_kl).zero_without_advantage
    updated = any(training.models.versions.values())
    if lines and (not updated or (needs_signal and not had_signal)):
        raise RunError(
            f"Nothing was trained in {training.step} steps, so no model was exported: "
            f"{_why_untrained(lines, config)} Look at the rollouts with: agentsdk view "
            f"{training.folder.path}"
        )


def _why_untrained(lines: Sequence[Metrics], config: Config) -> str:
    count, empty, unscored = (
        sum(line[f"rollout/{name}"] for line in lines) for name in ("count", "empty", "unscored")
    )
    if empty == count:
        return (
            "no chat ever replied. Check that the agent calls `reply`, and that its prompts fit "
            "context_length."
        )
    if empty + unscored == count:
        return "no rollout got a reward. Return one from the agent's `run`, or give it to a chat."
    if config.sampling.temperature == 0:
        return "greedy replies are not trained. Set sampling.temperature above 0."
    if config.rollout.n == 1:
        return "a group of one rollout has nothing to be compared with. Raise rollout.n."
    return (
        "the rewards of the trained chats never differed within a group. If all replies are "
        "wrong, use easier prompts or partial rewards. If all are right, use harder prompts."
    )
