"""The one place that names a device type."""

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agentsdk.errors import ConfigError, import_extra

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Device:
    type: str
    collective_backend: str
    accelerator: bool = True
    flex_attention: bool = False

    def dtype(self, name: str | None) -> "torch.dtype":
        """The type of the arithmetic, given `trainer.dtype`."""
        import torch

        dtype: torch.dtype = getattr(torch, name or ("bfloat16" if self.accelerator else "float32"))
        return dtype


HOST = Device("cpu", "gloo", accelerator=False)
_CUDA = Device("cuda", "nccl", flex_attention=True)
_NPU = Device("npu", "hccl")
_DEVICES = {device.type: device for device in (HOST, _CUDA, _NPU)}


def find_device(name: str | None = None) -> Device:
    """The device type that `trainer.device` names, or else this machine's accelerator or host."""
    import torch

    if name is not None and name not in _DEVICES:
        raise ConfigError(f"trainer.device is {name!r}; use one of {', '.join(_DEVICES)}.")
    if name == _NPU.type or (name is None and importlib.util.find_spec("torch_npu")):
        torch_npu = import_extra("torch_npu", "ascend")
        if name or torch_npu.npu.is_available():
            return _NPU
    return _DEVICES[name] if name else _CUDA if torch.cuda.is_available() else HOST
