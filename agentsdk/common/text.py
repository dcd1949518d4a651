"""Reads the lines of a text file, which may be compressed. chardet names its encoding."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

from agentsdk.common.limits import Limit, LimitError
from agentsdk.common.log import warn_once
from agentsdk.errors import DataError

# With more one-byte encodings to choose from, a file with a single accent is often misread.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 gb18030"
_LATEX_AS_ESCAPE = re.compile(
    r"\\(?<!\\\\)(?:[bf][a-z]{2,}|t(?:imes|heta|frac|riangle|ext(?:bf|it)?\{|ilde|au\b)"
    r"|r(?:ight|angle|ho\b)|n(?:abla|otin|eq(?! *=))(?![a-z]))"
)


def read_lines(path: Path, limit: Limit) -> Iterator[str]:
    """The lines of the file, none longer than the limit, with every line end as a newline."""
    number = 0
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            # Blocks of plain ASCII say nothing about the encoding.
            telling = itertools.filterfalse(bytes.isascii, iter(lambda: file.read(2**16), b""))
            sample = file.read(2**16) + b"".join(itertools.islice(telling, 3))
            found = chardet.detect(sample, include_encodings=_ENCODINGS.split())
            encoding = found["encoding"] or "utf-8"
            file.seek(0)
            text = io.TextIOWrapper(file, encoding)
            is_guess = not encoding.lower().startswith("utf")
            for number, line in enumerate(iter(lambda: text.readline(limit.size + 1), ""), 1):
                limit.check_size(len(line))
                if "\0" in line:
                    raise DataError(f"{path}, line {number}: a NUL character. Is this file text?")
                if is_guess and not line.isascii():
                    is_guess = False
                    warn_once(
                        f"{path} is not UTF-8, so it is read as {encoding}. "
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


def read_text(path: Path, limit: Limit) -> str:
    """The whole file, which may be no larger than the limit."""
    text = io.StringIO()
    for line in read_lines(path, limit):
        text.write(line)
        if text.tell() > limit.size:
            raise DataError(f"{path}: {limit.too_large()}.")
    return text.getvalue()


def warn_of_lost_latex(json_text: str, place: str) -> bool:
    """JSON and TOML read the start of a command such as \\frac as a control character."""
    if found := _LATEX_AS_ESCAPE.search(json_text):
        warn_once(
            f"{place}: {found[0]} has a single backslash, so {found[0][:2]} is read as a control "
            f"character. If it is LaTeX, write \\{found[0]}, here and wherever else it occurs."
        )
    return bool(found)
