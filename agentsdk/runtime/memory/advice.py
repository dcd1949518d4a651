"""Finds the keys to change by planning again with each of them changed."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from agentsdk.config import Config, LoraConfig
from agentsdk.config.changes import changed
from agentsdk.config.section import AUTO
from agentsdk.runtime.memory.choices import halvings
from agentsdk.runtime.memory.estimate import PlanInputs, engines
from agentsdk.runtime.memory.trainer import Split

Change = Mapping[str, object]

_DOUBLINGS = (2, 4, 8, 16, 32, 64, 128, 256)
_LORA = LoraConfig()


def helpful_changes(
    config: Config, inputs: PlanInputs, helps: Callable[[Config], bool]
) -> list[str]:
    """The mildest value of each key that helps. If none does alone, the first pair that does."""

    def mildest(changes: Sequence[Change]) -> Change | None:
        return next((change for change in changes if works(changed(config, change))), None)

    def works(other: Config) -> bool:
        return all(engine.can_split_heads for engine in engines(other, inputs)) and helps(other)

    remedies = [list(remedy) for remedy in _remedies(config, inputs)]
    if found := list(filter(None, map(mildest, remedies))):
        return [_written(change) for change in found]
    for first, second in itertools.combinations(filter(None, remedies), 2):
        if pair := mildest([{**a, **b} for a, b in itertools.product(first, second)]):
            return [_written(pair)]
    return []


def _remedies(config: Config, inputs: PlanInputs) -> Iterator[Sequence[Change]]:
    """Each is a series of ever stronger changes."""
    deployment = inputs.deployment(config)
    if deployment.trains:
        yield from _trainer_remedies(config, inputs)
    if any(engine.is_vllm for engine in engines(config, inputs)):
        wider = [n for n in _DOUBLINGS[:3] if n > config.engine.tensor_parallel]
        yield [{"engine.tensor_parallel": n} for n in wider]
        if deployment.trains:
            yield [{"engine.share_devices": False}]
        contexts = halvings(config.context_length or 0)  # vLLM's cache must hold a whole one
        yield [{"context_length": n} for n in contexts if n > config.sampling.max_tokens][1:]
    share = config.engine.memory_share
    if share != AUTO:
        shares = sorted((n / 10 for n in range(1, 10)), key=lambda other: abs(other - share))
        yield [{"engine.memory_share": other} for other in shares]
    if config.engine.cache_gb != AUTO:
        yield [{"engine.cache_gb": config.engine.cache_gb / n} for n in _DOUBLINGS]
    yield [{"sampling.max_tokens": n} for n in halvings(config.sampling.max_tokens)][1:]


def _trainer_remedies(config: Config, inputs: PlanInputs) -> Iterator[Sequence[Change]]:
    trainer = config.trainer
    backend = inputs.deployment(config).backend
    yield [{"trainer.activation_checkpointing": True}]
    yield [{"trainer.pack_tokens": tokens} for tokens in halvings(trainer.tokens_per_pack)]
    yield [{"trainer.offload_optimizer": True}]
    sharded: dict[str, object] = {"trainer.backend": "fsdp"} if backend == "local" else {}
    yield [sharded | {"trainer.workers": trainer.workers * n} for n in _DOUBLINGS]
    if trainer.shard_size:
        yield [{"trainer.shard_size": trainer.workers}]
    model_ranks = trainer.workers // Split.of(trainer).data
    head_ranks = trainer.tensor_parallel * trainer.context_parallel
    yield [
        sharded
        | {"trainer.context_parallel": trainer.context_parallel * n}
        | {"trainer.workers": math.lcm(trainer.workers, model_ranks * n)}
        for n in _DOUBLINGS
        if not any(shape.splittable_heads % (head_ranks * n) for shape in inputs.shapes.values())
    ]
    if backend == "megatron":
        for key in ("tensor_parallel", "pipeline_parallel"):
            ranks = getattr(trainer, key)
            yield [
                {
                    f"trainer.{key}": ranks * n,
                    "trainer.workers": max(trainer.workers, model_ranks * n),
                }
                for n in _DOUBLINGS[:3]
            ]
        stage = trainer.workers // trainer.pipeline_parallel
        if any(shape.experts for shape in inputs.shapes.values()):
            yield [{"trainer.expert_parallel": n} for n in _DOUBLINGS if stage % n == 0]
    else:
        yield [sharded | {"trainer.offload": True}]
        if config.lora is None:
            yield [{"lora": _LORA}]
    yield [{"trainer.dtype": "bfloat16"}]
    yield [{"algorithm.kl_coef": 0}]
    yield [{"rollout.max_staleness": 0}]


def _written(change: Change) -> str:
    """The change as one would type it on the command line."""
    return " ".join(
        f"lora.rank={_LORA.rank}" if key == "lora" else f"{key}={as_text(value)}"
        for key, value in change.items()
    )


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
