"""The local back end with its weights, gradients and optimizer state sharded over all ranks."""

import warnings
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from agentsdk.config import Base, Config
from agentsdk.models.devices import HOST
from agentsdk.models.loading import load_model
from agentsdk_trainers.backends.base import wait_for_ranks
from agentsdk_trainers.backends.transformers.local import LocalBackend
from agentsdk_trainers.backends.transformers.pack_model import PackModel

# In its stored type a model is only mapped from its files, so it takes no memory of this process.
_AS_STORED: Any = "auto"


class FsdpBackend(LocalBackend):
    """Every rank of the default process group makes each call, with as many packs as the others."""

    collective = True

    def __init__(self, config: Config, base: Base) -> None:
        self.data_rank, self.data_size = dist.get_rank(), dist.get_world_size()
        # Scores are views of one tensor, and no loss changes them in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        super().__init__(config, base)
        self.model = None

    def _load(self, base: Base) -> PackModel:
        model = load_model(base, HOST, _AS_STORED, self.config.seed)
        packed = self._for_packs(model)
        packed.lean = False
        # The root takes the embeddings and the output layer, which may be one tensor.
        for unit in [*packed.layers, packed]:
            self._shard(unit)
        wait_for_ranks()
        return packed

    def _shard(self, unit: nn.Module) -> None:
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                weight.data = weight.data.to(torch.float32 if weight.requires_grad else self.dtype)
        offload = CPUOffloadPolicy(pin_memory=self.device.accelerator)
        sharded = fully_shard(
            unit,
            mesh=init_device_mesh(self.device.type, (self.data_size,)),
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=offload if self.config.trainer.offload else OffloadPolicy(),
        )
        # The loss weights hold every divisor already, so the ranks' gradients are added.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    def _total(self, metrics: dict[str, float]) -> dict[str, float]:
        of_ranks: list[Any] = [None] * self.data_size
        dist.all_gather_object(of_ranks, metrics)
        totals: Counter[str] = Counter()
        for of_rank in of_ranks:
            totals.update(of_rank)
        return dict(totals)

    def _whole(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device.type)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
