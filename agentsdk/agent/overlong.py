"""DAPO's soft penalty for replies that come near their limit of tokens."""

from collections.abc import Sequence

from agentsdk.config import Config
from agentsdk.config.algorithm import OVERLONG_COMPONENT
from agentsdk.records import Sample


def add_overlong_penalty(parts: Sequence[Sample], config: Config) -> None:
    """Give the samples of one chat the penalty of its longest reply. It scores no chat alone."""
    buffer = config.algorithm.overlong_buffer
    if not buffer:
        return
    longest = max((turn.end - turn.start for part in parts for turn in part.turns), default=0)
    share = min(max((longest - (config.sampling.max_tokens - buffer)) / buffer, 0.0), 1.0)
    for part in parts:
        if part.train and part.rewards:
            own = part.rewards.get(OVERLONG_COMPONENT, 0.0)
            part.rewards[OVERLONG_COMPONENT] = own - share * config.algorithm.overlong_penalty
