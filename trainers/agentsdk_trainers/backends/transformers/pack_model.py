"""Run packs through a stock transformers model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from agentsdk.errors import ConfigError
from agentsdk.models.devices import Device
from agentsdk.models.loading import SCORE_OPTIONS
from agentsdk_trainers.packing.attention import Attention, ancestors, leaves, tree_attention
from agentsdk_trainers.packing.logprobs import TokenScores, chunk_rows, token_scores
from agentsdk_trainers.packing.pack import Pack

_TREE_ATTENTION = "agentsdk_tree"


@dataclass
class Tree:
    """What the model hands down to its attention layers, and what they asked of it."""

    attend: Attention
    calls: int = 0
    ignored: set[str] = field(default_factory=set)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    tree: Tree | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None:  # The model drops keyword arguments. `tree.calls` gives that away.
        return value.new_zeros(*query.shape[:3], value.shape[3]).transpose(1, 2).contiguous(), None
    tree.calls += 1
    asked = {"attention_mask": attention_mask} | {key: options.get(key) for key in SCORE_OPTIONS}
    tree.ignored.update(name for name, option in asked.items() if option is not None)
    return tree.attend(query, key, value, scaling).transpose(1, 2).contiguous(), None


AttentionInterface.register(_TREE_ATTENTION, _attention)


class PackModel(nn.Module):
    """A causal model whose one call takes a pack and gives its scores, inside `running`.

    With `as_tree` off, each path of the pack is a row of a padded batch, under the model's own
    attention. That is right for every causal model.
    """

    def __init__(self, model: Any, device: Device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.device, self.dtype = model, device, dtype
        self.as_tree = True
        self.last_tree: Tree | None = None
        self._own_attention = model.config._attn_implementation
        self._rows = chunk_rows(model.config.get_text_config().vocab_size, device)

    @property
    def layers(self) -> list[nn.Module]:
        return [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]

    @contextmanager
    def running(self, *, recompute: bool = False) -> Iterator[None]:
        """Spans the forward and backward passes, and leaves the model as an engine had it."""
        config = self.model.config
        if recompute and not self.layers:
            raise ConfigError(
                f"{config.model_type} models do not mark their layers for "
                "trainer.activation_checkpointing; turn it off."
            )
        with ExitStack() as stack:
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _TREE_ATTENTION if self.as_tree else self._own_attention
            # transformers' own checkpointing needs training mode, which turns dropout on.
            for layer in self.layers if recompute else ():
                again = functools.partial(checkpoint, layer.forward, use_reentrant=False)
                stack.enter_context(_forward_replaced(layer, again))
            yield

    def forward(self, pack: Pack, entropy: bool = False) -> TokenScores:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            hidden, output_type = self._run_tree(pack) if self.as_tree else self._run_padded(pack)
            head = functools.partial(self._logits, output_type)
            return token_scores(head, hidden, pack, rows=self._rows, entropy=entropy)

    def _run_tree(self, pack: Pack) -> tuple[Tensor, type]:
        self.last_tree = Tree(tree_attention(pack, self.device))
        output = self.model.get_decoder()(
            input_ids=self._tensor(pack.tokens[None]),
            position_ids=self._tensor(pack.positions[None]),
            use_cache=False,
            tree=self.last_tree,
        )
        return output.last_hidden_state.squeeze(0), type(output)

    def _run_padded(self, pack: Pack) -> tuple[Tensor, type]:
        paths = [np.append(ancestors(pack, leaf), leaf) for leaf in leaves(pack)]
        # Padding on the right needs no mask: no real token comes after it.
        ids = np.zeros((len(paths), max(map(len, paths))), np.int64)
        row_of = np.empty_like(pack.tokens)
        for row, path in enumerate(paths):
            ids[row, : len(path)], row_of[path] = pack.tokens[path], row
        output = self.model.get_decoder()(input_ids=self._tensor(ids), use_cache=False)
        hidden = output.last_hidden_state[self._tensor(row_of), self._tensor(pack.positions)]
        return hidden, type(output)

    def _logits(self, output_type: type, hidden: Tensor) -> Tensor:
        """The model's own forward with its decoder cut out: any cap or scale is then its own."""
        output = output_type(last_hidden_state=hidden[None])
        with _forward_replaced(self.model.get_decoder(), lambda *args, **kwargs: output):
            unused_ids = self._tensor([[0]])
            logits: Tensor = self.model(input_ids=unused_ids, use_cache=False).logits
        return logits.squeeze(0)

    def _tensor(self, array: object) -> Tensor:
        return torch.tensor(array, device=self.device.type)


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before is not None:
            vars(module)["forward"] = before
