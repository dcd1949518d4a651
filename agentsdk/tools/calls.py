"""Reads the tool calls in a reply: Hermes and Qwen JSON, ToolRL, Qwen XML and Llama 3 JSON.

Any text gives a result. A call that cannot be read becomes a `ToolCall` with an `error`, so that
the policy is told what was wrong and the rollout goes on.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from agentsdk.records import ToolCall

_OPEN = "<tool_call>"
_BLOCK_END = re.compile("</tool_call>|(?=<tool_call>)")
# With no tag around it, JSON is a call only if it begins as one: {"name": "Ada"} may be an answer.
_BARE_CALL = re.compile(
    r'\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type":\s*"function",\s*)?'
    r'"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
)
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_FUNCTION = re.compile(r"<function=([^<>\n]*)>")
_PARAMETER = re.compile(r"<parameter=([^<>\n]*)>")
_MAX_NESTING = 64
# Each JSON error costs a pass over the text, so a reply of tags alone would take quadratic time.
_MAX_UNREADABLE = 64


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def read_calls(text: str, schemas: Sequence[dict[str, Any]] = ()) -> tuple[str, list[ToolCall]]:
    """The text without its calls, and the calls. `schemas` give XML arguments their types."""
    if schemas and (bare := _BARE_CALL.match(text)):
        calls, end = _json_calls(text, bare.end())
        return "" if calls[-1].error else text[end:], calls
    calls, texts, place, unreadable = [], [], 0, 0
    while (start := text.find(_OPEN, place)) >= 0:
        texts.append(text[place:start])
        start = _skip_separators(text, start + len(_OPEN))
        if text.startswith("<function=", start):
            place = _block_end(text, start)
            calls += _xml_calls(text[start:place], schemas)
        else:  # JSON is read before the next tag is sought, since a string may hold one
            found, end = _json_calls(text, start)
            calls += found
            unreadable += bool(found[-1].error)
            place = _block_end(text, end) if unreadable < _MAX_UNREADABLE else len(text)
    return "".join([*texts, text[place:]]), calls


def _block_end(text: str, start: int) -> int:
    """After the closing tag; where that was left out, at the next call or the end."""
    end = _BLOCK_END.search(text, start)
    return end.end() if end else len(text)


def _json_calls(text: str, start: int) -> tuple[list[ToolCall], int]:
    """The run of JSON objects at `start`, and where it ends or stops making sense."""
    calls: list[ToolCall] = []
    while not calls or text.startswith("{", start):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            return [*calls, ToolCall("", {}, error=f"the call is not valid JSON: {reason}")], start
        calls += map(_as_call, value if isinstance(value, list) and value else [value])
        start = _skip_separators(text, end)
    return calls, start


def _skip_separators(text: str, start: int) -> int:
    match = _BETWEEN_CALLS.match(text, start)
    return match.end() if match else start


def _as_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return ToolCall("", {}, error='a call must be a JSON object with a "name"')
    arguments = value.get("arguments", value.get("parameters", {}))
    return checked_call(value["name"], _decoded(arguments))


def checked_call(name: str, arguments: Any) -> ToolCall:
    """A call whose name and arguments can be stored and shown, or else one that says why not."""
    if not _is_plain(name):
        return ToolCall("", {}, error="the name is not valid text")
    if not isinstance(arguments, dict):
        return ToolCall(name, {}, error="the arguments must be a JSON object")
    if not _is_plain(arguments):
        return ToolCall(name, {}, error="the arguments nest too deeply, or a value is out of range")
    return ToolCall(name, arguments)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return depth < _MAX_NESTING and all(_is_plain(item, depth + 1) for item in value)
    if isinstance(value, str):
        return value.isascii() or not re.search("[\ud800-\udfff]", value)
    if isinstance(value, int):
        return -(2**63) <= value < 2**64  # what fast JSON writers take
    return not isinstance(value, float) or abs(value) != float("inf")


def _decoded(value: Any) -> Any:
    """What a string holds as JSON. Anything else stays, for the argument check to judge."""
    try:
        return _DECODER.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _xml_calls(body: str, schemas: Sequence[dict[str, Any]]) -> Iterator[ToolCall]:
    functions = _sections(_FUNCTION, body)
    if not functions:
        yield ToolCall("", {}, error="the <function=NAME> tag is cut off")
    for name, inside in functions:
        parameters = _sections(_PARAMETER, inside)
        if "</function>" not in inside or any("</parameter>" not in v for _, v in parameters):
            yield ToolCall(name, {}, error="the call lacks a closing tag")
            continue
        arguments = {}
        for key, value in parameters:
            value = value.rpartition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
            arguments[key] = value if _takes_text(schemas, name, key) else _decoded(value)
        yield checked_call(name, arguments)


def _sections(tag: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    parts = tag.split(text)
    return [(name.strip(), body) for name, body in zip(parts[1::2], parts[2::2], strict=True)]


def _takes_text(schemas: Sequence[dict[str, Any]], name: str, key: str) -> bool:
    """XML has no types, so "007" stays a string unless the tool's schema says otherwise."""
    functions = {schema["function"]["name"]: schema["function"] for schema in schemas}
    parameters = functions.get(name, {}).get("parameters", {})
    parameter = parameters.get("properties", {}).get(key)
    if not isinstance(parameter, dict):
        return True
    kinds = (kind for kind in parameter.get("anyOf", [parameter]) if isinstance(kind, dict))
    defined = {f"#/$defs/{name}": kind for name, kind in parameters.get("$defs", {}).items()}
    return any("string" in defined.get(k.get("$ref", ""), k).get("type", ()) for k in kinds)
