"""Two reward components on unlike scales, which GDPO normalises one by one."""

import re

from agentsdk import Reply
from agentsdk_agents import math_reward

# One short line that ends on its number, as in "6 + 5 = 11" or "It is 11."
BRIEF = re.compile(r".{0,23}\d\.?")


def sums_reward(response: str, answer: str, reply: Reply | None = None) -> dict[str, float]:
    return {
        "accuracy_reward": 3.0 if math_reward(response, answer, reply) else -3.0,
        "format_reward": float(bool(BRIEF.fullmatch(response.strip()))),
    }
