"""`init/`: a run's own copy of the policies that `init_from` started it from.

With that copy, the run resumes and opens after its source has moved on or has been deleted.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentsdk.config import DEFAULT_POLICY, Config, LoraConfig
from agentsdk.config.adapters import adapter_keys, is_adapter
from agentsdk.config.run import FOLLOW_THE_MODEL
from agentsdk.store.files import read_versioned, write_versioned

START = Path("init", "start.json")


def start_folder(run: Path, policy: str) -> Path:
    return run / START.parent / policy


def write_start(run: Path, source: Path, step: int, references: Mapping[str, str | None]) -> None:
    """Commit the folders of these policies. Each has the KL reference that it keeps, or None."""
    write_versioned(run / START, {"run": str(source), "step": step, "policies": dict(references)})


def started_policies(run: Path) -> dict[str, str | None]:
    if not (run / START).exists():
        return {}
    return dict(read_versioned(run / START, "policies")["policies"])


def with_start(config: Config) -> Config:
    """The config in which each policy that `init_from` gave names its copy as its model."""
    if config.init_from is None:
        return config
    # What a policy took from the top level stays as it was when the top-level model changes.
    keys = {
        name: {key: getattr(policy, key) for key in FOLLOW_THE_MODEL}
        for name, policy in config.all_policies().items()
    }
    for name, reference in started_policies(config.out).items():
        keys[name] |= _model_keys(str(start_folder(config.out, name)))
        keys[name] |= {"kl_reference": reference} if reference else {}
    policies = {name: p.model_copy(update=keys[name]) for name, p in config.policies.items()}
    return config.model_copy(update=keys[DEFAULT_POLICY] | {"policies": policies})


def _model_keys(folder: str) -> dict[str, Any]:
    if not is_adapter(folder):
        return {"model": folder, "adapter": None}
    keys = adapter_keys(folder)
    return keys | {"lora": LoraConfig(**keys["lora"])}
