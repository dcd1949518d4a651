"""Train LLM agents, alone or in teams, with reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentsdk.agent.agent import Agent, CallResult, list_agents, register
    from agentsdk.agent.chat import Chat
    from agentsdk.agent.endpoint import Endpoint
    from agentsdk.agent.grading import register_reward
    from agentsdk.commands.doctor import Finding, diagnose
    from agentsdk.commands.rollouts import Result, evaluate, rollout, view
    from agentsdk.commands.starter import init
    from agentsdk.config import Config
    from agentsdk.config.loading import load_config
    from agentsdk.data import load_rows
    from agentsdk.engines.base import Generation, Request
    from agentsdk.engines.vllm import parse_generation
    from agentsdk.errors import AgentSDKError, ConfigError, DataError, EngineError, RunError
    from agentsdk.records import Baseline, Reply, Rollout, Sample, ToolCall, Turn
    from agentsdk.store import read_metrics, read_rollouts
    from agentsdk.tools.loading import open_tools
    from agentsdk.tools.mcp import mcp_tools
    from agentsdk.tools.tool import Tool, ToolResult

# Each name is imported when it is first used, so that `import agentsdk` costs next to nothing.
_MODULES = {
    "agent.agent": ("Agent", "CallResult", "list_agents", "register"),
    "agent.chat": ("Chat",),
    "commands.rollouts": ("Result", "evaluate", "rollout", "view"),
    "config": ("Config",),
    "config.loading": ("load_config",),
    "data": ("load_rows",),
    "commands.doctor": ("Finding", "diagnose"),
    "agent.endpoint": ("Endpoint",),
    "engines.base": ("Generation", "Request"),
    "engines.vllm": ("parse_generation",),
    "errors": ("AgentSDKError", "ConfigError", "DataError", "EngineError", "RunError"),
    "agent.grading": ("register_reward",),
    "records": ("Baseline", "Reply", "Rollout", "Sample", "ToolCall", "Turn"),
    "commands.starter": ("init",),
    "store": ("read_metrics", "read_rollouts"),
    "tools.loading": ("open_tools",),
    "tools.mcp": ("mcp_tools",),
    "tools.tool": ("Tool", "ToolResult"),
}

__all__ = [
    "Agent",
    "AgentSDKError",
    "Baseline",
    "CallResult",
    "Chat",
    "Config",
    "ConfigError",
    "DataError",
    "Endpoint",
    "EngineError",
    "Finding",
    "Generation",
    "Reply",
    "Request",
    "Result",
    "Rollout",
    "RunError",
    "Sample",
    "Tool",
    "ToolCall",
    "ToolResult",
    "Turn",
    "diagnose",
    "evaluate",
    "init",
    "list_agents",
    "load_config",
    "load_rows",
    "mcp_tools",
    "open_tools",
    "parse_generation",
    "read_metrics",
    "read_rollouts",
    "register",
    "register_reward",
    "rollout",
    "view",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"agentsdk.{module}"), name)
        raise AttributeError(f"module 'agentsdk' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
