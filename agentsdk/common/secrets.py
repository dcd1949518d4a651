"""Keeps keys and passwords out of all that a run stores or prints.

A secret is known by where it stands: under a name such as `api_key`, after a flag such as
`--api-key`, or in a URL. Once seen, it is also hidden wherever else it turns up, as in a traceback.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

HIDDEN = "<hidden-by-agentsdk>"

_SECRET_NAME = re.compile(
    r"(?i:(?:api|access|secret|private|subscription)[-_]?key|passw(?:or)?d|passphrase|authorization"
    r"|(?:api|access|auth|bearer|hf)[-_]?token|[-_]secret|credentials?|cookie)s?$|_(?:KEY|TOKEN)$"
)
# These also name harmless things, as `answer_key` and `eos_token` do, so the value decides.
_DOUBTFUL_NAME = re.compile(r"(?:key|token|secret|auth|sig|signature)$", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"(?=.*[\dA-Z-])[\w.~+/=%:-]{8,}")
_PLACES_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"(?<![\w-])--(?P<name>[\w-]+)[= ]+['\"]?(?P<value>[^\s'\"-][^\s'\"]*)",
        r"(?:[?&]|\b(?=[A-Z_]+=))(?P<name>[\w.-]+)=['\"]?(?P<value>[^\s'\"&#]+)",
        r"://(?P<value>[^\s/@:'\"]*:[^\s/@'\"]+|[\w-]{16,})@",
        r"\bBearer (?P<value>[\w.~+/=-]{8,})",
        r"\b(?P<value>(?:sk-|hf_|ghp_|github_pat_)(?=[\w-]*[\dA-Z])[\w-]{20,})",
    )
]
_MCP_URL = re.compile(r"https?://[^\s'\"]*(?:mcp|sse)[^\s'\"]*")
_KEY_IN_PATH = re.compile(r"(?<=/)(?=[\w=-]*\d)(?=[\w=-]*[A-Za-z])[\w=-]{20,}(?![\w=.-])")
_SHORTEST_TO_TRACE = 8  # a shorter one, such as "EMPTY", would be found in ordinary words
_NO_WORD = re.compile(r"\S{20,}|(?=\S*\d)(?=\S*[A-Za-z])\S{12,}")

_seen: set[str] = set()


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy of settings with their secrets replaced. `hide` knows those from then on."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        flags = itertools.accumulate(value, _latest_flag, initial=name)
        return [without_secrets(item, flag) for item, flag in zip(value, flags, strict=False)]
    if not isinstance(value, str):
        return value
    return _noted(value) if _is_secret(name, value) else _hide_by_place(value, _noted)


def hide(text: str) -> str:
    """A message without known secrets, and without any that stand in a URL or after a flag."""
    return hide_known(_hide_by_place(text, lambda secret: HIDDEN))


def hide_known(text: str) -> str:
    """Replaces only the secrets of the settings and the environment, so other text stays whole."""
    return str(hide_in_data(text, _known()))


def known_keys() -> list[str]:
    """The known secrets that data cannot hold by chance, as it can the password "postgres"."""
    return list(filter(_NO_WORD.search, _known()))


def hide_in_data(value: Any, keys: Collection[str], *, by_name: bool = False) -> Any:
    """A copy without these keys. With `by_name`, also without any under a name like `api_key`."""
    if isinstance(value, str):
        return functools.reduce(lambda text, key: text.replace(key, HIDDEN), keys, value)
    if isinstance(value, list | tuple):
        return [hide_in_data(item, keys, by_name=by_name) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        name: HIDDEN
        if by_name and isinstance(item, str) and _is_telling(str(name)) and _NO_WORD.search(item)
        else hide_in_data(item, keys, by_name=by_name)
        for name, item in value.items()
    }


def _known() -> list[str]:
    """The longest first, since one may hold another."""
    known = _seen | {os.environ.get(name, "") for name in os.environ if _is_telling(name)}
    return sorted((s for s in known if len(s) >= _SHORTEST_TO_TRACE), key=len, reverse=True)


@functools.lru_cache(maxsize=4096)
def _is_telling(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _latest_flag(flag: str, item: object) -> str:
    return item if isinstance(item, str) and item.startswith("--") else flag


def _is_secret(name: str, value: str) -> bool:
    is_doubtful = _DOUBTFUL_NAME.search(name) and _LIKE_A_KEY.fullmatch(value)
    return bool(value and not value.startswith("--") and (_is_telling(name) or is_doubtful))


def _hide_by_place(text: str, stand_in: Callable[[str], str]) -> str:
    def replaced(found: re.Match[str]) -> str:
        if "name" in found.re.groupindex and not _is_secret(found["name"], found["value"]):
            return found[0]
        start, end = (place - found.start() for place in found.span("value"))
        return found[0][:start] + stand_in(found["value"]) + found[0][end:]

    for place in _PLACES_IN_TEXT:
        text = place.sub(replaced, text)
    return _MCP_URL.sub(lambda url: _KEY_IN_PATH.sub(lambda key: stand_in(key[0]), url[0]), text)


def _noted(secret: str) -> str:
    _seen.update({secret, secret.removeprefix("Bearer ")} - {HIDDEN})
    return HIDDEN
