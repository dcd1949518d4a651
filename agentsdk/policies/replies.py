"""Splits what a policy wrote into thinking, text and tool calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentsdk.records import FinishReason, Message, Reply
from agentsdk.tools.calls import read_calls


def read_reply(
    raw: str,
    finish_reason: FinishReason = "stop",
    *,
    thinking: bool = False,
    schemas: Sequence[dict[str, Any]] = (),
    stop: Sequence[str] = (),
    id_prefix: str = "call",
) -> Reply:
    """`thinking` says that the prompt left a thinking block open. A call inside one is a draft."""
    reasoning, answer = "", raw
    if thinking or raw.lstrip().startswith("<think>"):
        reasoning, _, answer = raw.lstrip().removeprefix("<think>").partition("</think>")
    text, calls = read_calls(answer, schemas)
    for string in stop:
        text = text.partition(string)[0]
    calls = [replace(call, id=f"{id_prefix}_{place}") for place, call in enumerate(calls)]
    return Reply(raw, text.strip(), reasoning.strip(), calls, finish_reason)


def as_message(reply: Reply) -> Message:
    """The reply in the form that chat templates take."""
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in reply.tool_calls
        ]
    return message
