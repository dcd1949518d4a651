"""The actor that is one trainer rank."""

import copy
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import ray
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from agentsdk.config import Base, Config
from agentsdk.engines.base import NamedTensors
from agentsdk.models.devices import HOST, find_device, listen
from agentsdk_trainers.cluster.driver_code import DriverCode

_BUCKET_BYTES = 256 * 2**20
# Ray tells the driver of a dead rank, so this only ends a wait for one that is stuck.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class Rank:
    def __init__(self, code: DriverCode, config: Config, rank: int) -> None:
        code.install()
        self._config, self._rank = config, rank
        self._device = find_device(config.trainer.device)

    def listen(self) -> tuple[str, int]:
        """Open the store at which the ranks meet, on this node's address alone."""
        host = ray.util.get_node_ip_address()
        listener = listen(host)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, address: tuple[str, int], device_id: str) -> None:
        device = self._device
        if device.accelerator:
            index = device.index(device_id, os.environ)
            os.environ["LOCAL_RANK"] = str(index)
            torch.get_device_module(device.type).set_device(index)
        dist.init_process_group(
            device.process_group_backend,
            store=TCPStore(*address),
            rank=self._rank,
            world_size=self._config.trainer.workers,
            timeout=_COLLECTIVE_TIMEOUT,
        )

    def load_backend(self, base: Base) -> tuple[int, bool]:
        """Gives this rank's data-parallel rank, and whether the model can share prefixes."""
        self._backend: Any
        if self._config.trainer.backend == "megatron":
            from agentsdk_trainers.backends.megatron import MegatronBackend

            self._backend = MegatronBackend(self._config, base)
        else:
            from agentsdk_trainers.backends.transformers.fsdp import FsdpBackend

            self._backend = FsdpBackend(self._config, base)
        self._device.free_cache()
        return self._backend.data_rank, self._backend.shares_prefixes

    def call(self, method: str, *args: object, **options: object) -> Any:
        # Arrays in the object store are read-only, which a tensor cannot be.
        result = getattr(self._backend, method)(*copy.deepcopy(args), **options)
        self._device.free_cache()
        return result

    def open_weights(self, policy: str) -> None:
        self._stream: NamedTensors = self._backend.weights(policy).stream()

    def next_bucket(self) -> bytes | None:
        bucket, size = {}, 0
        for name, tensor in self._stream:
            bucket[name] = tensor.detach().to(HOST.type, copy=True).contiguous()
            if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
                break
        return safetensors.torch.save(bucket) if bucket else None

    def consume(self, consumer: Callable[[NamedTensors], object]) -> object:
        # Not the stream itself, which a consumer that stops early might close.
        return consumer(item for item in self._stream)

    def close_weights(self) -> None:
        """Gathering is collective, so every rank goes on to the last tensor."""
        for _ in self._stream:
            pass
        self._device.free_cache()
