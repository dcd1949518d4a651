"""Reads the settings of a LoRA adapter from the folder in which peft or a run saved it."""

import json
import os
from pathlib import Path
from typing import Any

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With any of these, an adapter is more than two matrices a layer with one scale.
_VARIANTS = (
    *("use_dora", "use_rslora", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"),
)
_PLAIN_STARTS = (None, True, False, "gaussian")


def is_adapter(model: object) -> bool:
    return isinstance(model, str) and os.path.isfile(Path(model, ADAPTER_CONFIG))  # noqa: PTH113


def adapter_keys(folder: str) -> dict[str, Any]:
    """The keys `model`, `adapter` and `lora` that stand for the adapter in `folder`."""
    try:
        saved = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
        Path(folder, ADAPTER_WEIGHTS).stat()
    except (OSError, ValueError) as error:
        raise ValueError(f"the adapter in {folder} cannot be read: {error}") from error
    variants = [key for key in _VARIANTS if saved.get(key)]
    # Methods such as PiSSA change the base's weights when the adapter is made.
    variants += ["init_lora_weights"] * (saved.get("init_lora_weights") not in _PLAIN_STARTS)
    if variants or saved.get("peft_type") != "LORA" or saved.get("bias", "none") != "none":
        raise ValueError(
            f"{folder} is not a plain LoRA adapter{''.join(f' ({key})' for key in variants)}. "
            "Merge it into its base model with peft, and name the merged model"
        )
    if not saved.get("base_model_name_or_path"):
        raise ValueError(f"{Path(folder, ADAPTER_CONFIG)} names no base_model_name_or_path")
    lora = {"rank": saved.get("r"), "alpha": saved.get("lora_alpha")}
    return {"model": saved["base_model_name_or_path"], "adapter": folder, "lora": lora}
