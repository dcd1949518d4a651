"""For `cluster`."""

from agentsdk.config.needs import needs_backend

__all__ = ["needs_backend"]
