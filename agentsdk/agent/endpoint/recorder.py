"""Turns the stateless requests of one client into chats.

A client sends the whole conversation as text each time. Where that extends an earlier exchange,
only the new messages are added to that exchange's chat, whose sampled ids stay as they were.
"""

import asyncio
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from agentsdk.agent.chat import Chat, Mark
from agentsdk.agent.endpoint.protocol import (
    Answer,
    ApiError,
    Completion,
    plain_message,
    wire_message,
)
from agentsdk.agent.scope import Scope
from agentsdk.records import Message
from agentsdk.tools.tool import Tool


@dataclass
class _Attempt:
    task: "asyncio.Task[Answer]"
    abandoned: bool = False


class Recorder:
    def __init__(self, scope: Scope, role: str, train: bool, sampling: dict[str, Any]) -> None:
        self._scope, self._role, self._train, self._sampling = scope, role, train, sampling
        self._exchanges: dict[bytes, list[Mark]] = defaultdict(list)
        self._attempts: dict[bytes, list[_Attempt]] = defaultdict(list)

    async def answer(self, request: Completion, is_retry: bool) -> Answer:
        """The same request again is a new sample, unless it is a retry or the last was given up."""
        earlier = self._attempts[_digest(b"", request.model_dump())]
        reusable = [a for a in earlier if a.abandoned] or (earlier if is_retry else [])
        if not reusable:
            earlier.append(_Attempt(asyncio.create_task(self._answer(request))))
        attempt = (reusable or earlier)[-1]
        attempt.abandoned = False
        try:
            return await asyncio.shield(attempt.task)
        except asyncio.CancelledError:
            if attempt.task.cancelled():
                raise ApiError(401, "The rollout has ended.", "invalid_api_key") from None
            attempt.abandoned = True
            raise

    def close(self) -> None:
        for attempts in self._attempts.values():
            for attempt in attempts:
                attempt.task.cancel()

    async def _answer(self, request: Completion) -> Answer:
        messages = [message.plain() for message in request.messages]
        tools = _declared_tools(request)
        histories = [_digest(b"", [tool.schema for tool in tools])]
        for message in messages:
            histories.append(_digest(histories[-1], _essence(message)))
        chat = self._chat_for(messages, tools, histories)
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        reply = await chat.reply(self._sampling, stop=[*self._sampling["stop"], *stop])
        if reply.finish_reason == "context":
            reason = "The messages leave no room for a reply in the model's context length."
            raise ApiError(400, reason, "context_length_exceeded", "messages")
        wire = wire_message(reply, request)
        mark = Mark(chat)
        self._exchanges[_digest(histories[-1], _essence(plain_message(wire)))].append(mark)
        sample = mark.sample
        start = sample.turns[-1].start if sample.turns else 0
        return Answer(
            id=f"chatcmpl-{chat.id}-{len(messages) + 1}",
            model=sample.policy,
            message=wire,
            finish_reason="tool_calls" if "tool_calls" in wire else reply.finish_reason,
            prompt_tokens=start,
            completion_tokens=len(sample.token_ids) - start,
        )

    def _chat_for(self, messages: list[Message], tools: list[Tool], histories: list[bytes]) -> Chat:
        """The chat of the longest known history, or a fork of it where that has moved on."""
        for known in range(len(messages), 0, -1):
            if marks := self._exchanges.get(histories[known]):
                waiting = (mark.chat for mark in marks if mark.is_current)
                chat = next(waiting, None) or marks[0].fork(self._role)
                for message in messages[known:]:
                    chat.add(**message)
                return chat
        chat_id = self._scope.new_id(self._role, histories[-1].hex())
        return Chat(self._scope, chat_id, self._role, messages, tools, self._train)


def _declared_tools(request: Completion) -> list[Tool]:
    functions = [tool.function for tool in request.tools if request.tool_choice != "none"]
    return [
        Tool(f.name, f.description or "", f.parameters or {}, _client_runs_it) for f in functions
    ]


async def _client_runs_it(arguments: dict[str, Any]) -> None:
    raise AssertionError("An endpoint's tools are run by its client.")


def _essence(message: Message) -> list[Any]:
    """What survives a client's round trip: not call ids, thinking, key order or outer spaces."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    text = message["content"]
    return [message["role"], text.strip() if message["role"] == "assistant" else text, calls]


def _digest(before: bytes, value: Any) -> bytes:
    return hashlib.sha256(before + json.dumps(value, sort_keys=True).encode()).digest()
