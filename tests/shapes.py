"""The sizes of published models, as their config.json gives them."""

from transformers import AutoConfig

from tests.tiny import tiny_tokenizer

_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings"),
)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MODELS = {
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2, 128, 32_768, True), {}),
    "Qwen3-4B": ("qwen3", (2560, 9728, 36, 32, 8, 128, 40_960, True), {}),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4, 128, 40_960, False), _EXPERTS),
}


def save_shape(name, parent, **changes):
    """A model's folder with no weights, and with a tokenizer of one token a byte."""
    family, sizes, more = _MODELS[name]
    keys = dict(zip(_KEYS, sizes, strict=True)) | more | {"vocab_size": 151_936} | changes
    AutoConfig.for_model(family, **keys).save_pretrained(parent / name)
    tiny_tokenizer().save_pretrained(parent / name)
    return str(parent / name)
