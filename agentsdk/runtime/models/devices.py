"""The one place that names a device type.

No NPU has run this code. The Ascend names here and in the kernels were read in these packages:

torch-npu 2.10.0        `npu`, `torch.npu`, `hccl`, `ProcessGroupHCCL`, `transfer_to_npu`, its patch
                        of FSDP2 and `ASCEND_RT_VISIBLE_DEVICES`; `_fused_adamw_` and
                        `TASK_QUEUE_ENABLE` only as strings in its library
torch-npu 2.10.0.post4  `npu_rms_norm`, `npu_rotary_mul`, `npu_swiglu`, `npu_fusion_attention` and
                        `rebuild_npu_tensor`
torch-npu 2.10.0.post7  `TORCH_NPU_DEVICE_CAPABILITY`
vllm-ascend 0.23.0      `VLLM_ASCEND_ENABLE_NZ`, `weight_nz_mode`, `sleep` and `wake_up`
its post1's tests       `DISABLE_L2_CACHE`
Ray 2.61                the resource `NPU` and `RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES`

The `HCCL_*` variables were not checked, since none of these packages contains HCCL.
"""

import importlib.util
import os
import re
import resource
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agentsdk.common.network import listen
from agentsdk.errors import ConfigError, import_extra
from agentsdk.runtime.models.heap import keep_freed_memory, return_freed_memory

if TYPE_CHECKING:
    import torch

OWN_ADDRESS_VARIABLES = ("VLLM_HOST_IP", "HCCL_IF_IP")
"""Each names the address of one machine, so no worker takes it from the driver."""
GIB = 2**30
EXPANDABLE_SEGMENTS = "expandable_segments:True"
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: int


