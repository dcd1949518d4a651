"""The bytes that the busiest trainer rank holds for one model group."""

from dataclasses import dataclass
from typing import Self

from agentsdk.config import Config, ModelGroup
from agentsdk.config.trainer import TrainerConfig
from agentsdk.runtime.deployment import GroupDeployment
from agentsdk.runtime.memory.shape import Shape
from agentsdk.runtime.models.devices import Device

_FLOAT32 = 4
_MOMENTS = 2 * _FLOAT32
_KEY_COPIES = 2
"""How often attention keeps a key: branches that share a prefix each gather it."""


@dataclass(frozen=True)
class Split:
    """The numbers of ranks between which each thing is divided."""

    ranks: int
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    context: int = 1

    @classmethod
    def of(cls, trainer: TrainerConfig) -> Self:
        return cls(
            trainer.workers,
            trainer.tensor_parallel,
            trainer.pipeline_parallel,
            trainer.expert_parallel,
            trainer.context_parallel,
        )

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.pipeline * self.context)


@dataclass(frozen=True)
class RankMemory:
    """Works out each part for one model group, in bytes."""

    config: Config
    group: GroupDeployment
    shape: Shape
    device: Device
    split: Split

    @property
    def model_group(self) -> ModelGroup:
        return self.group.policies

    @property
    def weights(self) -> float:
        if self._backend == "megatron":  # The float32 weights count as the optimizer's.
            return self._width * self._held
        # Beside the float32 weights lies a frozen base model, or else their rounded copy.
        has_copy = self._backend == "local" and self._width < _FLOAT32
        narrow = self.shape.parameters if has_copy or not self.model_group.trains_all_weights else 0
        return self._shard(_FLOAT32 * self._trained + self._width * narrow)

    @property
    def gradients(self) -> float:
        if self._backend == "megatron":
            return _FLOAT32 * self._held
        return self._shard(_FLOAT32 * self._trained)

    @property
    def optimizer(self) -> float:
        has_masters = self._backend == "megatron" and self._width < _FLOAT32
        per_parameter = _MOMENTS + _FLOAT32 if has_masters else _MOMENTS
        return self._shard(per_parameter * self._trained)

    @property
    def reference(self) -> float:
        """The frozen models of the KL term."""
        copies = self._reference_copies
        if self._backend == "megatron":  # It comes from the host only while there are no gradients.
            return 0 if self.device.accelerator else copies * self._width * self._held
        return copies * self._shard(self._width * self.shape.parameters)

    @property
    def _reference_copies(self) -> int:
        """An adapter's reference is its base model, unless it names another."""
        group = self.model_group
        if not self.config.algorithm.kl_coef:
            return 0
        if group.trains_all_weights:
            return 1
        return sum(group[name].reference_source != group.model for name in group.trained)

    def pack(self, tokens: int) -> float:
        """What a pack adds at its peak: as its backward pass starts, in a layer, or as it ends."""
        shape = self.shape
        own = tokens / (self.split.tensor * self.split.context)
        layer = own * self._layer_bytes_per_token
        recompute = self.config.trainer.recomputes
        # The first pipeline stage has a part of the layers, but as many packs in flight as stages.
        kept = shape.layers * (own * self._width * shape.hidden if recompute else layer)
        in_layer = own * 3 * self._width * shape.mlp + (layer if recompute else 0)
        at_start = self._logits(tokens // self.split.context) + own * 3 * _FLOAT32 * shape.hidden
        in_layers = self._table_gradient + in_layer
        at_end = self._table_gradient * (1 if self._lean else 3)
        return self._gathered + max(kept + max(at_start, in_layers), at_end)

    @property
    def _layer_bytes_per_token(self) -> float:
        """What autograd keeps in one layer."""
        shape, width = self.shape, self._width
        if self._backend == "megatron":
            norm = _FLOAT32 + width
        else:  # the input in float32, and the normalised input if the scale is trained
            norm = _FLOAT32 + (width if self.model_group.trains_all_weights else 0)
        heads = (shape.queries + shape.keys) * (_FLOAT32 + width) if shape.norms_heads else 0
        attention = width * (3 * shape.queries + 2 * _KEY_COPIES * shape.keys)
        if self._lean:  # each norm's input and output, and of the MLP only the gate and up
            return 4 * _FLOAT32 * shape.hidden + heads + attention + 2 * width * shape.mlp
        # Five matrices read the two norms' outputs. With LoRA, each keeps a copy of its own.
        inputs = 2 if self.model_group.trains_all_weights else 5
        mlp = width * (4 * shape.mlp + 2 * shape.experts_per_token * shape.hidden)
        return shape.hidden * (2 * norm + inputs * width) + heads + attention + mlp

    def _logits(self, tokens: int) -> float:
        """One chunk: as the model gives it, in float32, and its logprobs."""
        values = tokens * self.shape.vocabulary / self.split.tensor
        return min(values, self.device.logits_per_chunk) * (self._width + 2 * _FLOAT32)

    @property
    def _table_gradient(self) -> float:
        """The output layer's gradient, on its way to where gradients are summed."""
        if not self.model_group.trains_all_weights:
            return 0
        table = self.shape.vocabulary * self.shape.hidden / self.split.tensor
        return table * (_FLOAT32 if self._backend == "local" else self._width)

    @property
    def _gathered(self) -> float:
        """FSDP holds the embeddings whole, and two layers with the gradient of one."""
        if self._backend != "fsdp":
            return 0
        layer = (self.shape.parameters - self.shape.embeddings) / self.shape.layers
        gradient = (self._width + _FLOAT32) * layer if self.model_group.trains_all_weights else 0
        return self._width * (self.shape.embeddings + 2 * layer) + gradient

    @property
    def _held(self) -> float:
        """The parameters that a Megatron rank computes with."""
        shape, split = self.shape, self.split
        dense = shape.parameters - shape.embeddings - shape.experts
        tables = shape.embeddings if split.pipeline == 1 else shape.vocabulary * shape.hidden
        experts = shape.experts / split.expert  # tensor parallelism leaves each one whole
        return (dense / split.tensor + experts) / split.pipeline + tables / split.tensor

    @property
    def _trained(self) -> int:
        loras = [self.model_group[name].lora for name in self.model_group.trained]
        return sum(self.shape.adapter(lora) if lora else self.shape.parameters for lora in loras)

    def _shard(self, size: float) -> float:
        on_host = self.config.trainer.offload and self.device.accelerator
        return 0 if on_host else size / (self.config.trainer.shard_size or self.split.ranks)

    @property
    def _lean(self) -> bool:
        """Whether the host's way of keeping less for the backward pass applies in full."""
        trains_float32 = self.model_group.trains_all_weights and self._width == _FLOAT32
        return self._backend == "local" and trains_float32 and not self.device.accelerator

    @property
    def _width(self) -> int:
        return self.device.dtype(self.config.trainer.dtype).itemsize

    @property
    def _backend(self) -> str | None:
        return self.group.backend
