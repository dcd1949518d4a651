"""Adds weight updates and checksums to vLLM's workers, for `/collective_rpc` to call.

This file runs in vLLM's environment, where agentsdk need not be installed. The trainer imports
it too, so both ends of a broadcast and of a checksum are the same code.
"""

import importlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open

NamedTensors = Iterable[tuple[str, torch.Tensor]]

_TIMEOUT = timedelta(minutes=10)
_CHECKSUM_CHUNK = 1 << 22
# Their loaders copy straight into parameters, which a layerwise reload would drop in silence.
_LOADED_IN_PLACE = ("gpt_oss",)
_ADAPTERS = ("lora_a_stacked", "lora_b_stacked")
_EXPERT_ADAPTERS = tuple(f"{matrix}_{side}" for matrix in ("w13", "w2") for side in _ADAPTERS)
_GROUP_MODULES = {"hccl": "torch_npu._C._distributed_c10d"}
_GROUP_CLASSES = {
    "gloo": "ProcessGroupGloo",
    "nccl": "ProcessGroupNCCL",
    "hccl": "ProcessGroupHCCL",
}


def checksum(tensor: torch.Tensor) -> int:
    """The exact sum of the squares of a tensor's 16-bit words.

    It moves with one bit, ignores order and zero padding, and adds up over pieces. So it is the
    same however vLLM fuses, transposes or splits the tensors of a layer.
    """
    words = tensor.detach().contiguous().view(-1).view(torch.int16)
    chunks = (chunk.int() for chunk in words.split(_CHECKSUM_CHUNK))
    return int(sum((chunk * chunk).sum(dtype=torch.int64) for chunk in chunks))


def block_of(name: str) -> str:
    """Checksums are compared by layer: its number is all that vLLM's names share with others."""
    number = re.search(r"\.(\d+)\.", name)
    return f"layer {number[1]}" if number else "embeddings and final norm"


