"""Less memory for the backward pass on a host, with no knowledge of a model's layers."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from agentsdk.runtime.models.cpu_kernels import swiglu
from agentsdk.runtime.models.cpu_matmul import overriding

_CHEAP: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: silu(node._saved_self),
    "GeluBackward0": lambda node: gelu(node._saved_self, approximate=node._saved_approximate),
    "SwiGluBackward": lambda node: swiglu(*node.saved_tensors),
}
"""By the name of its node, how to compute an operation again from what that node has saved."""


@contextmanager
def saving_memory(model: Any) -> Iterator[None]:
    """Spans the decoder's forward pass.

    Autograd keeps no elementwise product or activation whose inputs it keeps. Norms and gated MLPs
    make those, and they are over a third of what a transformer would keep. The backward pass
    computes them again, to the same bits.

    If the embedding table is the output layer too, its few rows of gradient are added to that
    layer's in place. Autograd would make two more tensors of its size, beside all other gradients.
    """
    table, output = model.get_input_embeddings(), model.get_output_embeddings()
    tied = isinstance(table, nn.Embedding) and table.weight is getattr(output, "weight", None)
    with (
        torch.autograd.graph.saved_tensors_hooks(_save, lambda load: load()),
        overriding("sparse", {table: True} if tied else {}),
    ):
        yield


def _save(tensor: Tensor) -> Callable[[], Tensor]:
    """What autograd keeps in place of the tensor: a function that gives it back."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or node.name() not in _CHEAP or tensor._version or not _keeps_inputs(node):
        return functools.partial(_unchanged, tensor.detach(), tensor._version)
    compute = _CHEAP[node.name()]
    view = (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: compute(node).as_strided(*view)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to whoever saves in its place."""
    if tensor._version != version:
        raise RuntimeError("The model changed a tensor in place that its gradient needs.")
    return tensor


def _keeps_inputs(node: torch.autograd.graph.Node) -> bool:
    """A product keeps both factors only if both need a gradient."""
    return all(source is not None for source, _ in node.next_functions)
