"""Attention over a pack: a node sees its ancestors and itself, and the cost follows those pairs.

    attend = tree_attention(pack, device)    # once a pack
    output = attend(query, key, value)       # in every layer

All tensors are [1, heads, nodes, head size]; keys and values may have fewer heads than queries.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from agentsdk.models.devices import Device
from agentsdk_trainers.packing.pack import Ints, Pack

_MIN_BLOCK, _MAX_BLOCK = 256, 1024
"""Queries a call: enough to fill a kernel, and few beside their keys, so that little is masked."""
_MAX_KEPT_KEYS = 2048
"""A block with more keys is run again in the backward pass, which keeps memory linear."""
_FLEX_TILE = 128


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
    ) -> Tensor: ...


def tree_attention(pack: Pack, device: Device) -> Attention:
    # A pack of one block gains nothing from FlexAttention, whose short shapes compile apart.
    if not device.flex_attention or len(pack.tokens) <= _MIN_BLOCK:
        return _BlockAttention(pack, device)
    mask = flex_mask(pack, device)

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
        # Under autocast, rotary embedding leaves queries and keys in float32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        return _compiled_flex()(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)

    return attend


@dataclass(frozen=True, slots=True)
class _Block:
    """Consecutive nodes. All that they see outside the block are ancestors of the first."""

    start: int
    stop: int
    keys: Tensor
    chain: bool
    """An unbranched run from a root: plain causal attention, with no mask."""

    @property
    def kept(self) -> bool:
        return self.chain or len(self.keys) <= _MAX_KEPT_KEYS


class _BlockAttention:
    """One call of torch's fused attention for each block, on the keys that the block can see."""

    def __init__(self, pack: Pack, device: Device) -> None:
        self._ends = torch.tensor(pack.ends, device=device.type)
        self._blocks = list(_blocks(pack, device))
        self._masks = [self._mask(b) if b.kept and not b.chain else None for b in self._blocks]
        kept = [block.keys if block.kept else block.keys[:0] for block in self._blocks]
        self._kept_keys, self._kept_counts = torch.cat(kept), [len(keys) for keys in kept]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
    ) -> Tensor:
        # One gather and one split: slicing for each block would cost a whole gradient each.
        queries = query.split([block.stop - block.start for block in self._blocks], dim=2)
        keys = key.index_select(2, self._kept_keys).split(self._kept_counts, dim=2)
        values = value.index_select(2, self._kept_keys).split(self._kept_counts, dim=2)
        outputs = [
            _attend(q, k, v, mask, scale)
            if block.kept
            else checkpoint(self._gather_attend, block, q, key, value, scale, use_reentrant=False)
            for block, mask, q, k, v in zip(
                self._blocks, self._masks, queries, keys, values, strict=True
            )
        ]
        if len(outputs) == 1:
            return outputs[0]
        # Joined node by node, which is the layout that the output projection wants.
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)

    def _gather_attend(
        self, block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        key, value = key.index_select(2, block.keys), value.index_select(2, block.keys)
        return _attend(query, key, value, self._mask(block), scale)

    def _mask(self, block: _Block) -> Tensor:
        nodes = torch.arange(block.start, block.stop, device=block.keys.device)[:, None]
        return (block.keys <= nodes) & (nodes < self._ends[block.keys])


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    return scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def _blocks(pack: Pack, device: Device) -> Iterator[_Block]:
    size = len(pack.tokens)
    chains = _long_chains(pack)
    chain_starts = np.array([*chains, size])
    start = 0
    while start < size:
        if start in chains:
            stop = chains[start]
        else:
            length = min(max(int(pack.positions[start]) // 4, _MIN_BLOCK), _MAX_BLOCK)
            stop = min(start + length, int(chain_starts[chain_starts.searchsorted(start)]))
        keys = np.concatenate([ancestors(pack, start), np.arange(start, stop)])
        yield _Block(start, stop, torch.tensor(keys, device=device.type), start in chains)
        start = stop


def _long_chains(pack: Pack) -> dict[int, int]:
    """From a root to the node after its first leaf, where that is worth a call of its own."""
    roots = np.flatnonzero(pack.parents < 0)
    after_leaves = leaves(pack) + 1
    stops = after_leaves[after_leaves.searchsorted(roots, side="right")]
    long = stops - roots >= _MIN_BLOCK // 2
    return dict(zip(roots[long].tolist(), stops[long].tolist(), strict=True))


def ancestors(pack: Pack, node: int) -> Ints:
    return np.flatnonzero(pack.ends[:node] > node)


def leaves(pack: Pack) -> Ints:
    return np.flatnonzero(pack.ends == np.arange(1, len(pack.ends) + 1))


def flex_mask(pack: Pack, device: Device) -> BlockMask:
    """FlexAttention's mask, worked out from each tile's ends and never from all pairs of nodes."""
    size = len(pack.tokens)
    tiles = torch.arange(-(-size // _FLEX_TILE), device=device.type)
    # Padded with zeros, so that nothing sees a key past the end.
    ends = torch.tensor(np.pad(pack.ends, (0, -size % _FLEX_TILE)), device=device.type)
    least, greatest = ends.view(-1, _FLEX_TILE).aminmax(dim=1)
    rows = tiles[:, None]
    some_visible = (tiles <= rows) & (greatest > rows * _FLEX_TILE)
    all_visible = (tiles < rows) & (least >= (rows + 1) * _FLEX_TILE)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(
        *_listed(some_visible & ~all_visible),
        *_listed(all_visible),
        BLOCK_SIZE=_FLEX_TILE,
        mask_mod=visible,
        seq_lengths=(size, size),
    )


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """How many tiles of each row are set, and their places first."""
    tiles = tiles[None, None].int()
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=True)
    return compiled
