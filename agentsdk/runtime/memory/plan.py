"""A run's memory plan: what it chose, whether it fits, and what to change if it does not."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from agentsdk.common.log import logger, warn_once
from agentsdk.config import Config
from agentsdk.config.changes import changed
from agentsdk.errors import ConfigError, RunError, first_error
from agentsdk.runtime.deployment import Deployment, Machine, Task, plan_deployment
from agentsdk.runtime.memory.advice import as_text, helpful_changes
from agentsdk.runtime.memory.choices import USABLE, Choices, choose, longest_sample
from agentsdk.runtime.memory.estimate import BACKWARD, Phases, PlanInputs, engines, estimate, peak
from agentsdk.runtime.memory.shape import read_shape
from agentsdk.runtime.memory.tower import read_tower
from agentsdk.runtime.models.devices import GIB, Memory, is_out_of_memory
from agentsdk.store.files import read_versioned, write_versioned

PLAN_FILE = "memory.json"
_PARTS = (
    "weights",
    "gradients",
    "optimizer",
    "reference",
    "pack",
    "images",
    "engine weights",
    "engine cache",
    "runtime",
)


def plan_memory(
    config: Config, task: Task, machine: Machine, memory: Memory | None = None
) -> "MemoryPlan":
    """Plan for `trainer.memory_gb`, or else for `memory`, or else for what is free here."""
    deployment = plan_deployment(config, task, machine)
    if config.trainer.memory_gb:
        size = int(config.trainer.memory_gb * GIB)
        memory = Memory(total=size, free=size)
    loaded = [group.policies for group in (*deployment.with_backend, *deployment.with_own_engine)]
    shapes = {policies.model: read_shape(policies) for policies in loaded}
    towers = {policies.name: read_tower(policies) for policies in loaded}
    seeing = {name: tower for name, tower in towers.items() if tower}
    inputs = PlanInputs(task, machine, memory or machine.device.memory(), shapes, seeing)
    return MemoryPlan(config, inputs, choose(config, inputs))


@dataclass(frozen=True)
class MemoryPlan:
    given: Config
    inputs: PlanInputs
    choices: Choices

    @property
    def config(self) -> Config:
        """The given one, with the choices filled in."""
        return changed(self.given, self.choices)

    @property
    def deployment(self) -> Deployment:
        return self.inputs.deployment(self.config)

    @property
    def phases(self) -> Phases:
        return estimate(self.config, self.inputs, longest_sample(self.given))

    def check(self) -> None:
        """Refuse what cannot fit, and warn where only shorter samples than allowed would."""
        for engine in engines(self.given, self.inputs):
            if not engine.can_split_heads:
                raise ConfigError(
                    f"engine.tensor_parallel must divide the {engine.attention_heads} attention "
                    f"heads of {engine.model_group.model}. Use more engine.servers instead."
                )
        if problem := self._problem():
            changes = helpful_changes(self.given, self.inputs, self._fits_with_room)
            raise ConfigError(
                f"{problem}\n{self.table()}\n{_listed('Any one of these makes it fit:', changes)}"
                "If the estimate is too high for your run, raise trainer.memory_gb."
            )
        longest = longest_sample(self.given)
        fitting = bisect.bisect(range(1, longest + 1), False, key=self._exceeds)
        if fitting < longest:
            warn_once(
                f"Samples of more than about {fitting} tokens will not fit in memory, and this run "
                f"may have {longest}. `agentsdk doctor CONFIG` shows the plan."
            )
        logger.debug("Memory plan: %s", self.describe())

    def resumed(self, folder: Path) -> "MemoryPlan":
        """The plan that the run in this folder has kept, if that still applies and fits."""
        if not (folder / PLAN_FILE).exists():
            return self
        stored = read_versioned(folder / PLAN_FILE, "given", "choices")
        if stored["given"] != self._basis():
            return self
        kept = MemoryPlan(self.given, self.inputs, stored["choices"])
        if not kept._problem():
            return kept
        logger.warning("The run's memory plan no longer fits, so it now uses %s.", self._chosen())
        return self

    def keep(self, folder: Path) -> None:
        write_versioned(folder / PLAN_FILE, {"given": self._basis(), "choices": self.choices})

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Add what to change to an out-of-memory error, from whichever process it comes."""
        try:
            yield
        except Exception as error:
            cause = first_error(error)
            if not is_out_of_memory(cause):
                raise
            raise RunError(f"{cause}\n\n{self._advice_after_error()}") from error

    def describe(self) -> str:
        return f"{self._on_device()}. Chosen: {self._chosen()}\n{self.table()}"

    def table(self) -> str:
        phases = self.phases
        rows = {part: [parts.get(part, 0) for parts in phases.values()] for part in _PARTS}
        rows["total"] = [sum(parts.values()) for parts in phases.values()]
        width = max(map(len, phases), default=0) + 2
        lines = [f"  {'GiB':14}" + "".join(f"{phase:>{width}}" for phase in phases)]
        for part, sizes in rows.items():
            if any(sizes):
                lines.append(f"  {part:14}" + "".join(f"{n / GIB:{width}.1f}" for n in sizes))
        return "\n".join(lines)

    def _problem(self, usable: float = 1.0) -> str | None:
        """Why the run cannot start in this share of the free memory, if it cannot."""
        config = self.config
        reply = self._reply_tokens
        for engine in engines(config, self.inputs):
            cache = engine.given_cache
            if engine.is_vllm and cache is not None and cache < engine.cache_for(reply):
                return f"vLLM's share of the memory is too small for {engine.model_group.model}."
        needed = peak(estimate(config, self.inputs, reply))
        if needed > usable * self.inputs.memory.free:
            return f"The run needs at least {needed / GIB:.1f} GiB, and {self._on_device()}."
        return None

    @property
    def _reply_tokens(self) -> int:
        """The length that samples can be counted on to reach."""
        return min(self.given.sampling.max_tokens, longest_sample(self.given))

    def _exceeds(self, tokens: int) -> bool:
        return peak(estimate(self.config, self.inputs, tokens)) > self.inputs.memory.free

    def _fits_with_room(self, config: Config) -> bool:
        plan = MemoryPlan(config, self.inputs, choose(config, self.inputs))
        # The engines' sizes are rounded up, so a plan may fill a little more than USABLE.
        return not plan._problem(usable=USABLE + 0.02)

    def _advice_after_error(self) -> str:
        def training(config: Config) -> float:
            phases = estimate(config, self.inputs, longest_sample(config))
            return sum(phases.get(BACKWARD, {}).values())

        config = self.config
        changes = helpful_changes(
            config, self.inputs, lambda c: training(c) < 0.9 * training(config)
        )
        less = round(0.8 * min(peak(self.phases) / USABLE, self.inputs.memory.free) / GIB, 1)
        return (
            f"The run needed more memory than its plan estimated: {self.describe()}\n"
            f"{_listed('Each of these saves memory in training:', changes)}"
            "If it happened during sampling, lower engine.memory_share for vLLM, or else "
            "engine.cache_gb. A shorter context_length helps too, and "
            f"trainer.memory_gb={less} makes the plan use less memory."
        )

    def _on_device(self) -> str:
        device = self.inputs.device
        free = self.inputs.memory.free / GIB
        if device.accelerator:
            return f"each {device.ray_resource} has {free:.1f} GiB free"
        return f"the host has {free:.1f} GiB"

    def _chosen(self) -> str:
        return " ".join(f"{k}={as_text(v)}" for k, v in self.choices.items()) or "nothing"

    def _basis(self) -> dict[str, JsonValue]:
        """What the user has set that the choices depend on."""
        config = self.given
        return {
            "device": self.inputs.device.type,
            "trainer": config.trainer.model_dump(mode="json", exclude_unset=True, exclude={"env"}),
            "engines": {
                e.model_group.name: [e.size_key, e.given_cache]
                for e in engines(config, self.inputs)
            },
            "longest_sample": longest_sample(config),
        }


def _listed(heading: str, changes: list[str]) -> str:
    if not changes:
        return ""
    return f"{heading}\n" + "".join(f"  {change}\n" for change in changes)
