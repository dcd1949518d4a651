"""The back ends, behind the one seam in `base`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from agentsdk.config import Config, PolicyConfig

if TYPE_CHECKING:
    from agentsdk_trainers.backends.base import Backend
    from agentsdk_trainers.cluster.placement import Placement


def open_backend(
    config: Config, policies: Mapping[str, PolicyConfig], *, placement: "Placement | None" = None
) -> "Backend":
    """The back end that `trainer.backend` names, for the policies of one base."""
    if config.trainer.backend == "local":
        from agentsdk_trainers.backends.transformers.local import LocalBackend

        return LocalBackend(config, policies)
    if placement is None:
        raise ValueError(f"The {config.trainer.backend} back end needs a placement on Ray.")
    return placement.backend(policies)
