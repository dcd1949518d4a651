"""The weights of a policy's model and the files beside them, from its folder or the hub."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentsdk.config import LoraConfig, PolicyConfig
from agentsdk.errors import ConfigError
from agentsdk.policies.pretrained import load_architecture, reading

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SIDE_FILES = ("*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt")


def auto_class(architecture: "PreTrainedConfig") -> Any:
    """The auto class of transformers that opens this model with a head for text."""
    import transformers

    own_code = getattr(architecture, "auto_map", {})
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        if auto.__name__ in own_code or type(architecture) in auto._model_mapping:
            return auto
    raise ConfigError(
        f"The model {architecture.name_or_path!r} cannot be used: transformers has no causal "
        f"language model for its type, {architecture.model_type}."
    )


def empty_model(architecture: "PreTrainedConfig", trust_remote_code: bool) -> Any:
    """The model that loading would give, on the meta device: shapes without values."""
    import torch

    auto = auto_class(architecture)
    own_code = trust_remote_code and auto.__name__ in getattr(architecture, "auto_map", {})
    if not own_code and type(architecture) in auto._model_mapping:
        # Qwen3.5 and Llama 4 open as their text model. In transformers 5.5, only `from_pretrained`
        # picks its config.
        text = architecture.get_text_config()
        if auto._model_mapping[type(architecture)].config_class is type(text):
            architecture = text
    with torch.device("meta"):
        return auto.from_config(architecture, trust_remote_code=trust_remote_code)


def stored_rank(policy: PolicyConfig, lora: LoraConfig) -> int:
    """The highest rank that the adapter can have in an engine.

    Where transformers fuses an expert's gate and up projections, peft gives them twice the rank.
    """
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    rules = get_checkpoint_conversion_mapping(load_architecture(policy).model_type) or ()
    fused = any(".experts.*." in name for rule in rules for name in rule.source_patterns)
    return lora.rank * (2 if fused else 1)


def weight_files(policy: PolicyConfig) -> list[Path]:
    """The files that transformers would load the weights from. A hub model's are downloaded."""
    from transformers.utils import cached_file

    def find(name: str) -> Path | None:
        file = cached_file(policy.model, name, _raise_exceptions_for_missing_entries=False)
        return Path(file) if file else None

    with reading(policy):
        for name in _WEIGHT_FILES:
            if single := find(name):
                return [single]
            if index := find(f"{name}.index.json"):
                shards = json.loads(index.read_bytes())["weight_map"].values()
                return [Path(cached_file(policy.model, shard)) for shard in sorted(set(shards))]
        raise OSError(f"it has no {' or '.join(_WEIGHT_FILES)}.")


def last_change(policy: PolicyConfig) -> int:
    """When a file in the model's folder last changed, or 0 for a model on the hub."""
    return max((file.stat().st_mtime_ns for file in Path(policy.model).glob("*.*")), default=0)


def stored_tensors(policy: PolicyConfig) -> dict[str, "Tensor"]:
    """Every tensor of the checkpoint. They are mapped from the files, and read only when used."""
    from transformers.modeling_utils import load_state_dict

    tensors: dict[str, Tensor] = {}
    with reading(policy):
        for file in weight_files(policy):
            tensors |= load_state_dict(str(file))  # transformers 5.5 takes no `Path`
    return tensors


def side_files(policy: PolicyConfig) -> list[Path]:
    """The configs, tokenizer and processor files and code that lie beside the weights."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    folder = Path(policy.model)
    if not folder.is_dir():
        with reading(policy), disable_progress_bars():  # they would garble the run's own bar
            patterns = list(_SIDE_FILES)
            folder = Path(
                snapshot_download(policy.model, allow_patterns=patterns, ignore_patterns="*/*")
            )
    files = (file for pattern in _SIDE_FILES for file in folder.glob(pattern))
    return [file for file in files if not file.name.endswith(".index.json")]
