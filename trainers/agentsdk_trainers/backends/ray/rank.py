"""The actor that is one trainer rank."""

import copy
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Protocol, TypeVar

import ray
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from agentsdk.config import Config
from agentsdk.runtime.cluster.driver_code import DriverCode
from agentsdk.runtime.deployment import GroupDeployment
from agentsdk.runtime.engines.vllm.extension.agentsdk_worker.tensors import Place, place_of
from agentsdk.runtime.models.devices import find_device, listen_outside_reserved
from agentsdk.runtime.models.shards import in_buckets, on_host
from agentsdk.runtime.models.weights import WHOLE_EXPERTS, ExpertSlice, NamedTensors, Weights
from agentsdk.store.checkpoints import hash_files
from agentsdk_trainers.backends.base import Backend
from agentsdk_trainers.backends.ray.balance import Share
from agentsdk_trainers.backends.usage import Usage, measure_usage

T = TypeVar("T")
# Ray tells the driver of a dead rank, so this only ends a wait for one that is stuck.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class RankBackend(Backend, Protocol):
    data_rank: int

    def weights(
        self, policy: str, dtype: torch.dtype | None = None, experts: ExpertSlice = WHOLE_EXPERTS
    ) -> Weights:
        """With `dtype`, each matrix is cast before it is gathered.

        Of the experts, this rank gathers only the given slice.
        """


class Rank:
    def __init__(self, code: DriverCode, config: Config, rank: int) -> None:
        code.install()
        self._config, self._rank = config, rank
        self._device = find_device(config.trainer.device)
        self._device.tune_allocator()

    def listen(self) -> tuple[str, int]:
        """Open the store at which the ranks meet, on this node's address alone."""
        host = ray.util.get_node_ip_address()
        listener = listen_outside_reserved(host)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, address: tuple[str, int], world_size: int, device_id: str) -> Place:
        device = self._device
        if device.accelerator:
            index = device.index(device_id, os.environ)
            os.environ["LOCAL_RANK"] = str(index)
            torch.get_device_module(device.type).set_device(index)
        dist.init_process_group(
            device.process_group_backend,
            store=TCPStore(*address),
            rank=self._rank,
            world_size=world_size,
            timeout=_COLLECTIVE_TIMEOUT,
        )
        return place_of(torch.device(device.type))

    def load_backend(self, group: GroupDeployment) -> tuple[int, bool]:
        """Gives this rank's data-parallel rank, and whether the model can share prefixes."""
        self._backend: RankBackend
        if group.backend == "megatron":
            from agentsdk_trainers.backends.megatron.backend import MegatronBackend

            self._backend = MegatronBackend(self._config, group.policies)
        else:
            from agentsdk_trainers.backends.transformers.fsdp import FsdpBackend

            self._backend = FsdpBackend(self._config, group.policies)
        self._device.free_cache()
        return self._backend.data_rank, self._backend.shares_prefixes

    def run(
        self, method: str, policy: str, share: Share, *args: object, **options: object
    ) -> tuple[object, list[int]]:
        """Call a method that takes packs. Also gives each pack's routing conflicts."""
        # Arrays in the object store are read-only, which a tensor cannot be.
        share, args = copy.deepcopy((share, args))
        result = self.call(method, policy, share, *args, **options)
        return result, [part.routing_conflicts for part in share.parts]

    def call(self, method: str, *args: object, **options: object) -> object:
        result = getattr(self._backend, method)(*args, **options)
        self._device.free_cache()
        return result

    def hash_files(self, paths: list[Path]) -> dict[Path, str]:
        return hash_files(paths)

    def usage(self) -> Usage:
        return measure_usage(self._config.trainer)

    def open_weights(
        self, policy: str, dtype: str | None, experts: ExpertSlice = WHOLE_EXPERTS
    ) -> None:
        weights = self._backend.weights(policy, getattr(torch, dtype) if dtype else None, experts)
        self._stream: NamedTensors = weights.stream()
        self._buckets = in_buckets(on_host(self._stream))

    def next_bucket(self) -> bytes | None:
        bucket = next(self._buckets, None)
        return safetensors.torch.save(bucket) if bucket else None

    def consume(self, consumer: Callable[[NamedTensors], T]) -> T:
        # Not the stream itself, which a consumer that stops early might close.
        return consumer(item for item in self._stream)

    def consume_all(
        self,
        policy: str,
        dtype: str | None,
        experts: ExpertSlice,
        consumer: Callable[[NamedTensors], T],
    ) -> T:
        self.open_weights(policy, dtype, experts)
        result = self.consume(consumer)
        self.close_weights()
        return result

    def close_weights(self) -> None:
        """Gathering is collective, so every rank goes on to the last tensor."""
        for _ in self._stream:
            pass
        self._device.free_cache()
