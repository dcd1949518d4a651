"""Engines turn ids into ids and logprobs."""

from typing import Any

from agentsdk.config import Config, PolicyConfig
from agentsdk.engines.base import Engine


def open_engine(config: Config, policies: dict[str, PolicyConfig], *, model: Any = None) -> Engine:
    """The engine of one base, not yet entered. The embedded engine can share a loaded `model`."""
    from agentsdk.engines import vllm

    if vllm.uses_vllm(config, policies):
        return vllm.VllmEngine(config, policies)
    from agentsdk.engines.embedded import EmbeddedEngine

    return EmbeddedEngine(config, policies, model)
