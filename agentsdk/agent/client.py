"""The client that waits for a served rollout. Rollouts in training have none."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeVar

import anyio

from agentsdk.agent.token_log import TokenLog
from agentsdk.common.log import logger
from agentsdk.config import Sampling
from agentsdk.content import text_of
from agentsdk.policies.formats import THINK
from agentsdk.policies.partial_replies import has_stopped, settled_text
from agentsdk.policies.policy import Policy
from agentsdk.policies.replies import COMMON_SYNTAX
from agentsdk.policies.streaming import StreamedReply
from agentsdk.records import Message, Reply
from agentsdk.tools.arguments import Schemas

T = TypeVar("T")

_LONG_PROMPT_CHARACTERS = 50_000  # about 50 ms of tokenizing


class Shared:
    """What all the clients of one server share."""

    def __init__(self) -> None:
        self.unstreamed: set[str] = set()
        """The policies whose thinking has no opening tag, and so looks like an answer at first."""
        self.heard_out: set[str] = set()
        """The policies that have written a whole reply. Any other's text may yet be thinking."""
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def tokenize(
        self, messages: Sequence[Message], function: Callable[..., T], *args: object
    ) -> T:
        """Call a function that tokenizes the messages. Long ones must not hold up other clients."""
        if sum(len(text_of(message["content"])) for message in messages) < _LONG_PROMPT_CHARACTERS:
            return function(*args)
        return await anyio.to_thread.run_sync(function, *args, limiter=self._one_at_a_time)


class Client:
    """Collects the replies that the agent marks as its output, within the client's limits.

    `on_text` gets all their text so far, whenever there may be more. An engine streams only for
    that, or to end at one of the client's `stops`. No engine is sent those, since it would also
    find them in thinking and in tool calls.
    """

    def __init__(
        self,
        shared: Shared,
        max_tokens: int | None,
        stops: Sequence[str],
        on_text: Callable[[str], None] | None,
    ) -> None:
        self.shared = shared
        self.replies: list[Reply] = []
        """The marked replies that began within the limit."""
        self.last_marked: Reply | None = None
        self._tokens_left = max_tokens
        self._stops = stops
        self._on_text = on_text
        self._shown = ""
        """Of the reply that is being written."""

    @property
    def is_full(self) -> bool:
        out_of_tokens = self._tokens_left is not None and self._tokens_left <= 0
        return out_of_tokens or has_stopped(self.text(), self._stops)

    @property
    def is_cut_off(self) -> bool:
        last = self.replies[-1]
        ends_early = last is not self.last_marked or (self.is_full and bool(last.tool_calls))
        return ends_early or last.finish_reason != "stop"

    def text(self, unfinished: str = "") -> str:
        """The text of the marked replies, as paragraphs. A tool loop has one for each turn."""
        texts = [*(reply.text for reply in self.replies), unfinished]
        return "\n\n".join(text for text in texts if text)

    def limited(self, sampling: Sampling) -> Sampling:
        """The settings of a marked reply. One beyond the limit is for the agent alone."""
        if self._tokens_left is None or self.is_full:
            return sampling
        return sampling.model_copy(
            update={"max_tokens": min(sampling.max_tokens, self._tokens_left)}
        )

    def streaming(
        self, policy: Policy, log: TokenLog, schemas: Schemas, sampling: Sampling, prefill: str
    ) -> Policy:
        """The policy for the log's next reply, whose text reaches the client as it is sampled."""
        if not (self._on_text or self._stops) or not self._can_follow(policy.name):
            return policy
        template = policy.template
        begun = log.open_thinking(policy, schemas) + prefill

        def follow(written: str) -> bool:
            self._show(settled_text(begun + written, template.syntax, schemas, sampling.stop))
            is_answer = policy.name in self.shared.heard_out
            return is_answer and has_stopped(self.text(self._shown), self._stops)

        first = not (prefill or log.in_turn)
        return replace(policy, engine=StreamedReply(policy.engine, template, first, follow))

    def follower(self, policy: str, schemas: Schemas) -> Callable[[str], None] | None:
        """A function to call with all that an API has written of a marked reply.

        None if the reply is not to be streamed. The provider applies the agent's stop strings.
        """
        if self._on_text is None or not self._can_follow(policy):
            return None
        return lambda written: self._show(settled_text(written, COMMON_SYNTAX, schemas, ()))

    def _can_follow(self, policy: str) -> bool:
        return not self.is_full and policy not in self.shared.unstreamed

    def _show(self, text: str) -> None:
        if text.startswith(self._shown):  # a second try at an API starts from the beginning
            self._shown = text
            if self._on_text:
                self._on_text(self.text(text))

    def add(self, policy: str, reply: Reply) -> None:
        """Take a marked reply that is whole."""
        self.last_marked = reply
        if self.is_full:
            return
        if THINK[1] in reply.raw and not reply.text.startswith(self._shown):
            self.shared.unstreamed.add(policy)
            logger.warning(
                f"The policy {policy!r} ended thinking that no {THINK[0]} had opened, so that "
                "thinking was streamed as its answer. From now on its replies are sent whole."
            )
        if reply.finish_reason == "stop":
            self.shared.heard_out.add(policy)
        self._shown = ""
        self.replies.append(reply)
        if self._tokens_left is not None and reply.tokens is not None:
            self._tokens_left -= reply.tokens
        if self._on_text:
            self._on_text(self.text())


CLIENT: ContextVar[Client | None] = ContextVar("client", default=None)
"""That of the rollout which this task is about to start."""
