"""Asks an OpenAI-compatible endpoint for a role that is not trained: text in, text out."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self
from urllib.parse import urlsplit

import openai
from pydantic import BaseModel, Field

from agentsdk.common.limits import SERVER_REPLY, LimitError
from agentsdk.config import PolicyConfig, Sampling
from agentsdk.config.engine import is_loopback
from agentsdk.errors import ConfigError, EngineError
from agentsdk.policies.replies import read_reply
from agentsdk.records import Message, Reply, ToolCall
from agentsdk.tools.calls import checked_call

_RETRYABLE = (408, 409, 429)
_OUT_OF_CONTEXT = ("context_length_exceeded", "maximum context length")
_MESSAGE_KEYS = ("role", "content", "tool_call_id")
_NO_KEY = "no-key-was-set"  # the client insists on one, and a local server wants none


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class ApiClient:
    """Use it with `async with`. The key comes from the environment, and is in no error."""

    def __init__(self, policy: PolicyConfig) -> None:
        assert policy.api is not None
        self._model, self._url = policy.model, policy.api.base_url
        self._key = _read_key(policy.api.key_env, "key_env" in policy.api.model_fields_set)
        self._key_env = policy.api.key_env
        self._host = urlsplit(self._url).hostname
        self._client = openai.AsyncOpenAI(
            base_url=self._url,
            api_key=self._key,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=not is_loopback(self._url)),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()

    async def reply(
        self,
        messages: Sequence[Message],
        tool_schemas: list[dict[str, Any]],
        sampling: Sampling,
        seed: int,
    ) -> Reply:
        """One try. A chat that is too long for the endpoint gets an empty reply."""
        request = self._request(messages, tool_schemas, sampling, seed)
        try:
            body = await self._fetch(request)
        except openai.APIStatusError as error:
            if any(sign in f"{error.code} {error}" for sign in _OUT_OF_CONTEXT):
                return Reply("", "", finish_reason="context")
            status = error.status_code
            hint = f" Check the key in {self._key_env}." if status in (401, 403) else ""
            raise self._error(f"{error}", status >= 500 or status in _RETRYABLE, hint) from None
        except LimitError as error:
            raise self._error(str(error), retryable=False) from None
        except Exception as error:  # a body that breaks off raises the HTTP library's own errors
            raise self._error(f"{error!r}, from {error.__cause__!r}") from None
        return _as_reply(self._choice(body), tool_schemas, seed)

    async def _fetch(self, request: dict[str, Any]) -> bytes:
        body = bytearray()
        async with self._client.chat.completions.with_streaming_response.create(**request) as reply:
            async for chunk in reply.iter_bytes():
                body += chunk
                SERVER_REPLY.check_size(len(body))
        return bytes(body)

    def _request(
        self, messages: Sequence[Message], tools: list[Any], sampling: Sampling, seed: int
    ) -> dict[str, Any]:
        # OpenAI's newer models refuse the name that every other endpoint knows.
        limit = "max_completion_tokens" if self._host == "api.openai.com" else "max_tokens"
        optional = {
            "tools": tools,
            "stop": list(sampling.stop),
            "extra_body": {"top_k": sampling.top_k} if sampling.top_k > 0 else None,
        }
        return {
            "model": self._model,
            "messages": [_as_sent(message) for message in messages],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": seed % 2**31,
            limit: sampling.max_tokens,
            **{key: value for key, value in optional.items() if value},
        }

    def _choice(self, body: bytes) -> _Choice:
        try:
            return _Completion.model_validate(SERVER_REPLY.parse_json(body)).choices[0]
        except LimitError as error:
            raise self._error(str(error), retryable=False) from None
        except ValueError:  # pydantic's too
            problem = f"this is no chat completion: {body[:2000].decode(errors='replace')!r}"
            raise self._error(problem, hint=" Check api.base_url.") from None

    def _error(self, problem: str, retryable: bool = True, hint: str = "") -> EngineError:
        """Raise it `from None`: an endpoint may echo the key, and a traceback is stored."""
        return EngineError(f"{self._url}: {problem.replace(self._key, '…')[:600]}{hint}", retryable)


def _read_key(variable: str, required: bool) -> str:
    key = os.environ.get(variable, "").strip()
    if required and not key:
        raise ConfigError(f"The variable {variable}, which api.key_env names, is not set.")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"The key in {variable} has characters that cannot be sent.")
    return key or _NO_KEY


def _as_sent(message: Message) -> dict[str, Any]:
    """Strict endpoints refuse keys that templates take, and want arguments as JSON text."""
    sent: dict[str, Any] = {key: value for key, value in message.items() if key in _MESSAGE_KEYS}
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        function = {"name": name, "arguments": text}
        sent.setdefault("tool_calls", []).append({**call, "type": "function", "function": function})
    return sent


def _as_reply(choice: _Choice, schemas: list[dict[str, Any]], seed: int) -> Reply:
    """Thinking and calls are taken from the text where the endpoint has not split them off."""
    message, prefix = choice.message, f"call_{seed:x}"
    reply = read_reply(
        message.content or message.refusal or "",
        "length" if choice.finish_reason == "length" else "stop",
        schemas=schemas,
        id_prefix=prefix,
    )
    calls = [_as_call(call, f"{prefix}_{i}") for i, call in enumerate(message.tool_calls or ())]
    reasoning = message.reasoning or message.reasoning_content or reply.reasoning
    return replace(reply, reasoning=reasoning, tool_calls=calls or reply.tool_calls)


def _as_call(call: _Call, default_id: str) -> ToolCall:
    name, arguments, call_id = call.function.name, call.function.arguments, call.id or default_id
    try:
        value = SERVER_REPLY.parse_json(arguments or "{}") if type(arguments) is str else arguments
    except ValueError as error:
        return ToolCall(name, {}, call_id, f"the arguments are not valid JSON: {error}")
    return replace(checked_call(name, {} if value is None else value), id=call_id)
