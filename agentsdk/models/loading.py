"""One base model with an adapter for each LoRA policy, as engines and back ends hold it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from agentsdk.common.seeds import derive_seed
from agentsdk.config import Base, LoraConfig
from agentsdk.errors import ConfigError
from agentsdk.models.devices import Device

SCORE_OPTIONS = ("softcap", "s_aux", "position_bias")
"""Options by which a layer changes its attention scores. No attention of ours applies them."""


def load_model(base: Base, device: Device, dtype: torch.dtype, seed: int) -> nn.Module:
    """The causal model of one base, in eval mode, with only what is trained requiring gradients.

    The base is held in `dtype`. Adapters are float32, and start from their name and `seed` alone.
    """
    try:
        model: nn.Module = AutoModelForCausalLM.from_pretrained(base.model, dtype=dtype)
    except (OSError, ValueError) as error:
        raise ConfigError(f"The model {base.model!r} cannot be loaded: {error}") from error
    for name, policy in base.items():
        if policy.lora:
            _add_adapter(model, name, policy.lora, derive_seed(seed, "adapter", name))
    model.requires_grad_(False)
    for name, policy in base.items():
        if policy.trained:
            for weight in named_weights(model, name).values():
                weight.requires_grad_(True)
                if policy.lora:
                    weight.data = weight.data.float()
    return model.to(device.type).eval()


@contextmanager
def use_policy(model: nn.Module, policy: str | None) -> Iterator[None]:
    """Run with that policy's adapter alone. None, or a policy without one, is the bare base.

    A backward pass that recomputes activations belongs inside too.
    """
    layers = _adapted_layers(model)
    before = [layer._active_adapter for layer in layers]
    # peft's own `set_adapter` also rewrites `requires_grad`.
    for layer in layers:
        vars(layer)["_active_adapter"] = [] if policy is None else [policy]
    try:
        yield
    finally:
        for layer, active in zip(layers, before, strict=True):
            vars(layer)["_active_adapter"] = active


def named_weights(model: nn.Module, policy: str) -> dict[str, nn.Parameter]:
    """The policy's adapter under the names that peft saves, or else the base's own weights."""
    adapter, base = {}, {}
    for name, weight in model.named_parameters():
        layer, is_adapter, rest = name.partition(".lora_")
        if not is_adapter:
            base[name.replace(".base_layer.", ".")] = weight
            continue
        matrix, owner, *leaf = rest.split(".")
        if owner == policy:
            adapter[".".join(["base_model.model", layer, f"lora_{matrix}", *leaf])] = weight
    return adapter or base


def _adapted_layers(model: nn.Module) -> list[nn.Module]:
    if not hasattr(model, "peft_config"):
        return []
    return [module for module in model.modules() if "_active_adapter" in vars(module)]


def _add_adapter(model: nn.Module, name: str, lora: LoraConfig, seed: int) -> None:
    import peft

    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets) or "all-linear"
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`|fan_in_fan_out")
        torch.default_generator.manual_seed(seed)
        try:
            peft.inject_adapter_in_model(settings, model, adapter_name=name)
        except (KeyError, ValueError) as error:
            raise ConfigError(f"The adapter of policy {name!r} cannot be made: {error}") from error
