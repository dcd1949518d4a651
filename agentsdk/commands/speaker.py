"""Answers each request of `agentsdk serve` with one rollout of the team."""

import asyncio
import secrets
from collections import Counter, UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from agentsdk.agent.client import Client, Shared
from agentsdk.agent.endpoint.event_stream import EventStream
from agentsdk.agent.endpoint.exchange import Answer, ApiError, Question, prompt_tokens
from agentsdk.agent.endpoint.reader import Reader
from agentsdk.agent.endpoint.responses import Item, Stored
from agentsdk.agent.fields import accepted_fields
from agentsdk.commands.team import Team
from agentsdk.common.log import logger
from agentsdk.common.threads import gather
from agentsdk.content import images_in, text_of
from agentsdk.policies.partial_replies import before_any_stop, first_stop
from agentsdk.policies.policy import Policy
from agentsdk.records import Rollout

_STORED_CHARACTERS = 1 << 26
_MAX_STOP_STRINGS = 64
_CHANGED = "The output changed after a part of it had been streamed."
_CAUSES_OF_CHANGE = (
    "Either the agent called set_output after a reply with output=True, or an API failed halfway "
    "and wrote another reply when it was asked again, or a policy's thinking had no opening tag."
)


class RecentResponses(UserDict[str, list[Item]]):
    """Forgets the oldest responses, so that the server's memory does not grow."""

    def __init__(self, characters: int) -> None:
        super().__init__()
        self._room = characters

    def __setitem__(self, key: str, items: list[Item]) -> None:
        self.data[key] = items
        self._room -= len(repr(items))
        while self._room < 0:
            self._room += len(repr(self.data.pop(next(iter(self.data)))))


class _Output(NamedTuple):
    text: str
    cut_off: bool


class TeamSpeaker:
    """The `Speaker` of a server's routes."""

    def __init__(self, team: Team, model: str, key: str | None, max_requests: int) -> None:
        self.model = model
        self.key = key
        self.stored: Stored = RecentResponses(_STORED_CHARACTERS)
        self._team = team
        self._in_progress = 0
        self._idle = asyncio.Event()
        self._is_closing = False
        self._max_requests = max_requests
        self._shared = Shared()
        self._rollouts = 0
        self._failures = Counter[str]()
        """By the place in the code at which they happened."""

    @property
    def reader(self) -> Reader:
        """A new one for each request, so that no client's conversation stays in memory."""
        return Reader()

    def find(self, key: str) -> "TeamSpeaker":
        if self.key and not secrets.compare_digest(ascii(key), ascii(self.key)):
            raise ApiError(401, "The API key is wrong or missing.", "invalid_api_key")
        return self

    async def count_tokens(self, question: Question) -> int:
        policy = self._team._runner.policy_for("assistant")
        with self._slot():
            return await self._shared.tokenize(question.messages, prompt_tokens, policy, question)

    def note_refusal(self, error: ApiError) -> None:
        """The client has been told, and no rollout depends on it."""

    async def answer(
        self, question: Question, is_retry: bool, stream: EventStream | None
    ) -> Answer:
        _check(question)
        self._check_images(question)
        # The id is random, so that no client can name another's response.
        answer = Answer(secrets.token_hex(12), self.model, "")
        with self._slot():
            if stream is None:
                client = Client(self._shared, question.max_tokens, question.stop, None)
                rollout = await self._run(question, client)
            else:
                client, rollout = await self._run_streaming(question, answer, stream)
            self._raise_if_failed(rollout)
            text, cut_off = self._output(rollout, client, question.max_tokens)

        stopped_at = first_stop(text, question.stop)
        if stopped_at:
            text, cut_off = text.partition(stopped_at)[0], False
        if stream and not text.startswith(stream.sent):
            logger.error("%s %s", _CHANGED, _CAUSES_OF_CHANGE)
            raise ApiError(500, f"{_CHANGED} Ask again, or ask without a stream.", "output_changed")
        read, written = _usage(rollout)
        return replace(
            answer,
            text=text,
            cut_off=cut_off,
            stopped_at=stopped_at,
            prompt_tokens=read,
            completion_tokens=written,
        )

    async def close(self) -> None:
        """Refuse new requests, and wait for those in progress, which `rollout.timeout` bounds."""
        self._is_closing = True
        if self._in_progress:
            logger.warning("Finishing the requests in progress: %d.", self._in_progress)
            await self._idle.wait()

    @contextmanager
    def _slot(self) -> Iterator[None]:
        """Taken once the request is read, so that slow uploads keep nobody out."""
        if self._is_closing:
            raise ApiError(503, "The server is stopping.", "server_stopping")
        if self._in_progress == self._max_requests:
            reason = f"The server is busy with {self._max_requests} requests. Try again."
            raise ApiError(429, reason, "rate_limit_exceeded")
        self._in_progress += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._in_progress -= 1
            if not self._in_progress:
                self._idle.set()

    def _check_images(self, question: Question) -> None:
        """The field `question` is text, so an agent that takes no other would miss them."""
        run = self._team._runner.agents.find(None).run
        takes_messages = accepted_fields(run, dict.fromkeys(("raw_prompt", "prompt")), leading=2)
        if any(images_in(question.messages)) and not takes_messages:
            raise ApiError(400, "This team reads only text.", "unsupported_value", "messages")

    async def _run(self, question: Question, client: Client) -> Rollout:
        messages = question.instructed(question.messages, [])
        fields: dict[str, object] = {
            "prompt": messages,
            "question": text_of(messages[-1]["content"]),
        }
        rollout = await self._team._run(fields, client)
        self._rollouts += 1
        return rollout

    async def _run_streaming(
        self, question: Question, answer: Answer, stream: EventStream
    ) -> tuple[Client, Rollout]:
        """A task of its own sends the text, so that a slow client does not hold up the engine."""
        latest = ""
        has_ended = False
        news = asyncio.Event()

        def on_text(text: str) -> None:
            nonlocal latest
            latest = text
            news.set()

        async def run() -> Rollout:
            nonlocal has_ended
            rollout = await self._run(question, client)
            has_ended = True
            news.set()
            return rollout

        async def send() -> None:
            while await news.wait() and not has_ended:
                news.clear()
                text = before_any_stop(latest, question.stop)
                if text != stream.sent and text.startswith(stream.sent):
                    await stream.send(replace(answer, text=text))

        client = Client(self._shared, question.max_tokens, question.stop, on_text)
        rollout, _ = await gather(run(), send())
        assert rollout
        return client, rollout

    def _raise_if_failed(self, rollout: Rollout) -> None:
        """The agent's traceback goes to the server's log, not to the client."""
        if rollout.status == "empty" and rollout.out_of_context:
            reason = "The messages leave no room for a reply in the model's context length."
            raise ApiError(400, reason, "context_length_exceeded", "messages")
        if rollout.output is not None:
            return
        self._log_failure(rollout.error or "The agent asked for no reply, and set no output.")
        reason = f"The team gave no output: its rollout ended as {rollout.status!r}."
        if rollout.engine_failed:
            raise ApiError(502, reason, "engine_error")
        raise ApiError(500, reason, "agent_error")

    def _log_failure(self, error: str) -> None:
        """A line for each failure, with the traceback where it is the first at its place."""
        lines = error.strip().splitlines()
        # Not by the message, which may quote the request and so differ every time.
        place = "".join(line for line in lines if line.startswith('  File "'))
        self._failures[place] += 1
        counts = f"{self._failures.total()} of {self._rollouts} requests have failed"
        if self._failures[place] == 1:
            logger.error("%s. This one is new:\n%s", counts, error.strip())
        else:
            logger.error("%s, %d in this way: %s", counts, self._failures[place], lines[-1])

    def _output(self, rollout: Rollout, client: Client, max_tokens: int | None) -> _Output:
        assert rollout.output is not None
        if client.last_marked and client.last_marked.text == rollout.output:
            return _Output(client.text(), client.is_cut_off)
        text = rollout.output
        if max_tokens is not None:
            text = _cut(text, max_tokens, self._counting_policy())
        return _Output(text, text != rollout.output or _is_cut_off(rollout))

    def _counting_policy(self) -> Policy | None:
        """Whose tokens measure an output that no marked reply wrote."""
        runner = self._team._runner
        assistant = runner.policy_for("assistant")
        if isinstance(assistant, Policy):
            return assistant
        return next(iter(runner.policies.values()), None)


