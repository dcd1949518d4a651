"""What one chat has said so far: its messages, their ids, and the samples that they make."""

from collections.abc import Callable
from typing import NamedTuple

from agentsdk.engines.base import Generation
from agentsdk.policies.policy import Policy
from agentsdk.policies.replies import as_message
from agentsdk.policies.template import Schemas
from agentsdk.records import Message, Reply, Sample, Turn


class Position(NamedTuple):
    """A moment in a log. Its lists only grow, so their lengths are enough to go back to it."""

    ids: list[int]
    tokens: int
    covered: int
    messages: int


class TokenLog:
    """Sampled ids stay as they are, and messages added since the last reply are rendered after.

    The log of a policy behind an API has messages and samples, but no ids.
    """

    def __init__(self, messages: list[Message], new_sample: Callable[[int], Sample]) -> None:
        self.samples: list[Sample] = []
        self.replies = 0
        self._new_sample = new_sample
        self._prompt: list[int] | None = None
        self.rewrite(messages)

    @property
    def position(self) -> Position:
        return Position(self._ids, len(self._ids), self._covered, len(self.messages))

    def add(self, messages: list[Message]) -> None:
        self.messages += messages
        self._prompt = None

    def rewrite(self, messages: list[Message]) -> None:
        self.messages = messages
        self._ids: list[int] = []  # up to the end of the last reply
        self._covered = 0  # how many messages `_ids` holds
        self._prompt = None

    def inherit(self, position: Position) -> None:
        """Start from the ids of another log, which has the same tokenizer."""
        self._ids, self._covered = position.ids[: position.tokens], position.covered

    def prompt(self, policy: Policy, tools: Schemas) -> list[int]:
        """The ids that the next reply follows."""
        if self._prompt is None:
            self._prompt = self._build_prompt(policy, tools)
        return self._prompt

    def record(self, reply: Reply) -> Sample:
        """Add a reply to the messages, and give the sample that it belongs to."""
        goes_on = self.samples and self.samples[-1].token_ids is self._ids
        if not goes_on or (self._prompt or [])[: len(self._ids)] != self._ids:
            self.samples.append(self._new_sample(len(self.samples)))
        sample = self.samples[-1]
        sample.token_ids += (self._prompt or [])[len(sample.token_ids) :]
        sample.loss_mask += [0] * (len(sample.token_ids) - len(sample.loss_mask))
        self.add([as_message(reply)])
        sample.messages += self.messages[len(sample.messages) :]
        self._ids, self._covered = sample.token_ids, len(self.messages)
        self.replies += 1
        return sample

    def record_sampled(self, reply: Reply, generation: Generation, temperature: float) -> None:
        """Add a reply with its tokens, which are trained unless they were picked greedily."""
        sample = self.record(reply)
        start, count = len(sample.token_ids), len(generation.token_ids)
        trained = sample.train and temperature > 0
        sample.token_ids += generation.token_ids
        sample.loss_mask += [int(trained)] * count
        sample.turns.append(Turn(start, start + count, temperature, reply.finish_reason))
        if trained:
            sample.logprobs += generation.logprobs
            sample.versions += generation.versions

    def _build_prompt(self, policy: Policy, tools: Schemas) -> list[int]:
        template = policy.template
        if not self._ids:
            return template.prompt(self.messages, tools)
        ids = self._ids + template.continuation(self.messages[self._covered :], self._ids[-1])
        if policy.config.history == "template":
            rendered = template.prompt(self.messages, tools)
            if template.decode(rendered) != template.decode(ids):
                return rendered
        return ids
