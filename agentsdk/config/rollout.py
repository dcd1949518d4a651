"""The `rollout.*`, `sampling.*` and `eval.*` keys."""

from typing import Any

from pydantic import Field, field_validator

from agentsdk.config.section import Section


class Sampling(Section):
    temperature: float = Field(1.0, ge=0)
    """0 is greedy, and a greedy turn is not trained."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = Field(0, ge=-1)
    """Sample from this many of the likeliest tokens; 0 or -1 means all."""
    max_tokens: int = Field(512, ge=1)
    """Tokens a reply. Less is asked for where the context has less room."""
    stop: tuple[str, ...] = ()
    """Strings that end a reply. They stay in its tokens and in `raw`."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end a reply, beside the model's own end tokens."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else () if stop is None else stop
        if isinstance(stops, list | tuple) and "" in stops:
            raise ValueError("a stop string cannot be empty")
        return stops


class RolloutConfig(Section):
    prompts: int = Field(8, ge=1)
    """Rows a step."""
    n: int = Field(8, ge=1)
    """Rollouts a row: the size of a group."""
    timeout: float = Field(1800.0, gt=0)
    """Seconds a rollout."""
    grade_timeout: float = Field(60.0, gt=0)
    """Seconds for one call of the reward."""
    setup_timeout: float = Field(1800.0, gt=0)
    """Time limit in seconds for opening an agent's `lifespan`."""
    concurrency: int = Field(1024, ge=1)
    """Rollouts in flight."""
    retries: int = Field(6, ge=0)
    """Retries, with back-off, for a call to a server, API, reward or tool that is down."""
    failure_reward: float | None = None
    """Reward of a rollout whose agent crashed or timed out. By default it is left out."""
    max_failure_rate: float = Field(0.5, ge=0, le=1)
    """The run stops when more than this share of a step's rollouts fail and are left out."""
    max_outage_steps: int = Field(3, ge=0)
    """The run stops when a tool, reward or API fails every call for this many steps. 0 is never."""
    max_staleness: int = Field(0, ge=0)
    """Above 0, sampling goes on during training, and a token may be this many versions old."""
    refills: int = Field(0, ge=0)
    """Dynamic sampling: how many times a step may replace its groups that carry no signal."""
    workers: int = Field(0, ge=0)
    """Ray actors that run the agents, for agents that need CPU. With 0 they run in the driver."""


class EvalConfig(Section):
    every: int | None = Field(None, ge=1)
    """Steps between evaluations. There is always one before and one after training."""
    n: int = Field(1, ge=1)
    """Rollouts a row; pass@k is reported up to this k."""
    sampling: dict[str, Any] = {}
    """Keys of `sampling.*` that differ in an evaluation."""
    success: str | None = Field(None, min_length=1)
    """The reward component or `self.log` figure that decides a pass. By default, total reward."""
    success_threshold: float = 1.0
    """A rollout passes, for pass@k and `data.skip_solved`, if that value is at least this."""

    @field_validator("sampling")
    @classmethod
    def _sampling_keys(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        return Sampling(**overrides).model_dump(mode="json", exclude_unset=True)
