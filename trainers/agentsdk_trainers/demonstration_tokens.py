"""Turns the chats that `sft` learns from into rollouts with tokens, as the trainer takes them."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from agentsdk.agent.token_log import given_samples
from agentsdk.config import Config
from agentsdk.config.run import policy_playing
from agentsdk.data.messages import read_messages
from agentsdk.errors import ConfigError, DataError
from agentsdk.policies.policy import Policy, context_length
from agentsdk.policies.template import Template, load_templates
from agentsdk.records import Message, Rollout, Sample, Turn
from agentsdk.runner.runner import Draw
from agentsdk.runtime.engines.base import NoEngine
from agentsdk.runtime.start import with_source_models
from agentsdk_trainers.algorithms.turns import set_advantages
from agentsdk_trainers.demonstrations import (
    Demonstration,
    Demonstrations,
    blank_sample,
    learned_replies,
)

_ROWS_SHOWN = 3


class DemonstrationTokenizer:
    def __init__(self, config: Config, templates: Mapping[str, Template]) -> None:
        self._config = config
        self._policies = {
            name: Policy(name, policy, NoEngine(), templates[name], context_length(policy))
            for name, policy in config.all_policies().items()
            if policy.trained
        }
        self._spells_alike = functools.cache(self._same_vocabulary)

    def rollout(self, draw: Draw, demonstrations: Sequence[Demonstration], step: int) -> Rollout:
        """A row is a group of one rollout, whose replies all have the advantage 1."""
        group_id = f"{draw.epoch}-{draw.row}"
        rollout = Rollout(f"{group_id}-0", group_id, draw.row, step, "ok", agent="sft")
        for demonstration in demonstrations:
            try:
                rollout.samples += self._fitting_samples(demonstration)
            except DataError as problem:
                rollout.warnings.append(f"Row {draw.row} has a chat that is dropped: {problem}")
        parts = Counter[str]()
        for sample in rollout.samples:
            sample.rollout_id = rollout.rollout_id
            sample.part = parts[sample.chat_id]
            parts[sample.chat_id] += 1
            set_advantages(sample, [1.0] * len(sample.compact.logprobs))
        return rollout if rollout.samples else replace(rollout, status="empty")

    def check(self, given: Demonstrations) -> None:
        """Refuse data with a kind of reply that the chat template cannot write."""
        for number, demonstration in given.numbered(sorted(set(given.examples.values()))):
            try:
                self._samples(demonstration)
            except DataError as problem:
                raise DataError(f"Row {number} of data.{given.key}: {problem}") from problem

    def shown(self, demonstration: Demonstration) -> Iterator[str]:
        """The text of each sample, with its trained tokens between ⟦ and ⟧."""
        decode = self._policy(demonstration.chat).template.decode
        for sample in self._fitting_samples(demonstration):
            text = ""
            pairs = zip(sample.token_ids, sample.loss_mask, strict=True)
            for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
                piece = decode([token for token, _ in run], first=not text)
                text += f"⟦{piece}⟧" if trained else piece
            yield f"{len(sample.token_ids)} tokens, {sum(sample.loss_mask)} trained\n{text}"

    def _policy(self, chat: Sample) -> Policy:
        return self._policies[policy_playing(self._config, chat.role)]

    def _fitting_samples(self, demonstration: Demonstration) -> list[Sample]:
        samples = self._samples(demonstration)
        size = max(len(sample.token_ids) for sample in samples)
        limit = self._policy(demonstration.chat).context_length
        if size > limit:
            raise DataError(f"it has {size} tokens, and context_length is {limit}.")
        return samples

    def _samples(self, demonstration: Demonstration) -> list[Sample]:
        """The stored ids where the policy could have seen those very ids, or else the messages."""
        chat = demonstration.chat
        policy = self._policy(chat)
        if self._spells_alike(demonstration.vocabulary, policy.name) and _fits(chat, policy):
            return [_as_stored(chat, policy)]
        messages = _stored_messages(chat) if demonstration.vocabulary else chat.messages

        def new_sample(part: int) -> Sample:
            blank = blank_sample(chat.chat_id, chat.role)
            return replace(blank, policy=policy.name, tools=chat.tools)

        try:
            return given_samples(
                policy, messages, chat.tools, learned_replies(messages), new_sample
            )
        except ConfigError as error:
            raise DataError(str(error)) from error

    def _same_vocabulary(self, stored: Path | None, policy: str) -> bool:
        own = getattr(self._policies[policy].template.tokenizer, "backend_tokenizer", None)
        return bool(
            own and stored and stored.is_file() and stored.read_text("utf-8") == own.to_str()
        )


def check_rows(config: Config, data: Iterable[Demonstrations]) -> None:
    """Try each kind of reply under its chat template, before any model is loaded."""
    tokenizer = _load_tokenizer(config)
    for given in data:
        tokenizer.check(given)


def show_rows(config: Config) -> Iterator[str]:
    """The first rows of `data.train` as `sft` trains on them: `data.limit` rows, or else a few."""
    given = Demonstrations(config, "train")
    tokenizer = _load_tokenizer(config)
    tokenizer.check(given)
    count = len(given.rows) if config.data.limit else _ROWS_SHOWN
    for number, demonstration in given.numbered(range(len(given.rows))[:count]):
        heading = f"Row {number}, {demonstration.chat.role}"
        try:
            for text in tokenizer.shown(demonstration):
                yield f"{heading}: {text}\n"
        except DataError as problem:
            yield f"{heading} is dropped: {problem}\n"


def _load_tokenizer(config: Config) -> DemonstrationTokenizer:
    config = with_source_models(config)
    return DemonstrationTokenizer(config, load_templates(config, datetime.now(UTC)))


def _stored_messages(chat: Sample) -> list[Message]:
    """A stored chat's messages, in which only its own replies are learned."""
    # Before format 3, nothing told the text of `extend` from the replies around it.
    extended = {index for index in chat.replies if chat.replies.count(index) > 1}
    if not chat.replies or any("untrained" not in chat.messages[index] for index in extended):
        raise DataError(
            "it was built from ids, or with `extend` by an earlier release. Only a model with the "
            "same tokenizer and chat template can tell its replies from the rest."
        )
    weighted = [
        {**message, "weight": int(index in chat.replies)}
        for index, message in enumerate(chat.messages)
    ]
    try:
        return read_messages(weighted, for_training=True)
    except ValueError as error:
        raise DataError(f"{error}.") from error


