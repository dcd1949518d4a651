"""Linear layers for the few rows of a decoding step, which a host's BLAS is not tuned for.

Each thread gets its own slice of the weights. On two cores that takes a sixth to a half less time.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

FEW_ROWS = 48
"""Above this, the plain product is as fast."""
_WEIGHTS_FIRST_ROWS = 8
"""Up to here, the product is faster still with the weights on the left."""


@contextmanager
def multiplying_few_rows(layers: list[nn.Linear]) -> Iterator[None]:
    threads = torch.get_num_threads()
    for layer in layers:
        vars(layer)["forward"] = partial(_linear, layer, math.gcd(threads, layer.out_features))
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _linear(layer: nn.Linear, slices: int, states: Tensor) -> Tensor:
    weights = layer.weight.view(slices, -1, layer.in_features)
    rows = states.reshape(-1, layer.in_features).expand(slices, -1, -1)
    if rows.shape[1] <= _WEIGHTS_FIRST_ROWS:
        by_row = torch.bmm(weights, rows.mT).permute(2, 0, 1)
    else:
        by_row = torch.bmm(rows, weights.mT).transpose(0, 1)
    output = by_row.contiguous().view(*states.shape[:-1], layer.out_features)
    return output if layer.bias is None else output.add_(layer.bias)
