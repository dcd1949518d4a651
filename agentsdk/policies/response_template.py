"""Reads replies by a response template: transformers' description of a model's format.

transformers checks the template and parses each call. Its own pass over the reply is not used,
since that raises for the whole reply when one call is broken, as they often are in training.
"""

import re
from dataclasses import dataclass
from typing import Any

from agentsdk.common.log import warn_once
from agentsdk.errors import ConfigError
from agentsdk.policies.replies import Syntax, Thinking
from agentsdk.records import ToolCall
from agentsdk.tools.arguments import Schemas, typed
from agentsdk.tools.calls import as_call, checked_call

_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_UNTYPED_CONTENT = ("xml-inline", "kv-lines")
_END_OF_TEXT = re.compile(r"\Z")


@dataclass(frozen=True)
class _TemplateCalls:
    opening: re.Pattern[str]
    field: Any  # a ResponseTemplateField, which older versions of transformers lack

    def read(self, opening: re.Match[str], schemas: Schemas) -> tuple[list[ToolCall], int]:
        from transformers.utils.chat_parsing.content_parsers import process_field

        text = opening.string
        closing = (self.field.close_re or _END_OF_TEXT).search(text, opening.end())
        # JSON shows by itself whether it is whole, and its closing tag may be the end token.
        if not closing and self.field.content in _UNTYPED_CONTENT:
            reason = "the call cannot be read: a closing tag is missing"
            return [ToolCall("", {}, error=reason)], len(text)
        body_end, end = closing.span() if closing else (len(text), len(text))
        groups = opening.groupdict() | (closing.groupdict() if closing else {})
        captures = {name: value for name, value in groups.items() if value is not None}
        try:
            value = process_field(text[opening.end() : body_end], self.field, captures)
        except (ValueError, KeyError, RecursionError) as error:
            reason = str(error).partition("\n")[0]
            return [ToolCall("", {}, error=f"the call cannot be read: {reason:.200}")], end
        values = value if isinstance(value, list) and value else [value]
        return [self._call(each, schemas) for each in values], end

    def _call(self, value: Any, schemas: Schemas) -> ToolCall:
        call = as_call(value.get("function", value) if isinstance(value, dict) else value)
        if (
            self.field.content not in _UNTYPED_CONTENT
            or "value_parser_by" in self.field.content_args
        ):
            return call
        arguments = {
            key: typed(item, schemas, call.name, key) if isinstance(item, str) else item
            for key, item in call.arguments.items()
        }
        return call if call.error else checked_call(call.name, arguments)


def response_syntax(template: object) -> Syntax:
    try:
        from transformers.utils.chat_parsing.response_templates import load_response_template
    except ImportError as error:
        raise ConfigError("response_template needs a newer version of transformers.") from error
    try:
        fields = load_response_template(template).fields
    except ValueError as error:
        raise ConfigError(f"The response template cannot be used: {error}") from error
    opened = {name: field for name, field in fields.items() if field.open_re is not None}
    thinking = [opened[name] for name in _THINKING_FIELDS if name in opened]
    calls, content = opened.get("tool_calls"), fields.get("content")
    return Syntax(
        [_TemplateCalls(calls.open_re, calls)] if calls else [],
        [Thinking(field.open_re, field.close_re or _END_OF_TEXT) for field in thinking],
        [pattern for pattern in (content.open_re, content.close_re) if pattern] if content else [],
    )


def own_syntax(tokenizer: Any) -> Syntax | None:
    """From the response template that a model ships, if it does."""
    template = getattr(tokenizer, "response_template", None)
    try:
        return response_syntax(template) if template else None
    except ConfigError as error:
        warn_once(f"The model's own response template is ignored. {error}")
        return None
