"""The check at start: which of a device's fused kernels equal the plain path, in both passes?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from agentsdk.common.log import warn_once
from agentsdk.runtime.models.attention import AttentionOptions
from agentsdk.runtime.models.devices import Device, is_out_of_memory
from agentsdk.runtime.models.text import Heads, attention_heads
from agentsdk_trainers.backends.packing.attention import FusedAttention, failure
from agentsdk_trainers.backends.packing.blocks import BlockAttention
from agentsdk_trainers.backends.packing.flex import FlexAttention
from agentsdk_trainers.backends.packing.libraries import (
    PLAIN,
    Library,
    Norm,
    Rotary,
    SwiGlu,
    find_library,
)
from agentsdk_trainers.backends.packing.trees import probe_pack
from agentsdk_trainers.backends.packing.varlen import VarlenAttention

Kernel = TypeVar("Kernel", Norm, Rotary, SwiGlu)

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 3e-2}
"""Relative L2 distance from the plain path in float32, for each output and each gradient."""
_ROWS = 37


@dataclass
class Kernels:
    """The fused kernels that passed their check. Where one is None, the plain path runs."""

    norm: Norm | None = None
    rotary: Rotary | None = None
    swiglu: SwiGlu | None = None
    attention: FusedAttention | None = None
    verdicts: dict[str, str | None] = field(default_factory=dict)
    """For each kernel that was tried, why it is not used, or None."""


def checked_kernels(architecture: PreTrainedConfig, device: Device, dtype: torch.dtype) -> Kernels:
    """Tries each kernel at the sizes of this model, and warns of those that fail."""
    kernels = Kernels()
    library = find_library(device, dtype)
    attention = _fused_attention(device)
    if not (library or attention):
        return kernels
    heads = attention_heads(architecture)
    if not heads.queries:  # a model without attention
        return kernels
    trial = Trial(device, dtype)
    if library:
        _check_library(kernels, library, trial, heads, architecture.hidden_size)
    if attention:
        problem = _attention_problem(attention, trial, heads)
        kernels.verdicts[attention.name] = problem
        kernels.attention = attention
        if problem:
            attention.give_up(problem)
    return kernels


@dataclass(frozen=True)
class Trial:
    """Compares a fused kernel with the plain path, in its outputs and its gradients."""

    device: Device
    dtype: torch.dtype

    def problem(
        self,
        fused: Callable[..., object],
        plain: Callable[..., object],
        shapes: Sequence[tuple[int, ...]],
    ) -> str | None:
        """Why `fused` cannot replace `plain`, or None. Both get random tensors of these shapes."""
        expected = self._both_passes(plain, shapes, torch.float32)
        try:
            found = self._both_passes(fused, shapes, self.dtype)
            gaps = [(a.float() - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
            gap = torch.stack(gaps).max().item()
        except Exception as error:  # a library may fail in any way, from its import on
            if is_out_of_memory(error):
                raise
            return failure(error)
        return None if gap <= _TOLERANCE[self.dtype] else f"its results are off by {gap:.1%}"

    @torch.enable_grad()
    def _both_passes(
        self, function: Callable[..., object], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
    ) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            rounded = torch.randn(*shape, generator=generator).to(self.dtype)
            return rounded.to(self.device.type, dtype)

        inputs = [random(shape, dtype).requires_grad_() for shape in shapes]
        outputs = tree_leaves(function(*(x.clone() for x in inputs)))  # a kernel may work in place
        results = [output.detach().clone() for output in outputs]
        upstream = [random(output.shape, output.dtype) for output in outputs]
        return [*results, *torch.autograd.grad(outputs, inputs, upstream)]


def _check_library(
    kernels: Kernels, library: Library, trial: Trial, heads: Heads, hidden: int
) -> None:
    def check(
        name: str,
        fused: Kernel,
        plain: Kernel,
        shapes: list[tuple[int, ...]],
        constants: Callable[[Tensor], tuple[object, ...]] = lambda first: (),
    ) -> Kernel | None:
        def complete(kernel: Callable[..., object]) -> Callable[..., object]:
            return lambda *inputs: kernel(*inputs, *constants(inputs[0]))

        name = f"{library.name}'s {name} kernel"
        problem = trial.problem(complete(fused), complete(plain), shapes)
        kernels.verdicts[name] = problem
        if problem:
            warn_once(f"{name} is not used: {problem}. The plain path runs instead.")
        return None if problem else fused

    def tables(query: Tensor) -> tuple[Tensor, Tensor]:
        half = torch.arange(_ROWS)[:, None] / torch.arange(1, heads.size // 2 + 1)
        angles = half.repeat(1, 1, 2)
        return angles.cos().to(query), angles.sin().to(query)

    states = (1, _ROWS, hidden)
    kernels.norm = check("norm", library.norm, PLAIN.norm, [states, (hidden,)], lambda _: (0.1,))
    rotated = _head_shapes(heads, _ROWS)[:2]
    kernels.rotary = check("rotary", library.rotary, PLAIN.rotary, rotated, tables)
    kernels.swiglu = check("SwiGLU", library.swiglu, PLAIN.swiglu, [states, states])


def _fused_attention(device: Device) -> FusedAttention | None:
    if device.flex_attention:
        return FusedAttention("FlexAttention", FlexAttention, FlexAttention.suits)
    if device.varlen_attention:
        return FusedAttention("Variable-length attention", VarlenAttention, VarlenAttention.suits)
    return None


def _attention_problem(fused: FusedAttention, trial: Trial, heads: Heads) -> str | None:
    if trial.device.flex_attention and trial.dtype == torch.float32:
        return "it is very slow in float32"
    pack = probe_pack(vocabulary=1000, length=64)
    options = AttentionOptions(scale=0.1)
    kernel = fused.prepare(pack, trial.device)
    blocks = BlockAttention(pack, trial.device)
    return trial.problem(
        lambda *qkv: kernel(*qkv, options),  # type: ignore[call-arg]
        lambda *qkv: blocks(*qkv, options),  # type: ignore[call-arg]
        _head_shapes(heads, len(pack.tokens)),
    )


def _head_shapes(heads: Heads, nodes: int) -> list[tuple[int, ...]]:
    return [(1, count, nodes, heads.size) for count in (heads.queries, heads.keys, heads.keys)]
