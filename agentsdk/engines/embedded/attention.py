"""Attention for a flat batch of tokens from many requests, over one cache of keys and values.

Requests that share a prefix are put in one block. A block reads each of its slots once, and a mask
shows each token its own ancestors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from agentsdk.models.loading import SCORE_OPTIONS

Ints = NDArray[np.int64]

MAX_QUERIES = 256
"""Tokens a block, which bounds its mask."""
_NAME = "agentsdk_cache"
_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]
"""Not cuDNN's, which builds a graph for each shape: here the shapes change at every step."""
_READ_COST = 6
"""Reading a slot costs about as much as this many query-key pairs."""


class Run(NamedTuple):
    """The last `size` tokens of the path `slots`, which lie in the batch from `row` on."""

    slots: Ints
    size: int
    row: int

    @property
    def positions(self) -> Ints:
        return np.arange(len(self.slots) - self.size, len(self.slots))


class Layer(NamedTuple):
    scale: float | None
    window: int | None


class KVCache:
    """Keys and values by layer and slot. A layer is allocated whole, when it is first written."""

    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        self.capacity, self.dtype = capacity, dtype
        self.layers: list[tuple[Tensor, Tensor]] = []

    @property
    def slot_bytes(self) -> int:
        return sum(keys[0].nbytes + values[0].nbytes for keys, values in self.layers)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self.layers):
            self.layers.append((self._allocate(key), self._allocate(value)))
        for stored, new in zip(self.layers[layer], (key, value), strict=True):
            stored.index_copy_(0, slots, new[: len(slots)].to(self.dtype))
        return self.layers[layer]

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(self.capacity, *like.shape[1:], dtype=self.dtype)


class Block:
    """Runs that attend together. They come in tree order, each with the number of slots that it
    shares with the run before it."""

    def __init__(self, runs: list[Run], shared: list[int], device: torch.device) -> None:
        own = [run.slots[start:] for run, start in zip(runs, shared, strict=True)]
        rows = [np.arange(run.row, run.row + run.size) for run in runs]
        self.slots = torch.from_numpy(np.concatenate(own)).to(device)
        self.rows = torch.from_numpy(np.concatenate(rows)).to(device)
        self._runs, self._shared = runs, shared
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        kind = (layer.window, query.shape[2])
        if kind not in self._biases:
            hidden = torch.from_numpy(~self._visible(layer.window)).to(query.device)
            bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self._biases[kind] = bias.repeat_interleave(query.shape[2], dim=0)
        return _attention(query, keys, values, self._biases[kind], layer.scale)

    def _visible(self, window: int | None) -> NDArray[np.bool_]:
        visible = np.zeros((len(self.rows), len(self.slots)), dtype=bool)
        columns, row, width = np.arange(0), 0, 0
        for run, shared in zip(self._runs, self._shared, strict=True):
            own = len(run.slots) - shared
            columns = np.concatenate([columns[:shared], np.arange(width, width + own)])
            distance = run.positions[:, None] - np.arange(len(columns))
            seen = (distance >= 0) & (distance < (window or len(columns)))
            visible[row : row + run.size, columns] = seen
            row, width = row + run.size, width + own
        return visible


class ExactBlock(Block):
    """One run whose tokens attend one by one, so that no sum depends on what else is there."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
        outputs = []
        for token, position in zip(query.split(1), self._runs[0].positions.tolist(), strict=True):
            seen = slice(max(0, position + 1 - layer.window) if layer.window else 0, position + 1)
            outputs.append(_attention(token, keys[seen], values[seen], None, layer.scale))
        return torch.cat(outputs)


def _attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float | None
) -> Tensor:
    """The query is [token, key head, query head of it, width], and so is the result.

    The query heads of one key head count as more tokens, so that keys are never repeated.
    """
    output = scaled_dot_product_attention(
        query.transpose(0, 1).flatten(1, 2)[None],
        keys.transpose(0, 1)[None],
        values.transpose(0, 1)[None],
        attn_mask=bias,
        scale=scale,
    )
    return torch.unflatten(output[0], 1, (len(query), -1)).transpose(0, 1)


def plan_blocks(runs: list[Run], call_cost: int, device: torch.device) -> list[Block]:
    """Join neighbours in the tree while that is cheaper than a block of their own, which costs
    as much as `call_cost` query-key pairs beside its work."""
    plans: list[tuple[list[Run], list[int]]] = []
    queries = slots = 0
    for run in sorted(runs, key=lambda run: run.slots.tobytes()):
        length = len(run.slots)
        shared = _common_length(plans[-1][0][-1].slots, run.slots) if plans else 0
        joined = (slots + length - shared) * (queries + run.size + _READ_COST)
        apart = slots * (queries + _READ_COST) + length * (run.size + _READ_COST) + call_cost
        if not plans or joined > apart or queries + run.size > MAX_QUERIES:
            plans.append(([], []))
            queries = slots = shared = 0
        plans[-1][0].append(run)
        plans[-1][1].append(shared)
        queries, slots = queries + run.size, slots + length - shared
    return [Block(*plan, device) for plan in plans]


def _common_length(first: Ints, second: Ints) -> int:
    # Paths in a tree never meet again once they have parted.
    length = min(len(first), len(second))
    return int(np.count_nonzero(first[:length] == second[:length]))


@dataclass
class Pass:
    """One forward pass: row i is written to `slots[i]`, and rows beyond them are padding."""

    cache: KVCache
    slots: Tensor
    blocks: list[Block]
    layers: list[Layer]
    """Filled as the model calls on its layers."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = self.cache.write(len(self.layers), self.slots, key, value)
        self.layers.append(layer)
        query = query.to(keys.dtype).unflatten(1, (keys.shape[1], -1))
        output = query.new_zeros(*query.shape[:-1], values.shape[-1])
        for block in self.blocks:
            read = keys.index_select(0, block.slots), values.index_select(0, block.slots)
            result = block.attend(query.index_select(0, block.rows), *read, layer)
            output.index_copy_(0, block.rows, result)
        return output.flatten(1, 2)


_current: ContextVar[Pass] = ContextVar("pass")


@contextmanager
def attending(config: Any, current: Pass) -> Iterator[None]:
    """Steer a model for one pass only: the trainer may run it with an attention of its own."""
    before, config._attn_implementation = config._attn_implementation, _NAME
    token = _current.set(current)
    try:
        with sdpa_kernel(_KERNELS):
            yield
    finally:
        _current.reset(token)
        config._attn_implementation = before


def _cache_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in SCORE_OPTIONS):
        raise NotImplementedError("it changes its attention scores")
    layer = Layer(options.get("scaling"), options.get("sliding_window"))
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return _current.get().attend(query, key, value, layer)[None], None


AttentionInterface.register(_NAME, _cache_attention)
