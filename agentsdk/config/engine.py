"""The `engine.*` keys."""

from typing import Literal

from pydantic import Field

from agentsdk.config.section import Section


class EngineConfig(Section):
    deterministic: bool = False
    """Embedded engine: replies do not depend on timing, so a synchronous run repeats exactly."""
    cache_gb: float = Field(2.0, gt=0)
    """Embedded engine: the most memory that its key-value cache may take."""
    url: tuple[str, ...] = ()
    """Running vLLM servers: one URL or a list."""
    command: str | None = None
    """The `vllm` program to start."""
    servers: int = Field(1, ge=1)
    """vLLM servers to start."""
    tensor_parallel: int = Field(1, ge=1)
    """Devices for each vLLM server that is started."""
    share_devices: bool = True
    """Started servers use the trainer's devices, and sleep while it trains."""
    weight_transfer: Literal["folder", "broadcast"] = "folder"
    """How new weights reach vLLM."""


class ApiConfig(Section):
    base_url: str
    """An OpenAI-compatible endpoint."""
    key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds its key."""
