"""Reads a column as a list of messages, in OpenAI's layout or in ShareGPT's."""

import re
from typing import Any

from agentsdk.common.log import warn_once
from agentsdk.data.cells import Row, decoded, in_schema_order, plain, with_keys_first

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SPEAKERS = {
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](?:role|content|name|tool_calls|tool_call_id|from|value)["']"""
)


def conversation(row: Row) -> list[Row] | None:
    """The row's whole chat with its replies, from `messages` or ShareGPT's `conversations`."""
    if "messages" in row:
        return read_messages(dict(row), "messages")
    turns = decoded(row.get("conversations"), "conversations", _MESSAGES)
    if not isinstance(turns, list) or not any(map(_is_turn, turns)):
        return None
    messages = _tidied(turns, "conversations")
    if isinstance(row.get("system"), str) and row["system"] and messages[0]["role"] != "system":
        return [{"role": "system", "content": row["system"]}, *messages]
    return messages


def tool_schemas(row: Row) -> list[Row]:
    """The row's tools as chat templates take them. ShareGPT leaves out the outer object."""
    tools = row.get("tools") or []
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def read_messages(row: Row, name: str) -> list[Row]:
    """A copy of the column as messages. Where it holds messages, they are tidied in the row too."""
    prompt = decoded(row[name], name, _MESSAGES)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt:
        raise ValueError(f"{name} must be text or a list of messages, not {prompt!r:.40}")
    row[name] = _tidied(prompt, name)
    return [plain(message) for message in row[name]]


def _tidied(turns: list[Any], column: str) -> list[Row]:
    messages: list[Row] = []
    unanswered: list[Row] = []
    for turn in (decoded(turn, column) for turn in plain(turns)):
        if isinstance(turn, dict) and "from" in turn and "role" not in turn:
            turn = _from_sharegpt(turn, len(messages), unanswered)
        messages.append(_message(turn, column))
    return messages


def _is_turn(turn: object) -> bool:
    return isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys())


def _from_sharegpt(turn: Row, number: int, unanswered: list[Row]) -> Row:
    """ShareGPT does not link a result to its call, so results answer the calls in order."""
    speaker, value = str(turn.pop("from")).strip().lower(), turn.pop("value", None)
    message = turn | {"role": _SPEAKERS.get(speaker, speaker), "content": value}
    if speaker == "function_call":
        calls = decoded(value, "a function_call")
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise ValueError(f"a function_call must be JSON with a name, not {value!r:.60}")
        unanswered[:] = [  # Mistral's template takes only ids of nine letters and digits
            {"type": "function", "function": {"arguments": {}} | call, "id": f"c{number:05}{i:03}"}
            for i, call in enumerate(calls)
        ]
        return message | {"content": "", "tool_calls": list(unanswered)}
    if message["role"] == "tool" and unanswered:
        call = unanswered.pop(0)
        return message | {"name": call["function"]["name"], "tool_call_id": call["id"]}
    return message


def _message(message: Any, column: str) -> Row:
    message = decoded(message, column)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"each message in {column} needs a role, but one is {message!r:.60}")
    message = {key: value for key, value in message.items() if value is not None}
    message["role"] = _role(message["role"])
    if calls := message.get("tool_calls"):
        if not isinstance(calls := decoded(calls, "tool_calls"), list):
            raise ValueError(f"tool_calls in {column} must be a list")
        message["tool_calls"] = [_tool_call(call) for call in calls]
        message.setdefault("content", "")
    if not isinstance(message.get("content"), (str, list)):
        raise ValueError(f"each message in {column} needs text as content: {message!r:.60}")
    return with_keys_first(message, ("role", "content"))


def _role(written: str) -> str:
    """Most templates drop a message whose role they do not know, and say nothing."""
    if (role := written.strip().lower()) in _ROLES:
        return role
    warn_once(f"The data has messages of the role {written!r:.40}, which a template may leave out.")
    return written


def _tool_call(call: Any) -> Any:
    """Templates write the arguments as JSON, so arguments that are JSON would be escaped twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and "arguments" in function:
        function["arguments"] = decoded(function["arguments"], "a tool call's arguments")
    return in_schema_order(call)
