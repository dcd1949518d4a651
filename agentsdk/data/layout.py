"""Turns a record in verl's, slime's or the plain layout into the row that an agent gets."""

import ast
import datetime
import decimal
import math
import re
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

from agentsdk.common.limits import ROW
from agentsdk.common.log import warn_once
from agentsdk.errors import DataError

Row = dict[str, Any]

# In each, the first that a row has is used.
PROMPT_COLUMNS = ("raw_prompt", "prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "label")
_NAME_COLUMNS = ("agent_name", "data_source")
_NESTED_COLUMNS = ("reward_model", "extra_info", "metadata", "tools")
KNOWN_COLUMNS = frozenset(PROMPT_COLUMNS + ANSWER_COLUMNS + _NAME_COLUMNS + _NESTED_COLUMNS)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED_COLUMNS = ("self", "sampling_params")

_SCALARS = (
    *(int, float, bytes, type(None), decimal.Decimal, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta),
)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|name|tool_calls|tool_call_id)["']""")
_NESTED = re.compile(r"""\s*(?:\[\s*)?(?:\{\s*["'}]|\]\s*$|"\{)""")
_SCHEMA_ORDER = ("type", "function", "name", "description", "parameters", "properties", "required")


def make_row(record: object, place: str) -> Row:
    """A fresh row, or a DataError that starts with `place`."""
    try:
        ROW.check(record)
        row = _columns(_plain(record))
        _add_prompt(row)
        _add_answer(row)
    except RecursionError:
        raise DataError(f"{place}: {ROW.too_deep()}.") from None
    except ValueError as error:
        raise DataError(f"{place}: {error}.") from error
    return row


def column_name(name: str) -> str:
    """A known name in its usual spelling; any other as it is."""
    usual = "_".join(name.lower().replace("-", " ").split())
    return usual if usual in KNOWN_COLUMNS else name


def _plain(value: Any) -> Any:
    """A copy made of built-in types: arrays and tuples become lists."""
    if isinstance(value, str):
        value.isascii() or value.encode()  # half a surrogate pair would crash the tokenizer
        return str.__str__(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    raise ValueError(f"a row holds plain data, not a value of type {type(value).__name__}")


def _columns(record: Any) -> Row:
    if not isinstance(record, dict):
        raise ValueError(f"a row must map column names to values, but this is {record!r:.40}")
    row: Row = {}
    for written, value in record.items():
        if not isinstance(written, str):
            raise ValueError(f"the column name {written!r} is not text")
        name = column_name(written)
        if name in _RESERVED_COLUMNS:
            raise ValueError(f"the column {name!r} clashes with an argument of `run`. Rename it")
        if name in KNOWN_COLUMNS and _is_blank(value):
            continue
        if name in row:
            raise ValueError(f"two columns are named {name!r}, if case and spaces are ignored")
        row[name] = _cell(name, value)
    return row


def _is_blank(value: Any) -> bool:
    """NaN is how pandas writes an empty cell."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _cell(name: str, value: Any) -> Any:
    if name == "agent_name" and not isinstance(value, str):
        raise ValueError(f"agent_name must be text, not {value!r:.40}")
    if name in _NAME_COLUMNS and isinstance(value, str):
        return value.strip()
    if name in _NESTED_COLUMNS:
        value = _decoded(value, name)
    if name == "tools" and isinstance(value, list):
        return [_in_schema_order(_decoded(tool, name)) for tool in value]
    return value


def _decoded(value: Any, name: str, looks_nested: re.Pattern[str] = _NESTED) -> Any:
    """The structure that a string holds, as JSON or as pandas prints it. Other text stays text."""
    if not isinstance(value, str) or not looks_nested.match(value):
        return value
    try:
        return _plain(ROW.parse_json(value))
    except ValueError as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                decoded = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ValueError(f"{name} starts like JSON but cannot be read: {error}") from error
    ROW.check(decoded)
    return _plain(decoded)


def _in_schema_order(schema: Any) -> Any:
    """Templates print a schema's keys in order, and Parquet's structs do not keep a row's own."""
    if isinstance(schema, list):
        return [_in_schema_order(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    ordered = _sorted({key: _in_schema_order(item) for key, item in schema.items()}, _SCHEMA_ORDER)
    if isinstance(ordered.get("properties"), dict) and isinstance(ordered.get("required"), list):
        ordered["properties"] = _sorted(ordered["properties"], ordered["required"])
    return ordered


def _sorted(mapping: Row, first: Any) -> Row:
    keys = [key for key in first if isinstance(key, str) and key in mapping]
    return {key: mapping[key] for key in keys + sorted(mapping, key=str)}


def _add_prompt(row: Row) -> None:
    """Data for fine-tuning has the solution in `messages`, often beside the bare problem."""
    prompts = []
    for name in (name for name in PROMPT_COLUMNS if name in row):
        prompts.append(_prompt(row, name))
        if prompts[-1][-1]["role"] != "assistant":
            row["raw_prompt"] = prompts[-1]
            return
    if prompts:
        warn_once(
            "The data has prompts that end with an assistant's message. The model will see it, "
            "so remove it if it is the solution."
        )
        row["raw_prompt"] = prompts[0]


def _prompt(row: Row, name: str) -> list[Row]:
    """A copy of the column as messages. Where it holds messages, they are tidied in the row too."""
    prompt = _decoded(row[name], name, _MESSAGES)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt:
        raise ValueError(f"{name} must be text or a list of messages, not {prompt!r:.40}")
    row[name] = [_message(message, name) for message in prompt]
    return [_plain(message) for message in row[name]]


def _message(message: Any, column: str) -> Row:
    message = _decoded(message, column)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"each message in {column} needs a role, but one is {message!r:.60}")
    message = {key: value for key, value in message.items() if value is not None}
    message["role"] = _role(message["role"])
    if calls := message.get("tool_calls"):
        if not isinstance(calls := _decoded(calls, "tool_calls"), list):
            raise ValueError(f"tool_calls in {column} must be a list")
        message["tool_calls"] = [_tool_call(call) for call in calls]
        message.setdefault("content", "")
    if not isinstance(message.get("content"), (str, list)):
        raise ValueError(f"each message in {column} needs text as content: {message!r:.60}")
    return _sorted(message, ("role", "content"))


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
        function["arguments"] = _decoded(function["arguments"], "a tool call's arguments")
    return _in_schema_order(call)


def _add_answer(row: Row) -> None:
    answers = {name: row[name] for name in ANSWER_COLUMNS if name in row}
    reward_model = row.get("reward_model")
    if isinstance(reward_model, dict) and not _is_blank(reward_model.get("ground_truth")):
        answers = {"reward_model.ground_truth": reward_model["ground_truth"], **answers}
    if not answers:
        return
    (name, answer), *others = answers.items()
    for other, value in others:
        if value != answer:
            warn_once(f"The data's {name} and {other} differ; {name} is used as the answer.")
    if name != "answer" and "answer" in row:
        row.setdefault("original_answer", row["answer"])
    row["answer"] = answer
