"""Answers an agent from the replies that a run stored, in place of engines and APIs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from os.path import commonprefix

from agentsdk.common.seeds import derive_seed
from agentsdk.config import Sampling
from agentsdk.engines.base import Generation, Generator, Request
from agentsdk.errors import EngineError
from agentsdk.policies.api import ApiClient
from agentsdk.records import Message, Reply, Rollout, Sample, ToolCall, Turn

_SHOWN = 80  # characters on each side of the place where two prompts part


class StoredReplies(Generator, ApiClient):
    """`seeds` has each rollout's seed, by which a call to an API is traced to its chat."""

    def __init__(self, rollouts: Sequence[Rollout], seeds: Mapping[str, int]) -> None:
        self.decoders: dict[str, Callable[[Sequence[int]], str]] = {}
        self.missing: str | None = None
        """The first request that has no stored reply."""
        self._samples = {rollout.rollout_id: rollout.samples for rollout in rollouts}
        self._used: set[tuple[str, str, int, int]] = set()
        self._api_chats: dict[int, list[Sample]] = {}
        for rollout in rollouts:
            for chat_id in {sample.chat_id for sample in rollout.samples if not sample.token_ids}:
                parts = [sample for sample in rollout.samples if sample.chat_id == chat_id]
                for turn in range(sum(len(sample.messages) for sample in parts)):
                    self._api_chats[derive_seed(seeds[rollout.rollout_id], chat_id, turn)] = parts

    async def __aexit__(self, *exception: object) -> None:
        return None

    async def generate(self, request: Request) -> Generation:
        samples = [s for s in self._samples[request.rollout_id] if s.role == request.role]
        # A call of `Agent.generate` has another id than the sample that was made of it.
        samples.sort(key=lambda sample: sample.chat_id != request.chat_id)
        prompt = request.token_ids
        for sample, turn in ((s, turn) for s in samples for turn in s.turns):
            key = (sample.rollout_id, sample.chat_id, sample.part, turn.start)
            if key not in self._used and sample.token_ids[: turn.start] == prompt:
                self._used.add(key)
                return _generation(sample, turn)
        decode = self.decoders[request.policy]
        stored = [decode(s.token_ids[: turn.start]) for s in samples for turn in s.turns]
        raise self._not_stored(f"the role {request.role!r}", decode(prompt), stored)

    async def reply(
        self,
        messages: Sequence[Message],
        tool_schemas: object,
        sampling: Sampling,
        seed: int,
        response_format: object = None,
    ) -> Reply:
        for sample in self._api_chats.get(seed, ()):
            if sample.messages[: len(messages)] == messages and sample.messages[len(messages) :]:
                return _reply(sample.messages[len(messages)])
        chats = self._api_chats.values()
        stored = {_spelled(before) for parts in chats for s in parts for before in _api_prompts(s)}
        raise self._not_stored("a policy behind an API", _spelled(messages), list(stored))

    def _not_stored(self, who: str, asked: str, stored: list[str]) -> EngineError:
        self.missing = self.missing or (
            f"The agent asked {who} for a reply that was not stored. {_difference(asked, stored)}"
        )
        return EngineError(self.missing, retryable=False)


def _generation(sample: Sample, turn: Turn) -> Generation:
    """Only trained tokens have a stored logprob and version. The others' are never read."""
    place, logprobs, versions = sum(sample.loss_mask[: turn.start]), [], []
    for trained in sample.loss_mask[turn.start : turn.end]:
        logprobs.append(sample.logprobs[place] if trained else math.nan)
        versions.append(sample.versions[place] if trained else 0)
        place += trained
    ids = sample.token_ids[turn.start : turn.end]
    return Generation(ids, logprobs, "stop" if turn.finish_reason == "stop" else "length", versions)


def _reply(message: Message) -> Reply:
    calls = [
        ToolCall(call["function"]["name"], call["function"]["arguments"], call["id"])
        for call in message.get("tool_calls", ())
    ]
    text = message["content"]
    return Reply(text, text, message.get("reasoning_content", ""), calls)


def _api_prompts(sample: Sample) -> Iterator[list[Message]]:
    for place, message in enumerate(sample.messages):
        if message["role"] == "assistant":
            yield sample.messages[:place]


def _spelled(messages: Sequence[Message]) -> str:
    return "".join(f"{message['role']}: {message['content']}\n" for message in messages)


def _difference(asked: str, stored: list[str]) -> str:
    if not stored:
        return "The stored rollout has no reply from it."
    if asked in stored:
        return "Its prompt was stored, but the agent now asks it more often."
    shared, nearest = max((len(commonprefix([asked, text])), text) for text in stored)  # noqa: RUF071
    return (
        "Its prompt differs from the nearest stored one:\n"
        f"  after  {asked[max(shared - _SHOWN, 0) : shared]!r}\n"
        f"  now    {asked[shared : shared + _SHOWN]!r}\n"
        f"  stored {nearest[shared : shared + _SHOWN]!r}"
    )
