"""A conversation with one role.

`Chat` is what agents use, and its `TokenLog` keeps the ids. A `Mark` remembers a moment in a chat,
for forks. The functions at the end serve the runner and the endpoint, and are not public.
"""

import copy
import itertools
from collections.abc import Iterable, Mapping
from contextlib import nullcontext

from agentsdk.agent.client import Client
from agentsdk.agent.prompts import Prompt, as_messages, checked_text
from agentsdk.agent.scope import Scope
from agentsdk.agent.token_log import TokenLog
from agentsdk.agent.transcript import Transcript, compare_key, count_turns
from agentsdk.common.faults import Service
from agentsdk.common.seeds import derive_seed
from agentsdk.config import Sampling
from agentsdk.content import images_in
from agentsdk.errors import ConfigError
from agentsdk.policies.instructions import Schema, json_opening, schema_instruction, wanted_schema
from agentsdk.policies.policy import ApiPolicy, Policy, SamplingValue, checked_sampling
from agentsdk.policies.replies import ProviderReply, as_message
from agentsdk.records import Message, Reply, Sample
from agentsdk.tools.running import ToolCaller
from agentsdk.tools.tool import ToolResult, ToolSource, as_tools

_UNLIMITED_ROOM = 2**31


class Chat(Transcript):
    """A conversation with one role, opened by `Agent.chat`. Its replies become a sample.

    Attributes:
        id: Identifies the chat within its rollout.
        role: The name of the speaker.
        train: Whether its replies are trained.
        last_reply: The latest `Reply`, or None before the first.

    Example:
        chat = self.chat("solver", "What is 6 times 7?")
        await chat.reply(sampling_params)
        chat.add("user", "Are you sure?")
        final = await chat.reply(sampling_params)
    """

    def __init__(
        self,
        scope: Scope,
        chat_id: str,
        role: str,
        messages: list[Message],
        tools: Iterable[ToolSource],
        train: bool,
        compare: str | None = None,
    ) -> None:
        self._policy = scope.rollout.runner.policy_for(role)
        self._log = TokenLog(messages, self._new_sample)
        super().__init__(chat_id, role, train and self._policy.config.trained, self._log.samples)
        self._check_sight(messages)
        self._scope = scope
        self._wants_training = train
        self._compare = compare
        self._tools = as_tools(tools)
        self._schemas = [tool.schema for tool in self._tools.values()]
        if any(tool.gives_reward for tool in self._tools.values()):
            self._tool_reward = 0.0  # so that no call counts as 0, and not as absent
        self._inherited_replies = 0
        self._replying = False
        self._asked_at = 0  # the rollout's count of replies when this chat was last asked
        self.last_reply: Reply | None = None
        scope.children.append(self)

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation. To change it, use `add` or `rewrite`."""
        return copy.deepcopy(self._log.messages)

    @property
    def room(self) -> int:
        """How many tokens the next reply can have at most."""
        if isinstance(self._policy, ApiPolicy):
            return _UNLIMITED_ROOM  # only the endpoint can count its tokens
        prompt = self._log.prompt(self._policy, self._schemas)
        return max(0, self._policy.context_length - len(prompt))

    def add(self, role: str, content: object, **extra: object) -> None:
        """Append a message. Its tokens are not trained.

        Args:
            role: The role in the chat template, such as `user` or `tool`.
            content: Text, an image, or a list of both. An image is a PIL image, bytes, a `Path`, or
                an image part in OpenAI's or transformers' form.
            **extra: Further keys of the message, such as `tool_call_id`.

        Example:
            chat.add("user", "Check your answer.")
        """
        self._require_idle()
        messages = as_messages([{"role": role, "content": content, **extra}])
        self._check_sight(messages)
        self._log.add(messages)

    def extend(self, text: str) -> None:
        """Append text to the last reply. The next `reply` goes on after it, in the same turn.

        Args:
            text: It is not trained, and stays text even where it spells a control token.

        Example:
            reply = await chat.reply(sampling_params, stop="</search>")
            chat.extend(f"<information>{search(reply.text)}</information>")
            answer = await chat.reply(sampling_params)
        """
        self._require_idle()
        self._log.extend(self._token_policy("extend").template, checked_text(text, "An extension"))

    def rewrite(self, prompt: Prompt) -> None:
        """Replace the history, as after a summary. The chat goes on in a new sample.

        Args:
            prompt: The new history: the text of a user message, or a list of messages.

        Example:
            chat.rewrite(f"{question} Your notes so far: {summary.text}")
        """
        self._require_idle()
        messages = as_messages(prompt)
        self._check_sight(messages)
        self._log.rewrite(messages)

    def fork(
        self, role: str | None = None, *, train: bool | None = None, compare: object = None
    ) -> "Chat":
        """A branch that starts unscored, and holds the tokens so far without training on them.

        Args:
            role: The role of the branch. By default this chat's.
            train: Whether its replies are trained. By default as in this chat.
            compare: As in `Agent.chat`. By default this chat's key.

        Example:
            drafts = await asyncio.gather(*(chat.fork().reply(sampling_params) for _ in range(4)))
        """
        self._require_idle()
        fork = Mark(self).fork(role or self.role, train, compare_key(compare))
        fork.last_reply = self.last_reply
        return fork

    async def reply(
        self,
        sampling_params: Mapping[str, object],
        *,
        prefill: str = "",
        response_format: Mapping[str, object] | None = None,
        output: bool = False,
        **overrides: SamplingValue,
    ) -> Reply:
        """Let the role's policy speak. With no room left, the reply is empty.

        Args:
            sampling_params: The parameters that `run` was given.
            prefill: Text that the reply starts with. It is not trained, and its control tokens,
                such as `<think>`, take effect.
            response_format: Asks for JSON, in OpenAI's form. An `api` policy is sent it. Any other
                is told the schema, and its reply is opened for it, but it may still write anything.
            output: Marks the reply as the team's answer, as `Agent.set_output` would afterwards.
                `agentsdk serve` then streams it, and ends it at the client's `max_tokens` or stop
                string. If several replies are marked, a client gets them all, and the last is the
                output.
            **overrides: Sampling parameters for this reply alone.

        Example:
            reply = await chat.reply(sampling_params, max_tokens=64)
        """
        self._require_idle()
        sampling = checked_sampling(sampling_params, overrides)
        schema = wanted_schema(response_format) if response_format else None
        if checked_text(prefill, "A prefill"):
            self._token_policy("prefill")
        client = self._scope.client if output else None
        if client:
            sampling = client.limited(sampling)
        self._scope.rollout.replies_asked += 1
        self._asked_at = self._scope.rollout.replies_asked
        self._replying = True
        try:
            with self._scope.writing_output() if output else nullcontext():
                if isinstance(self._policy, ApiPolicy):
                    reply = await self._ask(self._policy, sampling, response_format, client)
                else:
                    opening = "" if schema is None else self._ask_for_json(schema)
                    reply = await self._sample(self._policy, sampling, prefill or opening, client)
        finally:
            self._replying = False
        self.last_reply = reply
        if output:
            self._scope.output = reply.text
        if client:
            client.add(self._policy.name, reply)
        if self.last_reply.finish_reason != "context":
            self._samples[-1].reply_order.append(self._asked_at)
        if self.last_reply.finish_reason == "length":
            self._samples[-1].truncated = True
        return self.last_reply

    async def call_tools(self, reply: Reply) -> list[ToolResult]:
        """Run a reply's tool calls side by side, and append their results in call order.

        Args:
            reply: The chat's last reply.

        Example:
            while (reply := await chat.reply(sampling_params)).tool_calls:
                await chat.call_tools(reply)
        """
        rollout = self._scope.rollout
        caller = ToolCaller(
            self._tools, rollout.runner.config.tools, rollout.calls, rollout.tool_errors
        )
        results = await caller.run(reply.tool_calls)
        for call, result in zip(reply.tool_calls, results, strict=True):
            content = [result.text, *result.images]
            if self._policy.config.images is False and result.images:
                content = ["\n".join([result.text, *["[image]"] * len(result.images)]).lstrip("\n")]
            self.add("tool", content, name=call.name, tool_call_id=call.id)
            if result.reward is not None:
                self._tool_reward = (self._tool_reward or 0.0) + result.reward
        return results

    async def reply_with_tools(
        self,
        sampling_params: Mapping[str, object],
        *,
        max_turns: int = 8,
        prefill: str = "",
        response_format: Mapping[str, object] | None = None,
        output: bool = False,
        **overrides: SamplingValue,
    ) -> Reply:
        """Reply and run tools by turns, until a reply calls none. Returns the last reply.

        Args:
            sampling_params: The parameters that `run` was given.
            max_turns: Maximum number of replies. The calls of the last one are not run.
            prefill: Text that each reply starts with, as in `reply`.
            response_format: Asks for a final answer in JSON, as in `reply`.
            output: Marks each reply, as in `reply`, since any may be the last. So a client of
                `agentsdk serve` also gets what the policy says before its calls.
            **overrides: Sampling parameters for these replies alone.

        Example:
            reply = await chat.reply_with_tools(sampling_params, max_turns=4)
        """
        client = self._scope.client if output else None
        for turn in itertools.count(1):
            reply = await self.reply(
                sampling_params,
                prefill=prefill,
                response_format=response_format,
                output=output,
                **overrides,
            )
            if not reply.tool_calls or turn >= max_turns or (client and client.is_full):
                break
            await self.call_tools(reply)
        return reply

    async def _sample(
        self, policy: Policy, sampling: Sampling, prefill: str, client: Client | None
    ) -> Reply:
        rollout = self._scope.rollout
        turn = self._log.replies
        if rollout.client:  # the log keeps the prompt for the next line
            tokenize = rollout.client.shared.tokenize
            await tokenize(self._log.messages, self._log.prompt, policy, self._schemas)
        ids = self._log.prompt(policy, self._schemas, prefill)
        if len(ids) >= policy.context_length:
            await self._note_full_context(len(ids), policy.context_length)
            return Reply("", "", finish_reason="context", tokens=0)
        routed = self._log.routed(ids) if self.train else None
        if client:
            policy = client.streaming(policy, self._log, self._schemas, sampling, prefill)
        generation = await rollout.generate(
            policy, ids, sampling, self.role, self.id, turn, routed, self._log.prompt_images
        )
        id_prefix = f"call_{derive_seed(self.id, turn):x}"
        return self._log.read(policy, self._schemas, prefill, generation, sampling, id_prefix)

    def _ask_for_json(self, schema: Schema) -> str:
        """Tell the schema, and give the prefill. A chat with tools stays free to call one first."""
        self._log.instruct(schema_instruction(schema, bool(self._tools)))
        return "" if self._tools else answer_opening(self) + json_opening(schema)

    async def _ask(
        self,
        policy: ApiPolicy,
        sampling: Sampling,
        response_format: Mapping[str, object] | None,
        client: Client | None,
    ) -> Reply:
        seed = derive_seed(self._scope.rollout.seed, self.id, self._log.replies)
        follow = client.follower(policy.name, self._schemas) if client else None
        arguments = (self._log.messages, self._schemas, sampling, seed, response_format, follow)
        service = Service("api", policy.name)
        calls = self._scope.rollout.calls
        reply = await calls.make(service, policy.client.reply, *arguments)
        if isinstance(reply, ProviderReply):
            calls.counts[str(service)].add_tokens(reply.prompt_tokens, reply.tokens)
        if reply.finish_reason == "context":
            await self._scope.rollout.note_no_room(self.id)
        else:
            self._log.record(as_message(reply))
        return reply

    def _new_sample(self, part: int) -> Sample:
        return Sample(
            rollout_id=self._scope.rollout.rollout_id,
            chat_id=self.id,
            role=self.role,
            policy=self._policy.name,
            token_ids=[],
            loss_mask=[],
            logprobs=[],
            versions=[],
            turns=[],
            part=part,
            train=self.train,
            inherited_replies=self._inherited_replies,
            tools=list(self._schemas),
            compare=self._scope.full_key(self._compare),
        )

    async def _note_full_context(self, tokens: int, limit: int) -> None:
        rollout = self._scope.rollout
        await rollout.note_no_room(self.id)
        if not self._log.position.tokens:
            rollout.roles_without_room.add(self.role)
            tools = " with its tool list" if self._tools else ""
            rollout.warnings.append(
                f"Row {rollout.row}: the prompt of {self.role!r} has {tokens} tokens{tools}, "
                f"which leaves no room for a reply in context_length {limit}."
            )

    def _token_policy(self, feature: str) -> Policy:
        if isinstance(self._policy, ApiPolicy):
            raise ConfigError(
                f"{self.role!r} is played by an `api` policy, which does not support {feature}."
            )
        return self._policy

    def _check_sight(self, messages: list[Message]) -> None:
        """Whether a model behind an API can see is for its endpoint to say."""
        if not any(images_in(messages)):
            return
        try:
            if self._policy.config.images is False:
                raise ConfigError("Its policy has images = false.")
            if isinstance(self._policy, Policy):
                _ = self._policy.template.image_tokens
        except ConfigError as error:
            raise ConfigError(
                f"The role {self.role!r} was given an image. {error} Give this role text alone, or "
                "a policy that sees. To ignore the data's image columns, set "
                "data.columns.images=[]. With images = false, a tool's image is the text [image]."
            ) from error

    def _require_idle(self) -> None:
        if self._replying:
            raise RuntimeError(
                f"The chat of {self.role!r} is waiting for a reply. To sample several replies at "
                "once, fork it first or open several chats."
            )


class Mark:
    """A moment in a chat, from which it can be forked after it has moved on."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._position = chat._log.position
        self._replies = chat._inherited_replies + count_turns(chat._log.samples)

    @property
    def sample(self) -> Sample:
        """The sample that holds the chat's last reply."""
        return self.chat._log.samples[-1]

    @property
    def is_current(self) -> bool:
        return len(self.chat._log.messages) == self._position.messages and not self.chat._replying

    def fork(self, role: str, train: bool | None = None, compare: str | None = None) -> Chat:
        chat = self.chat
        count = self._position.messages
        chat_id = chat._scope.new_id(role, [chat.id, count])
        train = chat._wants_training if train is None else train
        messages = chat._log.messages[:count]
        compare = compare or chat._compare
        fork = Chat(chat._scope, chat_id, role, messages, chat._tools.values(), train, compare)
        fork._inherited_replies = self._replies if role == chat.role else 0
        # Another policy may have another tokenizer; then the fork starts from the messages.
        if getattr(fork._policy, "template", None) is getattr(chat._policy, "template", None):
            fork._log.inherit(self._position)
        return fork


