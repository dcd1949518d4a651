"""What the checks run on: a random model in a folder, and groups of samples that share prompts."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from agentsdk.config import DEFAULT_POLICY, Config, ModelGroup
from agentsdk.config.changes import changed
from agentsdk.config.loading import load_config
from agentsdk.errors import ConfigError
from agentsdk.records import Sample
from agentsdk.runtime.memory.shape import read_shape
from agentsdk.runtime.models.devices import Device, find_device
from agentsdk_trainers.backends.packing.pack import Pack
from agentsdk_trainers.backends.packing.trees import Packs, bare_sample, plan_packs
from agentsdk_trainers.backends.transformers.local import LocalBackend
from agentsdk_trainers.device_check.random_model import QWEN3_06B, SMALL, Size, save_random_model

GROUP = 8
"""Replies to each prompt."""


class Likelihood:
    """The loss in which every trained token has advantage 1."""

    needs_entropy = False

    def __call__(
        self, pack: Pack, logprobs: Tensor, entropy: Tensor | None
    ) -> tuple[Tensor, dict[str, float]]:
        return -logprobs.sum(), {}


@dataclass(frozen=True)
class Workload:
    config: Config
    device: Device
    size: Size
    samples: list[Sample]

    @classmethod
    def create(cls, folder: Path, settings: Sequence[str], size: Size | None = None) -> Self:
        """By default the model has Qwen3-0.6B's shape on an accelerator, and is small on a CPU."""
        others = [text for text in settings if not text.startswith(("trainer.", "engine."))]
        if others:
            raise ConfigError(
                f"--device uses a model of its own, so it takes only trainer.* and engine.* keys, "
                f"not {others[0]}."
            )
        keys = {"model": str(folder / "model"), "out": folder / "run", "context_length": 1024}
        config = load_config(keys | {"data": {"train": [{"prompt": "unused"}]}}, settings)
        device = find_device(config.trainer.device)
        device.tune_allocator()
        size = size or (QWEN3_06B if device.accelerator else SMALL)
        save_random_model(folder / "model", size, device)
        return cls(config, device, size, _random_groups(size))

    def with_keys(self, keys: Mapping[str, object]) -> Self:
        return replace(self, config=changed(self.config, keys))

    def with_size(self, size: Size) -> Self:
        """The same settings on another model, whose folder lies inside this one's run folder."""
        folder = self.config.out / "other"
        save_random_model(folder / "model", size, self.device)
        moved = self.with_keys({"model": str(folder / "model"), "out": folder / "run"})
        return replace(moved, size=size, samples=_random_groups(size))

    @property
    def model_group(self) -> ModelGroup:
        return self.config.bases()[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.device.dtype(self.config.trainer.dtype)

    @property
    def pack_tokens(self) -> int:
        """Room for one group."""
        return self.size.prompt_tokens + GROUP * self.size.reply_tokens

    def packs(self, groups: int | None = None) -> Packs:
        samples = self.samples if groups is None else self.samples[: groups * GROUP]
        return plan_packs(samples, {}, budget=self.pack_tokens)

    @contextmanager
    def backend(self) -> Iterator[LocalBackend]:
        gc.collect()  # the model of the check before
        backend = LocalBackend(self.config, self.model_group)
        try:
            yield backend
        finally:
            backend.close()

    def step(self, backend: LocalBackend, groups: int | None = None, lr: float = 1e-5) -> None:
        backend.update(DEFAULT_POLICY, self.packs(groups), Likelihood(), lr)

    def describe(self) -> str:
        size = self.size
        millions = read_shape(self.model_group).parameters / 1e6
        return (
            f"a random Qwen3 of {millions:,.1f}M parameters in {self.dtype}; {size.prompts} "
            f"prompts of {size.prompt_tokens} tokens, each with {GROUP} replies of "
            f"{size.reply_tokens}"
        )


def _random_groups(size: Size) -> list[Sample]:
    rng = np.random.default_rng(0)
    prompts = rng.integers(size.vocabulary, size=(size.prompts, size.prompt_tokens)).tolist()
    return [
        bare_sample(prompt, reply)
        for prompt in prompts
        for reply in rng.integers(size.vocabulary, size=(GROUP, size.reply_tokens)).tolist()
    ]
