"""`train`: a whole run, from its config to its exported model."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from agentsdk.agent.agent import Agent
from agentsdk.common.threads import run_sync
from agentsdk.config import Config
from agentsdk.config.loading import load_config
from agentsdk_trainers.loop.launch import TrainResult, run_training


def train(
    config: Config | str | PathLike[str] | Mapping[str, Any],
    *,
    agent: type[Agent] | None = None,
    on_metrics: Callable[[dict[str, Any]], None] | None = None,
) -> TrainResult:
    """Train, or go on from the checkpoint in `config.out`. `on_metrics` gets each new line."""
    return run_sync(run_training, load_config(config), agent, on_metrics)
