"""Trainer ranks, vLLM servers and rollout workers as Ray actors.

Ray is imported only once a config needs it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from agentsdk.config import Config
from agentsdk.errors import import_extra

if TYPE_CHECKING:
    from agentsdk_trainers.cluster.placement import Placement

__all__ = ["Placement", "open_placement"]


def open_placement(config: Config) -> AbstractContextManager["Placement | None"]:
    """Reserve the run's share of a cluster, or give None where all runs in this process."""
    if config.trainer.backend == "local" and not config.rollout.workers:
        return nullcontext()
    import_extra("ray", "ray")
    from agentsdk_trainers.cluster.placement import Placement

    return Placement(config)