def history_of(chat: Chat) -> list[Message]:
    """`Chat.messages` without the cost of a copy. They must not be changed."""
    return chat._log.messages


def keep_unanswered(chat: Chat) -> None:
    """Store the messages since the last reply, such as the tool result that an agent failed on."""
    log = chat._log
    if log.samples:
        kept = log.samples[-1].messages
        if kept == log.messages[: len(kept)]:  # unless the history was rewritten
            kept += log.messages[len(kept) :]


def call_opening(chat: Chat, tool: str | None) -> str:
    """The prefill that makes the next reply call this tool, or with None any tool."""
    policy = chat._policy
    if isinstance(policy, ApiPolicy):
        return ""
    return policy.template.call_opening(chat._log.prompt(policy, chat._schemas), tool)


def answer_opening(chat: Chat) -> str:
    """The prefill that makes the next reply go straight to its answer."""
    policy = chat._policy
    if isinstance(policy, ApiPolicy):
        return ""
    return policy.template.answer_opening(chat._log.prompt(policy, chat._schemas))


def last_asked(chats: Iterable[Chat], scope: Scope) -> Reply | None:
    """The reply that was asked for last. The agent's own chats win over its sub-agents'."""
    ranked = sorted(chats, key=lambda chat: (chat._scope is scope, chat._asked_at))
    return next((chat.last_reply for chat in reversed(ranked) if chat.last_reply), None)


