"""Fills in the keys that decide memory, where the user has left them unset."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from agentsdk.config import DEFAULT_POLICY, Config
from agentsdk.memory.estimate import SAMPLING, Engine, Setting, engines, estimate, peak
from agentsdk.memory.trainer import Split
from agentsdk.models.devices import GIB

Choices = dict[str, int | float | bool]
"""Values by dotted key."""

USABLE = 0.9
"""The share of the free memory that a plan fills. The rest is for error and fragmentation."""
SMALLEST_PACK = 512
_LARGEST_PACK = 32_768
_WANTED_CACHE = 0.2
"""The trainer saves memory until the engines' caches get this share of it."""
_PROMPT_TOKENS = 1024
"""Assumed where no `context_length` is set."""


def choose(config: Config, setting: Setting) -> Choices:
    """The fastest settings that fit, or else the smallest."""
    longest, free = longest_sample(config), setting.memory.free
    candidates = list(_trainer_candidates(config, setting))
    wanted = _WANTED_CACHE * free * setting.device.accelerator
    fitting = (
        choices
        for cached, choices in itertools.product((wanted, 0), candidates)
        if peak(estimate(changed(config, choices), setting, longest, cached)) <= USABLE * free
    )
    choices = next(fitting, candidates[-1])
    return choices | _engine_sizes(changed(config, choices), setting)


def longest_sample(config: Config) -> int:
    """In tokens, as far as the config tells."""
    unlimited = config.sampling.max_tokens + _PROMPT_TOKENS
    return max((base.context_length or unlimited for base in config.bases()), default=unlimited)


def engine_key(policy: str, key: str) -> str:
    return f"engine.{key}" if policy == DEFAULT_POLICY else f"policies.{policy}.engine.{key}"


def changed(config: Config, values: Mapping[str, object]) -> Config:
    """A copy with these keys set. A policy that has inherited its engine keeps the rest of it."""
    for key, value in values.items():
        path = key.split(".")
        if path[0] == "policies":
            config = _set(config, path[:3], config.all_policies()[path[1]].engine)
        config = _set(config, path, value)
    return config


def _set(node: Any, path: list[str], value: object) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(node, BaseModel):
        return node.model_copy(update={name: _set(getattr(node, name), rest, value)})
    return {**node, name: _set(node[name], rest, value)}


def _trainer_candidates(config: Config, setting: Setting) -> Iterator[Choices]:
    """Fastest first: recomputation costs less than offloading, and that less than small packs."""
    trainer, accelerated = config.trainer, setting.device.accelerator
    can_recompute = all(shape.can_recompute for shape in setting.shapes.values())
    options: dict[str, list[int] | list[bool]] = {
        "pack_tokens": list(halvings(_wanted_pack(config) if accelerated else trainer.pack_tokens)),
        "offload_optimizer": [False, True] if accelerated and not trainer.offload else [False],
        "activation_checkpointing": [False, True] if can_recompute else [False],
    }
    unset = [key for key in options if setting.trains and key not in trainer.model_fields_set]
    for values in itertools.product(*(options[key] for key in unset)):
        yield {f"trainer.{key}": value for key, value in zip(unset, values, strict=True)}


def halvings(tokens: int) -> Iterator[int]:
    yield tokens
    while (tokens := tokens // 2) >= SMALLEST_PACK:
        yield tokens


def _wanted_pack(config: Config) -> int:
    """Twice a sample leaves room to share its prefix, but every rank should get a pack."""
    replies = config.rollout.prompts * config.rollout.n * config.sampling.max_tokens
    per_rank = replies // Split.of(config.trainer).data
    wanted = min(2 * longest_sample(config), per_rank, _LARGEST_PACK)
    return max(config.trainer.pack_tokens, wanted // 1024 * 1024)


def _engine_sizes(config: Config, setting: Setting) -> Choices:
    """The engines that have no size share what the trainers leave."""
    unsized = [e for e in engines(config, setting) if e.size_key and e.given_cache is None]
    if not unsized:
        return {}
    longest = longest_sample(config)
    phases = estimate(config, setting, longest)
    used = peak(phases) if config.rollout.max_staleness else sum(phases[SAMPLING].values())
    spare = max(USABLE * setting.memory.free - used, 0) / len(unsized)
    return {
        engine_key(policy, str(engine.size_key)): _size(engine, longest, spare)
        for engine in unsized
        for policy in engine.base
    }


def _size(engine: Engine, longest: int, spare: float) -> float:
    config, setting, least = engine.config, engine.setting, engine.cache_for(longest)
    if engine.is_vllm:
        share = (engine.weights + engine.work + least + spare) / setting.memory.total
        return math.ceil(share * 100) / 100
    # The embedded cache is copied as it grows, and a host has other programs to run.
    room = spare / (2 if setting.device.accelerator else 4)
    step = config.rollout.prompts * config.rollout.n if setting.trains else math.inf
    useful = max(min(step, config.rollout.concurrency) * least, engine.base.engine.cache_gb * GIB)
    return math.ceil(min(useful, least + room) / GIB * 100 or 1) / 100
