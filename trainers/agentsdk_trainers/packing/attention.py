"""Attention over a pack: a node sees its ancestors and itself, and the cost follows those pairs.

    attend = tree_attention(pack, device)          # once a pack
    output = attend(query, key, value, options)    # in every layer

All tensors are [1, heads, nodes, head size]; keys and values may have fewer heads than queries.
"""

from collections.abc import Callable

from torch import Tensor

from agentsdk.models.attention import AttentionOptions
from agentsdk.models.devices import Device
from agentsdk_trainers.packing.blocks import MIN_BLOCK, BlockAttention
from agentsdk_trainers.packing.flex import FlexAttention
from agentsdk_trainers.packing.pack import Pack

Attention = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def tree_attention(pack: Pack, device: Device) -> Attention:
    # A pack of one block gains nothing from FlexAttention, whose short shapes compile apart.
    if device.flex_attention and len(pack.tokens) > MIN_BLOCK:
        return FlexAttention(pack, device)
    return BlockAttention(pack, device)