def _check(question: Question) -> None:
    if question.tools or question.prefill:
        reason = "A team uses only its own tools, and cannot continue an assistant's message."
        raise ApiError(400, reason, "unsupported_parameter")
    if question.max_tokens is not None and question.max_tokens < 1:
        raise ApiError(400, "The limit on tokens must be at least 1.", "invalid_value")
    if len(question.stop) > _MAX_STOP_STRINGS:
        reason = f"A request may have at most {_MAX_STOP_STRINGS} stop strings."
        raise ApiError(400, reason, "invalid_value", "stop")


def _cut(text: str, max_tokens: int, policy: Policy | None) -> str:
    """The first tokens of a text. Without a tokenizer, each word counts as one."""
    if policy is None:
        rest = text.split(maxsplit=max_tokens)[max_tokens:]
        return text.removesuffix(rest[0]).rstrip() if rest else text
    ids = policy.template.encode_text(text)
    if len(ids) <= max_tokens:
        return text
    return policy.template.decode(ids[:max_tokens], first=False).rstrip("\ufffd")


def _is_cut_off(rollout: Rollout) -> bool:
    """Whether the output is a chat's last reply, and that ran into `max_tokens`."""
    return any(
        sample.turns[-1].finish_reason == "length" if sample.turns else sample.truncated
        for sample in rollout.samples
        if sample.messages and sample.messages[-1]["content"] == rollout.output
    )


def _usage(rollout: Rollout) -> tuple[int, int]:
    """The tokens that all the team's chats read, and those that they wrote."""
    written = sum(turn.end - turn.start for sample in rollout.samples for turn in sample.turns)
    read = sum(len(sample.compact.token_ids) for sample in rollout.samples) - written
    for counts in rollout.calls.values():  # of `api` policies, as their providers report them
        read += counts.prompt_tokens or 0
        written += counts.completion_tokens or 0
    return read, written
