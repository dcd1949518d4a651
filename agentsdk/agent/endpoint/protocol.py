"""Chat-completion requests and responses as OpenAI shapes them."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from agentsdk.records import Message, MessageCall, Reply

# The rollout's sampling settings win over the first ones, and the others change no token.
_OVERRULED = {"temperature", "top_p", "top_k", "seed", "max_tokens", "max_completion_tokens"}
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
_ONLY_VALUE: dict[str, Any] = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _CalledFunction


class _TextPart(BaseModel):
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Message:
        """As chat templates take it: text for content, and arguments as a mapping."""
        parts = self.content or ""
        text = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        message: Message = {"role": self.role.replace("developer", "system"), "content": text}
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = [_plain_call(call) for call in self.tool_calls]
        return message


class Completion(BaseModel):
    """A request, as far as it can be honoured."""

    messages: list[_Message]
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    stop: str | list[str] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}


@dataclass(frozen=True)
class Answer:
    id: str
    model: str
    message: dict[str, Any]
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


def read_request(body: bytes) -> Completion:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON: {error}", "invalid_json") from None
    if not isinstance(given, dict) or not given.get("messages"):
        raise ApiError(
            400, "The body must be an object with messages.", "invalid_value", "messages"
        )
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - Completion.model_fields.keys() - _OVERRULED - _HARMLESS:
        if given[key] != _ONLY_VALUE.get(key) and not key.startswith("prompt_cache_"):
            reason = f"{key}={given[key]!r:.80} cannot be honoured by a policy in training."
            raise ApiError(400, reason, "unsupported_parameter", key)
    try:
        return Completion(**{key: given[key] for key in Completion.model_fields if key in given})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc']))} cannot be honoured: {problem['msg']}."
        raise ApiError(400, reason, "unsupported_value", str(problem["loc"][0])) from None


def wire_message(reply: Reply, request: Completion) -> dict[str, Any]:
    """A reply is handed over as text if a call of it cannot be read, or none was allowed."""
    forbidden = request.tool_choice == "none" or not request.tools
    if any(call.error or forbidden for call in reply.tool_calls):
        return {"role": "assistant", "content": reply.raw}
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in reply.tool_calls[: None if request.parallel_tool_calls else 1]
        ]
    return message


def plain_message(wire: dict[str, Any]) -> Message:
    return _Message(**wire).plain()


def response(answer: Answer) -> dict[str, Any]:
    choice = {"index": 0, "message": answer.message, "finish_reason": answer.finish_reason}
    return _envelope(answer, "chat.completion", [choice]) | {"usage": _usage(answer)}


def events(answer: Answer, with_usage: bool) -> Iterator[bytes]:
    """The reply as server-sent events. It comes in one piece, once it is whole."""
    delta = dict(answer.message)
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(delta["tool_calls"])]
    chunks = [
        _envelope(answer, "chat.completion.chunk", [{"index": 0, "delta": d, "finish_reason": r}])
        for d, r in ((delta, None), ({}, answer.finish_reason))
    ]
    if with_usage:
        chunks.append(chunks[0] | {"choices": [], "usage": _usage(answer)})
    for data in (*map(json.dumps, chunks), "[DONE]"):
        yield f"data: {data}\n\n".encode()


def _envelope(answer: Answer, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
    names = {"id": answer.id, "object": kind, "model": answer.model}
    return {**names, "created": int(time.time()), "choices": choices}


def _usage(answer: Answer) -> dict[str, int]:
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def _plain_call(call: _Call) -> MessageCall:
    arguments: Any = call.function.arguments
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        reason = f"The arguments of an earlier call of {call.function.name!r} are not JSON."
        raise ApiError(400, reason, "invalid_value", "messages") from None
    name = call.function.name
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
