"""`agentsdk init`: a small project that trains as it is."""

import json
import random
from importlib.resources import files
from os import PathLike
from pathlib import Path

from agentsdk.errors import ConfigError

_COPIED = ("agent.py", "test_agent.py", "config.toml")


def init(folder: str | PathLike[str]) -> None:
    """Write an agent, its test, a config and data into `folder`. No file is overwritten.

    Args:
        folder: It is created if it does not exist.

    Example:
        init("my-team")
    """
    texts = {name: (files(__name__) / f"{name}.txt").read_text("utf-8") for name in _COPIED}
    texts |= arithmetic_files()
    folder = Path(folder)
    if taken := [name for name in texts if (folder / name).exists()]:
        raise ConfigError(f"{folder} already holds {', '.join(taken)}. Name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from error


def arithmetic_files() -> dict[str, str]:
    """Sums of two numbers. No pair of `eval.jsonl` is in `train.jsonl`, in either order."""
    rng = random.Random(0)
    pairs = [[a, b] for a in range(1, 21) for b in range(a, 21)]
    rng.shuffle(pairs)
    lines = []
    for pair in pairs:
        a, b = rng.sample(pair, 2)
        row = {"question": f"What is {a}+{b}? Answer briefly.", "answer": str(a + b)}
        lines.append(json.dumps(row) + "\n")
    return {"eval.jsonl": "".join(lines[:96]), "train.jsonl": "".join(lines[96:])}
