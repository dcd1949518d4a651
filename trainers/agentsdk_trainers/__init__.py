"""Training: `train(config)`, and the parts from which to build another algorithm."""

import importlib
from collections.abc import Callable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentsdk.agent.agent import Agent
    from agentsdk.config import Config
    from agentsdk_trainers.algorithms.advantages import Batch, assign_advantages, register_estimator
    from agentsdk_trainers.algorithms.loss import Tokens, register_loss
    from agentsdk_trainers.backends import open_backend
    from agentsdk_trainers.backends.base import Scores
    from agentsdk_trainers.loop.launch import TrainResult
    from agentsdk_trainers.loop.trainer import Trainer

__all__ = [
    "Batch",
    "Scores",
    "Tokens",
    "TrainResult",
    "Trainer",
    "assign_advantages",
    "open_backend",
    "register_estimator",
    "register_loss",
    "train",
]

# Loaded on first use, so that a rollout worker need not import torch.
_MODULES = {
    "algorithms.advantages": ("Batch", "assign_advantages", "register_estimator"),
    "backends": ("open_backend",),
    "backends.base": ("Scores",),
    "loop.launch": ("TrainResult",),
    "algorithms.loss": ("Tokens", "register_loss"),
    "loop.trainer": ("Trainer",),
}


def train(
    config: "Config | str | PathLike[str] | Mapping[str, Any]",
    *,
    agent: "type[Agent] | None" = None,
    on_metrics: Callable[[dict[str, Any]], None] | None = None,
) -> "TrainResult":
    """Train, or go on from the checkpoint in `config.out`. `on_metrics` gets each new line."""
    from agentsdk.common.threads import run_sync
    from agentsdk.config.loading import load_config
    from agentsdk_trainers.loop.launch import run_training

    return run_sync(run_training, load_config(config), agent, on_metrics)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
