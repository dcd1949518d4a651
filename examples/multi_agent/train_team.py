"""Trains the solver, rewriter and selector team from Python, and prints one rollout of it.

Arguments are keys to change: python examples/multi_agent/train_team.py steps=4
"""

import sys
from pathlib import Path

import agentsdk
import agentsdk_trainers
from agentsdk_agents import SolverRewriterSelector

config = agentsdk.load_config(Path(__file__).with_name("quickstart.toml"), sys.argv[1:])
result = agentsdk_trainers.train(
    config,
    agent=SolverRewriterSelector,
    on_metrics=lambda line: print({key: line.get(key) for key in ("step", "reward/mean")}),
)

*_, last = agentsdk.read_rollouts(result.out)
for sibling in last.samples:
    said = sibling.messages[-1]["content"]
    print(f"{sibling.rollout_id} {sibling.role:9} {sibling.rewards} {sibling.advantage} {said!r}")
print("The model is in", result.model)