class Channel:
    """A torch.distributed group from the trainer, rank 0, to every worker.

    It is built directly, and so is independent of the groups that either side has already.
    """

    def __init__(self, host: str, port: int, rank: int, size: int, device: torch.device) -> None:
        backend = dist.get_default_backend_for_device(device)
        module = importlib.import_module(_GROUP_MODULES.get(backend, "torch.distributed"))
        store = dist.TCPStore(host, port, timeout=_TIMEOUT)  # type: ignore[attr-defined]
        self._group = getattr(module, _GROUP_CLASSES[backend])(store, rank, size, _TIMEOUT)
        self._device = device

    def send(self, buckets: Iterable[dict[str, torch.Tensor]]) -> None:
        """Each bucket goes as its names and shapes, then as one flat tensor."""
        for bucket in buckets:
            self._send_shapes({name: list(tensor.shape) for name, tensor in bucket.items()})
            self._broadcast(torch.cat([t.to(self._device).flatten() for t in bucket.values()]))
        self._send_shapes({})

    def receive(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        while shapes := self._receive_shapes():
            sizes = [torch.Size(shape).numel() for shape in shapes.values()]
            pieces = self._receive(sum(sizes), dtype).split(sizes)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
                yield name, piece.view(shape)

    def close(self) -> None:
        """Whoever still waits for this end gets an error."""
        del self._group

    def _send_shapes(self, shapes: dict[str, list[int]]) -> None:
        text = list(json.dumps(shapes).encode())
        self._broadcast(torch.tensor([len(text)], dtype=torch.int32, device=self._device))
        self._broadcast(torch.tensor(text, dtype=torch.int32, device=self._device))

    def _receive_shapes(self) -> dict[str, list[int]]:
        text = self._receive(int(self._receive(1, torch.int32)), torch.int32)
        shapes: dict[str, list[int]] = json.loads(bytes(text.tolist()))
        return shapes

    def _receive(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return self._broadcast(torch.empty(size, dtype=dtype, device=self._device))

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor


class Extension:
    """Becomes a base class of the worker. It uses only what every vLLM platform's worker has.

    The calls that load take a `label`, by which a run tells its weights from another's.
    """

    _agentsdk_label = ""
    _agentsdk_changed = False
    _agentsdk_loaded: frozenset[str] = frozenset()
    _agentsdk_channel: tuple[str, Channel] | None = None

    def agentsdk_state(self: Any) -> dict[str, Any]:
        return {
            "label": self._agentsdk_label,
            "changed": self._agentsdk_changed,
            "dtype": str(self.model_config.dtype).removeprefix("torch."),
            "device": self.device.type,
            "takes_adapters": self.lora_config is not None,
            "unsupported": _unsupported(self),
        }

    def agentsdk_load_folder(self: Any, label: str, files: list[str]) -> str | None:
        """Says what is wrong with the files, if anything, before a weight is touched."""
        try:
            shards: list[Any] = [safe_open(Path(file), "pt") for file in files]
        except (OSError, SafetensorError) as error:
            return str(error)
        _load(self, label, ((n, shard.get_tensor(n)) for shard in shards for n in shard.keys()))  # noqa: SIM118
        return None

    def agentsdk_load_broadcast(
        self: Any, label: str, channel: str, host: str, port: int, first_rank: int, size: int
    ) -> None:
        if self._agentsdk_channel is None or self._agentsdk_channel[0] != channel:
            rank = first_rank + self.rank
            self._agentsdk_channel = channel, Channel(host, port, rank, size, self.device)
        _load(self, label, self._agentsdk_channel[1].receive(self.model_config.dtype))

    def agentsdk_restore(self: Any, label: str) -> None:
        """Go back to the weights that the server started with."""
        from vllm.model_executor.model_loader import get_model_loader

        loader = get_model_loader(self.load_config)
        _load(self, label, loader.get_all_weights(self.model_config, self.get_model()))
        self._agentsdk_changed = False

    def agentsdk_checksums(self: Any) -> dict[str, list[int]]:
        """For each tensor that was loaded, a checksum of each matrix that is fused in it."""
        model, checksums = self.get_model(), {}
        for name, parameter in (*model.named_parameters(), *model.named_buffers()):
            if _plain(name) in self._agentsdk_loaded:
                layer = model.get_submodule(name.rpartition(".")[0])
                rows = getattr(layer, "output_partition_sizes", ())
                weight = parameter.to(self.model_config.dtype)
                pieces = weight.split(rows) if rows and sum(rows) == len(weight) else [weight]
                checksums[name] = [checksum(piece) for piece in pieces]
        return checksums

    def agentsdk_adapter_checksums(self: Any) -> list[dict[str, list[int]]]:
        """The same for each slot of the buffers from which the kernels read adapters."""
        buffers = {
            f"{name}.{side}": getattr(layer, side)
            for name, layer in self.get_model().named_modules()
            for side in (_EXPERT_ADAPTERS if hasattr(layer, "w2_lora_a_stacked") else _ADAPTERS)
            if isinstance(vars(layer).get(side), tuple | list)
        }
        return [
            {name: _adapter_sums(name, pieces, slot) for name, pieces in buffers.items()}
            for slot in range(self.lora_config.max_loras)
        ]


def _adapter_sums(name: str, pieces: Iterable[torch.Tensor], slot: int) -> list[int]:
    sums = [checksum(piece[slot]) for piece in pieces]
    # An expert's gate and up projections are each sent the same A, so both copies count.
    return [sum(sums)] if name.endswith(_EXPERT_ADAPTERS) else sums


def _unsupported(worker: Any) -> str | None:
    if worker.model_config.quantization:
        return "its weights are quantised"
    if worker.parallel_config.data_parallel_size > 1:
        return "it is data parallel, and only one replica would answer for its weights"
    return None


def _load(worker: Any, label: str, tensors: NamedTensors) -> None:
    """vLLM's layerwise reload redoes, in place, what a platform does to weights after loading."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    model = worker.get_model()
    worker._agentsdk_label, worker._agentsdk_changed = label, True
    with set_current_vllm_config(worker.vllm_config), torch.no_grad(), ExitStack() as stack:
        if worker.model_config.hf_config.model_type not in _LOADED_IN_PLACE:
            reload.initialize_layerwise_reload(model)
            stack.callback(reload.finalize_layerwise_reload, model, worker.model_config)
        loaded = model.load_weights(tensors)
    worker._agentsdk_loaded = frozenset(map(_plain, loaded or dict(model.named_parameters())))


def _plain(name: str) -> str:
    """A parameter's name without the wrappers of adapters and experts, which loaders leave out."""
    return re.sub(r"\.(base_layer|routed_experts)(?=\.)", "", name)
