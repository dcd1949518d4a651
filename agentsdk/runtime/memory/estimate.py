"""What the busiest device holds in each phase of a step.

PlanInputs    is what a plan cannot change
EngineMemory  counts the bytes of one engine
by_device     says which engines share a device
estimate      adds up the trainers, the engines and the processes' own memory
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from agentsdk.config import Config, ModelGroup
from agentsdk.config.section import AUTO
from agentsdk.runtime.deployment import Deployment, GroupDeployment, Machine, Task, plan_deployment
from agentsdk.runtime.engines.vllm.launch import memory_share
from agentsdk.runtime.memory.shape import Shape
from agentsdk.runtime.memory.tower import TowerShape
from agentsdk.runtime.memory.trainer import RankMemory, Split
from agentsdk.runtime.models.devices import GIB, Device, Memory

BACKWARD, STEP, SAMPLING = "backward pass", "optimizer step", "sampling"
_STEP_PHASES = (BACKWARD, STEP, SAMPLING)
Phases = dict[str, dict[str, float]]
"""Bytes by phase and by part."""

# Allowances for what is no tensor of ours. Only the host's has been measured.
_HOST_PROCESS = 0.5 * GIB
_DEVICE_PROCESS = 1.5 * GIB
"""A context, kernels and the buffers of collectives. A sleeping server keeps these too."""
_ENGINE_WORK = 2 * GIB
"""Activations, logits and captured graphs on an accelerator."""
_PACKED_WEIGHTS = 2 * GIB
"""The most that `cpu_matmul` keeps of weights in oneDNN's layout."""


@dataclass(frozen=True)
class PlanInputs:
    """All that a plan takes as given. It tries out several configs under these."""

    task: Task
    machine: Machine
    memory: Memory
    shapes: Mapping[str, Shape]
    """By model."""
    towers: Mapping[str, TowerShape] = field(default_factory=dict)
    """By model group, for those that are shown images."""

    @property
    def device(self) -> Device:
        return self.machine.device

    def deployment(self, config: Config) -> Deployment:
        return plan_deployment(config, self.task, self.machine)


@dataclass(frozen=True)
class EngineMemory:
    """The engine of one model group, on one of its devices."""

    config: Config
    group: GroupDeployment
    inputs: PlanInputs

    @property
    def model_group(self) -> ModelGroup:
        return self.group.policies

    @property
    def is_vllm(self) -> bool:
        return self.group.engine == "vllm"

    @property
    def beside_trainer(self) -> bool:
        """Whether it takes the trainer's memory. On a host, every process does."""
        return self.group.colocated or not self._accelerated

    @property
    def size_key(self) -> str | None:
        """The key of `engine` that the plan may set. Elsewhere vLLM's own default holds."""
        if not self.is_vllm:
            return "cache_gb"
        return "memory_share" if self.group.colocated and self._accelerated else None

    @property
    def weights(self) -> float:
        # As 4 bits, the least in use: vLLM takes what more it needs from its cache.
        width = 0.5 if self.is_vllm and self._shape.quantised else self._width
        whole = width * self._shape.parameters / self._devices
        tower = self.inputs.towers.get(self.group.name)
        if tower and self.is_vllm:
            whole += self._width * tower.parameters / self._devices
        if not self.group.shares_weights:
            return whole
        # It then holds only the copies that it has packed.
        return 0 if self._accelerated else min(whole, _PACKED_WEIGHTS)

    @property
    def work(self) -> float:
        return _ENGINE_WORK if self._accelerated else 0

    def cache_for(self, tokens: float) -> float:
        shape = self._shape
        # With more devices than key-value heads, vLLM gives each a copy of one head.
        keys = max(shape.keys / self._devices, min(shape.keys, shape.head_size))
        return tokens * 2 * shape.layers * keys * self._width

    @property
    def attention_heads(self) -> int:
        return self._shape.queries // self._shape.head_size

    @property
    def can_split_heads(self) -> bool:
        return self.attention_heads % self._devices == 0

    @property
    def given_cache(self) -> float | None:
        """What the config leaves for the cache, or None where it is still to be chosen."""
        engine = self.model_group.engine
        if not self.is_vllm:
            return None if engine.cache_gb == AUTO else engine.cache_bytes
        share = memory_share(engine) if self._accelerated else None
        if share is None:
            return None
        return share * self.inputs.memory.total - self.weights - self.work

    @property
    def _devices(self) -> int:
        return self.model_group.engine.tensor_parallel if self.is_vllm else 1

    @property
    def _shape(self) -> Shape:
        return self.inputs.shapes[self.model_group.model]

    @property
    def _width(self) -> int:
        return self.inputs.device.dtype(self.config.trainer.dtype).itemsize

    @property
    def _accelerated(self) -> bool:
        return self.inputs.device.accelerator


def engines(config: Config, inputs: PlanInputs) -> list[EngineMemory]:
    groups = inputs.deployment(config).with_own_engine
    return [EngineMemory(config, group, inputs) for group in groups]


def by_device(config: Config, inputs: PlanInputs) -> list[list[EngineMemory]]:
    """Each set of engines that shares one of the trainer's devices. On a host, all engines do.

    Servers with devices of their own are in every set, and get columns of their own in the plan.
    """
    everywhere = engines(config, inputs)
    if not inputs.device.accelerator:
        return [everywhere]
    return [
        [engine for engine in everywhere if engine.group.name in names or not engine.beside_trainer]
        for names in inputs.deployment(config).colocated_by_device
    ]


