"""`agentsdk view`: a local page of a run's curves and rollouts."""

from agentsdk.viewer.server import serve

__all__ = ["serve"]
