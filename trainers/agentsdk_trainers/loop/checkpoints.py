"""What a checkpoint holds beside weights and optimizers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentsdk.config import Config
from agentsdk.errors import ConfigError
from agentsdk_trainers.loop.schedule import Position


@dataclass(frozen=True, slots=True)
class Progress:
    """A run as it stands after `step`. The learning rate and all seeds follow from these."""

    step: int = 0
    position: Position = field(default_factory=lambda: Position(drawn=0, untrained=[]))
    versions: dict[str, int] = field(default_factory=dict)
    references: dict[str, list[str]] = field(default_factory=dict)
    line: dict[str, Any] = field(default_factory=dict)
    """The step's metrics. A run that stopped before their evaluation completes them on resuming."""
    state: dict[str, Any] = field(default_factory=dict)
    """`Run.state`."""


def identify_references(config: Config) -> dict[str, list[str]]:
    """The hashes of the weight files of each policy's hub model, where this machine has them.

    The model as first loaded is the KL reference and an adapter's base, and is in no checkpoint.
    The run folder notices a change to a local model, but a hub name can move to other weights.
    """
    from huggingface_hub import try_to_load_from_cache

    references = {}
    for name, policy in config.all_policies().items():
        if policy.api is None and not Path(policy.model).exists():
            cached = try_to_load_from_cache(policy.model, "config.json")
            files = Path(cached).parent.glob("*.safetensors") if isinstance(cached, str) else []
            if hashes := sorted(file.resolve().name for file in files):
                references[name] = hashes
    return references


def check_references(saved: dict[str, list[str]], found: dict[str, list[str]]) -> None:
    for name in saved.keys() & found.keys():
        if saved[name] != found[name]:
            raise ConfigError(
                f"The hub model of policy {name!r} has changed since this run began: its weights "
                f"were {saved[name]} and are {found[name]}. Set out= to a new folder."
            )
