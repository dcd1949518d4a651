"""The run folder: config, metrics, rollouts and checkpoints, stored so that a kill loses none."""

from agentsdk.store.checkpoints import Checkpoint
from agentsdk.store.folder import RunFolder
from agentsdk.store.metrics import read_metrics
from agentsdk.store.rollouts import read_rollouts

__all__ = ["Checkpoint", "RunFolder", "read_metrics", "read_rollouts"]
