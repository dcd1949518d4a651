"""What a run produces.

One instance of an agent runs one rollout. Each chat in it that replied becomes a sample, or
several where its history was rewritten. The samples of one rollout are siblings. The rollouts of
one draw of one row are a group.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from agentsdk.arrays import holding, pickled_by_position, read_as_lists
from agentsdk.content import Content
from agentsdk.images import ImageSpan

Rewards = dict[str, float]
Status = Literal["ok", "empty", "failed", "timeout"]
FinishReason = Literal["stop", "length", "context"]
Routing = NDArray[np.int8 | np.int16]
"""[tokens, layers, experts per token]: the experts used, in any order, or -1 if unknown."""

TOOL_COMPONENT = "tool"
"""The sum of a chat's tool rewards, so a chat without it has 0 and lacks nothing."""
TURN_COMPONENT = "turns"
"""The sum of a chat's turn rewards."""
TEAM = ""
"""The path of the agent that the runner starts, and so the source of the team's rewards."""
GROUP_SCOPE = "score_group/"
"""The ids of the chats that `score_group` opened begin with this."""
_REPR_LENGTH = 60


class CalledFunction(TypedDict):
    name: str
    arguments: dict[str, Any]


class MessageCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction
    error: NotRequired[str]
    """With `raw`, only in a call that cannot be read: as in `ToolCall`."""
    raw: NotRequired[str]


class Span(TypedDict):
    """Characters of a reply that the agent wrote, and not the policy."""

    kind: Literal["prefill", "extension"]
    field: Literal["reasoning_content", "content", "tool_calls"]
    """For `tool_calls`, the characters are those of the first call's name."""
    start: int
    end: int