def estimate(config: Config, inputs: PlanInputs, longest: int, cached: float = 0) -> Phases:
    """For samples of up to `longest` tokens, and unsized caches of `cached` bytes on a device.

    Each unsized cache holds at least one such sample.
    """
    of_devices = [
        estimate_device(config, inputs, local, longest, cached)
        for local in by_device(config, inputs)
    ]
    # Where the trainer has the peak on every device, the one that holds most else is shown.
    return max(of_devices, key=lambda phases: sorted(_totals(phases), reverse=True))


def estimate_device(
    config: Config, inputs: PlanInputs, local: list[EngineMemory], longest: int, cached: float = 0
) -> Phases:
    """The same for the device that has the `local` engines."""
    phases: Phases = defaultdict(lambda: defaultdict(float))
    if inputs.deployment(config).trains:
        _add_trainers(phases, config, inputs, max(longest, config.trainer.tokens_per_pack))
    for engine in local:
        least = max(engine.cache_for(longest), cached / len(local))
        _add_engine(phases, engine, least if engine.given_cache is None else engine.given_cache)
    _add_towers(phases, config, inputs, longest)
    for phase, parts in phases.items():
        parts["runtime"] += _runtime(inputs.deployment(config), local, phase)
    return phases


def peak(phases: Phases) -> float:
    return max(_totals(phases), default=0)


def _totals(phases: Phases) -> list[float]:
    return [sum(parts.values()) for parts in phases.values()]


def _add_trainers(phases: Phases, config: Config, inputs: PlanInputs, tokens: int) -> None:
    """Model groups train in turn, so what one needs only during its own turn is not added up."""
    trainer, device = config.trainer, inputs.device
    deployment = inputs.deployment(config)
    ranks = [
        RankMemory(config, group, inputs.shapes[group.policies.model], device, Split.of(trainer))
        for group in deployment.with_backend
    ]
    training = [rank for rank in ranks if rank.model_group.trained]  # a teacher only scores
    moments = [rank.optimizer for rank in ranks]
    offloaded = trainer.offloads_optimizer and device.accelerator
    # Ranks share the host's memory.
    copies = 1 if device.accelerator else len(deployment.trainer_devices)

    def add(part: str, size: float, during: tuple[str, ...]) -> None:
        for phase in _STEP_PHASES:
            phases[phase][part] = copies * size if phase in during else 0

    add("weights", sum(rank.weights for rank in ranks), during=_STEP_PHASES)
    add("gradients", max(rank.gradients for rank in training), during=(BACKWARD, STEP))
    if offloaded:
        add("optimizer", max(moments), during=(STEP,))
    else:
        add("optimizer", sum(moments), during=_STEP_PHASES)
    add("reference", sum(rank.reference for rank in ranks), during=_STEP_PHASES)
    add("pack", max(rank.pack(tokens) for rank in training), during=(BACKWARD,))


def _add_engine(phases: Phases, engine: EngineMemory, cache: float) -> None:
    awake = {
        "engine weights": engine.weights,
        "engine cache": max(cache, 0),
        "runtime": engine.work,
    }
    if not engine.beside_trainer:
        phases[f"vLLM of {engine.model_group.name}"].update(awake)
        return
    keeps_weights = not engine.group.shares_weights and not (engine.is_vllm and engine.size_key)
    asleep = {"engine weights": engine.weights if keeps_weights else 0}
    trains = engine.inputs.deployment(engine.config).trains
    for phase in _STEP_PHASES if trains else (SAMPLING,):
        samples = phase == SAMPLING or engine.group.samples_during_training
        for part, size in (awake if samples else asleep).items():
            phases[phase][part] += size


def _add_towers(phases: Phases, config: Config, inputs: PlanInputs, longest: int) -> None:
    """Each process that runs a model which sees has its tower. vLLM counts its own as weights."""
    deployment, device = inputs.deployment(config), inputs.device
    for name, tower in inputs.towers.items():
        width = device.dtype(config.trainer.dtype).itemsize  # imports torch, so only for a tower
        group = deployment.groups[name]
        processes = int(group.engine == "embedded" or group.backend == "local")
        if group.backend and deployment.ranks_on_ray:
            processes += 1 if device.accelerator else len(deployment.trainer_devices)
        size = width * (tower.parameters + tower.work(longest))
        if not device.accelerator:  # features are kept on the host
            size += device.feature_cache_bytes
        for phase in _STEP_PHASES:
            if phase in phases:
                phases[phase]["images"] += processes * size


def _runtime(deployment: Deployment, local: list[EngineMemory], phase: str) -> float:
    """The allowance for the processes that use the device in this phase."""
    if phase not in _STEP_PHASES:  # a server on devices of its own
        return _DEVICE_PROCESS
    colocated = [engine for engine in local if engine.beside_trainer]
    servers = sum(engine.is_vllm for engine in colocated)
    ranks = len(deployment.with_backend) if deployment.ranks_on_ray else 0
    if not deployment.device.accelerator:
        return _HOST_PROCESS * (1 + ranks * len(deployment.trainer_devices) + servers)
    driver_uses_device = deployment.backend == "local" or servers < len(colocated)
    drivers = 1 if driver_uses_device else 0
    return _DEVICE_PROCESS * (drivers + ranks + servers)
