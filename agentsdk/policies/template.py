"""Turns messages into ids under any chat template, without ever encoding sampled text again.

The first prompt of a chat is the template's own rendering. To continue it, the new messages are
rendered after a stand-in reply, and whatever follows the stand-in is appended to the sampled ids.
That needs no code for any one model, and its cost does not grow with the chat.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import orjson

from agentsdk.common.log import warn_once
from agentsdk.config import PolicyConfig
from agentsdk.errors import ConfigError
from agentsdk.models.pretrained import load_tokenizer
from agentsdk.records import Message, MessageCall
from agentsdk.tools.calls import read_calls
from agentsdk.tools.prompt import calls_as_text, tools_as_text

Schemas = Sequence[dict[str, Any]]

_RUN_MARKER = "checkpointed.json"
_STAND_IN = "agentsdk-stand-in"
_EXCHANGE: list[Message] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": _STAND_IN},
]
# Put inside a special token that a message merely spells out; the text is encoded in pieces there.
_CUT = "@agentsdk-cut@"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}}
_FUNCTION = {"name": _STAND_IN, "description": "?", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL: MessageCall = {
    "id": "0",
    "type": "function",
    "function": {"name": _STAND_IN, "arguments": {"a": "b"}},
}


class Template:
    def __init__(
        self,
        tokenizer: Any,
        *,
        started: datetime,
        switches: Mapping[str, Any] | None = None,
        end_ids: Iterable[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        tokenizer.chat_template = _stop_the_clock(tokenizer.chat_template, started)
        self._switches = dict(switches or {})
        special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._closing = self._after_stand_in([], prompt=False).lstrip()
        closer = self._special.match(self._closing)
        ends = {*end_ids, tokenizer.eos_token_id, special[closer[0]] if closer else None}
        self.end_ids: tuple[int, ...] = tuple(sorted(end for end in ends if end is not None))
        self._checked_shapes: set[object] = set()
        self._first_prompt = functools.lru_cache(maxsize=256)(self._first_prompt_uncached)

    def prompt(self, messages: Sequence[Message], tools: Schemas = ()) -> list[int]:
        """The ids of a whole conversation, ready for a reply."""
        return list(self._first_prompt(orjson.dumps([messages, tools])))

    def continuation(self, messages: Sequence[Message], last_id: int) -> list[int]:
        """The ids to append after a reply that ended in `last_id`, ready for the next reply."""
        messages = self._escape(list(messages) if self._handles_tools else calls_as_text(messages))
        ids = self._encode(self._whole(self._after_stand_in, messages, "continuation"))
        if last_id in self.end_ids:  # the policy closed its turn, so the template must not
            for place, token in enumerate(ids):
                if token in self.end_ids:
                    # Where a template closes no turn, an end token is the next one's header.
                    twice = self._closing or token == last_id
                    first = not self.decode(ids[:place]).strip()
                    return ids[place + 1 :] if twice and first else ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text

    @functools.cached_property
    def opens_thinking(self) -> bool:
        """Whether a reply begins inside a thinking block that the template opened."""
        return self._render(_EXCHANGE[:1], None, prompt=True).rstrip().endswith("<think>")

    @functools.cached_property
    def _handles_tools(self) -> bool:
        """Whether it lists tools, shows results, and writes a call in a form that can be read."""
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result: Message = {"role": "tool", "content": _STAND_IN, "name": "f", "tool_call_id": "0"}
        header = self._render(_EXCHANGE, None, prompt=False).partition(_STAND_IN)[0]
        try:
            listed = _STAND_IN in self._render(_EXCHANGE[:1], _TOOLS)
            shown = _STAND_IN in self._after_stand_in([result])
            written = self._render([_EXCHANGE[0], calling], None, prompt=False).removeprefix(header)
        except ConfigError:  # a template may refuse what it does not support, or ignore it
            return False
        calls = [(call.name, call.arguments) for call in read_calls(written, _TOOLS)[1]]
        return listed and shown and calls == [(_STAND_IN, {"a": "b"})]

    def _first_prompt_uncached(self, key: bytes) -> list[int]:
        messages, tools = self._escape(orjson.loads(key))
        if not self._handles_tools:
            messages = calls_as_text(messages)
        if tools and not self._handles_tools:
            warn_once(
                "The chat template has no form of tool call that agentsdk reads, so tools are "
                "described in the system message, and called as JSON inside <tool_call> tags."
            )
            messages, tools = tools_as_text(messages, tools), None
        render = functools.partial(self._render, tools=tools or None)
        return self._encode(self._whole(render, messages, "tools" if tools else "prompt"))

    def _whole(
        self, render: Callable[[Sequence[Message]], str], messages: Sequence[Message], kind: str
    ) -> str:
        """Render, but refuse what the template would skip in silence, as it may an unknown role."""
        shape = (kind, *((message["role"], "tool_calls" in message) for message in messages))
        if shape not in self._checked_shapes:
            marked: list[Message] = [
                {**m, "content": f"agentsdk-{i}-mark"} for i, m in enumerate(messages)
            ]
            text = render(marked)
            for message in marked:
                if message["content"] not in text and not message.get("tool_calls"):
                    raise ConfigError(
                        f"The chat template leaves out a message with the role {message['role']!r} "
                        'at this place in a chat. Give it the role "user".'
                    )
            self._checked_shapes.add(shape)
        return render(messages)

    def _after_stand_in(self, messages: Sequence[Message], prompt: bool = True) -> str:
        _, found, after = self._render([*_EXCHANGE, *messages], None, prompt).partition(_STAND_IN)
        if not found:
            raise ConfigError("The chat template does not show what the assistant said.")
        return after

    def _render(
        self, messages: Sequence[Message], tools: Schemas | None, prompt: bool = True
    ) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._switches,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ConfigError(f"The chat template refused these messages: {error}") from error
        return text

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + _CUT + token[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def _encode(self, text: str) -> list[int]:
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        return [token for piece in text.split(_CUT) for token in encode(piece)]


def _stop_the_clock(source: Any, started: datetime) -> Any:
    """Templates that print the date get the run's first day, so that prompts never drift."""
    if isinstance(source, dict):
        return {name: _stop_the_clock(text, started) for name, text in source.items()}
    return _CLOCK.sub(lambda call: repr(started.strftime(call[2])), source)


