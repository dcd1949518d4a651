"""Ready agents and rewards, written on agentsdk's public names alone. Copy them and change them."""

from agentsdk_agents.debate import Debate
from agentsdk_agents.planner import Planner
from agentsdk_agents.rewards.math import math_reward
from agentsdk_agents.rewards.rlla import rlla_reward
from agentsdk_agents.single_turn import SingleTurnAgent
from agentsdk_agents.solver_rewriter_selector import SolverRewriterSelector
from agentsdk_agents.tool_agent import ToolAgent

__all__ = [
    "Debate",
    "Planner",
    "SingleTurnAgent",
    "SolverRewriterSelector",
    "ToolAgent",
    "math_reward",
    "rlla_reward",
]
