"""Finds the files of a data source, and gives their rows as one sequence."""

import bisect
import glob
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from agentsdk.common.log import warn_once
from agentsdk.config.data import IN_MEMORY
from agentsdk.data.json_files import read_json, read_json_lines
from agentsdk.data.layout import Row
from agentsdk.data.parts import FieldsByAgent, Part, RecordPart, narrow_fields
from agentsdk.data.tables import read_table
from agentsdk.errors import DataError, did_you_mean

_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
}
_PARQUET = (".parquet", ".pq")


class Rows(Sequence[Row]):
    """Rows as an agent gets them. Each access gives a fresh copy."""

    def __init__(self, parts: list[Part], fingerprint: str) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.size for part in parts)]
        self.fingerprint = fingerprint
        """Changes with the content or the order of the data, not with its location."""

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        return self.take([index])[0]

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), 512):
            yield from self[start : start + 512]

    def take(self, indices: Iterable[int]) -> list[Row]:
        """The rows at these places, in this order. Neighbours are read together."""
        places = [range(len(self))[index] for index in indices]
        order = sorted(range(len(places)), key=places.__getitem__)
        rows: list[Row] = []
        for after, run in itertools.groupby(sorted(places), self._parts_up_to):
            rows += self._parts[after - 1].take([index - self._starts[after - 1] for index in run])
        by_position = dict(zip(order, rows, strict=True))
        return [by_position[position] for position in range(len(places))]

    def fields_by_agent(self) -> FieldsByAgent:
        """For each `agent_name` (None where a row has none), the fields that all its rows have."""
        fields: FieldsByAgent = {}
        for part in self._parts:
            for agent, names in part.fields.items():
                narrow_fields(fields, agent, names)
        return fields

    def _parts_up_to(self, index: int) -> int:
        return bisect.bisect(self._starts, index)


def load_rows(source: Any) -> Rows:
    """Open data as a sequence of rows, each with `raw_prompt` and the source's columns.

    Args:
        source: A file, a glob, a list of those, a list of dicts or a `datasets.Dataset`.

    Example:
        first_prompt = load_rows("train.jsonl")[0]["raw_prompt"]
    """
    if isinstance(source, Rows):
        return source
    names = [source] if isinstance(source, str | os.PathLike) else source
    try:
        if isinstance(names, list | tuple) and all(isinstance(n, str | os.PathLike) for n in names):
            return _load_files([path for name in names for path in _find(os.fspath(name))])
        return _load_memory(source)
    except OSError as error:
        raise DataError(
            f"The data cannot be read, or copied to the temporary folder (TMPDIR): {error}."
        ) from error


def _load_files(paths: list[Path]) -> Rows:
    for path, count in Counter(path.resolve() for path in paths).items():
        if count > 1:
            warn_once(f"The data names {path} {count} times, so its rows come {count} times.")
    parts = [part for path in paths if (part := _read_file(path)).size]
    if not parts:
        raise DataError(f"There are no rows in {', '.join(map(str, paths)) or 'an empty list'}.")
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return Rows(parts, digest.hexdigest())


def _read_file(path: Path) -> Part:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _PARQUET or path.name.endswith(".parquet.gzip"):
        from agentsdk.data.arrow import ParquetPart

        return ParquetPart(path)
    if suffix not in _READERS:
        known = ", ".join([*_READERS, *_PARQUET])
        raise DataError(f"The name {path} does not tell its format. Save it as one of {known}.")
    return RecordPart(_READERS[suffix](path))


def _load_memory(source: Any) -> Rows:
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise DataError(
            "Data is a file, a glob, a list of those, a list of dicts or one split of a "
            f"datasets.Dataset, not a value of type {type(source).__name__}."
        )
    if hasattr(source, "with_format"):
        from agentsdk.data.arrow import read_dataset

        part = RecordPart(read_dataset(source))
    else:
        part = RecordPart((f"The data, row {index}", row) for index, row in enumerate(source))
    if not part.size:
        raise DataError("There are no rows in the data.")
    digest = hashlib.sha256()
    for index in range(part.size):
        digest.update(ascii(part.take([index])).encode())
    return Rows([part], digest.hexdigest())


def _find(name: str) -> list[Path]:
    if IN_MEMORY.fullmatch(name):
        raise DataError(f"This run's data was {name}. Pass the same rows again from Python.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name its files, as in {path / '*.parquet'}.")
    if path.is_file():
        return [path]
    # Only what lies below the deepest real folder is a pattern: a folder may be named "[old]".
    folder = next((parent for parent in path.parents if parent.is_dir()), Path())
    found = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    if files := [folder / file for file in sorted(found) if (folder / file).is_file()]:
        return files
    if re.search(r"[*?[]", path.name):
        raise DataError(f"No data file matches {path}.")
    neighbours = (file.name for file in folder.iterdir())
    raise DataError(f"There is no data file {path}.{did_you_mean(path.name, neighbours)}")
