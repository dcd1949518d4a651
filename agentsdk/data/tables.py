"""Reads records from CSV and TSV as spreadsheets save them. Every cell stays text."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from agentsdk.common.limits import ROW
from agentsdk.common.log import logger
from agentsdk.common.text import read_lines
from agentsdk.data.layout import KNOWN_COLUMNS, column_name
from agentsdk.errors import DataError

_DELIMITERS = ",\t;|"
_LINES_TO_SEARCH = 50
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def known(self) -> int:
        return len(KNOWN_COLUMNS & set(map(column_name, self.cells)))

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_table(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each record with its place."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW.size))
    header = _find_header(list(itertools.islice(read_lines(path, ROW), _LINES_TO_SEARCH)))
    if header is None:
        return
    if header.line > 1:
        logger.warning(f"{path}: line {header.line} is the header; what is above it is skipped.")
    records = _read_cells(path, header)
    place, written = next(records)
    names = [cell.strip() for cell in written]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{place}: two columns are named {repeated[0]!r}.")
    for place, cells in records:
        if cells != written:  # files that were joined repeat the header
            yield place, _record(names, cells, place)


def _find_header(lines: list[str]) -> _Header | None:
    """The first line that fills the table's width; or, below a wide title, the known names."""
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    tables = [_candidates(lines, mark, bool(hint)) for mark in (hint[1] if hint else _DELIMITERS)]
    headers = []
    for table in filter(None, tables):
        widest = max(table, key=lambda line: line.width)
        first = next(line for line in table if line.width >= min(2, widest.width))
        named = max(table, key=lambda line: line.known)
        is_titled = named.known > 1 or named.line < first.line or named.width > first.width
        header = named if named.known > first.known and is_titled else first
        below = [line for line in table if line.line >= header.line]
        fit = sum(len(line.cells) == len(header.cells) for line in below) / len(below)
        headers.append(((header.known, header.width > 1, fit, header.width), header))
    return max(headers, key=lambda pair: pair[0])[1] if headers else None


def _candidates(lines: list[str], delimiter: str, skip_first: bool) -> list[_Header]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    found, line = [], 1
    with contextlib.suppress(csv.Error):  # reported, with its line, when the file is read
        for cells in reader:
            if "".join(cells).strip() and not (skip_first and line == 1):
                found.append(_Header(line, delimiter, cells))
            line = reader.line_num + 1
    return found


def _read_cells(path: Path, header: _Header) -> Iterator[tuple[str, list[str]]]:
    lines = itertools.islice(read_lines(path, ROW), header.line - 1, None)
    first = next(lines)
    spaced = first.count(f"{header.delimiter} ") == first.count(header.delimiter) > 0
    source: Iterable[str] = itertools.chain([first], lines)
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    line = header.line
    try:
        for cells in reader:
            if line == header.line or "".join(cells).strip():
                yield f"{path}, line {line}", cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. A cell that starts with a quote must end with one, "
            f"double those inside it, and be under {ROW.size >> 20} MiB."
        ) from error


def _record(names: list[str], cells: list[str], place: str) -> dict[str, str]:
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    if len(cells) < width or "".join(cells[width:]).strip():
        raise DataError(
            f"{place}: {len(cells)} cell(s) under a header of {width}. Give every row each "
            "column, and put quotes around text that holds the separator or a line break."
        )
    # pandas writes its index as a column with no name.
    pairs = enumerate(zip(names[:width], cells, strict=False), 1)
    return {name or f"column_{number}": cell for number, (name, cell) in pairs if name or cell}
