"""Decoding on a CPU, with fewer and larger operations in each layer.

A pass of a few tokens streams all weights through the processor's caches, so each small operation
between two products starts cold and costs several times its usual. transformers' layer has about a
hundred of them. For the families whose layer is Llama's, `_FusedLayer` computes the same with far
fewer. The probe compares it with the model's own code before it is used.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from agentsdk.runtime.engines.embedded.batched import BatchedDecoder
from agentsdk.runtime.models.cpu_kernels import rotate, swiglu
from agentsdk.runtime.models.cpu_matmul import DecodingProducts, Forwards
from agentsdk.runtime.models.devices import HOST

_LAYERS = {
    "transformers.models.llama.modeling_llama.LlamaDecoderLayer",
    "transformers.models.mistral.modeling_mistral.MistralDecoderLayer",
    "transformers.models.qwen2.modeling_qwen2.Qwen2DecoderLayer",
    "transformers.models.qwen3.modeling_qwen3.Qwen3DecoderLayer",
}


def _fusable_layers(model: Any) -> list[nn.Module]:
    return [
        layer
        for layer in model.modules()
        if f"{type(layer).__module__}.{type(layer).__name__}" in _LAYERS
        and layer.self_attn.config.hidden_act == "silu"
    ]


class FusedDecoder(BatchedDecoder):
    @staticmethod
    def suits(plain: BatchedDecoder) -> bool:
        """On an accelerator, graphs save more. In bfloat16, the model rounds between operations."""
        on_host = plain.device.type == HOST.type
        return on_host and plain.dtype == torch.float32 and bool(_fusable_layers(plain.model))

    def _faster_forwards(self, products: DecodingProducts) -> Forwards:
        layers: Forwards = {x: _FusedLayer(x, products) for x in _fusable_layers(self.model)}
        return layers | super()._faster_forwards(products)


class _Norm:
    """An RMS norm in four operations, where `rms_norm` takes twice as long."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        width = weight.shape[-1]
        self._weight = weight.detach() * math.sqrt(width)
        self._floor = torch.tensor(math.sqrt(width * epsilon))

    def __call__(self, states: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        return (states * self._weight).div_(lengths.hypot_(self._floor))


class _FusedLayer:
    """The forward method of a decoder layer, for one row of tokens and one version of weights."""

    def __init__(self, layer: Any, products: DecodingProducts) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._attention, self._config = attention, attention.config
        self._eager = sys.modules[type(layer).__module__].eager_attention_forward
        self._qkv = products.of(attention.q_proj, attention.k_proj, attention.v_proj)
        self._output = products.of(attention.o_proj)
        self._gate_up = products.of(mlp.gate_proj, mlp.up_proj)
        self._down = products.of(mlp.down_proj)
        epsilon = self._config.rms_norm_eps
        self._attention_norm = _Norm(layer.input_layernorm.weight, epsilon)
        self._mlp_norm = _Norm(layer.post_attention_layernorm.weight, epsilon)

        queries, keys = self._config.num_attention_heads, self._config.num_key_value_heads
        self._heads = (queries, keys)
        self._head_size = attention.head_dim
        self._head_norm = None
        if hasattr(attention, "q_norm"):  # Qwen3
            by_head = [attention.q_norm.weight] * queries + [attention.k_norm.weight] * keys
            self._head_norm = _Norm(torch.stack(by_head)[:, None], epsilon)
        # Qwen has a window for each layer, and Mistral one for all.
        owner = attention if hasattr(attention, "sliding_window") else self._config
        self._window = getattr(owner, "sliding_window", None)

    def __call__(
        self,
        states: Tensor,
        *,
        attention_mask: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        **unused: Any,
    ) -> Tensor:
        normed = self._attention_norm(states)
        states = states + self._attend(normed, attention_mask, *position_embeddings)
        gate, up = self._gate_up(self._mlp_norm(states)).chunk(2, dim=-1)
        return states + self._down(swiglu(gate, up))

    def _attend(self, states: Tensor, mask: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        _, tokens, _ = states.shape
        heads = self._qkv(states).contiguous().view(1, tokens, -1, self._head_size)
        queries, keys = self._heads
        query_key, value = heads.transpose(1, 2).split_with_sizes([queries + keys, keys], dim=1)
        if self._head_norm is not None:
            query_key = self._head_norm(query_key)
        rotated = rotate(query_key, cos, sin[..., : self._head_size // 2])
        query, key = rotated.split_with_sizes(self._heads, dim=1)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self._config._attn_implementation, self._eager
        )
        output, _ = attend(
            self._attention,
            query,
            key,
            value,
            mask,
            scaling=self._attention.scaling,
            sliding_window=self._window,
        )
        return self._output(output.view(1, tokens, -1))
