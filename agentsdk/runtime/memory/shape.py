"""The sizes of a model that its memory and its arithmetic depend on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from agentsdk.config import LoraConfig, ModelGroup
from agentsdk.policies.pretrained import load_architecture, reading
from agentsdk.runtime.models.model_files import empty_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Shape:
    parameters: int
    embeddings: int
    """Parameters of the embeddings and the output layer. Tied ones count once."""
    experts: int
    """Parameters of the routed experts."""
    active: int
    """Parameters of the layers that one token is multiplied with."""
    experts_per_token: int
    layers: int
    hidden: int
    queries: int
    """Attention heads × head size."""
    keys: int
    """Key-value heads × head size."""
    head_size: int
    vocabulary: int
    norms_heads: bool
    can_recompute: bool
    quantised: bool
    splittable_heads: int
    """What tensor_parallel × context_parallel must divide."""
    linears: tuple[tuple[str, int], ...]
    """The name of each linear layer but the output, and its inputs + outputs."""

    @property
    def mlp(self) -> int:
        """The width of a gated MLP with as many parameters as one token meets in a layer."""
        attention = 2 * self.hidden * (self.queries + self.keys)
        return max(self.active // self.layers - attention, 0) // (3 * self.hidden)

    def adapter(self, lora: LoraConfig) -> int:
        """The parameters of an adapter."""
        return lora.rank * sum(
            size for name, size in self.linears if not lora.targets or name.endswith(lora.targets)
        )

    def forward_flops(self, tokens: int, pairs: int, scored: int) -> int:
        """For this many tokens, pairs that attend to each other, and rows of logits."""
        attention = 2 * pairs * self.queries * self.layers
        return 2 * (tokens * self.active + attention + scored * self.vocabulary * self.hidden)


def read_shape(model_group: ModelGroup) -> Shape:
    """Build the model on the meta device, which allocates nothing, and count its parameters."""
    from agentsdk.runtime.models.text import drop_towers

    architecture = load_architecture(model_group.first)
    with reading(model_group.first):
        model = empty_model(architecture, model_group.first.trust_remote_code)
    drop_towers(model)
    return _shape(model, architecture.get_text_config())


def _shape(model: "PreTrainedModel", config: "PreTrainedConfig") -> Shape:
    from torch import nn
    from transformers.modeling_layers import GradientCheckpointingLayer

    from agentsdk.runtime.models.text import attention_heads, splittable_heads

    modules = dict(model.named_modules())
    head = model.get_output_embeddings()
    tables = {m.weight for m in modules.values() if isinstance(m, nn.Embedding) or m is head}
    stacks = [w for name, w in model.named_parameters() if ".experts." in name and w.dim() == 3]
    parameters = sum(weight.numel() for weight in model.parameters())
    embeddings = sum(weight.numel() for weight in tables)
    experts = sum(weight.numel() for weight in stacks)
    counts = (getattr(config, key, None) for key in ("num_experts_per_tok", "top_k_experts"))
    chosen = next(filter(None, counts), 1) if stacks else 0
    heads = attention_heads(config)
    return Shape(
        parameters=parameters,
        embeddings=embeddings,
        experts=experts,
        active=parameters - embeddings - experts + chosen * sum(w[0].numel() for w in stacks),
        experts_per_token=chosen,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        queries=heads.queries * heads.size,
        keys=heads.keys * heads.size,
        head_size=heads.size,
        vocabulary=config.vocab_size,
        norms_heads=any(name.endswith(".q_norm") for name in modules),
        can_recompute=any(isinstance(m, GradientCheckpointingLayer) for m in modules.values()),
        splittable_heads=splittable_heads(config) or 1,
        quantised=bool(getattr(model.config, "quantization_config", None)),
        linears=tuple(
            (name, m.in_features + m.out_features)
            for name, m in modules.items()
            if isinstance(m, nn.Linear) and m is not head
        ),
    )
