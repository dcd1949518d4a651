"""The norm, rotary embedding and SwiGLU of a Llama layer on a CPU, in float32.

They do the arithmetic of transformers' code, but in place. A temporary tensor costs a host twice:
it pushes others out of the cache, and it leaves a hole in the heap between the activations that
are kept. The functions serve decoding, and the classes add the gradients for training.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import silu


def rotate(states: Tensor, cos: Tensor, half_sin: Tensor) -> Tensor:
    """Turn each head's first half against its second. Both halves have the same angles."""
    rotated = states * cos
    (first, second), (new_first, new_second) = states.chunk(2, dim=-1), rotated.chunk(2, dim=-1)
    new_first.addcmul_(second, half_sin, value=-1)
    new_second.addcmul_(first, half_sin)
    return rotated


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        lengths = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scales = lengths.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scales)
        return torch.mul(states, scales).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scales = ctx.saved_tensors
        products = upstream * states
        of_weight = scales.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        # The output does not depend on a row's length, so its gradient has no part along the row.
        along = (products @ weight)[..., None] * scales.square() / len(weight)
        of_states = torch.mul(upstream, weight, out=products).addcmul_(states, along, value=-1)
        return of_states.mul_(scales), of_weight, None


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, half_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, half_sin)
        return rotate(states, cos, half_sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, half_sin = ctx.saved_tensors
        return rotate(upstream, cos, -half_sin), None, None


class SwiGlu(torch.autograd.Function):
    """Its backward pass overwrites both inputs with their gradients."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        # As `data` it counts as unchanged, so that it can be computed again and need not be kept.
        return swiglu(gate, up).data

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = (saved.detach() for saved in ctx.saved_tensors)
        of_gate = torch.ops.aten.silu_backward.grad_input(up.mul_(upstream), gate, grad_input=up)
        return of_gate, silu(gate, inplace=True).mul_(upstream)
