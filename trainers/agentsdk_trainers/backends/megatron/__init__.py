"""The Megatron-Core back end. Megatron is imported only once `MegatronBackend` is asked for."""

import warnings
from typing import TYPE_CHECKING, Any

from agentsdk.errors import import_extra
from agentsdk_trainers.backends.megatron.support import check_supported

__all__ = ["MegatronBackend", "check_supported"]

if TYPE_CHECKING:
    from agentsdk_trainers.backends.megatron.backend import MegatronBackend


def __getattr__(name: str) -> Any:
    if name != "MegatronBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    warnings.filterwarnings("ignore", ".*Apex (is|are) not installed", module="megatron")
    import_extra("megatron.core", "megatron")
    from agentsdk_trainers.backends.megatron.backend import MegatronBackend

    return MegatronBackend
