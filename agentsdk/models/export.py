"""Write a policy as a folder that `AutoModelForCausalLM.from_pretrained` opens."""

import functools
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from agentsdk.config import LoraConfig, PolicyConfig
from agentsdk.errors import RunError
from agentsdk.models.shards import write_shards
from agentsdk.models.weights import NamedTensors, Weights
from agentsdk.store.files import sync


def export_policy(weights: Weights, policy: PolicyConfig, folder: Path) -> None:
    """Weights, config and tokenizer. `folder` is never half written, and a failure leaves it be.

    An adapter's export holds only the adapter, and names its base.
    """
    folder = folder.absolute()
    partial, previous = (folder.with_name(f".{folder.name}.{end}") for end in ("partial", "old"))
    if previous.exists() and not folder.exists():  # a kill came between the two renames below
        previous.rename(folder)
    _remove(partial)
    partial.mkdir(parents=True)
    try:
        _write(weights, policy, partial)
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        if folder.exists():
            _remove(previous)
            folder.rename(previous)
        partial.rename(folder)
        sync(folder.parent)
        _remove(previous)
    finally:
        _remove(partial)


def _write(weights: Weights, policy: PolicyConfig, folder: Path) -> None:
    dtypes = weights.send(functools.partial(_write_tensors, folder, policy.lora is not None))
    if not any(folder.glob("*.safetensors")):
        raise RunError(f"The trainer's nodes do not share {folder.parent} with this one.")
    if policy.lora:
        _write_adapter_config(policy.model, policy.lora, list(dtypes), folder)
    else:
        _write_config(policy.model, next(iter(dtypes.values())), folder)
    tokenizer = AutoTokenizer.from_pretrained(policy.model)
    if policy.chat_template:
        tokenizer.chat_template = Path(policy.chat_template).read_text(encoding="utf-8-sig")
    tokenizer.save_pretrained(folder)


def _write_tensors(folder: Path, adapter: bool, tensors: NamedTensors) -> dict[str, torch.dtype]:
    dtypes = {}

    def noted() -> NamedTensors:
        for name, tensor in tensors:
            dtypes[name] = tensor.dtype
            yield name, tensor

    try:
        if adapter:  # peft opens no shards.
            write_shards(noted(), folder, stem="adapter_model", shard_bytes=2**62)
        else:
            write_shards(noted(), folder)
    except SafetensorError as error:
        raise OSError(f"The weights cannot be written to {folder}: {error}") from error
    return dtypes


def _write_config(source: str, dtype: torch.dtype, folder: Path) -> None:
    # Of a model that also takes images, only the text part was loaded. This finds its config.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
    # Under the source's bfloat16, loading would round most of a short run's training away.
    model.config.dtype = dtype
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    found = cached_file(source, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False)
    if found:
        shutil.copyfile(found, folder / GENERATION_CONFIG_NAME)


def _write_adapter_config(source: str, lora: LoraConfig, names: list[str], folder: Path) -> None:
    import peft

    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in names}
    peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=str(Path(source).resolve()) if Path(source).is_dir() else source,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=sorted(layers),
    ).save_pretrained(folder)


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)