def load_template(policy: PolicyConfig, started: datetime, tokenizer: Any = None) -> Template:
    """The template of a policy's model, or that policy's settings on the given tokenizer."""
    end_ids: list[int] = []
    if tokenizer is None:
        tokenizer, end_ids = _load_tokenizer(policy)
    if policy.chat_template:
        if not Path(policy.chat_template).is_file():
            raise ConfigError(f"chat_template: there is no file {policy.chat_template}.")
        tokenizer.chat_template = Path(policy.chat_template).read_text(encoding="utf-8-sig")
    if not tokenizer.chat_template:
        raise ConfigError(
            f"{policy.model} has no chat template. Use a chat model, or set chat_template."
        )
    switches = policy.chat_template_kwargs
    return Template(tokenizer, started=started, switches=switches, end_ids=end_ids)


def _load_tokenizer(policy: PolicyConfig) -> tuple[Any, list[int]]:
    from transformers import GenerationConfig
    from transformers.utils import cached_file

    model = policy.model
    _refuse_run_folder(Path(model))
    tokenizer = load_tokenizer(policy)
    file = cached_file(model, "generation_config.json", _raise_exceptions_for_missing_entries=False)
    ends = GenerationConfig.from_pretrained(model).eos_token_id if file else None
    return tokenizer, [ends] if isinstance(ends, int) else list(ends or ())


def _refuse_run_folder(model: Path) -> None:
    if (model / _RUN_MARKER).is_file():
        raise ConfigError(f"{model} is a run folder. Its model is {model / 'model'}.")
    if not model.exists() and model.name == "model" and (model.parent / _RUN_MARKER).is_file():
        raise ConfigError(
            f"There is no {model}: a run writes its model when it reaches `steps`. "
            "Resume it, or train again with steps= its last saved step."
        )
