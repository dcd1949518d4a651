"""Builds the config from a file, a mapping or another config, and `key=value` overrides."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentsdk.common.formats import FORMAT
from agentsdk.common.latex import refuse_lost_latex
from agentsdk.common.limits import CONFIG, LimitError
from agentsdk.common.text import read_text
from agentsdk.config.keys import Key, conform, foreign_table_hint, parse_override
from agentsdk.config.paths import with_absolute_paths
from agentsdk.config.policy import ModelKeys, PolicyConfig
from agentsdk.config.run import Config
from agentsdk.errors import ConfigError, DataError

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]

_TOML_RULES = (
    "Text needs straight quotes around it, and a path with \\ needs single quotes. "
    "Write true and false in lower case, and use plain spaces."
)


def load_config(
    source: ConfigSource | None = None,
    overrides: Sequence[str] = (),
) -> Config:
    """Read and check a config.

    Paths in a file are relative to that file, and all others to the current folder.

    Args:
        source: A TOML file, a run folder or its config.json, a dict or a `Config`.
        overrides: Settings as `key=value`. A later one wins.

    Example:
        config = load_config("config.toml", ["optim.lr=1e-5", "rollout.n=4"])
    """
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source).absolute())
    else:
        table = with_absolute_paths(conform(source or {}), Path.cwd())
    names = dict.fromkeys(override.partition("=")[0] for override in overrides)
    if len(names) > 1 and (foreign := foreign_table_hint(names)):  # as in a pasted verl command
        raise ConfigError(foreign)
    for override in overrides:
        key, value = parse_override(override)
        _assign(table, key, _checked(value, key))
    if table.get("init_from") and not _is_saved(source):
        _inherit_policies(table)
    names_out = "out" in table
    table.setdefault("out", Path.cwd() / Config.model_fields["out"].default)
    table.setdefault("data", {})
    try:
        config = Config.model_validate(table)
    except ValidationError as error:
        raise ConfigError(" ".join(map(_describe, error.errors()[:2]))) from error
    if not names_out:  # each command has a default folder of its own
        config.model_fields_set.remove("out")
    return config


def _is_saved(source: ConfigSource | None) -> bool:
    """Whether this is a run's own config. It has inherited already, and `init_from` may be gone."""
    if isinstance(source, str | os.PathLike):
        return Path(source).is_dir() or Path(source).name == "config.json"
    return False


def _inherit_policies(table: dict[str, Any]) -> None:
    """Fill in the policies of the run that `init_from` names. A key that is set already wins."""
    folder = Path(table["init_from"])
    if not (folder / "config.json").is_file():
        if "model" in table:  # enough to resume, and a first start reports the missing run
            return
        raise ConfigError(f"init_from: {folder} is not a run folder: it has no config.json.")
    source = _read_file(folder)
    _inherit(table, source, ModelKeys.model_fields)
    if not isinstance(table.get("policies", {}), dict):  # validation will report it
        return
    for name, policy in source.get("policies", {}).items():
        own = table.setdefault("policies", {}).setdefault(name, {})
        if isinstance(own, dict):
            _inherit(own, policy, PolicyConfig.model_fields)


def _inherit(table: dict[str, Any], source: dict[str, Any], keys: Iterable[str]) -> None:
    """Copy the keys that `table` lacks, but not how the model is served or how it learns."""
    skipped = {"engine", "lr", "kl_reference"}
    if str(table.get("frozen")).lower() == "true" and not source.get("frozen"):  # may be text
        skipped.add("lora")
    if not source.get("frozen"):  # an adapter that was trained further comes from the checkpoint
        skipped.add("adapter")
    if table.get("snapshots") is not None:  # its model is now its learner's
        skipped.update(ModelKeys.model_fields)
    for key in keys:
        if key in source and key not in skipped:
            table.setdefault(key, source[key])


def _read_file(path: Path) -> dict[str, Any]:
    is_run_folder = path.is_dir()
    if is_run_folder:
        path = path / "config.json"
        if not path.exists():
            raise ConfigError(f"{path.parent} is not a run folder. Name the config file inside it.")
    try:
        text = read_text(path, CONFIG)
        if path.suffix.lower() in (".yaml", ".yml"):
            raise ConfigError(f"A config is written in TOML, not in YAML. {_yaml_hint(text)}")
        table = _from_json(text, path) if path.suffix == ".json" else CONFIG.parse_toml(text)
        CONFIG.check(table)
        if not _is_saved(path):  # what a run stored must open as it is
            refuse_lost_latex(json.dumps(table, default=str), str(path))
        conformed: dict[str, Any] = with_absolute_paths(conform(table), path.parent)
    except DataError as error:
        raise ConfigError(str(error)) from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. {_TOML_RULES}") from error
    except RecursionError:
        raise ConfigError(f"{path}: {CONFIG.too_deep()}.") from None
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from error
    is_saved = path.suffix == ".json" and "format" in json.loads(text)
    return without_trust(conformed) if is_run_folder or is_saved else conformed


def _yaml_hint(text: str) -> str:
    import yaml

    example = 'Write each key as in optim.lr = 1e-5, or model = "Qwen/Qwen3-0.6B".'
    try:
        table = yaml.load(text, yaml.BaseLoader)  # it builds only text, lists and dicts
        CONFIG.check(table)
    except (yaml.YAMLError, LimitError):
        return example
    return (foreign_table_hint(table) if isinstance(table, dict) else None) or example


def without_trust(table: dict[str, Any]) -> dict[str, Any]:
    """Drop `trust_remote_code`, in place. A run folder may be anybody's, and cannot grant it."""
    policies = table.get("policies")
    for policy in (table, *(policies.values() if isinstance(policies, dict) else ())):
        if isinstance(policy, dict):
            policy.pop("trust_remote_code", None)
    return table


def _from_json(text: str, path: Path) -> dict[str, Any]:
    table = json.loads(text)
    if not isinstance(table, dict):
        raise ConfigError("A config is a table of keys.")
    if "format" not in table:
        return table
    if table["format"] not in range(1, FORMAT + 1) or not isinstance(table.get("config"), dict):
        raise ConfigError(f"This version reads saved configs up to format {FORMAT} only.")
    return {**table["config"], "out": str(path.parent)}  # the run folder may have been moved


def _checked(value: Any, key: Key) -> Any:
    try:
        CONFIG.check(value)
        if len(key) > CONFIG.depth:
            raise CONFIG.too_deep()
        return with_absolute_paths(conform(value, key), Path.cwd(), key)
    except (ConfigError, LimitError) as error:
        raise ConfigError(f"{'.'.join(key):.80}: {str(error).rstrip('.')}.") from error


def _assign(table: dict[str, Any], key: Key, value: Any) -> None:
    for depth, name in enumerate(key[:-1], 1):
        if table.get(name) is None:
            table[name] = {}
        table = table[name]
        if not isinstance(table, dict):
            parent = ".".join(key[:depth])
            raise ConfigError(f"{'.'.join(key)} cannot be set, because {parent} is {table!r:.40}.")
    table[key[-1]] = value


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is not set: give it in the config file or as {key}=..."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "model_type":
        message = "should be a table of keys"
    if message.startswith("should"):
        may_be_secret = {"api", "url", "env"} & set(problem["loc"])
        return f"{key} {message}" + ("." if may_be_secret else f", not {problem['input']!r:.60}.")
    return f"{key or 'The config cannot be used'}: {message}."
