"""Where each value of a rank's Megatron parameters lies in the Hugging Face tensors.

A rank holds a tensor-parallel slice of some layers, with q, k and v fused, as are gate and up. The
optimizer flattens that and cuts it anywhere between the data-parallel ranks. Described as
rectangles of Hugging Face tensors, all of it is read, exported and saved in one way.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

_EMBEDDING = "model.embed_tokens.weight"
_RENAMED = {
    "input_layernorm": "input_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc2": "mlp.down_proj",
}


@dataclass(frozen=True, slots=True)
class Piece:
    """A view of this rank's memory that is a rectangle of the whole tensor `name`."""

    name: str
    whole: torch.Size
    offsets: torch.Size
    values: Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(
            slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True)
        )


@dataclass(frozen=True, slots=True)
class _Band:
    """The next `rows` rows of a parameter start at this row and column of the tensor `name`."""

    name: str
    rows: int
    row: int = 0
    column: int = 0


class Layout:
    def __init__(self, architecture: Any, tensor_rank: int, first_layer: int) -> None:
        self._architecture = architecture
        self._rank = tensor_rank
        self._first_layer = first_layer
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(architecture)
        self._head_size: int = skeleton.model.layers[0].self_attn.head_dim
        self.shapes: dict[str, torch.Size] = {n: p.shape for n, p in skeleton.named_parameters()}
        """Every whole tensor, tied ones once."""

    def pieces(self, parameter: str, shape: torch.Size, flat: Tensor, start: int) -> list[Piece]:
        """Cut up `flat`, which stands for the flattened parameter from the place `start` on."""
        pieces, width = [], shape[1:].numel()
        for band in self._bands(parameter, shape):
            whole = self.shapes[band.name]
            begin, end = max(start, 0), min(start + len(flat), band.rows * width)
            for at, rows, columns in _rectangles(begin, end, width):
                offsets = torch.Size([band.row + at // width, band.column + at % width])
                values = flat.narrow(0, at - start, rows * columns)
                values = values.view((rows, columns)[: len(whole)])
                pieces.append(Piece(band.name, whole, offsets[: len(whole)], values))
            start -= band.rows * width
        return pieces

    def _bands(self, parameter: str, shape: torch.Size) -> list[_Band]:
        if parameter == "decoder.final_layernorm.weight":
            return [_Band("model.norm.weight", shape[0])]
        if parameter.startswith("decoder.layers."):
            return self._layer_bands(parameter.removeprefix("decoder.layers."), shape)
        own_head = parameter == "output_layer.weight" and "lm_head.weight" in self.shapes
        name, row = "lm_head.weight" if own_head else _EMBEDDING, self._rank * shape[0]
        # The rows that pad the vocabulary belong to no tensor.
        return [_Band(name, min(shape[0], self.shapes[name][0] - row), row)]

    def _layer_bands(self, parameter: str, shape: torch.Size) -> list[_Band]:
        number, *path, leaf = parameter.split(".")
        module = ".".join(path)
        name = f"model.layers.{self._first_layer + int(number)}.{{}}.{leaf}".format
        if module == "self_attention.linear_qkv":
            heads = self._architecture.num_attention_heads // self._architecture.num_key_value_heads
            sizes = {"q": heads * self._head_size, "k": self._head_size, "v": self._head_size}
            groups = shape[0] // sum(sizes.values())
            return [
                _Band(name(f"self_attn.{part}_proj"), rows, group * rows)
                for group in range(self._rank * groups, (self._rank + 1) * groups)
                for part, rows in sizes.items()
            ]
        if module == "mlp.linear_fc1":
            rows = shape[0] // 2
            return [_Band(name(f"mlp.{p}_proj"), rows, self._rank * rows) for p in ("gate", "up")]
        column = self._rank * shape[1] if len(shape) == 2 else 0
        return [_Band(name(_RENAMED[module]), shape[0], column=column)]


def _rectangles(begin: int, end: int, width: int) -> Iterator[tuple[int, int, int]]:
    """A flat range as (start, rows, columns): the end of a row, whole rows, the start of a row."""
    while begin < end:
        columns = min(width - begin % width, end - begin)
        rows = (end - begin) // width if columns == width else 1
        yield begin, rows, columns
        begin += rows * columns