@dataclass(frozen=True)
class Device:
    type: str
    collective_backend: str
    ray_resource: str
    visible_variable: str | None = None
    """The environment variable that lists the devices which a process may see."""
    forwarded: tuple[str, ...] = ()
    """Patterns of the environment variables that workers take from the driver."""
    worker_defaults: tuple[tuple[str, str], ...] = ()
    """The environment that workers need, unless the driver's says otherwise."""
    allocator_variable: str | None = None
    port_range_variables: tuple[str, ...] = ()
    vllm_arguments: tuple[str, ...] = ()
    accelerator: bool = True
    request_seeds: bool = True
    """False where a seed on each request slows vLLM's decoding by much."""
    adapter_kernels: bool = False
    """Whether vLLM always has LoRA kernels of its own here, and never uses its plain torch ones."""
    cuda_graphs: bool = False
    flex_attention: bool = False
    varlen_attention: bool = False
    kernel_library: str | None = None
    """The package that has fused norm, rotary and SwiGLU kernels."""

    def dtype(self, name: str | None) -> "torch.dtype":
        """The type of the arithmetic, given `trainer.dtype`."""
        import torch

        dtype: torch.dtype = getattr(torch, name or ("bfloat16" if self.accelerator else "float32"))
        return dtype

    @property
    def logits_per_chunk(self) -> int:
        """How many logits the trainer makes at once: 1 GB or 128 MB in float32."""
        return 2**28 if self.accelerator else 2**25

    @property
    def feature_cache_bytes(self) -> int:
        """The most host memory for the features of the images that one vision tower has seen."""
        return 4 * GIB if self.accelerator else GIB // 2

    @property
    def process_group_backend(self) -> str:
        """Checkpoints and offloaded weights need collectives on the host too."""
        return ",".join(f"{d.type}:{d.collective_backend}" for d in dict.fromkeys([HOST, self]))

    def free_cache(self) -> None:
        """Hand back the memory that torch keeps for reuse: another process may need it next."""
        if self.accelerator:
            import torch

            torch.get_device_module(self.type).empty_cache()
        else:
            return_freed_memory()

    def memory(self, index: int | None = None) -> Memory:
        """All of a host's memory counts as free, so that a plan does not change by the minute."""
        if not self.accelerator:
            limits = [file.read_text() for file in map(Path, _CONTAINER_LIMITS) if file.exists()]
            installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            total = min([installed, *(int(text) for text in limits if text.strip().isdigit())])
            return Memory(total, total)
        import torch

        module = torch.get_device_module(self.type)
        if not module.is_available():
            raise ConfigError(f"trainer.device is {self.type!r}, and this machine has none.")
        self.free_cache()
        free, total = module.mem_get_info(index)
        return Memory(total, free)

    def take_peak_memory(self) -> int:
        """The most bytes of tensors since the last call; on a host, of the process so far."""
        import torch

        if not self.accelerator:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
        module = torch.get_device_module(self.type)
        peak: int = module.max_memory_allocated()
        module.reset_peak_memory_stats()
        return peak

    def tune_allocator(self) -> None:
        """Before a trainer's first tensor. Packs of ever new lengths would fragment its memory."""
        if not self.accelerator:
            keep_freed_memory()
        elif self.allocator_variable and "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault(self.allocator_variable, EXPANDABLE_SEGMENTS)

    def ray_request(self, count: int) -> dict[str, object]:
        """The options with which a Ray task asks for that many of these accelerators."""
        return {"num_gpus": count} if self is _CUDA else {"resources": {self.ray_resource: count}}

    def index(self, assigned: str, environ: Mapping[str, str]) -> int:
        """Ray names a device by its id on the machine; torch wants its place among the visible."""
        listed = environ.get(self.visible_variable or "")
        if listed is None:
            return int(assigned)
        visible = [name.strip() for name in listed.split(",")]
        if assigned not in visible:
            raise ConfigError(
                f"This worker was assigned {self.ray_resource} {assigned}, which is not in its "
                f"{self.visible_variable}={listed}. Set that variable before `ray start` only."
            )
        return visible.index(assigned)

    def reserved_ports(self, environ: Mapping[str, str]) -> set[int]:
        """The ports that the collective library keeps for itself."""
        spans = ",".join(environ.get(name, "") for name in self.port_range_variables)
        bounds = re.findall(r"(\d+)(?:-(\d+))?", spans)
        return {port for low, high in bounds for port in range(int(low), int(high or low) + 1)}

    def answer_to_cuda(self) -> None:
        """Let a library that calls `torch.cuda`, as Megatron does, run on this accelerator."""
        if self is not _NPU:
            return
        import torch

        # torch's broadcast asks for the capability, for which torch-npu has only this variable.
        os.environ.setdefault("TORCH_NPU_DEVICE_CAPABILITY", "8.0")

        def type_name(weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result: Any = torch.Tensor.type(weight, *args, **kwargs)
            return result.replace(_NPU.type, _CUDA.type) if isinstance(result, str) else result

        import_extra("torch_npu.contrib.transfer_to_npu", "ascend")
        # Megatron's optimizer compares this with "torch.cuda.FloatTensor".
        torch.nn.Parameter.type = type_name  # type: ignore[method-assign,assignment]


HOST = Device("cpu", "gloo", "CPU", accelerator=False)
_CUDA = Device(
    "cuda",
    "nccl",
    "GPU",
    visible_variable="CUDA_VISIBLE_DEVICES",
    forwarded=("NCCL_*", "CUDA_DEVICE_MAX_CONNECTIONS"),
    worker_defaults=(("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1"),),
    allocator_variable="PYTORCH_CUDA_ALLOC_CONF",
    adapter_kernels=True,
    cuda_graphs=True,
    flex_attention=True,
    kernel_library="liger_kernel",
)
_NPU = Device(
    "npu",
    "hccl",
    "NPU",
    visible_variable="ASCEND_RT_VISIBLE_DEVICES",
    forwarded=("HCCL_*", "TASK_QUEUE_ENABLE", "DISABLE_L2_CACHE", "CUDA_DEVICE_MAX_CONNECTIONS"),
    worker_defaults=(
        ("RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES", "1"),
        # A rank and a server share each device, so HCCL needs more than its one default port.
        ("HCCL_HOST_SOCKET_PORT_RANGE", "60000-60050"),
        ("HCCL_NPU_SOCKET_PORT_RANGE", "61000-61050"),
        ("HCCL_CONNECT_TIMEOUT", "1800"),  # ranks that load slowly would miss the default 120 s
        ("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
        ("DISABLE_L2_CACHE", "1"),
        ("VLLM_ASCEND_ENABLE_NZ", "0"),
    ),
    allocator_variable="PYTORCH_NPU_ALLOC_CONF",
    port_range_variables=("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"),
    # vllm-ascend cannot update weights that it has put in the NZ layout. Up to 0.23 the
    # variable above turns that off; later only this does.
    vllm_arguments=("--additional-config", '{"weight_nz_mode": 0}'),
    request_seeds=False,
    varlen_attention=True,
    kernel_library="torch_npu",
)
_DEVICES = {device.type: device for device in (HOST, _CUDA, _NPU)}


def find_device(name: str | None = None) -> Device:
    """The device type that `trainer.device` names, or else this machine's accelerator or host."""
    import torch

    if name == _NPU.type or (name is None and importlib.util.find_spec("torch_npu")):
        torch_npu = import_extra("torch_npu", "ascend")
        if name or torch_npu.npu.is_available():
            return _NPU
    if name is not None:
        return _named(name)
    return _CUDA if torch.cuda.is_available() else HOST


def some_accelerator(name: str | None) -> Device:
    """The one that is named, or else this machine's, or else a GPU."""
    device = _named(name) if name else find_device()
    return device if device.accelerator else _CUDA


def cluster_device(name: str | None, resources: Mapping[str, float]) -> Device:
    """The same choice for a Ray cluster with these resources. This machine may have none."""
    if name is not None:
        return _named(name)
    return next((device for device in (_NPU, _CUDA) if resources.get(device.ray_resource)), HOST)


def server_device(name: str) -> Device:
    """The device of a vLLM server. A type that cannot train counts as the host."""
    return _DEVICES.get(name, HOST)


def is_out_of_memory(error: BaseException) -> bool:
    """Judged by the message, since the type is lost on the way from a rank or a server."""
    return bool(re.search("out of memory|can't allocate memory", str(error), re.IGNORECASE))


def listen_outside_reserved(host: str) -> socket.socket:
    """A listening socket on a free port that no device type's collective library keeps."""
    kept = [d.reserved_ports({**dict(d.worker_defaults), **os.environ}) for d in _DEVICES.values()]
    for _ in range(100):
        listener = listen(host)
        if not any(listener.getsockname()[1] in ports for ports in kept):
            return listener
        listener.close()
    raise ConfigError(f"The port ranges set for the collective library leave none free on {host}.")


def _named(name: str) -> Device:
    if name not in _DEVICES:
        raise ConfigError(f"trainer.device is {name!r}; use one of {', '.join(_DEVICES)}.")
    return _DEVICES[name]
