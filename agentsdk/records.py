"""What a run produces.

One instance of an agent runs one rollout. Each chat in it that replied becomes a sample, or
several where its history was rewritten. The samples of one rollout are siblings. The rollouts of
one draw of one row are a group.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Rewards = dict[str, float]
Status = Literal["ok", "empty", "failed", "timeout"]
FinishReason = Literal["stop", "length", "context"]

TOOL_COMPONENT = "tool"
"""The sum of a chat's tool rewards, so a chat without it has 0 and lacks nothing."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the policy wrote. If it cannot be read, `error` says why."""

    name: str
    arguments: dict[str, Any]
    id: str = ""
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """One turn of a chat: `raw` is all that was written, `text` is without thinking and calls."""

    raw: str
    text: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason = "stop"

    def __str__(self) -> str:
        """So that `f"{reply}"` in a prompt is what was said."""
        return self.text


@dataclass(frozen=True, slots=True)
class Turn:
    """The span `token_ids[start:end]` of a sample came from one reply, trained or not."""

    start: int
    end: int
    temperature: float
    finish_reason: FinishReason


@dataclass(frozen=True, slots=True)
class Baseline:
    """What one reward of a chat was compared with: the chats of its group that share `pool`."""

    pool: str
    reward: float
    mean: float
    std: float
    rollouts: int


@dataclass(slots=True)
class Sample:
    """One unbroken token sequence of one chat.

    `loss_mask` is 1 on sampled tokens that may be trained: never in a greedy turn, an untrained
    chat or what a fork inherited. `logprobs` and `versions` have one entry for each such token;
    an unknown logprob is NaN. The trainer fills in `advantage`, `baselines` and `loss_weight`.
    """

    rollout_id: str
    chat_id: str
    role: str
    policy: str
    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    versions: list[int]
    turns: list[Turn]
    part: int = 0
    """Counts the samples of a chat whose history was rewritten."""
    train: bool = True
    messages: list[Message] = field(default_factory=list)
    rewards: Rewards = field(default_factory=dict)
    advantage: float | None = None
    baselines: dict[str, Baseline] = field(default_factory=dict)
    """By reward component, or under "total" where the estimator compares the weighted sum."""
    loss_weight: float | None = None
    """What each trained token's loss is multiplied by in its optimizer step."""
    columns: dict[str, list[float]] = field(default_factory=dict)
    """Named values, one for each token with mask 1. A loss finds them in `Tokens.columns`."""

    @property
    def temperatures(self) -> list[float]:
        """The sampling temperature of each token with mask 1."""
        return [
            turn.temperature
            for turn in self.turns
            for _ in range(sum(self.loss_mask[turn.start : turn.end]))
        ]


@dataclass(slots=True)
class Rollout:
    """The one outcome of one run of an agent on one row.

    `rewards` are the team's, and `logged` holds the figures of `Agent.log`. A rollout that failed
    or timed out keeps its samples to be looked at; they have rewards, and so are trained, only
    under `rollout.failure_reward`.
    """

    rollout_id: str
    group_id: str
    row: int
    step: int
    status: Status
    error: str | None = None
    rewards: Rewards = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    agent: str = ""
    data_source: str | None = None
    evaluation: bool = False
    logged: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    out_of_context: bool = False
    """A chat had no room left for a reply."""
    engine_failed: bool = False
    """The failure was the machinery's, so it is not held against the policy."""


def total_reward(rewards: Rewards, weights: Mapping[str, float]) -> float | None:
    """The weighted sum, or None if no component counts. With no weights, each counts once."""
    if not weights:
        return sum(rewards.values()) if rewards else None
    terms = [weight * rewards[name] for name, weight in weights.items() if name in rewards]
    return sum(terms) if terms else None