class Message(TypedDict):
    """One message of a chat, as chat templates take it. Further keys are passed on to them.

    Attributes:
        role: `system`, `user`, `assistant` or `tool`.
        content: The text. Where the message has images, a list of text and image parts.
        reasoning_content: The thinking of an assistant.
        tool_calls: The calls of an assistant, in OpenAI's form but with a dict of arguments.
        name: The tool that answers, or the speaker.
        tool_call_id: The call that a tool answers.
        provider: What an `api` policy's provider wants back with its reply, such as signatures.
        untrained: The spans of a reply that came from a `prefill` or from `Chat.extend`.
        weight: 0 on a reply that `sft` does not learn.

    Example:
        message: Message = {"role": "user", "content": "What is 6 times 7?"}
    """

    role: str
    content: Content
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageCall]]
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    provider: NotRequired[dict[str, Any]]
    untrained: NotRequired[list[Span]]
    weight: NotRequired[int]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call that the policy wrote.

    Attributes:
        name: The name of the tool.
        arguments: Its arguments, by name.
        id: Links the call to its result.
        error: Why the call cannot be read, or None if it can.
        raw: What the policy wrote, where the call cannot be read.

    Example:
        searches = [call for call in reply.tool_calls if call.name == "search"]
    """

    name: str
    arguments: dict[str, Any]
    id: str = ""
    error: str | None = None
    raw: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Reply:
    """What a policy wrote in one turn of a chat.

    Attributes:
        raw: All that was written, with any prefill and without the end token.
        text: The answer: `raw` without thinking, tool calls and the stop string.
        reasoning: The thinking.
        tool_calls: The calls, in order.
        finish_reason: `stop`, `length` if it was cut off, or `context` if the chat had no room.
        tokens: The number of sampled tokens, with the end token, or None where it is unknown.

    Example:
        reply = await chat.reply(sampling_params)
        if reply.finish_reason == "stop":
            print(reply.text)
    """

    raw: str
    text: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    tokens: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        """So that `f"{reply}"` in a prompt is what was said."""
        return self.text


@pickled_by_position
@dataclass(frozen=True, slots=True)
class Turn:
    """The tokens of a sample that came from one reply, whether they are trained or not.

    Attributes:
        start: Index of the first token.
        end: Index after the last token.
        temperature: The sampling temperature.
        finish_reason: Why the reply ended, as in `Reply`.
        reward: The sum of what `reward_turn` gave this reply, or None.
        state: A digest of what the reply answered, by which `gigpo` finds its peers.
        advantage: The mean advantage of its trained tokens, or None if it was not trained.
        baseline: What its return was compared with, under an estimator that compares turns.

    Example:
        replies = [sample.token_ids[turn.start : turn.end] for turn in sample.turns]
    """

    start: int
    end: int
    temperature: float
    finish_reason: FinishReason
    reward: float | None = None
    state: str | None = field(default=None, compare=False)
    advantage: float | None = None
    baseline: "Baseline | None" = None


@pickled_by_position
@dataclass(frozen=True, slots=True)
class Baseline:
    """What one reward of a chat was compared with to get its advantage.

    Attributes:
        pool: Names the chats of the group that were compared, such as those of one role.
        reward: The chat's own reward.
        mean: The mean over those chats. Each rollout counts once, or each chat if they are all in
            one rollout.
        std: Their standard deviation.
        rollouts: The number of rollouts that they belong to.

    Example:
        baseline = sample.baselines["total"]
        above_average = baseline.reward > baseline.mean
    """

    pool: str
    reward: float
    mean: float
    std: float
    rollouts: int


@pickled_by_position
@dataclass(frozen=True, slots=True)
class Peers:
    """Which chats of its group a chat is compared with, and why.

    Attributes:
        pool: A name that the chats which share a baseline have in common.
        reason: What they share: their `role`, a `key` given as `compare=`, or their `prompt`. The
            `unmatched` chats are those whose prompt gave them no peer. Under `split`, a chat's own
            rewards are compared by prompt, and what it inherited among the unmatched chats.

    Example:
        peers = [s for rollout in group for s in rollout.samples if s.peers == sample.peers]
    """

    pool: str
    reason: Literal["role", "key", "prompt", "unmatched", "split"]


class Compact(NamedTuple):
    """A sample's numbers for each token, as it holds them: arrays, or lists once they were read.

    An array never equals a list, so compare them with `np.array_equal`.
    """

    token_ids: Sequence[int]
    loss_mask: Sequence[int]
    logprobs: Sequence[float]
    versions: Sequence[int]


@pickled_by_position
@read_as_lists(*Compact._fields)
@dataclass(slots=True)
class Sample:
    """One unbroken token sequence of one chat.

    Attributes:
        rollout_id: The rollout that it belongs to, which its siblings share.
        chat_id: The chat that it came from.
        role: The role of that chat.
        policy: The name of the policy that played the role.
        token_ids: Prompts and replies, as the engine saw them.
        loss_mask: 1 on sampled tokens that may be trained: never in a greedy turn, an untrained
            chat or what a fork inherited.
        logprobs: The engine's logprob of each token with mask 1, or NaN where it is unknown.
        versions: The weight version that sampled each token with mask 1.
        turns: Where the replies are.
        train: False for an untrained chat.
        messages: The conversation up to the last reply.
        tools: The schemas of the tools that the chat offered.
        rewards: The chat's reward components.
        advantage: The mean advantage of its trained tokens, or None if it was not trained.

    Example:
        trained = [token for token, on in zip(sample.token_ids, sample.loss_mask) if on]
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
    replies: list[int] = field(default_factory=list)
    """The index in `messages` of each of its own replies, as against examples and history."""
    truncated: bool = False
    """A reply of a chat was cut off. A policy behind an API has no `turns` that could say so."""
    inherited_replies: int = 0
    """How many replies its chat took over from the same role, as a fork."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    routing: Routing | None = field(default=None, compare=False, repr=False)
    """In a mixture of experts, those that the engine used, from the first token on for as far as
    it told. The trainer replays them. They are not stored in the run folder."""
    reply_order: list[int] = field(default_factory=list, compare=False)
    """For each of `replies`, its place from 1 among all that the rollout asked for. The chats of
    `score_group` count on their own. Empty where the replies were not asked for through a chat."""
    compare: str | None = None
    """The `compare=` key of its chat as JSON, after those of the calls that led to it."""
    reward_sources: dict[str, str] = field(default_factory=dict)
    """For each of `rewards` that is not the team's: the id of the chat, or the path of the
    sub-agent, that gave it."""
    peers: Peers | None = None
    """Who it was compared with. None if no estimator compared it."""
    images: list[ImageSpan] = field(default_factory=list)
    """Where the images are in `token_ids`, in order."""

    def __repr__(self) -> str:
        """Short, since a notebook would otherwise print every token."""
        return (
            f"<Sample {self.chat_id} of {self.rollout_id}: {len(self.compact.token_ids)} tokens, "
            f"{len(self.messages)} messages, rewards={self.rewards}>"
        )

    @property
    def temperatures(self) -> list[float]:
        """The sampling temperature of each token with mask 1."""
        pairs = zip(self.turns, trained_by_turn(self), strict=True)
        return [turn.temperature for turn, count in pairs for _ in range(count)]

    @property
    def compact(self) -> Compact:
        """`token_ids`, `loss_mask`, `logprobs` and `versions`, without making lists of them."""
        return Compact(
            _held_ids(self), _held_mask(self), _held_logprobs(self), _held_versions(self)
        )

    @compact.setter
    def compact(self, values: Compact) -> None:
        for name, value in zip(Compact._fields, values, strict=True):
            setattr(self, name, value)


# A step reads `compact` some twenty times for each sample.
_held_ids, _held_mask, _held_logprobs, _held_versions = holding(Sample, *Compact._fields)


@dataclass(slots=True)
class CallCounts:
    """The calls to one service. Each try counts as a call."""

    calls: int = 0
    errors: int = 0
    timeouts: int = 0
    seconds: float = field(default=0.0, compare=False)
    error: str | None = None
    """The first error or time-out."""
    prompt_tokens: int | None = None
    """With `completion_tokens`, what the provider of an `api` policy has reported, if anything."""
    completion_tokens: int | None = None

    def add(self, seconds: float, error: str | None = None, timed_out: bool = False) -> None:
        self += CallCounts(1, int(bool(error) and not timed_out), int(timed_out), seconds, error)

    def add_tokens(self, prompt: int | None, completion: int | None) -> None:
        if prompt is not None:
            self.prompt_tokens = (self.prompt_tokens or 0) + prompt
        if completion is not None:
            self.completion_tokens = (self.completion_tokens or 0) + completion

    def __iadd__(self, other: "CallCounts") -> Self:
        self.calls += other.calls
        self.errors += other.errors
        self.timeouts += other.timeouts
        self.seconds += other.seconds
        self.error = self.error or other.error
        self.add_tokens(other.prompt_tokens, other.completion_tokens)
        return self


@dataclass(slots=True)
class Rollout:
    """The outcome of one run of an agent on one row.

    A rollout that failed or timed out keeps its samples to be looked at. They have rewards, and so
    are trained, only under `rollout.failure_reward`.

    Attributes:
        rollout_id: Identifies it within the run.
        group_id: Shared by the rollouts of one draw of one row.
        row: Index of the row in the data.
        step: The training step.
        status: `ok`, `empty` if no chat replied, `failed` or `timeout`.
        error: The traceback or the reason, where there is one.
        rewards: The team's reward components.
        samples: The samples of all its chats.
        agent: The name of the agent.
        data_source: The row's `data_source`.
        evaluation: Whether it was part of an evaluation.
        logged: The numbers of `Agent.log`.
        seconds: How long it took.
        output: The text of the reply with `output=True`, or what `Agent.set_output` named, or else
            the last trained reply. None if the rollout did not finish.
        notes: The texts that `Agent.log` and the reward gave, by name. They are not scored.
        fields: The row, as the agent got it. None in a run folder of format 1.
        eval_set: The name of the row's set, where `data.eval` has several.

    Example:
        failures = [r.error for r in read_rollouts("runs/default") if r.status == "failed"]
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
    """A service failed, such as the engine or a grader, so the policy is not blamed."""
    calls: dict[str, CallCounts] = field(default_factory=dict)
    """By service: `tool/NAME`, `reward/NAME`, `api/POLICY`, `engine/POLICY` and `server/NAME`."""
    tool_errors: dict[str, str] = field(default_factory=dict)
    """Why each failed tool call failed, by the call's id. A tool that raised has its traceback."""
    warnings: list[str] = field(default_factory=list)
    """What the operator should know, such as a prompt that left no room for a reply."""
    output: str | None = None
    notes: dict[str, list[str]] = field(default_factory=dict)
    fields: dict[str, Any] | None = None
    eval_set: str | None = None
    absent_roles: list[str] = field(default_factory=list)
    """The roles that the agent rewarded, though they had no chat to take the reward."""
    roles_without_room: list[str] = field(default_factory=list, compare=False)
    """The roles of the chats whose prompt left no room for a first reply. They are not stored."""

    def __repr__(self) -> str:
        """Short: the last line of its error, or else the start of its output."""
        name, text = "output", self.output
        if self.error:
            name, text = "error", self.error.strip().rpartition("\n")[2]
        if text and len(text) > _REPR_LENGTH:
            text = f"{text[:_REPR_LENGTH]}…"
        return (
            f"<Rollout {self.rollout_id}: {self.status}, step={self.step}, row={self.row}, "
            f"rewards={self.rewards}, samples={len(self.samples)}, {name}={text!r}>"
        )


def message_call(call_id: str, name: str, arguments: dict[str, Any]) -> MessageCall:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def replace_sample(sample: Sample, **changes: Any) -> Sample:
    """As `dataclasses.replace`, which would make lists of the sample's arrays."""
    return replace(sample, **sample.compact._asdict() | changes)


def trained_by_turn(sample: Sample) -> list[int]:
    """How many tokens with mask 1 each of the sample's turns has."""
    mask = np.asarray(sample.compact.loss_mask)
    return [int(np.count_nonzero(mask[turn.start : turn.end])) for turn in sample.turns]


def stored_replies(sample: Sample) -> list[int]:
    """`Sample.replies`. Format 1 lacks them, so there the replies are taken to come last."""
    said = [i for i, message in enumerate(sample.messages) if message["role"] == "assistant"]
    return sample.replies or said[-max(len(sample.turns), 1) :]


def total_reward(rewards: Rewards, weights: Mapping[str, float]) -> float | None:
    """The weighted sum, or None if no component counts. With no weights, each counts once."""
    if not weights:
        return sum(rewards.values()) if rewards else None
    terms = [weight * rewards[name] for name, weight in weights.items() if name in rewards]
    return sum(terms) if terms else None