def _fits(chat: Sample, policy: Policy) -> bool:
    """Whether the policy's chat template gives the stored prompt and images. Bare ids have none."""
    if not chat.messages or not chat.turns:
        return bool(chat.turns)
    try:
        prompt = policy.template.prompt(chat.messages[: chat.replies[0]], chat.tools)
        same_images = all(
            tuple(chat.token_ids[span.offset : span.end])
            == policy.template.image_tokens.token_ids(span.image)
            for span in chat.images
        )
    except ConfigError as error:
        raise DataError(str(error)) from error
    return same_images and chat.token_ids[: len(prompt)] == prompt


def _as_stored(chat: Sample, policy: Policy) -> Sample:
    """The chat with its own ids. A reply that was greedy or untrained is trained too."""
    mask = [0] * len(chat.token_ids)
    for turn in chat.turns:
        is_chosen = turn.temperature > 0 and any(chat.loss_mask)  # as by `add_sample`'s mask
        stored = chat.loss_mask[turn.start : turn.end]
        mask[turn.start : turn.end] = stored if is_chosen else [1] * (turn.end - turn.start)
    return replace(
        chat,
        policy=policy.name,
        loss_mask=mask,
        logprobs=[math.nan] * sum(mask),
        versions=[0] * sum(mask),
        turns=[Turn(turn.start, turn.end, 1.0, turn.finish_reason) for turn in chat.turns],
    )
