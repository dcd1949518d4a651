"""The state of a rollout in progress.

A `LiveRollout` holds what all its agents share. Each agent has a `Scope`, whose children are its
chats and the scopes of the agents that it called. Rewards flow down that tree to the samples.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio
import orjson

from agentsdk.agent.client import CLIENT, Client
from agentsdk.agent.grading import Components, Grader, Reward
from agentsdk.agent.overlong import add_overlong_penalty
from agentsdk.agent.transcript import Transcript, scored_samples
from agentsdk.common.calls import Calls, Failure
from agentsdk.common.log import warn_once
from agentsdk.common.network import Endpoint
from agentsdk.common.numbers import finite_number
from agentsdk.common.seeds import derive_seed
from agentsdk.config import Config, Sampling
from agentsdk.content import is_image_object
from agentsdk.images import ImageSpan, as_image
from agentsdk.policies.generation import Generation, Request
from agentsdk.policies.policy import ApiPolicy, Policy
from agentsdk.records import TEAM, Message, Sample

_MAX_REPLIES_WITHOUT_ROOM = 100


@dataclass(frozen=True, kw_only=True)
class Recording:
    """How an endpoint answers and records its requests: the arguments of `Agent.endpoint`."""

    role: str
    train: bool
    sampling: Sampling
    compare: str | None
    is_side_request: Callable[[list[Message]], bool] | None


class Host(Protocol):
    """What a rollout needs from whoever runs it."""

    config: Config
    grader: Grader

    def policy_for(self, role: str) -> Policy | ApiPolicy: ...
    def sampling_params(self, evaluation: bool) -> dict[str, Any]: ...
    def find_agent(self, agent: str | type) -> type: ...
    async def play(self, agent: type, scope: "Scope", given: Collection[str]) -> Reward: ...
    def open_endpoint(self, scope: "Scope", recording: Recording) -> Endpoint: ...


@dataclass
class LiveRollout:
    """What all the agents of one rollout share."""

    runner: Host
    rollout_id: str
    group_id: str
    row: int
    step: int
    evaluation: bool
    seed: int
    group_seed: int
    logged: dict[str, list[float]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    without_room: Counter[str] = field(default_factory=Counter)
    """How often each chat was asked for a reply that it had no room for."""
    roles_without_room: set[str] = field(default_factory=set)
    absent_roles: set[str] = field(default_factory=set)
    replies_asked: int = 0
    tool_errors: dict[str, str] = field(default_factory=dict)
    refusal: str | None = None
    """Why an endpoint refused the last request that it got, if it did."""
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    client: Client | None = field(default_factory=CLIENT.get)

    def __post_init__(self) -> None:
        self.calls = Calls(self.runner.config.rollout.retries)

    async def run(self, function: Callable[[], Awaitable[object]]) -> Failure | None:
        """Run the user's code under `rollout.timeout`, then close all that it opened."""
        try:
            failure = await self.calls.run(function, self.runner.config.rollout.timeout)
        finally:
            with anyio.CancelScope(shield=True):
                await self.cleanup.aclose()
        if self.refusal:  # the policy was never asked, so it cannot be scored on what followed
            return Failure("failed", self.refusal, service_failed=True)
        return failure

    async def generate(
        self,
        policy: Policy,
        ids: Sequence[int],
        sampling: Sampling,
        role: str,
        chat_id: str,
        turn: int,
        routed: int | None = 0,
        images: tuple[ImageSpan, ...] = (),
    ) -> Generation:
        """Sample after `ids`, with a seed that depends only on the rollout, chat and turn.

        `routed` is the number of ids whose experts are known already. None asks for no routing.
        """
        seed = derive_seed(self.seed, chat_id, turn)
        request = Request(
            token_ids=ids,  # type: ignore[arg-type]  # an array is read as a list
            sampling=sampling,
            seed=seed,
            policy=policy.name,
            role=role,
            group_id=self.group_id,
            rollout_id=self.rollout_id,
            chat_id=chat_id,
            routing_from=None if self.evaluation else routed,
            evaluation=self.evaluation,
            images=images,
        )
        return await policy.generate(request, self.calls)

    def log(self, entries: Mapping[str, object]) -> None:
        for name, value in entries.items():
            if isinstance(value, str):
                self.notes.setdefault(name, []).append(value)
                continue
            number = finite_number(value, f"The logged value {name!r}")
            if not math.isnan(number):  # NaN is the grade of a row without an answer
                self.logged.setdefault(name, []).append(number)

    async def note_no_room(self, chat_id: str) -> None:
        """Count a reply that a full chat could not give, and stop an agent that keeps asking.

        Such a reply takes no time, so a loop that waits for a certain word would spin for ever.
        """
        self.without_room[chat_id] += 1
        await anyio.lowlevel.checkpoint()
        if self.without_room[chat_id] == 2:
            warn_once(
                "An agent asked a chat for a reply again after its context was full, so it may "
                "be scoring empty replies. End the loop when a reply has the finish_reason "
                '"context".'
            )
        if self.without_room[chat_id] > _MAX_REPLIES_WITHOUT_ROOM:
            raise RuntimeError(
                f"The agent keeps asking {chat_id} for a reply, though its context is full. End "
                'the loop when a reply is empty and has the finish_reason "context".'
            )


