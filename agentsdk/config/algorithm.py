"""The `algorithm.*` and `optim.*` keys."""

from typing import Literal

from pydantic import Field

from agentsdk.config.section import Section


class AlgorithmConfig(Section):
    name: str = "grpo"
    """The advantage estimator: `grpo`, `gdpo`, `dr_grpo`, `rloo`, or your own."""
    reward_weights: dict[str, float] = {}
    """A weight for each reward component. Once any is set, the others are only logged."""
    whiten: Literal["rollout", "token"] = "rollout"
    """What counts once when GDPO whitens the batch."""
    loss: str = "ppo"
    """The policy loss: `ppo`, `gspo`, or your own."""


class OptimConfig(Section):
    lr: float = Field(1e-6, ge=0)
    """AdamW's learning rate."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises linearly."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is scaled down to this norm."""
