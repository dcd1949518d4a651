"""Reads a reply that is still being written: which of its text is sure to stay?"""

import functools
import re
from collections.abc import Iterable, Sequence

import regex

from agentsdk.policies.formats import BARE_CALL
from agentsdk.policies.replies import CALL_START, STRAY_END, Syntax, split
from agentsdk.tools.arguments import Schemas


def settled_text(written: str, syntax: Syntax, schemas: Schemas, stops: Sequence[str]) -> str:
    """A start of the text that `read_reply` will give, however the reply goes on.

    Held back is whatever may turn out to be a tag, a call, a stop string or trailing space. Only a
    closing tag of thinking that nobody opened can prove it wrong: all before that was thinking.
    """
    written = written.rstrip("\ufffd")  # a character whose last bytes are still to come
    tags = [kind.opening for kind in syntax.thinking] + [kind.opening for kind in syntax.calls]
    tags += [STRAY_END, *syntax.markup]
    if schemas:
        tags.append(BARE_CALL.opening)
    end = _unfinished_match(tags, written)

    said: list[str] = []
    for part in split(written, syntax, schemas):
        if part.kind == "calls":  # where a call ends is known only once it can be read
            break
        if part.kind == "stray end":
            said.clear()
        elif part.kind == "text":
            start = part.end - len(part.text)
            said.append(written[start : min(part.end, end)])
    text = "".join(said)
    text = syntax.without_markup(text[: _unfinished_match(syntax.markup, text)])

    if schemas:  # a call may lack its opening tag
        call = CALL_START.search(text)
        text = text[: call.start() if call else _unfinished_match([CALL_START], text)]
    return before_any_stop(text, stops).strip()


def first_stop(text: str, stops: Sequence[str]) -> str | None:
    """The stop string that begins first in the text, if it holds any."""
    return min((stop for stop in stops if stop in text), key=text.index, default=None)


def before_any_stop(text: str, stops: Sequence[str]) -> str:
    """The text up to the first place where a stop string is, or may have begun."""
    found = first_stop(text, stops)
    end = text.index(found) if found else len(text)
    for stop in stops:
        places = range(max(0, len(text) - len(stop) + 1), end)
        end = next((place for place in places if stop.startswith(text[place:])), end)
    return text[:end]


def has_stopped(text: str, stops: Sequence[str]) -> bool:
    """Whether the text holds a stop string, and none that begins earlier could still follow."""
    return text.startswith(tuple(stops), len(before_any_stop(text, stops)))


def _unfinished_match(patterns: Iterable[re.Pattern[str]], text: str) -> int:
    """The first place from which more text could complete or lengthen a match, or else the end."""
    matches = (_never_complete(pattern).search(text, partial=True) for pattern in patterns)
    return min((match.start() for match in matches if match), default=len(text))


@functools.cache
def _never_complete(pattern: re.Pattern[str]) -> "regex.Pattern[str]":
    """It wants a character after the end of the text, so its only matches are partial ones."""
    return regex.compile(rf"(?:{pattern.pattern})\Z[\s\S]", pattern.flags)
