"""One base model with an adapter for each LoRA policy, as engines and back ends hold it.

`load_model` makes it, `use_policy` switches between its adapters, and `named_weights`,
`copy_weights` and `merge_adapter` read and change a policy's weights.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from agentsdk.common.seeds import derive_seed
from agentsdk.config import LoraConfig, ModelGroup
from agentsdk.config.adapters import is_adapter
from agentsdk.errors import ConfigError, RunError, did_you_mean
from agentsdk.policies.pretrained import load_architecture, reading
from agentsdk.runtime.models.checkpoint_names import CheckpointNames, checkpoint_names
from agentsdk.runtime.models.devices import Device
from agentsdk.runtime.models.expert_adapters import keep_adapters_apart
from agentsdk.runtime.models.hf_weights import ADAPTER_PREFIX, unserved_layers
from agentsdk.runtime.models.model_files import auto_class
from agentsdk.runtime.models.positions import fix_rotary_frequencies
from agentsdk.runtime.models.routers import expose_router_biases
from agentsdk.runtime.models.text import drop_towers, text_prefixes
from agentsdk.runtime.models.weights import Weights, adapter_weights

if TYPE_CHECKING:
    import peft

_PEFT_NOISE = (
    "Already found a `peft_config`|fan_in_fan_out|You have passed exclude_modules|"
    "Model has `tie_word_embeddings=True`"
)


def load_model(model_group: ModelGroup, device: Device, dtype: torch.dtype, seed: int) -> nn.Module:
    """The model group's causal model, in eval mode. Only what is trained requires gradients.

    It is held in `dtype`, and its adapters in float32. A new one follows from its name and `seed`.
    """
    model = _pretrained(model_group, dtype)
    unserved = tuple(f"{ADAPTER_PREFIX}{layer}.lora_" for layer in unserved_layers(model))
    for name, policy in model_group.items():
        if policy.adapter:
            _load_adapter(model, name, policy.adapter, checkpoint_names(policy))
        elif policy.lora:
            _add_adapter(model, name, policy.lora, derive_seed(seed, "adapter", name))
    model.requires_grad_(False)
    for name, policy in model_group.items():
        if policy.trained:
            # A layer that vLLM cannot adapt is trained only if `lora.targets` names it.
            asked_for = bool(policy.lora and policy.lora.targets)
            for key, weight in named_weights(model, name).items():
                weight.requires_grad_(asked_for or not key.startswith(unserved))
                if policy.lora:
                    weight.data = weight.data.float()
    if model_group.trains_all_weights:
        checkpoint_names(model_group.first).check(named_weights(model, model_group.name))
    return model.to(device.type).eval()


@contextmanager
def use_policy(model: nn.Module, policy: str | None) -> Iterator[None]:
    """Run with that policy's adapter alone. None, or a policy without one, uses no adapter.

    A backward pass that recomputes activations belongs inside too.
    """
    layers = adapted_layers(model)
    before = [layer._active_adapter for layer in layers]
    # peft's own `set_adapter` also rewrites `requires_grad`.
    for layer in layers:
        vars(layer)["_active_adapter"] = [] if policy is None else [policy]
    try:
        yield
    finally:
        for layer, active in zip(layers, before, strict=True):
            vars(layer)["_active_adapter"] = active


def named_weights(model: nn.Module, policy: str | None) -> dict[str, nn.Parameter]:
    """The policy's adapter under the names that peft saves, or else the text model's weights."""
    adapter: dict[str, nn.Parameter] = {}
    base: dict[str, nn.Parameter] = {}
    text = text_prefixes(model)
    for name, weight in model.named_parameters():
        if not name.startswith(text):
            continue
        layer, is_adapter, rest = name.partition(".lora_")
        if not is_adapter:
            base[name.replace(".base_layer", "")] = weight
            continue
        matrix, owner, *leaf = rest.split(".")
        if owner == policy:
            adapter[".".join(["base_model.model", layer, f"lora_{matrix}", *leaf])] = weight
    return adapter or base


def _drop_stray_window(text: Any) -> None:
    """A conversion may leave one where a family has none. It would apply only in decoding."""
    is_built_in = type(text).__module__.startswith("transformers.")
    has_window = getattr(text, "sliding_window", None)
    if is_built_in and has_window and not hasattr(type(text)(), "sliding_window"):
        text.sliding_window = None


def _pretrained(model_group: ModelGroup, dtype: torch.dtype) -> nn.Module:
    policy, architecture = model_group.first, load_architecture(model_group.first)
    if model_group.trains_all_weights and getattr(architecture, "quantization_config", None):
        raise ConfigError(
            f"The model {policy.model!r} is quantised, so its weights cannot be trained. "
            "Use a bfloat16 copy of it."
        )
    fix_rotary_frequencies(architecture, model_group.context_length)
    # transformers 5.5 would give Gemma 2 torch's fused attention, which ignores its cap on scores.
    if getattr(architecture.get_text_config(), "attn_logit_softcapping", None):
        architecture._attn_implementation = "eager"
    _drop_stray_window(architecture.get_text_config())
    with reading(policy):
        model, found = auto_class(architecture).from_pretrained(
            policy.model,
            config=architecture,
            dtype=dtype,
            trust_remote_code=policy.trust_remote_code,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
        text = text_prefixes(model)
        check_complete(found, lambda name: name.startswith(text))
    if model.base_model is model and hasattr(model, "model"):
        model.base_model_prefix = "model"  # Llama 4 names a part of its wrapper here.
    drop_towers(model)
    return cast(nn.Module, model)


def check_complete(loading_info: dict[str, Any], is_needed: Callable[[str], bool]) -> None:
    """transformers fills a tensor that it could not load with random numbers, and goes on."""
    missing = loading_info["missing_keys"]
    misshapen = {name for name, *_ in loading_info["mismatched_keys"]}
    for names, fault in ((missing, "are not in its files"), (misshapen, "have the wrong shape")):
        needed = sorted(filter(is_needed, names))
        if needed:
            raise ValueError(
                f"{len(needed)} of the tensors that its config.json calls for {fault}, "
                f"such as {needed[0]}."
            )


@torch.no_grad()
def copy_weights(targets: dict[str, nn.Parameter], weights: Weights) -> None:
    """Copy in place, so that an update needs the memory of one tensor."""
    missing = dict.fromkeys(targets)
    for name, tensor in weights.stream():
        if name not in targets:
            raise RunError(
                f"The update has an unknown weight {name!r}.{did_you_mean(name, targets)}"
            )
        if tensor.shape != targets[name].shape:
            shapes = f"{list(tensor.shape)}, not {list(targets[name].shape)}"
            raise RunError(f"The update gives {name!r} the shape {shapes}.")
        targets[name].copy_(tensor)
        missing.pop(name, None)
    if missing:
        raise RunError(f"The update lacks {len(missing)} weights, such as {next(iter(missing))!r}.")


def merge_adapter(model: nn.Module, policy: str) -> None:
    """Add the policy's adapter to the base's own weights.

    If it adapts the embeddings or the output layer, and those are tied, they become two tensors.
    """
    ends = [cast(Any, model).get_input_embeddings(), cast(Any, model).get_output_embeddings()]
    adapted = [layer for layer in ends if layer in adapted_layers(model)]
    if adapted and ends[0].weight is ends[1].weight:
        head = ends[1].get_base_layer() if ends[1] in adapted else ends[1]
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    for layer in adapted_layers(model):
        layer.merge(adapter_names=[policy])


def adapted_layers(model: nn.Module) -> list[Any]:
    """peft's layers. Each pass asks for them, so they are looked up once for a set of adapters."""
    if not hasattr(model, "peft_config"):
        return []
    adapters = tuple(cast(Any, model).peft_config)
    known: dict[tuple[str, ...], list[Any]] = vars(model).setdefault("_adapted_layers", {})
    if adapters not in known:
        known[adapters] = [x for x in model.modules() if "_active_adapter" in vars(x)]
    return known[adapters]


