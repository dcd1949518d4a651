"""Rewards to advantages: the estimators, and how their values reach the samples."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from agentsdk.common.registry import Registered, Registry
from agentsdk.config import AlgorithmConfig, Config
from agentsdk.errors import RunError
from agentsdk.records import Rollout
from agentsdk_trainers.algorithms.batch import Batch, Values
from agentsdk_trainers.algorithms.scoring import ScoredChat, check_components, score_chats
from agentsdk_trainers.algorithms.turns import set_advantages

Estimator = Callable[[Batch], Values]
"""Gives one advantage for each chat of the batch, for each turn, or for each trained token."""
ESTIMATORS: Registry[Estimator] = Registry("estimator")


def register_estimator(name: str) -> Callable[[Registered], Registered]:
    """Register a function that takes a `Batch` and returns a flat array of advantages.

    The array has a value for each of `batch.chats`, each of `batch.turns` or each trained token.

    Args:
        name: The value of `algorithm.name` that selects it.

    Example:
        @register_estimator("raw_reward")
        def raw_reward(batch):
            return [chat.total for chat in batch.chats]
    """
    return ESTIMATORS.register(name)


@register_estimator("grpo")
def grpo(batch: Batch) -> Values:
    return batch.compare().normalized


@register_estimator("dr_grpo")
def dr_grpo(batch: Batch) -> Values:
    total = batch.compare()
    return total.reward - total.mean


@register_estimator("rloo")
def rloo(batch: Batch) -> Values:
    return batch.compare().above_others


@register_estimator("gdpo")
def gdpo(batch: Batch) -> Values:
    summed = np.zeros(len(batch.chats))
    for name in sorted({name for chat in batch.chats for name in chat.components}):
        summed += batch.config.reward_weights.get(name, 1.0) * batch.compare(name).normalized
    return batch.whiten(summed)


@register_estimator("turn")
def by_turn(batch: Batch) -> Values:
    return batch.compare_turns(lambda turn: f"turn {turn.number}").normalized


@register_estimator("gigpo")
def gigpo(batch: Batch) -> Values:
    by_state = batch.compare_turns(lambda turn: f"state {turn.state}")
    return batch.per_turn(batch.compare().normalized) + by_state.normalized


@register_estimator("none")
def no_advantage(batch: Batch) -> Values:
    """For learning from a teacher alone, with rewards that are only logged."""
    return np.zeros(len(batch.chats))


def assign_advantages(rollouts: Sequence[Rollout], config: Config) -> dict[str, float]:
    """Fill in `advantage` and `baselines` on the samples. A dropped sample keeps None.

    Args:
        rollouts: Whole groups, usually those of one step.
        config: The run's config, whose `algorithm.name` selects the estimator.

    Returns:
        Metrics, such as the number of chats that had no reward.

    Example:
        assign_advantages(rollouts, config)
        print([sample.advantage for sample in rollouts[0].samples])
    """
    scoring = score_chats(rollouts, config)
    check_components(rollouts, scoring, config)
    for chat, values in _estimate(scoring.chats, config.algorithm):
        # With one value, even a sample with no trained token shows the advantage of its chat.
        is_uniform = len(values) == 1 or (values == values[0]).all()
        start = 0
        for sample in chat.samples:
            stop = start + len(sample.compact.logprobs)
            set_advantages(sample, values[:1] if is_uniform else values[start:stop])
            start = stop
    return {"reward/absent_chats": scoring.absent}


def has_signal(group: Sequence[Rollout], config: Config) -> bool:
    """Whether this group, taken alone, gives any chat an advantage."""
    chats = score_chats(group, config).chats
    return any(values.any() for _, values in _estimate(chats, config.algorithm))


def _estimate(
    chats: list[ScoredChat], config: AlgorithmConfig
) -> Iterator[tuple[ScoredChat, Values]]:
    """Run the estimator once per policy. Yield each chat with its values, as in `_by_chat`."""
    estimator = ESTIMATORS.resolve(config.name)
    for policy in dict.fromkeys(chat.samples[0].policy for chat in chats):
        batch = Batch([chat for chat in chats if chat.samples[0].policy == policy], config)
        values = _by_chat(np.asarray(estimator(batch), dtype=np.float64), batch)
        yield from zip(batch.chats, values, strict=True)


def _by_chat(values: Values, batch: Batch) -> list[Values]:
    """For each chat, one advantage or one per trained token.

    The number of an estimator's values tells what they are for. That is never ambiguous: every chat
    has a turn and every turn has a token, so two of the counts are equal only where they count the
    same things.
    """
    tokens = [chat.tokens for chat in batch.chats]
    if np.isfinite(values).all():
        if values.shape == (len(batch.chats),):
            return list(values[:, None])
        if values.shape == (sum(tokens),):
            return np.split(values, np.cumsum(tokens)[:-1])
        if values.shape == (len(batch.turns),):
            return _by_chat(np.repeat(values, [turn.tokens for turn in batch.turns]), batch)
    raise RunError(
        f"The estimator {batch.config.name!r} must give one finite advantage for each of "
        f"{len(batch.chats)} chats, {len(batch.turns)} turns or {sum(tokens)} trained tokens, "
        f"but gave {values}."
    )
