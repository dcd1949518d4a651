"""Samples from vLLM servers over HTTP."""

from agentsdk.engines.vllm.engine import VllmEngine
from agentsdk.engines.vllm.launch import Launcher, ServerProcess, StartedServer, uses_vllm
from agentsdk.engines.vllm.replies import parse_generation

__all__ = [
    "Launcher",
    "ServerProcess",
    "StartedServer",
    "VllmEngine",
    "parse_generation",
    "uses_vllm",
]
