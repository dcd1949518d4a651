"""A tool with state and a reward, for GSM8K rows in verl's layout."""

from agentsdk import ToolResult

PENALTY = -0.05


class CheckAnswer:
    """Made for each rollout from `extra_info.tools_kwargs.calc_gsm8k_reward.create_kwargs`."""

    name = "calc_gsm8k_reward"

    def __init__(self, ground_truth: str) -> None:
        self.truth = float(str(ground_truth).replace(",", ""))
        self.solved = False

    # Async with no await, so that the calls of one turn change the state in their order.
    async def __call__(self, answer: float) -> ToolResult:
        """Says whether an answer is right. Every call but the first right one has a small cost.

        Args:
            answer: The final answer, as a number.
        """
        right = answer == self.truth
        reward = 0.0 if right and not self.solved else PENALTY
        self.solved |= right
        return ToolResult("Right." if right else "Wrong.", reward=reward)
