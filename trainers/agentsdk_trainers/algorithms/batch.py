"""What estimators work on. A baseline belongs to a group and a role, and counts a rollout once."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agentsdk.config import AlgorithmConfig
from agentsdk.records import Baseline
from agentsdk_trainers.algorithms.scoring import ScoredChat
from agentsdk_trainers.algorithms.turns import ScoredTurn, score_turns

Values = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Comparison:
    """One value per chat or turn. All are 0 for a chat whose role lacks the component."""

    reward: Values
    mean: Values
    std: Values
    rollouts: Values
    rollout_mean: Values
    """The mean over the compared chats of the chat's own rollout."""

    @property
    def normalized(self) -> Values:
        return (self.reward - self.mean) / (self.std + 1e-6)


@dataclass(frozen=True)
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

    @functools.cached_property
    def turns(self) -> list[ScoredTurn]:
        """The trained replies, chat after chat."""
        return [turn for chat in self.chats for turn in score_turns(chat, self.config)]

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
        labels = [
            self._roles(chat) if component is None or component in chat.components else None
            for chat in self.chats
        ]
        rewards = [c.components.get(component, 0.0) if component else c.total for c in self.chats]
        for place, baseline, row in _compare(self.chats, labels, np.array(rewards)):
            table[place] = row
            for sample in self.chats[place].samples:
                sample.baselines[component or "total"] = baseline
        return Comparison(*table.T)

    def compare_turns(self, peers: Callable[[ScoredTurn], str]) -> Comparison:
        """Compare each turn's return with those of its group and role, and record the baseline.

        Args:
            peers: Gives a turn a label. Only turns with the same label are compared.

        Returns:
            Arrays with one value for each of `turns`, as in `compare`.

        Example:
            advantages = batch.compare_turns(lambda turn: f"turn {turn.number}").normalized
        """
        table = np.zeros((len(self.turns), 5))
        labels = [f"{self._roles(turn.chat)}, {peers(turn)}" for turn in self.turns]
        chats, returns = [t.chat for t in self.turns], [t.return_to_go for t in self.turns]
        for place, baseline, row in _compare(chats, labels, np.array(returns)):
            table[place] = row
            self.turns[place].record(baseline=baseline)
        return Comparison(*table.T)

    def per_turn(self, values: Values) -> Values:
        """Repeat each chat's value for each of its turns.

        Args:
            values: One value per chat.

        Example:
            advantages = batch.per_turn(batch.compare().normalized) + bonus_by_turn
        """
        counts = Counter(id(turn.chat) for turn in self.turns)
        return np.repeat(values, [counts[id(chat)] for chat in self.chats])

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

    def _roles(self, chat: ScoredChat) -> str:
        return "all roles" if self.config.pool_roles else chat.role


def _compare(
    chats: Sequence[ScoredChat], labels: Sequence[str | None], values: Values
) -> Iterator[tuple[int, Baseline, tuple[float, ...]]]:
    """For each labelled value: its place, its baseline and its row of a `Comparison`."""
    pools = defaultdict(list)
    for place, (chat, label) in enumerate(zip(chats, labels, strict=True)):
        if label is not None:
            pools[chat.rollout.group_id, label].append(place)
    for (_, label), places in pools.items():
        members, rewards = [chats[place] for place in places], values[places]
        mean, variance, rollouts = _moments(rewards, _rollout_shares(members))
        std, ids = math.sqrt(variance), np.array([chat.rollout.rollout_id for chat in members])
        for place, chat, reward in zip(places, members, rewards.tolist(), strict=True):
            own = reward + np.mean(rewards[ids == chat.rollout.rollout_id] - reward)
            baseline = Baseline(label, reward, mean, std, rollouts)
            yield place, baseline, (reward, mean, std, rollouts, own)


def _rollout_shares(chats: Sequence[ScoredChat]) -> Values:
    """1/k for each of a rollout's k chats."""
    siblings = Counter(chat.rollout.rollout_id for chat in chats)
    return np.array([1 / siblings[chat.rollout.rollout_id] for chat in chats])


def _moments(values: Values, counts: Values) -> tuple[float, float, int]:
    """Mean, unbiased variance and size of a population that holds each value `counts` times."""
    size = round(counts.sum())
    mean = values[0] + counts @ (values - values[0]) / size  # exact where all values are equal
    return float(mean), float(counts @ (values - mean) ** 2 / max(size - 1, 1)), size
