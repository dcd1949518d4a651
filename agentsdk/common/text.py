"""Reads the lines of a text file, which may be compressed. chardet names its encoding."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

from agentsdk.common.limits import Limit, LimitError
from agentsdk.common.log import warn_once
from agentsdk.errors import DataError

# With more one-byte encodings to choose from, a file with a single accent is often misread.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 gb18030"
_GZIP_MARK = b"\x1f\x8b"


def read_lines(path: Path, limit: Limit) -> Iterator[str]:
    """The lines of the file, none longer than the limit, with every line end as a newline."""
    number = 0
    try:
        with path.open("rb") as raw:
            is_zipped = raw.peek().startswith(_GZIP_MARK)
            text = _as_text(gzip.GzipFile(fileobj=raw) if is_zipped else raw)
            is_guess = not text.encoding.lower().startswith("utf")
            for number, line in enumerate(iter(lambda: text.readline(limit.size + 1), ""), 1):
                limit.check_size(len(line))
                if "\0" in line:
                    raise DataError(f"{path}, line {number}: a NUL character. Is this file text?")
                if is_guess and not line.isascii():
                    is_guess = False
                    warn_once(
                        f"{path} is not UTF-8, so it is read as {text.encoding}. "
                        f"If line {number} then reads wrongly, save the file as UTF-8."
                    )
                yield line.lstrip("\ufeff")  # files that were joined have a mark each
    except LimitError as error:
        raise DataError(f"{path}, line {number}: {error}.") from error
    except UnicodeError as error:
        raise DataError(f"{path} cannot be read: {error}. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read: {cause}.") from error


def _as_text(file: io.BufferedReader | gzip.GzipFile) -> io.TextIOWrapper:
    # Blocks of plain ASCII say nothing about the encoding.
    telling = itertools.filterfalse(bytes.isascii, iter(lambda: file.read(2**16), b""))
    sample = file.read(2**16) + b"".join(itertools.islice(telling, 3))
    found = chardet.detect(sample, include_encodings=_ENCODINGS.split())
    file.seek(0)
    return io.TextIOWrapper(file, found["encoding"] or "utf-8")


def read_text(path: Path, limit: Limit) -> str:
    """The whole file, which may be no larger than the limit."""
    text = io.StringIO()
    for line in read_lines(path, limit):
        text.write(line)
        if text.tell() > limit.size:
            raise DataError(f"{path}: {limit.too_large()}.")
    return text.getvalue()
