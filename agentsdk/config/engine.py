"""The `engine.*` keys."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from agentsdk.config.section import Section


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.query:
        raise ValueError("a URL is saved with the run, so it cannot hold a password or a query")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("a URL looks like http://127.0.0.1:8000")
    return url.rstrip("/")


def is_loopback(url: str) -> bool:
    """Calls to such a URL ignore proxy variables."""
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


Url = Annotated[str, AfterValidator(_http_url)]


class EngineConfig(Section):
    deterministic: bool = False
    """Embedded engine: replies do not depend on timing, so a synchronous run repeats exactly."""
    cache_gb: float = Field(2.0, gt=0)
    """Embedded engine: the most GiB that its key-value cache may take. Unless it is set, the memory
    plan chooses it."""
    memory_share: float | None = Field(None, gt=0, le=1)
    """The share of a device's memory that a started vLLM server takes (`gpu_memory_utilization`).
    By default the memory plan gives a colocated server what the trainer leaves."""
    url: tuple[Url, ...] = ()
    """Running vLLM servers: one URL or a list."""
    command: str | None = Field(None, min_length=1)
    """The `vllm` program to start."""
    args: tuple[str, ...] = ()
    """More arguments for `vllm serve`. They come last, so they win."""
    servers: int = Field(1, ge=1)
    """vLLM servers to start."""
    tensor_parallel: int = Field(1, ge=1)
    """Devices for each vLLM server that is started."""
    share_devices: bool = True
    """Started servers use the trainer's devices, and sleep while it trains."""
    start_timeout: float = Field(1800.0, gt=0)
    """Seconds that a started server may take to answer."""
    stall_timeout: float | None = Field(None, gt=0)
    """Seconds after which a vLLM server that samples nothing is left out. By default a tenth of
    `rollout.timeout`, between 2 and 120."""
    weight_transfer: Literal["shared_memory", "folder", "broadcast"] = "folder"
    """How new weights reach vLLM. Unless it is set, colocated servers that the run starts use
    `shared_memory`. Adapters always go through a folder."""

    @field_validator("url", mode="before")
    @classmethod
    def _one_or_many(cls, url: Any) -> Any:
        return [url] if isinstance(url, str) else url

    @field_validator("url")
    @classmethod
    def _server_roots(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(url.removesuffix("/v1") for url in urls))

    @model_validator(mode="after")
    def _colocated_transfer(self) -> Self:
        if self.share_devices and not self.url and "weight_transfer" not in self.model_fields_set:
            object.__setattr__(self, "weight_transfer", "shared_memory")
        return self

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        if self.url and self.command:
            raise ValueError("url uses running servers and command starts new ones: set only one")
        if self.deterministic and (self.url or self.command):
            raise ValueError("only the embedded engine is deterministic: drop url and command")
        return self


class ApiConfig(Section):
    base_url: Url
    """An OpenAI-compatible endpoint."""
    key_env: str = Field("OPENAI_API_KEY", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The name of the environment variable that holds its key."""
    timeout: float = Field(600.0, gt=0)
    """Seconds to wait for one whole reply before the request is tried again."""
    drop_fields: tuple[str, ...] = ()
    """Request fields that this endpoint refuses, such as `temperature` or `seed`."""
    extra_fields: dict[str, JsonValue] = {}
    """Fields to add to every request, such as `reasoning_effort`. They replace our own."""
