"""Opens a text file however it was saved: gzip, a byte-order mark, UTF-16, Windows-1252, CRLF."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from agentsdk.common.limits import MIB, Limit, LimitError
from agentsdk.common.log import warn_once
from agentsdk.errors import DataError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western text has few accents in a row, and none of the bytes that Windows-1252 leaves undefined.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}")
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(path: Path, limit: Limit) -> Iterator[str]:
    """The lines of the file, none longer than the limit, with every line end as a newline."""
    number = 0
    try:
        encoding = _encoding(path)
        with io.TextIOWrapper(_open(path), encoding, "surrogateescape") as file:
            while line := file.readline(limit.size + 1):
                number += 1
                limit.check_size(len(line))
                if "\0" in line:
                    raise DataError(f"{path}, line {number}: a NUL character. Is this file text?")
                if not line.isascii() and _UNDECODED.search(line):
                    raise DataError(
                        f"{path}, line {number}: this is not {encoding} text, or it mixes "
                        "encodings. Save the file as UTF-8."
                    )
                yield line.lstrip("\ufeff")  # files that were joined have a mark each
    except LimitError as error:
        raise DataError(f"{path}, line {number}: {error}.") from error
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read: {cause}.") from error


def _open(path: Path) -> io.BufferedReader | gzip.GzipFile:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if zipped else path.open("rb")


def _encoding(path: Path) -> str:
    with _open(path) as file:
        start = file.read(256)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if _is_windows_1252(path):
        warn_once(f"{path} is not UTF-8, so it is read as Windows-1252.")
        return "cp1252"
    return "utf-8"


def _is_windows_1252(path: Path) -> bool:
    """Every line that is not ASCII must be broken as UTF-8, and plausible as Western text."""
    found = False
    with _open(path) as file:
        while block := file.read(MIB) + file.readline(MIB):
            for line in [] if block.isascii() else block.splitlines():
                if not line.isascii():
                    if _is_utf8(line) or _NOT_WESTERN.search(line):
                        return False
                    found = True
    return found


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode()
    except UnicodeDecodeError:
        return False
    return True