@dataclass
class Scope:
    """One agent's part of a rollout: the agent that the runner started, or one that it called."""

    rollout: LiveRollout
    path: str
    fields: dict[str, Any]
    compare: str | None = None
    """The keys of the calls that led to this agent."""
    children: "list[Transcript | Scope]" = field(default_factory=list)
    returned: Components = field(default_factory=dict)
    by_role: dict[str, Components] = field(default_factory=dict)
    """Holds what `Agent.reward` set for each role."""
    output: str | None = None
    endpoints: dict[str, Endpoint] = field(default_factory=dict)
    _opened: Counter[str] = field(default_factory=Counter)
    _is_writing_output: bool = False

    @property
    def client(self) -> Client | None:
        """Whoever waits for this agent's output. A sub-agent's goes to its caller."""
        return self.rollout.client if self.path == TEAM else None

    @contextmanager
    def writing_output(self) -> Iterator[None]:
        """Spans a reply with `output=True`."""
        if self._is_writing_output:
            raise RuntimeError(
                "Two replies with output=True are being written at once. Mark only one, or pick "
                "one afterwards with set_output."
            )
        self._is_writing_output = True
        try:
            yield
        finally:
            self._is_writing_output = False

    def new_id(self, name: str, content: object) -> str:
        """An id, and so a seed, that is the same whichever of two racing tasks gets here first.

        Only things opened with the same name and content are counted, and those are alike.
        """
        digest = hashlib.blake2b(_canonical(content), digest_size=3).hexdigest()
        stem = f"{self.path}{name}.{digest}"
        self._opened[stem] += 1
        return f"{stem}.{self._opened[stem] - 1}"

    def full_key(self, key: str | None) -> str | None:
        """A `compare=` key that is given in this agent divides the pool that its caller chose."""
        return " / ".join(part for part in (self.compare, key) if part) or None

    def transcripts(self) -> Iterator[Transcript]:
        """The chats of this agent and of its sub-agents."""
        for child in self.children:
            if isinstance(child, Scope):
                yield from child.transcripts()
            else:
                yield child

    def samples(self, *outer: "Scope") -> Iterator[Sample]:
        """Rewards merge by name: a chat's own win, then its role's, then what agents returned."""
        scopes = (*outer, self)
        for role in self.by_role.keys() - {chat.role for chat in self.transcripts()}:
            self.rollout.absent_roles.add(role)
            warn_once(f"A reward was given to the role {role!r} in a rollout where it had no chat.")
        for child in self.children:
            if isinstance(child, Scope):
                yield from child.samples(*scopes)
                continue
            layers = [(scope.path, scope.returned) for scope in scopes if child.train]
            layers += [(scope.path, scope.by_role.get(child.role, {})) for scope in scopes]
            parts = list(scored_samples(child, layers))
            if not self.rollout.evaluation:
                add_overlong_penalty(parts, self.rollout.runner.config)
            yield from parts


def _canonical(content: object) -> bytes:
    """Bytes that do not depend on memory addresses: any object but an image counts by its type."""

    def named(value: object) -> str:
        return as_image(value).hash if is_image_object(value) else type(value).__name__

    try:
        return orjson.dumps(content, named, orjson.OPT_NON_STR_KEYS)
    except TypeError:  # a huge integer or a lone surrogate
        return ascii(content).encode()