def last_to_reply(scope: Scope, role: str) -> Transcript | None:
    """The role's chat that was asked last. Among samples added as ids, the one added last."""
    replied = [chat for chat in scope.transcripts() if chat.role == role and chat._samples]
    return max(reversed(replied), key=lambda chat: getattr(chat, "_asked_at", 0), default=None)


def output_of(scope: Scope) -> str | None:
    """The team's answer: what the agent marked or named last, or else the last trained reply."""
    if scope.output is not None:
        return scope.output
    chats = [chat for chat in scope.transcripts() if isinstance(chat, Chat) and chat._asked_at]
    trained = [chat for chat in chats if chat.train]
    # A team of frozen policies trains no chat, but its answer is still not the judge's.
    trainable = [chat for chat in chats if chat._wants_training]
    reply = last_asked(trained, scope) or last_asked(trainable, scope)
    if reply:
        return reply.text
    # An agent that builds its own ids has samples, but no chats.
    samples = [sample for chat in scope.transcripts() if chat.train for sample in chat._samples]
    for sample in reversed(samples):
        policy = scope.rollout.runner.policy_for(sample.role)
        if sample.turns and isinstance(policy, Policy):
            ids = sample.compact.token_ids[sample.turns[-1].start : sample.turns[-1].end]
            return policy.template.decode([i for i in ids if i not in policy.template.end_ids])
    return None
