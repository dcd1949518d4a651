"""Near misses on the command line, each refused with what to type in its place."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from agentsdk.errors import ConfigError

_SHOWN = 5


def refuse_flags(settings: Sequence[str]) -> None:
    for setting, following in zip(settings, [*settings[1:], ""], strict=False):
        if not setting.startswith("-"):
            continue
        flag, _, value = setting.partition("=")
        if flag == "--resume":
            raise ConfigError("There is no --resume: the same command goes on where it stopped.")
        if flag.startswith("--rollout-s"):
            raise ConfigError(
                f"This command has no flag {flag}. "
                "train and rollout take --rollout-shuffle and --rollout-seed."
            )
        if not value and not following.startswith("--") and "=" not in following:
            value = following
        key = flag.lstrip("-").replace("-", "_")
        if key == "config":
            raise ConfigError("There is no --config: name the file first, with no flag.")
        example = shlex.quote(f"{key}={value}") if key and value else "steps=20"
        raise ConfigError(
            f"This command has no flag {flag}; --help lists those it has. "
            f"A key of the config is set without dashes, as in {example}."
        )


def refuse_project_folder(folder: Path) -> None:
    """A folder stands for a config only if it is a run's."""
    configs = [path for path in _within(folder, "*.toml") if path.name != "pyproject.toml"]
    if configs and not _is_run(folder):
        raise ConfigError(f"Name the config file: {_either(configs)}")


def refuse_folder_of_runs(folder: Path) -> None:
    if _is_run(folder):
        return
    near = [*_within(folder, "*"), *_within(folder, "runs/*")]
    if runs := [path for path in near if _is_run(path)]:
        raise ConfigError(f"{folder} is not a run folder. Name one inside it: {_either(runs)}")


def _is_run(folder: Path) -> bool:
    from agentsdk.store.record import RECORD

    return bool(_within(folder, RECORD))


def _within(folder: Path, pattern: str) -> list[Path]:
    """Nothing where the folder cannot be read: the command itself reports that."""
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _either(paths: Sequence[Path]) -> str:
    more = f", or one of {len(paths) - _SHOWN} more" if len(paths) > _SHOWN else ""
    return ", ".join(shlex.quote(str(path)) for path in paths[:_SHOWN]) + more
