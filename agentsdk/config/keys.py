"""What the config's classes say about a key: its spelling, its type, and how to read its text."""

import difflib
import json
import shlex
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from agentsdk.common.limits import CONFIG
from agentsdk.config.data import DATA_KEYS, EVAL_KEY
from agentsdk.config.foreign_keys import foreign_key_hint, our_key
from agentsdk.config.rollout import EvalConfig, Sampling
from agentsdk.config.run import Config
from agentsdk.config.section import Auto
from agentsdk.errors import ConfigError, did_you_mean

Key = tuple[str, ...]

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def look_up(written: Key) -> tuple[Key, Any]:
    """The key in its usual spelling, and its annotation."""
    key: Key = ()
    annotation: Any = Config
    for name in written:
        kind = _required(annotation)
        if _is_section(kind):
            name = name.strip().lower().replace("-", "_")
            annotation = _fields(kind).get(name)
        elif typing.get_origin(kind) is dict:
            annotation = typing.get_args(kind)[1]
        elif kind is not Any or (key[:2] in DATA_KEYS and key != EVAL_KEY):
            annotation = None
        if annotation is None or not name:
            raise _unknown(key + written[len(key) :])
        key += (name,)
    return key, annotation


def conform(value: Any, key: Key = ()) -> Any:
    """A copy with keys in their usual spelling, and a list wherever one item stands for a list."""
    kind = _required(look_up(key)[1])
    if isinstance(value, BaseModel) and _is_section(kind):
        value = {name: getattr(value, name) for name in sorted(value.model_fields_set)}
    if isinstance(value, Mapping) and _is_table(kind):
        foreign = None if key else foreign_table_hint(value)
        if foreign:
            raise ConfigError(foreign)
        table = {}
        for written, item in value.items():
            inner, _ = look_up((*key, str(written)))
            if inner[-1] in table:
                raise ConfigError(f"The key {'.'.join(inner)} is given twice.")
            table[inner[-1]] = conform(item, inner)
        return table
    if isinstance(value, bool) and kind in (int, float):
        raise ConfigError(f"{'.'.join(key)} must be a number, not {str(value).lower()}.")
    is_one_item = isinstance(value, str | int | float) and typing.get_origin(kind) is tuple
    return [value] if is_one_item else value


def foreign_table_hint(table: Mapping[str, Any]) -> str | None:
    """Our name for each key of verl or TRL in a whole config, if it has any."""
    renamed = {name: our_key(name) for name in _leaves(table)}
    lines = "".join(f"\n  {name} -> {ours}" for name, ours in renamed.items() if ours)
    if not lines:
        return None
    unknown = [name for name, ours in renamed.items() if not ours and not _is_ours(name)]
    rest = f"\nNo name is known for: {', '.join(unknown)}" if unknown else ""
    return f"These keys of verl or TRL have other names here:{lines}{rest}"


def _leaves(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _leaves(value))
        else:
            yield str(key)


def _is_ours(name: str) -> bool:
    try:
        look_up(tuple(name.split(".")))
    except ConfigError:
        return False
    return True


def parse_override(override: str) -> tuple[Key, Any]:
    """The key and value of `key=value`. Scalars stay text, for the field's own type to read."""
    name, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"{override!r} is not of the form key=value, as in optim.lr=1e-5.")
    key, annotation = look_up(tuple(name.strip().removeprefix("--").split(".")))
    try:
        override.encode()  # bytes that the terminal sent in another encoding could not be saved
        return key, _value(text, key, annotation)
    except RecursionError:
        raise ConfigError(f"{name}: {CONFIG.too_deep()}.") from None
    except ValueError as error:
        raise ConfigError(f"The value of {name} cannot be read: {error}.") from error


