"""The class that users subclass."""

import functools
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from agentsdk.agent.chat import Chat, Prompt, as_messages, last_asked
from agentsdk.agent.grading import Reward, present
from agentsdk.agent.scope import Endpoint, Scope
from agentsdk.agent.token_level import TokenLevel
from agentsdk.agent.transcript import NOT_GIVEN, Transcript, given_components
from agentsdk.common.numbers import finite_number
from agentsdk.common.registry import Registry
from agentsdk.common.seeds import derive_seed
from agentsdk.engines.base import Generation
from agentsdk.policies.policy import checked_sampling
from agentsdk.records import Reply, Rewards
from agentsdk.tools.tool import ToolSource

if TYPE_CHECKING:
    from openai import AsyncOpenAI

AGENTS: "Registry[type[Agent]]" = Registry("agent")
register = AGENTS.register


@dataclass(frozen=True)
class CallResult:
    """The reply that a sub-agent asked for last, its chats, and what it returned."""

    reply: Reply | None
    chats: list[Chat]
    reward: Any
    rewards: Rewards


class Agent:
    """Subclass it and write `async def run(self, sampling_params, **fields)`.

    One instance runs one rollout. `fields` are the columns of the row, with `raw_prompt` and
    `answer`. What `run` returns is the team's reward: a number, a dict of components or None.
    """

    run: Callable[..., Awaitable[Reward]]

    Options: ClassVar[type[BaseModel]] = type("Options", (BaseModel,), {})
    """Override it with a pydantic class that checks `agent_options.*`."""

    options: Any
    shared: Any
    """What `lifespan` gave."""
    _scope: Scope

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, options: Any) -> AsyncIterator[Any]:
        """Override it to set up, give and close what all the rollouts of a worker share."""
        yield None

    @property
    def training(self) -> bool:
        """False in an evaluation."""
        return not self._scope.rollout.evaluation

    @property
    def step(self) -> int:
        return self._scope.rollout.step

    @functools.cached_property
    def rng(self) -> random.Random:
        """Seeded for this rollout."""
        return random.Random(derive_seed(self._scope.rollout.seed, self._scope.path))

    @functools.cached_property
    def group_rng(self) -> random.Random:
        """Gives the same numbers in every rollout of the group, to deal them all the same cards."""
        return random.Random(self._scope.rollout.group_seed)

    def chat(
        self, role: str, prompt: Prompt, tools: Iterable[ToolSource] = (), train: bool = True
    ) -> Chat:
        """Open a chat from text or messages. A judge takes `train=False`."""
        if not isinstance(role, str) or not role:
            raise TypeError(f"The first argument of chat is the role's name, not {role!r:.80}")
        messages = as_messages(prompt)
        return Chat(self._scope, self._scope.new_id(role, messages), role, messages, tools, train)

    async def grade(self, reply: Reply | str, **fields: Any) -> Any:
        """The configured reward of `reply.raw`. `fields` replace the row's for this call."""
        if not isinstance(reply, Reply | str):
            raise TypeError(f"grade takes a Reply or text, not {reply!r:.80}. Is `await` missing?")
        response = reply if isinstance(reply, str) else reply.raw
        grader = self._scope.rollout.runner.grader
        return await grader.grade(response, {**self._scope.fields, **fields})

    def reward(self, role: str, score: Reward = NOT_GIVEN, /, **components: float | None) -> None:
        """`Chat.reward` for every chat of a role."""
        self._scope.by_role.setdefault(role, {}).update(given_components(score, components))

    def log(self, **figures: float) -> None:
        """Record figures that are not trained on. A name logged again reports its mean."""
        for name, value in figures.items():
            number = finite_number(value, f"The figure {name!r}")
            self._scope.rollout.logged.setdefault(name, []).append(number)

    async def call(self, agent: "str | type[Agent]", /, **fields: Any) -> CallResult:
        """Run another agent inside this rollout, on this row with `fields` replaced.

        Its chats are siblings of this agent's, and what it returns scores them alone.
        """
        agent_class = self._scope.rollout.runner.find_agent(agent)
        if "raw_prompt" in fields:
            fields["raw_prompt"] = as_messages(fields["raw_prompt"])
        path = self._scope.new_id(AGENTS.name_of(agent_class), fields)
        scope = Scope(self._scope.rollout, f"{path}/", {**self._scope.fields, **fields})
        self._scope.children.append(scope)
        returned = await scope.rollout.runner.play(agent_class, scope, given=fields)
        chats = [chat for chat in scope.transcripts() if isinstance(chat, Chat)]
        return CallResult(last_asked(chats, scope), chats, returned, present(scope.returned))

    def endpoint(self, role: str, *, train: bool = True, **overrides: Any) -> Endpoint:
        """Where any library or child process can send chat completions, to be recorded as `role`.

        The rollout's sampling settings, with `overrides`, win over those of the client.
        """
        scope, key = self._scope, repr((role, train, overrides))
        if key not in scope.endpoints:
            runner = scope.rollout.runner
            sampling = checked_sampling(runner.sampling_params(scope.rollout.evaluation), overrides)
            scope.endpoints[key] = runner.open_endpoint(scope, role, train, sampling)
        return scope.endpoints[key]

    def openai(self, role: str, *, train: bool = True, **overrides: Any) -> "AsyncOpenAI":
        """A client of `endpoint(role)`, closed with the rollout."""
        from openai import AsyncOpenAI, DefaultAsyncHttpxClient

        endpoint = self.endpoint(role, train=train, **overrides)
        # Plain HTTP on loopback: no proxy, and no certificates, which are slow to load.
        http = DefaultAsyncHttpxClient(trust_env=False, verify=False)
        client = AsyncOpenAI(
            base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=http, timeout=None
        )
        self._scope.rollout.cleanup.push_async_callback(client.close)
        return client

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of the policy that plays `assistant`, for agents that build their ids."""
        return self._token_level.policy("assistant").template.tokenizer

    async def generate(
        self,
        token_ids: Sequence[int],
        sampling_params: Mapping[str, Any],
        *,
        role: str = "assistant",
        **overrides: Any,
    ) -> Generation:
        """Sample after ids of your own. With no room left, no tokens come back."""
        sampling = checked_sampling(sampling_params, overrides)
        return await self._token_level.generate(role, list(map(int, token_ids)), sampling)

    def add_sample(
        self,
        token_ids: Sequence[int],
        loss_mask: Sequence[int] | None = None,
        *,
        role: str = "assistant",
        train: bool = True,
    ) -> Transcript:
        """Record ids built with `generate`, whose logprobs and temperatures are filled in.

        By default every sampled token is trained, and never more than once. A mask may leave some
        out; one that claims a token that was not sampled after those very ids is an error.
        """
        return self._token_level.add_sample(role, list(map(int, token_ids)), loss_mask, train)

    @functools.cached_property
    def _token_level(self) -> TokenLevel:
        return TokenLevel(self._scope)


def list_agents() -> dict[str, type[Agent]]:
    """The agents that can be named, by decorator or by entry point."""
    return {name: AGENTS.resolve(name) for name in AGENTS.names()}
