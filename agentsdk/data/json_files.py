"""Reads records from JSON Lines and JSON."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from agentsdk.common.limits import JSON_DOCUMENT, ROW, LimitError
from agentsdk.data.layout import KNOWN_COLUMNS, PROMPT_COLUMNS, column_name
from agentsdk.data.text import read_lines
from agentsdk.errors import DataError

_SPACE = re.compile(r"\s*")


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its place. An array or indented objects under this suffix are read too."""
    lines = (line for line in read_lines(path, ROW) if line.strip())
    first = next(lines, "").strip()
    if first == "{" or first.startswith("["):
        yield from read_json(path)
        return
    for number, line in enumerate(read_lines(path, ROW), 1):
        if line.strip():
            yield from _records(line.rstrip(), path, number)


def read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """An array of records, records one after another, or one object that wraps the array."""
    text = _joined(read_lines(path, JSON_DOCUMENT), path)
    records = _records(text, path, 1)
    first = list(itertools.islice(records, 2))
    is_one_object = len(first) == 1 and text.startswith("{", _after_space(text, 0))
    if is_one_object and (lists := _wrapped_lists(first[0][1])):
        if len(lists) > 1:
            raise DataError(f"{path} has rows under {' and '.join(lists)}. Give each its own file.")
        [(key, rows)] = lists.items()
        if any(column_name(name) in PROMPT_COLUMNS for name in first[0][1]):
            raise DataError(
                f"{path} may be one row, since it has a prompt, or the rows under {key}. "
                "Save the rows as an array."
            )
        first = [(f"{path}, {key}[{index}]", row) for index, row in enumerate(rows)]
    yield from itertools.chain(first, records)


def _joined(lines: Iterable[str], path: Path) -> str:
    text = io.StringIO()
    try:
        for line in lines:
            JSON_DOCUMENT.check_size(text.tell() + len(line))
            text.write(line)
    except LimitError as error:
        raise DataError(f"{path}: {error}.") from error
    return text.getvalue()


def _wrapped_lists(record: dict[str, Any]) -> dict[str, list[Any]]:
    return {
        key: value
        for key, value in record.items()
        if isinstance(value, list) and value and column_name(key) not in KNOWN_COLUMNS
        if isinstance(value[0], dict) and KNOWN_COLUMNS & set(map(column_name, value[0]))
    }


def _records(text: str, path: Path, first_line: int) -> Iterator[tuple[str, Any]]:
    """The values in `text`, one at a time so that each has its line; arrays give their items."""
    line, counted, position, in_array = first_line, 0, 0, False
    while (position := _after_space(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        try:
            record, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            place = f"{path}, line {first_line + error.lineno - 1}"
            raise DataError(f"{place}: not JSON ({error.msg}, column {error.colno}).") from error
        except RecursionError:
            raise DataError(f"{path}, line {line}: {ROW.too_deep()}.") from None
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}.") from error
        yield f"{path}, line {line}", record
        position = _after_space(text, position)
        position += text.startswith(",", position)
    if in_array:
        raise DataError(f"{path}, line {line}: the array is never closed. Is the file cut short?")


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space is not None
    return space.end()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if mapping[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return mapping


# Not orjson, which would round an integer of more than 64 bits.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
