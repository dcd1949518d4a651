"""Opens a deployment: Ray, the memory plan, the models and their engines, in that order."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Protocol

from agentsdk.agent.agent import Agent
from agentsdk.common.threads import in_thread
from agentsdk.config import Config
from agentsdk.policies.template import Template, load_templates
from agentsdk.records import Rollout
from agentsdk.runner.runner import Runner
from agentsdk.runtime.cluster import open_placement
from agentsdk.runtime.deployment import Deployment, GroupDeployment, check_deployment
from agentsdk.runtime.engines.base import Engine, NoEngine
from agentsdk.runtime.memory import MemoryPlan, plan_memory
from agentsdk.runtime.models.weights import Weights
from agentsdk.runtime.start import borrowed_steps
from agentsdk.store import RunFolder

if TYPE_CHECKING:
    from torch import nn

    from agentsdk.runtime.cluster.placement import Placement


class WeightSource(Protocol):
    """Where the engines get their weights: a run's trainers, or a checkpoint."""

    def open(
        self, config: Config, deployment: Deployment, placement: "Placement | None"
    ) -> AbstractAsyncContextManager[object]:
        """Load the models, and hold them until the block ends."""

    @property
    def versions(self) -> Mapping[str, int]:
        """For each policy that it has weights of, how many steps have changed them."""

    def weights(self, policy: str) -> Weights: ...

    def shared_model(self, group: GroupDeployment) -> "nn.Module | None":
        """The model that the group's embedded engine is to use, if not a copy of its own."""


@dataclass
class Runtime:
    """An open deployment."""

    config: Config
    """With the choices of the memory plan filled in."""
    deployment: Deployment
    memory: MemoryPlan
    placement: "Placement | None"
    started: datetime
    templates: dict[str, Template]
    """By policy, as `engines` is. A policy behind an api is in neither."""
    engines: dict[str, Engine]
    _source: WeightSource
    _synced: dict[str, int] = field(default_factory=dict)
    _weights_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while the trainers change their weights, and while an engine reads them."""

    async def sync_weights(self) -> None:
        """Give the engines the weights that have changed since the last call."""
        async with self._weights_lock:
            for policy, version in self._source.versions.items():
                if self._synced.get(policy) != version:
                    weights = self._source.weights(policy)
                    await self.engines[policy].update_weights(policy, weights, version)
                    self._synced[policy] = version

    async def resend_weights(self, policy: str) -> None:
        """For an engine that has lost them. This waits for a step that is under way."""
        self._synced.pop(policy, None)
        await self.sync_weights()

    @asynccontextmanager
    async def engines_asleep(self) -> AsyncIterator[None]:
        """Lend the memory of colocated engines to the trainers, which train only in here."""
        async with self._weights_lock, AsyncExitStack() as stack:
            for group in self.deployment.groups.values():
                if group.sleeps:
                    await stack.enter_async_context(self.engines[group.name].asleep())
            yield

    def write_rollouts(self, folder: RunFolder, step: int, rollouts: Sequence[Rollout]) -> None:
        """Store a step, with a rollout worker's CPU if there is one. This blocks."""
        if self.placement and self.placement.storer:
            self.placement.storer.write_rollouts(folder, step, rollouts)
        else:
            folder.write_rollouts(step, rollouts)

    def open_runner(self, agent: type[Agent] | None = None) -> Runner:
        """Runs agents on these engines, in this process or in rollout workers."""
        if self.placement and self.deployment.rollout_workers:
            return self.placement.runner(self.engines, agent=agent, started=self.started)
        return Runner(
            self.config,
            self.engines,
            agent=agent,
            started=self.started,
            templates=self.templates,
        )


@asynccontextmanager
async def open_runtime(
    config: Config, deployment: Deployment, source: WeightSource, started: datetime
) -> AsyncIterator[Runtime]:
    """Every command that runs a model comes through here.

    Where nothing is trained, the engines start with the weights of `source`. A trainer calls
    `sync_weights` itself, once it has loaded its checkpoint.
    """
    async with AsyncExitStack() as stack:
        if not deployment.trains:  # a training run keeps its copies, and has made them already
            config = await in_thread(stack.enter_context, borrowed_steps(config))
        templates = load_templates(config, started)  # now, to report a bad one at once
        placement = stack.enter_context(open_placement(config, deployment))
        if placement:
            deployment = placement.deployment
        check_deployment(config, deployment)
        memory = await in_thread(_plan_memory, config, deployment, placement)
        stack.enter_context(memory.advising())
        config, deployment = memory.config, memory.deployment
        if placement:
            placement.configure(config)

        await stack.enter_async_context(source.open(config, deployment, placement))
        engines: dict[str, Engine] = {}
        for group in deployment.groups.values():
            served = replace(group, policies=group.policies.frozen(but=source.versions))
            engine = open_engine(config, served, source.shared_model(group), placement)
            engines |= dict.fromkeys(group.policies, await stack.enter_async_context(engine))

        runtime = Runtime(
            config,
            deployment,
            memory,
            placement,
            started,
            templates,
            engines,
            source,
        )
        for policy in source.versions:
            engines[policy].on_lost_weights(runtime.resend_weights)
        if not deployment.trains:
            await runtime.sync_weights()
        yield runtime


def open_engine(
    config: Config,
    group: GroupDeployment,
    shared_model: "nn.Module | None" = None,
    placement: "Placement | None" = None,
) -> Engine:
    """The engine of one group, not yet entered. Only the embedded one imports torch."""
    if group.engine is None:
        return NoEngine()
    if group.engine == "embedded":
        from agentsdk.runtime.engines.embedded import EmbeddedEngine

        beside_training = group.samples_during_training
        return EmbeddedEngine(config, group.policies, shared_model, beside_training=beside_training)
    from agentsdk.runtime.engines.vllm import VllmEngine

    launcher = placement.vllm_launcher(group) if placement else None
    return VllmEngine(config, group, launcher=launcher)


def _plan_memory(
    config: Config, deployment: Deployment, placement: "Placement | None"
) -> MemoryPlan:
    if deployment.backend == "local":
        deployment.device.tune_allocator()  # before the plan's first call to the device
    available = placement.rank_memory() if placement else None
    memory = plan_memory(config, deployment.task, deployment.machine, available)
    if deployment.trains:
        memory = memory.resumed(config.out)
    memory.check()
    return memory
