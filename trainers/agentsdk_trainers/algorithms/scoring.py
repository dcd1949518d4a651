"""Which chats of a step are trained on, and with which rewards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from agentsdk.agent.reward_functions import optional_components
from agentsdk.common.log import warn_once
from agentsdk.config import Config
from agentsdk.config.algorithm import OVERLONG_COMPONENT
from agentsdk.config.run import reward_name, reward_specs
from agentsdk.errors import RunError, did_you_mean
from agentsdk.records import TOOL_COMPONENT, TURN_COMPONENT, Rewards, Rollout, Sample, total_reward

_SUMS = (TOOL_COMPONENT, TURN_COMPONENT)
"""These components add up single rewards, so a chat that got none has 0 and lacks nothing."""


@dataclass(frozen=True, slots=True)
class ScoredChat:
    """A trained chat with its rewards. It has several samples if its history was rewritten."""

    rollout: Rollout
    samples: list[Sample]
    components: Rewards
    """Those that count towards the total, before their weights."""
    total: float

    @property
    def role(self) -> str:
        return self.samples[0].role

    @property
    def tokens(self) -> int:
        return sum(len(sample.compact.logprobs) for sample in self.samples)


@dataclass(frozen=True, slots=True)
class Scoring:
    chats: list[ScoredChat]
    absent: int
    """The number of chats that were dropped because they lack a reward, or a component."""
    incomplete: list[str]
    """For each chat that had only some of its components, what it lacked."""


def score_chats(rollouts: Sequence[Rollout], config: Config) -> Scoring:
    """Total each chat's rewards. Drop a chat that lacks a component that its role has."""
    weights = config.algorithm.reward_weights
    failure_reward = config.rollout.failure_reward
    optional = optional_components(config)
    chats = []
    absent = 0
    incomplete = []
    for candidates in _by_group_and_role(rollouts):
        given = {
            name
            for rollout, parts in candidates
            if rollout.status == "ok"
            for name in parts[0].rewards
        }
        expected = sorted(given.intersection(weights) if weights else given)
        for rollout, parts in candidates:
            if rollout.status != "ok":
                if failure_reward is not None and parts[0].rewards:
                    components = {n: parts[0].rewards.get(n, failure_reward) for n in expected}
                    chats.append(ScoredChat(rollout, parts, components, failure_reward))
                continue
            rewards = dict.fromkeys(_SUMS, 0.0) | parts[0].rewards
            components = {name: rewards[name] for name in expected if name in rewards}
            total = total_reward(components, weights)
            is_graded = bool(components.keys() - {*_SUMS, OVERLONG_COMPONENT})
            excused = optional if is_graded else ()
            lacking = [name for name in expected if name not in components and name not in excused]
            if total is not None and not lacking:
                chats.append(ScoredChat(rollout, parts, components, total))
                continue
            absent += 1
            if is_graded:
                incomplete.append(f"role {parts[0].role!r} has the reward component {lacking[0]!r}")
    return Scoring(chats, absent, incomplete)


def check_components(rollouts: Sequence[Rollout], scoring: Scoring, config: Config) -> None:
    """Stop if a weight names no component, or if too many chats lack one of their components.

    A grader may fail to give a component now and then. If it happens often, the agent is wrong.
    """
    given = {
        name
        for rollout in rollouts
        if rollout.status == "ok"
        for sample in rollout.samples
        for name in sample.rewards
    }
    weights = config.algorithm.reward_weights
    known = {*given, *_SUMS}
    if isinstance(config.reward, list) and given & weights.keys():
        # A function for one kind of task gives None to the others, which may fill a whole step.
        known.update(map(reward_name, reward_specs(config)))
    for name in weights:
        if given and name not in known:
            raise RunError(
                f"algorithm.reward_weights names {name!r}, but no chat of the step has that reward "
                f"component. They have {', '.join(sorted(given))}.{did_you_mean(name, given)}"
            )
    for lack in scoring.incomplete:
        message = (
            f"The {lack} in only some rollouts of a group, and the chats without it are not "
            "trained. Give it in every rollout, as 0.0 where nothing was earned."
        )
        share = len(scoring.incomplete) / (len(scoring.chats) + scoring.absent)
        if share > config.rollout.max_failure_rate:
            raise RunError(message)
        warn_once(message)


def _by_group_and_role(rollouts: Sequence[Rollout]) -> Iterator[list[tuple[Rollout, list[Sample]]]]:
    """The chats with a token to train, each as its rollout and its samples, in order of id."""
    candidates = defaultdict(list)
    for rollout in sorted(rollouts, key=lambda rollout: rollout.rollout_id):
        chats = defaultdict(list)
        for sample in sorted(rollout.samples, key=lambda sample: (sample.chat_id, sample.part)):
            chats[sample.chat_id].append(sample)
        for parts in chats.values():
            if any(sample.train and sample.compact.logprobs for sample in parts):
                candidates[rollout.group_id, parts[0].role].append((rollout, parts))
    yield from candidates.values()
