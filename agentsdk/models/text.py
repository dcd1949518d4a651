"""The part of a model that reads and writes text. A model may also take images or sound."""

from transformers import PreTrainedModel


def text_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """How the names in the decoder and the output layer start."""
    if model.config.get_text_config() is model.config:
        return ("",)
    parts = model.get_decoder(), model.get_output_embeddings()
    return tuple(f"{name}." for name, module in model.named_modules() if module in parts)


def drop_towers(model: PreTrainedModel) -> None:
    """Free the encoders of images and sound, which no text passes through."""
    prefixes = text_prefixes(model)
    towers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel)
        and name
        and not f"{name}.".startswith(prefixes)
        and not any(prefix.startswith(f"{name}.") for prefix in prefixes)
    ]
    for name in reversed(towers):
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, None)
