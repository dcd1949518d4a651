"""The `engine.*` keys."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PositiveFloat,
    field_validator,
    model_validator,
)

from agentsdk.config.section import AUTO, Auto, Section, or_auto

_CACHE_GB = 2.0


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.query:
        raise ValueError("a URL is saved with the run, so it cannot hold a password or a query")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("a URL looks like http://127.0.0.1:8000")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_http_url)]
Share = Annotated[float, Field(gt=0, le=1)]


class EngineConfig(Section):
    deterministic: bool = False
    """Make the embedded engine's replies independent of timing, so that a synchronous run is
    exactly reproducible. This is slower."""
    cache_gb: Annotated[float | Auto, or_auto(PositiveFloat)] = AUTO
    """Maximum size of the embedded engine's KV cache, in GiB. With `auto`, the memory plan
    chooses it."""
    memory_share: Annotated[float | Auto, or_auto(Share)] = AUTO
    """The share of a device's memory that a started vLLM server takes (`gpu_memory_utilization`).
    With `auto`, the memory plan gives a colocated server what the trainer leaves."""
    url: tuple[Url, ...] = ()
    """The URL of a vLLM server that is already running, or a list of such URLs."""
    command: str | None = Field(None, min_length=1)
    """The `vllm` program with which the run starts its own servers."""
    args: tuple[str, ...] = ()
    """Extra arguments for `vllm serve`. They come last, so they override the run's own."""
    servers: int = Field(1, ge=1)
    """Number of vLLM servers (replicas) to start."""
    tensor_parallel: int = Field(1, ge=1)
    """Tensor parallel size: the number of devices per vLLM server that the run starts. It must
    divide the model's attention heads."""
    share_devices: bool = True
    """If true, the servers that the run starts are colocated: they use the trainer's devices, and
    sleep while it trains. If false, they have their own devices (disaggregated)."""
    start_timeout: float = Field(1800.0, gt=0)
    """Time limit in seconds for a vLLM server to start."""
    stall_timeout: float | None = Field(None, gt=0)
    """A vLLM server that samples nothing for this many seconds is no longer used. By default, a
    tenth of `rollout.timeout`, but between 2 and 120. It also limits a server's silence while it
    pauses, sleeps or loads weights, where the default is 120."""
    weight_transfer: Literal["auto", "shared_memory", "folder", "broadcast"] = AUTO
    """Weight sync: how new weights reach vLLM. With `auto`, servers that the run starts use
    `shared_memory` if colocated and otherwise `broadcast`, and those of `url` use `folder`.
    Adapters always go through a folder."""

    @property
    def cache_bytes(self) -> int:
        """`cache_gb`, also where no memory plan has replaced `auto`."""
        return int((_CACHE_GB if self.cache_gb == AUTO else self.cache_gb) * 2**30)

    @field_validator("url", mode="before")
    @classmethod
    def _one_or_many(cls, url: Any) -> Any:
        return [url] if isinstance(url, str) else url

    @field_validator("url")
    @classmethod
    def _server_roots(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(url.removesuffix("/v1") for url in urls))

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        if self.url and self.command:
            raise ValueError("url uses running servers and command starts new ones: set only one")
        if self.deterministic and (self.url or self.command):
            raise ValueError("only the embedded engine is deterministic: remove url and command")
        return self


class ApiConfig(Section):
    base_url: Url
    """The base URL of an OpenAI-compatible endpoint."""
    key_env: str = Field("OPENAI_API_KEY", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The name of the environment variable that holds the API key."""
    timeout: float = Field(600.0, gt=0)
    """Seconds to wait for one whole reply before the request is tried again."""
    drop_fields: tuple[str, ...] = ()
    """Request fields that this endpoint refuses, such as `temperature` or `seed`."""
    extra_fields: dict[str, JsonValue] = {}
    """Fields to add to every request, such as `reasoning_effort`. They replace our own."""
