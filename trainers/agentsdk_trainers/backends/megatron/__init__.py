"""The Megatron-Core back end. Megatron is imported only once `MegatronBackend` is asked for."""

import warnings
from typing import TYPE_CHECKING, Any

from agentsdk.errors import import_extra
from agentsdk_trainers.backends.megatron.support import check_supported

__all__ = ["MegatronBackend", "check_supported"]

# What Megatron makes every rank print, and no user can act on.
_NOISE = r".*Apex (is|are) not installed|full scope is deprecated|`torch\.distributed\.\w+` is dep"

if TYPE_CHECKING:
    from agentsdk_trainers.backends.megatron.backend import MegatronBackend


def __getattr__(name: str) -> Any:
    if name != "MegatronBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    warnings.filterwarnings("ignore", _NOISE)
    import_extra("megatron.core", "megatron")
    from agentsdk_trainers.backends.megatron.backend import MegatronBackend

    return MegatronBackend
