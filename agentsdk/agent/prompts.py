"""Checks the prompts and messages that an agent gives to a chat."""

from collections.abc import Mapping, Sequence
from typing import cast

from agentsdk.records import Message, Reply

Prompt = str | Sequence[Mapping[str, object]]


def as_messages(prompt: object) -> list[Message]:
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
    return cast(Message, {**message, "content": checked_text(content, "The content of a message")})


def checked_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        hint = " Use reply.text." if isinstance(value, Reply) else ""
        raise TypeError(f"{what} must be text, not {value!r:.80}.{hint}")
    return value


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
