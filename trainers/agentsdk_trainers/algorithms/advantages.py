"""Rewards to advantages. A baseline belongs to a group and a role, and counts a rollout once."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agentsdk.common.registry import Registered, Registry
from agentsdk.config import AlgorithmConfig, Config
from agentsdk.errors import RunError
from agentsdk.records import Baseline, Rollout
from agentsdk_trainers.algorithms.scoring import ScoredChat, check_components, score_chats

Values = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Comparison:
    """One value a chat. All are 0 for a chat whose role lacks the component."""

    reward: Values
    mean: Values
    std: Values
    rollouts: Values
    rollout_mean: Values
    """The mean over the compared chats of the chat's own rollout."""

    @property
    def normalized(self) -> Values:
        return (self.reward - self.mean) / (self.std + 1e-6)


@dataclass(frozen=True, slots=True)
class Batch:
    """What an estimator is given: one policy's scored chats of one step.

    Attributes:
        chats: Each has its `rollout`, `role`, `samples`, reward `components` and `total`.
        config: The `algorithm.*` keys.

    Example:
        def above_mean(batch: Batch):
            total = batch.compare()
            return np.maximum(total.reward - total.mean, 0)
    """

    chats: list[ScoredChat]
    config: AlgorithmConfig

    def compare(self, component: str | None = None) -> Comparison:
        """Compare each chat's reward with those of its group and role, and record the baseline.

        Args:
            component: The reward component to compare. By default the weighted total.

        Returns:
            Arrays with one value per chat: `reward`, the baseline's `mean` and `std`, and
            `normalized`, which is the GRPO advantage.

        Example:
            advantages = batch.compare("accuracy").normalized
        """
        table = np.zeros((len(self.chats), 5))
        for pool, members in self._pools(component):
            chats = [self.chats[i] for i in members]
            rewards = np.array([c.components[component] if component else c.total for c in chats])
            mean, variance, rollouts = _moments(rewards, _rollout_shares(chats))
            ids = np.array([chat.rollout.rollout_id for chat in chats])
            for i, chat, reward in zip(members, chats, rewards.tolist(), strict=True):
                baseline = Baseline(pool, reward, mean, math.sqrt(variance), rollouts)
                own = reward + np.mean(rewards[ids == chat.rollout.rollout_id] - reward)
                table[i] = reward, mean, baseline.std, rollouts, own
                for sample in chat.samples:
                    sample.baselines[component or "total"] = baseline
        return Comparison(*table.T)

    def whiten(self, values: Values) -> Values:
        """Shift and scale to mean 0 and variance 1 over the whole batch.

        Args:
            values: One value per chat. `algorithm.whiten` says whether each rollout or each token
                counts once.

        Example:
            advantages = batch.whiten(batch.compare().normalized)
        """
        tokens = np.array([chat.tokens for chat in self.chats], dtype=np.float64)
        counts = tokens if self.config.whiten == "token" else _rollout_shares(self.chats)
        mean, variance, _ = _moments(values, counts)
        # Rounding error in a mean of 0 would give signal to groups that have none.
        return (values - (0.0 if abs(mean) < 1e-12 else mean)) / math.sqrt(variance + 1e-8)

    def _pools(self, component: str | None) -> Iterator[tuple[str, list[int]]]:
        pools = defaultdict(list)
        for i, chat in enumerate(self.chats):
            if component is None or component in chat.components:
                pool = "all roles" if self.config.pool_roles else chat.role
                pools[chat.rollout.group_id, pool].append(i)
        return ((pool, members) for (_, pool), members in pools.items())


Estimator = Callable[[Batch], Values]
"""Gives one advantage for each chat of the batch."""
ESTIMATORS: Registry[Estimator] = Registry("estimator")


def register_estimator(name: str) -> Callable[[Registered], Registered]:
    """Register a function that takes a `Batch` and returns one advantage per chat.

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
    total = batch.compare()
    others = total.mean + (total.mean - total.rollout_mean) / np.maximum(total.rollouts - 1, 1)
    return np.where(total.rollouts > 1, total.reward - others, 0.0)


@register_estimator("gdpo")
def gdpo(batch: Batch) -> Values:
    summed = np.zeros(len(batch.chats))
    for name in sorted({name for chat in batch.chats for name in chat.components}):
        summed += batch.config.reward_weights.get(name, 1.0) * batch.compare(name).normalized
    return batch.whiten(summed)


def assign_advantages(rollouts: Sequence[Rollout], config: Config) -> dict[str, float]:
    """Fill in `advantage` and `baselines` on the samples. Those left out of training keep None.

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
    for chat, advantage in _estimate(scoring.chats, config.algorithm):
        for sample in chat.samples:
            sample.advantage = advantage
    return {"reward/absent_chats": scoring.absent}


def has_signal(group: Sequence[Rollout], config: Config) -> bool:
    """Whether this group, taken alone, gives any chat an advantage."""
    chats = score_chats(group, config).chats
    return any(advantage != 0 for _, advantage in _estimate(chats, config.algorithm))


def _estimate(
    chats: list[ScoredChat], config: AlgorithmConfig
) -> Iterator[tuple[ScoredChat, float]]:
    estimator = ESTIMATORS.resolve(config.name)
    for policy in dict.fromkeys(chat.samples[0].policy for chat in chats):
        own = [chat for chat in chats if chat.samples[0].policy == policy]
        advantages = np.asarray(estimator(Batch(own, config)), dtype=np.float64)
        if advantages.shape != (len(own),) or not np.isfinite(advantages).all():
            raise RunError(
                f"The estimator {config.name!r} must give one finite advantage for each of "
                f"{len(own)} chats, but gave {advantages}."
            )
        yield from zip(own, advantages.tolist(), strict=True)


def _rollout_shares(chats: Sequence[ScoredChat]) -> Values:
    """1/k for each of a rollout's k chats."""
    siblings = Counter(chat.rollout.rollout_id for chat in chats)
    return np.array([1 / siblings[chat.rollout.rollout_id] for chat in chats])


def _moments(values: Values, counts: Values) -> tuple[float, float, int]:
    """Mean, unbiased variance and size of a population that holds each value `counts` times."""
    size = round(counts.sum())
    mean = values[0] + counts @ (values - values[0]) / size  # exact where all values are equal
    return float(mean), float(counts @ (values - mean) ** 2 / max(size - 1, 1)), size