def _value(text: str, key: Key, annotation: Any) -> Any:
    kind = _required(annotation)
    is_none = text.lower() in ("none", "null")
    is_optional = kind is not annotation
    if key[:2] in DATA_KEYS:
        if not text or is_none:
            return None
        return _items(text) if text.startswith("[") and text.endswith("]") else text
    if key == ("reward",):
        # A comma may also be part of a folder's name.
        is_list = "," in text and all(":" in item or "/" not in item for item in text.split(","))
        return _items(text) if is_list or text.startswith("[") else text or None
    if is_optional and (not text or (kind is not str and is_none)):
        return None
    if typing.get_origin(kind) is tuple:
        if key[-1] == "args" and not text.startswith("["):
            return shlex.split(text)
        if key[-1] == "stop":  # it may hold commas and spaces, so a list needs its quotes
            if text.startswith("["):
                return _literal(text)
            return [text] if text else []
        return _items(text)
    if _is_table(kind):
        return _literal(text)
    return _free_form(text) if kind is Any else text


def _free_form(text: str) -> Any:
    """Read a value of unknown type. 007 and 1.10 stay text, since a number would lose digits."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = _literal(text)
    except ValueError:
        is_bare_list = text.startswith("[") and text.endswith("]") and "[" not in text[1:]
        return [_free_form(item) for item in _items(text)] if is_bare_list else text
    if isinstance(value, str | list | dict):
        return value
    is_number = isinstance(value, int | float) and text[-1].isdigit()
    return value if is_number and text == repr(value) else text


def _items(text: str) -> list[Any]:
    """`["a", "b"]`; or `[a, b]`, as a shell leaves it; or `a,b`."""
    if text.startswith("[") and text.endswith("]"):
        if any(quote in text for quote in "\"'"):
            return list(_literal(text))
        text = text[1:-1]
    return [item.strip() for item in text.split(",") if item.strip()]


def _literal(text: str) -> Any:
    """Read a value that is written as JSON or as TOML."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        [value] = CONFIG.parse_toml(f"value = {text}").values()
        CONFIG.parse_toml(f"value = [{text}]")  # fails where a `#` hid the rest as a comment
    except ValueError:
        raise ValueError(
            """write it as JSON or TOML, such as '["a", "b"]' or '{a = 1}'"""
        ) from None
    return value


def _required(annotation: Any) -> Any:
    """X, for `X | None` and `X | Auto`."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        kinds = [kind for kind in typing.get_args(annotation) if kind not in (types.NoneType, Auto)]
        return kinds[0] if len(kinds) == 1 else annotation
    return annotation


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _is_table(kind: Any) -> bool:
    return _is_section(kind) or typing.get_origin(kind) is dict


def _fields(section: type[BaseModel]) -> dict[str, Any]:
    fields = {name: field.annotation for name, field in section.model_fields.items()}
    return {**fields, "sampling": Sampling} if section is EvalConfig else fields


def _unknown(key: Key) -> ConfigError:
    """Suggests a close name in the same table, or else the same name in another."""
    scope = key[:2] if key[:1] == ("policies",) and len(key) > 2 else ()
    known = list(keys_under(scope, look_up(scope)[1]))
    name = ".".join(key)
    foreign = foreign_key_hint(name)
    if foreign:
        return ConfigError(f"There is no key {name!r}. {foreign}")
    beside = [other[-1] for other in known if other[:-1] == key[:-1]]
    close = difflib.get_close_matches(key[-1], beside, n=1, cutoff=0.7)
    if close:
        likely = [(*key[:-1], close[0])]
    else:
        likely = [other for other in known if other[-1] == key[-1]]
    hint = did_you_mean(name, map(".".join, likely or known), cutoff=0 if likely else 0.6)
    return ConfigError(f"There is no key {name!r}.{hint}")


def keys_under(key: Key, annotation: Any) -> Iterator[Key]:
    kind = _required(annotation)
    if _is_section(kind):
        for name, inner in _fields(kind).items():
            yield (*key, name)
            yield from keys_under((*key, name), inner)
