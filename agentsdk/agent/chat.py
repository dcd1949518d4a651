"""A conversation with one role, kept as an append-only list of ids."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agentsdk.agent.scope import Scope, Transcript, record_turn
from agentsdk.common.seeds import derive_seed
from agentsdk.config import Sampling
from agentsdk.policies.policy import ApiPolicy, Policy, checked_sampling, with_retries
from agentsdk.policies.replies import as_message, read_reply
from agentsdk.records import Message, Reply, Sample
from agentsdk.tools.tool import ToolResult, ToolSource, as_tools, run_calls

Prompt = str | Sequence[Mapping[str, Any]]
_UNLIMITED_ROOM = 2**31


class Mark(NamedTuple):
    """A moment in a chat. Its lists only grow, so lengths are enough to go back to it."""

    chat: "Chat"
    ids: list[int]
    tokens: int
    covered: int
    messages: int


class Chat(Transcript):
    """Opened by `Agent.chat`. A chat that never replies leaves no sample."""

    def __init__(
        self,
        scope: Scope,
        chat_id: str,
        role: str,
        messages: list[Message],
        tools: Iterable[ToolSource],
        train: bool,
    ) -> None:
        self._policy = scope.rollout.runner.policy_for(role)
        super().__init__(chat_id, role, train and self._policy.config.trained)
        self._scope = scope
        self._wants_training = train
        self._tools = as_tools(tools)
        self._schemas = [tool.schema for tool in self._tools.values()]
        if any(tool.gives_reward for tool in self._tools.values()):
            self._tool_reward = 0.0  # so that no call counts as 0, and not as absent
        self._messages = messages
        self._ids: list[int] = []  # up to the end of the last reply
        self._covered = 0  # how many messages `_ids` holds
        self._next_prompt: list[int] | None = None
        self._extends_sample = False
        self._replying = False
        self._turns = 0
        self._asked_at = 0  # the rollout's count of replies when this chat was last asked
        self.last_reply: Reply | None = None
        scope.children.append(self)

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation. To change it, use `add` or `rewrite`."""
        return copy.deepcopy(self._messages)

    @property
    def room(self) -> int:
        """How many tokens the next reply can have at most."""
        if isinstance(self._policy, ApiPolicy):
            return _UNLIMITED_ROOM  # only the endpoint can count its tokens
        return max(0, self._policy.context_length - len(self._prompt_ids(self._policy)))

    def add(self, role: str, content: str, **extra: Any) -> None:
        """Append a message. `extra` holds its further keys, such as `tool_call_id`."""
        self._require_idle()
        self._messages += as_messages([{"role": role, "content": content, **extra}])
        self._next_prompt = None

    def rewrite(self, prompt: Prompt) -> None:
        """Replace the history, as after a summary. The chat goes on in a new sample."""
        self._require_idle()
        self._messages, self._ids, self._covered = as_messages(prompt), [], 0
        self._next_prompt, self._extends_sample = None, False

    def fork(self, role: str | None = None, *, train: bool | None = None) -> "Chat":
        """A branch that starts unscored, and holds the tokens so far without training on them."""
        self._require_idle()
        fork = self._fork_at(self._mark(), role or self.role, train)
        fork.last_reply = self.last_reply
        return fork

    async def reply(self, sampling_params: Mapping[str, Any], **overrides: Any) -> Reply:
        """Let the role's policy speak. With no room left, the reply is empty."""
        self._require_idle()
        sampling = checked_sampling(sampling_params, overrides)
        self._scope.rollout.replies_asked += 1
        self._replying, self._asked_at = True, self._scope.rollout.replies_asked
        try:
            if isinstance(self._policy, ApiPolicy):
                self.last_reply = await self._ask(self._policy, sampling)
            else:
                self.last_reply = await self._sample(self._policy, sampling)
        finally:
            self._replying = False
        return self.last_reply

    async def call_tools(self, reply: Reply) -> list[ToolResult]:
        """Run a reply's calls side by side, and append their results in call order."""
        limits = self._scope.rollout.runner.config.tools
        with self._scope.rollout.noting_faults():
            results = await run_calls(reply.tool_calls, self._tools, limits)
        for call, result in zip(reply.tool_calls, results, strict=True):
            self.add("tool", result.text, name=call.name, tool_call_id=call.id)
            if result.reward is not None:
                self._tool_reward = (self._tool_reward or 0.0) + result.reward
        return results

    async def reply_with_tools(
        self, sampling_params: Mapping[str, Any], *, max_turns: int = 8, **overrides: Any
    ) -> Reply:
        """Reply and run tools by turns, until a reply calls none or is the `max_turns`-th."""
        reply = await self.reply(sampling_params, **overrides)
        for _ in range(max_turns - 1):
            if not reply.tool_calls:
                break
            await self.call_tools(reply)
            reply = await self.reply(sampling_params, **overrides)
        return reply

    def _mark(self) -> Mark:
        return Mark(self, self._ids, len(self._ids), self._covered, len(self._messages))

    def _stands_at(self, mark: Mark) -> bool:
        return len(self._messages) == mark.messages and not self._replying

    def _fork_at(self, mark: Mark, role: str, train: bool | None) -> "Chat":
        chat_id = self._scope.new_id(role, [self.id, mark.messages])
        messages, tools = self._messages[: mark.messages], self._tools.values()
        fork = Chat(
            self._scope,
            chat_id,
            role,
            messages,
            tools,
            self._wants_training if train is None else train,
        )
        # Another policy may have another tokenizer; then the fork starts from the messages.
        if getattr(fork._policy, "template", None) is getattr(self._policy, "template", None):
            fork._ids, fork._covered = mark.ids[: mark.tokens], mark.covered
        return fork

    async def _sample(self, policy: Policy, sampling: Sampling) -> Reply:
        ids, rollout, template = self._prompt_ids(policy), self._scope.rollout, policy.template
        if len(ids) >= policy.context_length:
            await self._note_full_context(len(ids), policy.context_length)
            return Reply("", "", finish_reason="context")
        generation = await rollout.generate(policy, ids, sampling, self.role, self.id, self._turns)
        assert generation.finish_reason != "abort"
        written = generation.token_ids
        reply = read_reply(
            template.decode(written[:-1] if written[-1] in template.end_ids else written),
            generation.finish_reason,
            thinking=template.opens_thinking,
            schemas=self._schemas,
            stop=sampling.stop,
            id_prefix=f"call_{derive_seed(self.id, self._turns):x}",
        )
        sample = self._record(reply)
        sample.loss_mask += [0] * (len(ids) - len(sample.token_ids))
        sample.token_ids += ids[len(sample.token_ids) :]
        record_turn(sample, generation, sampling.temperature)
        self._ids = sample.token_ids
        return reply

    async def _ask(self, policy: ApiPolicy, sampling: Sampling) -> Reply:
        seed = derive_seed(self._scope.rollout.seed, self.id, self._turns)
        arguments = (self._messages, self._schemas, sampling, seed)
        with self._scope.rollout.noting_faults():
            reply = await with_retries(policy.client.reply, *arguments, retries=policy.retries)
        if reply.finish_reason == "context":
            await self._scope.rollout.note_no_room(self.id)
        else:
            self._record(reply)
        return reply

    def _record(self, reply: Reply) -> Sample:
        """Add the reply to the messages, and give the sample that its tokens belong to."""
        if not self._extends_sample:
            names = (self._scope.rollout.rollout_id, self.id, self.role, self._policy.name)
            self._samples.append(Sample(*names, [], [], [], [], [], len(self._samples), self.train))
        sample = self._samples[-1]
        self._messages.append(as_message(reply))
        sample.messages += self._messages[len(sample.messages) :]
        self._covered, self._turns = len(self._messages), self._turns + 1
        self._next_prompt, self._extends_sample = None, True
        return sample

    def _prompt_ids(self, policy: Policy) -> list[int]:
        if self._next_prompt is None:
            self._next_prompt = self._build_prompt(policy)
        return self._next_prompt

    def _build_prompt(self, policy: Policy) -> list[int]:
        template = policy.template
        if not self._ids:
            return template.prompt(self._messages, self._schemas)
        ids = self._ids + template.continuation(self._messages[self._covered :], self._ids[-1])
        if policy.config.history == "template":
            rendered = template.prompt(self._messages, self._schemas)
            self._extends_sample = template.decode(rendered) == template.decode(ids)
            if not self._extends_sample:
                return rendered
        self._extends_sample = bool(self._samples) and self._samples[-1].token_ids is self._ids
        return ids

    async def _note_full_context(self, tokens: int, limit: int) -> None:
        rollout = self._scope.rollout
        await rollout.note_no_room(self.id)
        if not self._ids:
            tools = " with its tool list" if self._tools else ""
            rollout.notes.append(
                f"Row {rollout.row}: the prompt of {self.role!r} has {tokens} tokens{tools}, "
                f"which leaves no room for a reply in context_length {limit}."
            )

    def _require_idle(self) -> None:
        if self._replying:
            raise RuntimeError(
                f"The chat of {self.role!r} is waiting for a reply. "
                "To sample side by side, fork it first or open several chats."
            )


def as_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not prompt:
        raise TypeError(f"A prompt is text or a list of messages, not {prompt!r:.80}")
    return [_as_message(message) for message in prompt]


def _as_message(message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f'A message is a dict with a "role" and a "content", not {message!r:.80}')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        hint = " Use reply.text." if isinstance(content, Reply) else ""
        raise TypeError(f"The content of a message must be text, not {content!r:.80}.{hint}")
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
