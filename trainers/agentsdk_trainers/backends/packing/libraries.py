"""The fused norm, rotary and SwiGLU kernels of each device's library, and what they must equal."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from agentsdk.runtime.models import cpu_kernels
from agentsdk.runtime.models.devices import Device

Norm = Callable[[Tensor, Tensor, float], Tensor]
"""From states, weight and epsilon."""
Rotary = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From queries and keys, [1, heads, nodes, head size], and cos and sin, [1, nodes, head size]."""
SwiGlu = Callable[[Tensor, Tensor], Tensor]
"""From the gate and the up projection."""


class Library(NamedTuple):
    name: str
    norm: Norm
    rotary: Rotary
    swiglu: SwiGlu


def find_library(device: Device, dtype: torch.dtype) -> Library | None:
    """None where the device has no such library, or it is not installed."""
    if not device.accelerator:
        return _ON_HOST if dtype == torch.float32 else None
    if device.kernel_library and importlib.util.find_spec(device.kernel_library):
        return _LIBRARIES[device.kernel_library]
    return None


def _call(module: str, function: str, *args: object) -> Tensor:
    """Imports at the first call, so that a broken installation fails its check like any kernel."""
    result: Tensor = getattr(importlib.import_module(module), function)(*args)
    return result


def _npu_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _call("torch_npu", "npu_rms_norm", states, weight.to(states.dtype), epsilon)[0]


def _npu_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    tables = [table[:, None].to(query.dtype) for table in (cos, sin)]
    query, key = (_call("torch_npu", "npu_rotary_mul", states, *tables) for states in (query, key))
    return query, key


def _npu_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _call("torch_npu", "npu_swiglu", torch.cat([gate, up], dim=-1), -1)


_LIGER = "liger_kernel.transformers.functional"


def _liger_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    offset, casting, in_place = 0.0, "llama", False
    return _call(_LIGER, "liger_rms_norm", states, weight, epsilon, offset, casting, in_place)


def _liger_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = _call(_LIGER, "liger_rope", query, key, cos, sin)
    return query, key


def _liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _call(_LIGER, "liger_swiglu", gate, up)


def _host_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    half_sin = sin.chunk(2, dim=-1)[0]
    turn: Callable[..., Tensor] = cpu_kernels.Rotation.apply
    return turn(query, cos, half_sin), turn(key, cos, half_sin)


def _plain_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return weight * states * torch.rsqrt(states.square().mean(-1, keepdim=True) + epsilon)


def _plain_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(states: Tensor) -> Tensor:
        first, second = states.chunk(2, dim=-1)
        return states * cos + torch.cat([-second, first], dim=-1) * sin

    return rotate(query), rotate(key)


PLAIN = Library("torch", _plain_norm, _plain_rotary, lambda gate, up: silu(gate) * up)
_ON_HOST = Library("agentsdk", cpu_kernels.RmsNorm.apply, _host_rotary, cpu_kernels.SwiGlu.apply)
_LIBRARIES = {
    "torch_npu": Library("torch-npu", _npu_norm, _npu_rotary, _npu_swiglu),
    "liger_kernel": Library("Liger", _liger_norm, _liger_rotary, _liger_swiglu),
}