def _never_adapted(model: nn.Module) -> list[str]:
    """The linear layers that no text passes through, and routers that only subclass `Linear`."""
    text = text_prefixes(model)
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (not f"{name}.".startswith(text) or type(module).__name__.endswith("Router"))
    ]


def _add_adapter(model: nn.Module, name: str, lora: LoraConfig, seed: int) -> None:
    import peft

    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets) or "all-linear"
    )
    _inject(model, name, settings)
    # peft has rounded the new matrices to the base's type. Drawn again in float32, they are the
    # same on every back end, and do not start at the centres of bfloat16's rounding intervals.
    for weight in named_weights(model, name).values():
        weight.data = weight.data.float()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for layer in adapted_layers(model):
            layer.reset_lora_parameters(name, init_lora_weights=True)


def _load_adapter(model: nn.Module, name: str, folder: str, names: CheckpointNames) -> None:
    """Load it through peft, which fuses the pairs of single experts."""
    import peft

    if not is_adapter(folder):
        raise ConfigError(f"The adapter of policy {name!r} is not in {folder}.")
    _inject(model, name, peft.LoraConfig.from_pretrained(folder))
    weights = named_weights(model, name)
    for weight in weights.values():  # NaN shows which ones the file does not fill
        weight.data = torch.full_like(weight, math.nan, dtype=torch.float32)
    tensors = {}
    for key, tensor in adapter_weights(folder).stream():
        layer, dot_lora, matrix = key.removeprefix(ADAPTER_PREFIX).partition(".lora_")
        tensors[names.layer_in_memory(layer) + dot_lora + matrix] = tensor
    try:
        found = peft.set_peft_model_state_dict(model, tensors, name)
    except RuntimeError as error:
        raise ConfigError(f"The adapter in {folder} does not fit its base: {error}") from error
    unfilled = [key for key, weight in weights.items() if weight.isnan().any()]
    wrong = [*found.unexpected_keys, *unfilled]
    if wrong:
        raise ConfigError(f"The adapter in {folder} does not fit its base, as in {wrong[0]}.")


def _inject(model: nn.Module, name: str, settings: "peft.LoraConfig") -> None:
    import peft

    settings.exclude_modules = [*(settings.exclude_modules or ()), *_never_adapted(model)] or None
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _PEFT_NOISE)
        try:
            peft.inject_adapter_in_model(settings, model, adapter_name=name)
        except (KeyError, ValueError) as error:
            raise ConfigError(f"The adapter of policy {name!r} cannot be made: {error}") from error
    expose_router_biases(model)
    keep_adapters_apart(model)
