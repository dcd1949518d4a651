"""Samples from vLLM servers over HTTP."""

from agentsdk.engines.vllm.launch import Launcher, ServerProcess, StartedServer, uses_vllm

__all__ = ["Launcher", "ServerProcess", "StartedServer", "uses_vllm"]
