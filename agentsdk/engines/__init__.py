"""Engines turn ids into ids and logprobs."""

from typing import Any

from agentsdk.config import Base, Config, PolicyConfig
from agentsdk.engines.base import Engine


def open_engine(config: Config, policies: dict[str, PolicyConfig], *, model: Any = None) -> Engine:
    """The engine of one base, not yet entered. The embedded engine can share a loaded `model`."""
    from agentsdk.engines import vllm

    base = Base(policies)
    if vllm.uses_vllm(config, base):
        return vllm.VllmEngine(config, base)
    from agentsdk.engines.embedded import EmbeddedEngine

    return EmbeddedEngine(config, base, model)
