"""The `algorithm.*` and `optim.*` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from agentsdk.config.section import Section

Aggregation = Literal[
    "rollout-mean",
    "token-mean",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
]
OVERLONG_COMPONENT = "overlong"
SUPERVISED_LOSS = "agentsdk sft"
"""The `algorithm.loss` of a supervised run. Plain `sft` may be the name of a user's loss."""
Decay = Annotated[float, Field(ge=0, lt=1)]


class AlgorithmConfig(Section):
    name: str = "grpo"
    """Advantage estimator: `grpo`, `gdpo`, `dr_grpo`, `rloo`, `turn`, `gigpo`, `none` or yours."""
    gamma: float = Field(1.0, ge=0, le=1)
    """Discount factor per turn, for the `turn` and `gigpo` estimators."""
    reward_weights: dict[str, float] = {}
    """A weight for each reward component. Once any is set, the others are only logged."""
    overlong_buffer: int = Field(0, ge=0)
    """DAPO's overlong penalty starts this many tokens before `sampling.max_tokens`. 0 is off."""
    overlong_penalty: float = Field(1.0, ge=0)
    """The overlong penalty of a reply that reaches `sampling.max_tokens`."""
    whiten: Literal["rollout", "token"] = "rollout"
    """What counts once when GDPO whitens the batch."""
    pool_roles: bool = False
    """Compare a chat with all its group's chats of the same policy, whatever their role."""
    loss: str = "ppo"
    """The policy loss: `ppo`, `gspo`, `cispo`, `sapo`, `dppo`, or your own."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: float = Field(0.2, ge=0)
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: float = Field(3.0, gt=1)
    """PPO: the most that the ratio counts for where the advantage is negative."""
    sapo_tau_positive: float = Field(1.0, gt=0)
    """SAPO: temperature of the gate where the advantage is positive."""
    sapo_tau_negative: float = Field(1.05, gt=0)
    """SAPO: temperature of the gate where the advantage is negative."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of the KL divergence from the model as first loaded."""
    kl_kind: Literal["k1", "k2", "k3"] = "k3"
    """How that divergence is estimated."""
    entropy_coef: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    aggregation: Aggregation = "rollout-mean"
    """How token losses are averaged. By default each rollout weighs the same."""
    prompts_per_update: int | None = Field(None, ge=1)
    """Groups an optimizer step. By default all of a step's."""
    epochs: int = Field(1, ge=1)
    """Passes over a step's groups."""
    importance: Literal["token", "sequence", "none"] = "token"
    """Weigh each token's loss by the trainer's probability over the engine's, or each sample's."""
    importance_cap: float = Field(2.0, ge=1)
    """Importance weights are truncated at this."""
    importance_mask: tuple[float, float] | None = None
    """IcePop: bounds such as `[0.5, 5]`. Weights outside them become 0, and none is truncated."""
    max_unknown_logprobs: float = Field(0.25, ge=0, le=1)
    """The run stops when more than this share of a step's engine logprobs are lost."""
    teacher: str | None = None
    """On-policy distillation: the name of a frozen policy that has the same tokenizer."""
    teacher_coef: float = Field(1.0, ge=0)
    """Weight of log teacher − log sampler, which is added to each token's advantage."""
    options: dict[str, Any] = {}
    """Settings for your own estimator or loss, which reads them as `config.options`."""

    @model_validator(mode="after")
    def _mask_fits(self) -> Self:
        if self.importance_mask and self.importance == "none":
            raise ValueError('importance_mask needs importance = "token" or "sequence"')
        if self.importance_mask and not self.importance_mask[0] < 1 < self.importance_mask[1]:
            raise ValueError("importance_mask is a bound below 1 and one above, such as [0.5, 5]")
        return self


class OptimConfig(Section):
    lr: float = Field(1e-6, ge=0)
    """AdamW's learning rate."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises linearly."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """How the learning rate decays after the warm-up."""
    decay_steps: int | None = Field(None, ge=1)
    """The step after which the decay ends, counting the warm-up. By default, `steps`."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The learning rate at the end of the decay, as a fraction of the peak."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is scaled down to this norm."""
