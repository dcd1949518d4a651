"""What estimators work on: a step's scored chats, and their comparison with their peers."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agentsdk.config import AlgorithmConfig
from agentsdk.records import Baseline, Peers, Rewards
from agentsdk_trainers.algorithms.peers import Match, match_chats
from agentsdk_trainers.algorithms.scoring import ScoredChat
from agentsdk_trainers.algorithms.turns import DIGITS, ScoredTurn, score_turns

Values = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Comparison:
    """One value per chat or turn. All are 0 for a chat whose role lacks the component."""

    reward: Values
    mean: Values
    std: Values
    above_others: Values
    """The reward minus the mean without the chat's own rollout, or 0 where none is left."""

    @property
    def normalized(self) -> Values:
        return (self.reward - self.mean) / (self.std + 1e-6)


@dataclass(frozen=True, slots=True)
class _Entry:
    """A value to compare: a chat's reward, or the return of one of its turns."""

    chat: ScoredChat
    match: Match
    value: float
    components: Rewards
    """What each reward component adds to the value, as far as it may be inherited."""
    label: str | None = None
    """Divides the chat's pool further."""

    def pool(self, name: str) -> str:
        return name if self.label is None else f"{name}, {self.label}"

    def part(self, components: frozenset[str]) -> float:
        return sum(self.components.get(name, 0.0) for name in sorted(components))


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

    @functools.cached_property
    def peers(self) -> list[Peers]:
        """For each chat, its `pool`. The chats of a group with the same pool share a baseline."""
        return [match.peers for match in self._matches]

    @functools.cached_property
    def _matches(self) -> list[Match]:
        return match_chats(self.chats, self.config)

    def compare(self, component: str | None = None) -> Comparison:
        """Compare each chat's reward with those of its peers, and record the baseline.

        Args:
            component: The reward component to compare. By default the weighted total.

        Returns:
            Arrays with one value per chat: `reward`, the baseline's `mean` and `std`, and
            `normalized`, which is the GRPO advantage.

        Example:
            advantages = batch.compare("accuracy").normalized
        """
        entries: list[_Entry | None] = []
        for chat, match in zip(self.chats, self._record_peers(), strict=True):
            if component is None:
                entries.append(_Entry(chat, match, chat.total, self._weighted(chat)))
            elif component in chat.components:
                reward = chat.components[component]
                entries.append(_Entry(chat, match, reward, {component: reward}))
            else:
                entries.append(None)
        comparison, baselines = self._compare(entries)
        for place, baseline in baselines.items():
            for sample in self.chats[place].samples:
                sample.baselines[component or "total"] = baseline
        return comparison

    def compare_turns(self, peers: Callable[[ScoredTurn], str]) -> Comparison:
        """Compare each turn's return with those of its chat's peers, and record the baseline.

        Args:
            peers: Gives a turn a label. Only turns with the same label are compared.

        Returns:
            Arrays with one value for each of `turns`, as in `compare`.

        Example:
            advantages = batch.compare_turns(lambda turn: f"turn {turn.number}").normalized
        """
        matches = dict(zip(map(id, self.chats), self._record_peers(), strict=True))
        entries = [
            _Entry(
                chat=turn.chat,
                match=matches[id(turn.chat)],
                value=turn.return_to_go,
                components=self._weighted(turn.chat, turn.outcome_discount),
                label=peers(turn),
            )
            for turn in self.turns
        ]
        comparison, baselines = self._compare(entries)
        for place, baseline in baselines.items():
            self.turns[place].record(baseline=baseline)
        return comparison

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
        if self.config.whiten == "token":
            counts = np.array([chat.tokens for chat in self.chats], dtype=np.float64)
        else:
            counts = _shares([chat.rollout.rollout_id for chat in self.chats])
        mean, variance, _ = _moments(values, counts)
        # Rounding error in a mean of 0 would give signal to groups that have none.
        return (values - (0.0 if abs(mean) < 1e-12 else mean)) / math.sqrt(variance + 1e-8)

    def _record_peers(self) -> list[Match]:
        """The samples remember their peers, now that they are compared with them."""
        for chat, peers in zip(self.chats, self.peers, strict=True):
            for sample in chat.samples:
                sample.peers = peers
        return self._matches

    def _weighted(self, chat: ScoredChat, factor: float = 1.0) -> Rewards:
        weights = self.config.reward_weights
        return {
            name: factor * weights.get(name, 1.0) * reward
            for name, reward in chat.components.items()
        }

    def _compare(self, entries: Sequence[_Entry | None]) -> tuple[Comparison, dict[int, Baseline]]:
        """Compare each entry in its pool. The baselines are by place."""
        wide_pools: dict[tuple[str, str], dict[int, _Entry]] = defaultdict(dict)
        for place, entry in enumerate(entries):
            if entry is not None:
                pool = entry.pool(entry.match.wide_pool)
                wide_pools[entry.chat.rollout.group_id, pool][place] = entry

        table = np.zeros((len(entries), 4))  # a column for each field of `Comparison`
        baselines = {}
        for members in wide_pools.values():
            rows = self._compare_wide_pool(list(members.values()))
            rollouts = len({entry.chat.rollout.rollout_id for entry in members.values()})
            for (place, entry), row in zip(members.items(), rows.tolist(), strict=True):
                mean, variance, above_others = row
                std = math.sqrt(variance)
                table[place] = (entry.value, mean, std, above_others)
                pool = entry.pool(entry.match.peers.pool)
                baselines[place] = Baseline(pool, entry.value, mean, std, rollouts)
        return Comparison(*table.T), baselines

    def _compare_wide_pool(self, members: Sequence[_Entry]) -> Values:
        """A row of `_statistics` for each member.

        Where siblings have rewards of their own and inherit others, each part has its baseline:
        their own part among the siblings, and the inherited part among all members. The means and
        the variances of the two add up, so the parts keep their weights.
        """
        rows = self._statistics(members, [entry.value for entry in members])
        siblings_by_match = defaultdict(list)
        for place, entry in enumerate(members):
            if entry.match.inherited:
                siblings_by_match[entry.match].append(place)
        for match, places in siblings_by_match.items():
            inherited = [entry.part(match.inherited) for entry in members]
            own = [round(members[place].value - inherited[place], DIGITS) for place in places]
            among_siblings = self._statistics([members[place] for place in places], own)
            among_all = self._statistics(members, inherited)[places]
            rows[places] = among_siblings + among_all
            # The mean is taken from the value, so that rounding gives no signal where none is.
            gaps = (own - among_siblings[:, 0]) + (np.take(inherited, places) - among_all[:, 0])
            rows[places, 0] = [members[place].value for place in places] - gaps
        return rows

    def _statistics(self, members: Sequence[_Entry], values: Sequence[float]) -> Values:
        """For each value, a row of the mean, the variance and `Comparison.above_others`.

        With R units, each of a unit's k values has the weight w = 1 / (R * k). The mean is
        Σ w * value, and the variance Σ w * (value - mean)² times R / (R - 1), where R is above 1.
        """
        rewards = np.array(values)
        units = self._units([entry.chat for entry in members])
        shares = _shares(units)
        mean, variance, size = _moments(rewards, shares)
        rows = np.tile([mean, variance, 0.0], (len(rewards), 1))
        if size > 1:
            # Taken around a unit's first value, these forms are exact where all rewards are equal.
            first_of: dict[str, int] = {}
            firsts = [first_of.setdefault(unit, place) for place, unit in enumerate(units)]
            above_first = np.bincount(firsts, shares * (rewards - rewards[firsts]))
            unit_means = rewards[firsts] + above_first[firsts]
            rows[:, 2] = rewards - (mean + (mean - unit_means) / (size - 1))
        return rows

    def _units(self, members: Sequence[ScoredChat]) -> list[str]:
        """What counts once in a pool: the rollout, or the chat among one role's siblings."""
        rollout_ids = [chat.rollout.rollout_id for chat in members]
        chat_ids = [chat.samples[0].chat_id for chat in members]
        has_siblings = len(set(chat_ids)) > len({chat.role for chat in members})
        if len(set(rollout_ids)) == 1 and has_siblings and self.config.compare == "auto":
            return chat_ids
        return rollout_ids


def _shares(units: Sequence[str]) -> Values:
    """1/k for each of a unit's k values."""
    sizes = Counter(units)
    return np.array([1 / sizes[unit] for unit in units])


def _moments(values: Values, counts: Values) -> tuple[float, float, int]:
    """Mean, unbiased variance and size of a population that holds each value `counts` times."""
    size = round(counts.sum())
    mean = values[0] + counts @ (values - values[0]) / size  # exact where all values are equal
    return float(mean), float(counts @ (values - mean) ** 2 / max(size - 1, 1)), size
