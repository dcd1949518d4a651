"""The HTTP calls to one vLLM server."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import aiohttp
import orjson
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from agentsdk.common.limits import SERVER_REPLY, LimitError
from agentsdk.common.network import is_retryable
from agentsdk.common.retries import with_retries
from agentsdk.config import Sampling
from agentsdk.errors import EngineError, RunError
from agentsdk.policies.generation import Generation
from agentsdk.policies.routing import RouterSizes
from agentsdk.policies.usual_reply import ids_as_json
from agentsdk.policies.vllm_replies import (
    excerpt,
    parse_completion,
    parse_json,
    parse_piece,
    parse_prompt_logprobs,
)
from agentsdk.runtime.engines.vllm.images import NO_ROUTE, ImagePrompt

T = TypeVar("T")
retrying = partial(with_retries, first_wait=0.02)
"""For the engine's own calls. A rollout's are tried again by its policy."""

EXTENSION_PROTOCOL = 2
"""As in the extension, which cannot be imported without torch."""

_CONNECT_SECONDS = 30
_QUESTION_SECONDS = 30
_KEEP_ALIVE_SECONDS = 3  # vLLM closes an idle connection after 5
_NOT_FOUND = 404  # a server that restarted has lost its adapters
_UNKNOWN_ROUTE = b'{"detail":"Not Found"}'
_TOKEN_COUNTERS = (b"vllm:generation_tokens_total", b"vllm:prompt_tokens_total")
_NEUTRAL_SAMPLING = {
    "n": 1,
    "min_p": 0.0,
    "min_tokens": 0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,  # `stop_token_ids` has every end token
    "skip_special_tokens": False,  # a stop string may be one
    "logprobs": 0,
}
_NEUTRAL_FIELDS = {
    **_NEUTRAL_SAMPLING,
    "add_special_tokens": False,
    "stream": False,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}


class ServerError(EngineError):
    """The connection or the server failed, so it may be dead, or have restarted."""


class NoSuchRoute(ServerError):
    """The server was started without this route."""


class WorkerError(EngineError):
    """A method of the extension raised. The server is alive, and would do the same again."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retryable=False)


class ModelCard(BaseModel):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class WorkerState(BaseModel):
    label: str
    """Names the run that last loaded weights, if any has."""
    changed: bool
    dtype: str
    device: str
    takes_adapters: bool
    unsupported: str | None
    all_loaded: bool = False
    """Whether the last update gave it every one of its weights."""
    adapter_slots: int = 0
    protocol: int = 1
    """The version of the extension."""


class _Raised(BaseModel):
    agentsdk_error: str


class _Models(BaseModel):
    data: list[ModelCard] = Field(min_length=1)


class Server:
    """Every method raises `EngineError`. Proxy variables are ignored.

    Questions have a time limit. Work, such as loading weights, is for the caller to watch.
    """

    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self.key = key
        self.card = ModelCard(id="")
        self.workers: list[WorkerState] = []
        """Empty where the server lacks the worker extension."""
        self.identity = 0
        """Changes whenever this may be another process at the same address."""
        self.paused = False
        self.adapter_ids: dict[str, int] = {}
        """By name, the number under which its workers hold each adapter of this run."""
        self._session: aiohttp.ClientSession | None = None

    @property
    def has_extension(self) -> bool:
        """Whether its workers have this version of the extension."""
        return bool(self.workers) and self.workers[0].protocol == EXTENSION_PROTOCOL

    async def complete(
        self,
        model: str,
        token_ids: Sequence[int],
        sampling: Sampling,
        seed: int | None,
        version: int = 0,
        routing: tuple[RouterSizes, int] | None = None,
        on_tokens: Callable[[Generation], Awaitable[None]] | None = None,
    ) -> Generation:
        """One try. It states every field, or vLLM takes the model's `generation_config.json`."""
        request = {
            **_NEUTRAL_FIELDS,
            "model": model,
            "stream": on_tokens is not None,
            **_sampling_fields(sampling, seed, routing),
        }
        before, after = b'{"prompt":', b"," + orjson.dumps(request).removeprefix(b"{")
        data = ids_as_json(token_ids, before, after)
        prompt = memoryview(data)[len(before) : -len(after)]

        async def on_line(line: bytes) -> None:
            piece = parse_piece(line, version, token_ids)
            if piece and on_tokens:
                await on_tokens(piece)

        body = await self._fetch(
            "POST", "/v1/completions", data, on_line=on_line if on_tokens else None
        )
        return parse_completion(body, version, token_ids, routing, prompt)

    async def score(self, model: str, token_ids: list[int]) -> list[float]:
        """One try at each token's logprob. vLLM must sample a token for that, which is dropped."""
        asked = {"model": model, "prompt": token_ids, "prompt_logprobs": 0, "max_tokens": 1}
        request = _NEUTRAL_FIELDS | asked | {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
        body = await self._fetch("POST", "/v1/completions", orjson.dumps(request))
        return parse_prompt_logprobs(body, token_ids)

    async def complete_with_images(
        self,
        model: str,
        prompt: ImagePrompt,
        sampling: Sampling,
        seed: int | None,
        version: int,
        routing: tuple[RouterSizes, int] | None,
    ) -> Generation:
        """As `complete`."""
        reply = await self._generate(model, prompt, _sampling_fields(sampling, seed, routing))
        generation = parse_completion(reply, version, prompt.echo, routing)
        if generation.token_ids:
            prompt.check_echo(reply)
        return generation

    async def score_with_images(self, model: str, prompt: ImagePrompt) -> list[float]:
        """As `score`."""
        fields = _sampling_fields(Sampling(max_tokens=1), None, None) | {"prompt_logprobs": 0}
        reply = await self._generate(model, prompt, fields)
        prompt.check_echo(reply)
        as_completion: Any = {"choices": [{"prompt_logprobs": reply.get("prompt_logprobs")}]}
        return parse_prompt_logprobs(as_completion, prompt.echo)

    async def _generate(self, model: str, prompt: ImagePrompt, sampling: dict[str, Any]) -> Any:
        """Only this route takes ids together with images."""
        request = {
            "model": model,
            **prompt.fields,
            "sampling_params": _NEUTRAL_SAMPLING | sampling,
            "return_token_ids": True,
        }
        data = bytes(memoryview(orjson.dumps(request)))
        try:
            return parse_json(await self._fetch("POST", prompt.route, data))
        except NoSuchRoute as error:
            raise RunError(f"{self.url} has no route {prompt.route}. {NO_ROUTE}") from error

    async def identify(self) -> None:
        """Learn what is served here, and whether its weights can be changed."""
        self.identity += 1
        cards = await self.models()
        self.card = next((card for card in cards if card.parent is None), cards[0])
        try:
            await self.read_workers()
        except EngineError:
            await self.ping()  # or a server that has just died would pass for one without it
            self.workers = []  # enough for sampling; training says what is missing

    async def models(self) -> list[ModelCard]:
        return (await self.ask("/v1/models", _Models)).data

    async def read_workers(self) -> None:
        self.workers = await self.rpc("agentsdk_state", WorkerState, seconds=_QUESTION_SECONDS)

    async def ping(self) -> None:
        await retrying(self.ping_once, _QUESTION_SECONDS, retries=2)

    async def ping_once(self, seconds: float) -> None:
        await self._fetch("GET", "/health", None, seconds)

    async def is_open_to_all(self) -> bool:
        """Whether it answers without its key, on a route that vLLM itself does not guard."""
        stranger = Server(self.url, key=None)
        try:
            await stranger.ping()
        except EngineError:
            return False
        finally:
            await stranger.disconnect()
        return True

    async def pause(self) -> None:
        """Requests in flight end with their tokens so far, and cached prefixes are dropped."""
        self.paused = True
        await self.post("/pause?mode=abort&clear_cache=true")

    async def resume(self) -> None:
        await self.post("/resume")
        self.paused = False

    async def tokens_generated(self, seconds: float) -> tuple[bytes, ...]:
        """vLLM's own counters, which move while no reply is finished yet."""
        lines = (await self._fetch("GET", "/metrics", None, seconds)).splitlines()
        return tuple(line for line in lines if line.startswith(_TOKEN_COUNTERS))

    async def post(self, path: str, payload: dict[str, Any] | None = None, tries: int = 3) -> None:
        data = orjson.dumps(payload or {})
        await retrying(self._fetch, "POST", path, data, retries=tries - 1)

    async def rpc(
        self,
        method: str,
        returns: Any,
        *,
        tries: int = 3,
        seconds: float | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Call a method of the extension on every worker."""
        results: Any = dict[str, list[_Raised | returns]]
        payload = {"method": method, "kwargs": kwargs}
        reply = await self.ask("/collective_rpc", results, payload, tries, seconds)
        if not reply.get("results"):
            raise EngineError(f"{self.url} gave no results for {method}.")
        for result in reply["results"]:
            if isinstance(result, _Raised):
                raise WorkerError(f"{method} failed in {self.url}: {result.agentsdk_error}")
        return list(reply["results"])

    async def ask(
        self,
        path: str,
        returns: type[T],
        payload: dict[str, Any] | None = None,
        tries: int = 5,
        seconds: float | None = _QUESTION_SECONDS,
    ) -> T:
        async def once() -> T:
            method, data = ("GET", None) if payload is None else ("POST", orjson.dumps(payload))
            body = await self._fetch(method, path, data, seconds)
            try:
                return TypeAdapter(returns).validate_python(parse_json(body))
            except ValidationError as error:
                raise EngineError(f"{self.url}{path} is not vLLM's: {excerpt(body)}") from error

        return await retrying(once, retries=tries - 1)

    async def disconnect(self) -> None:
        """Requests in flight fail. A later call connects again."""
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _fetch(
        self,
        method: str,
        path: str,
        data: bytes | None = None,
        seconds: float | None = None,
        on_line: Callable[[bytes], Awaitable[None]] | None = None,
    ) -> bytes:
        self._session = self._session or _open_session(self.key)
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        try:
            async with self._session.request(
                method, self.url + path, data=data, timeout=timeout, allow_redirects=False
            ) as response:
                body = await _read(response, on_line)
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"{self.url}{path}: {type(error).__name__}: {error}") from error
        except LimitError as error:
            raise EngineError(f"{self.url}{path}: {error}.", retryable=False) from error
        if response.status != 200:
            raise _refusal(f"{self.url}{path}", response.status, body, self.key)
        return body


def _sampling_fields(
    sampling: Sampling, seed: int | None, routing: tuple[RouterSizes, int] | None
) -> dict[str, Any]:
    fields = {
        "seed": seed,
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "stop": sampling.stop,
        "stop_token_ids": sampling.stop_token_ids,
    }
    return fields | ({"routed_experts_prompt_start": routing[1]} if routing else {})


def _open_session(key: str | None) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers,
    )


async def _read(
    response: aiohttp.ClientResponse, on_line: Callable[[bytes], Awaitable[None]] | None
) -> bytes:
    """The whole body. `on_line` gets each of its lines as soon as that is complete."""
    SERVER_REPLY.check_size(response.content_length or 0)
    chunks = []
    size = 0
    unfinished = b""
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        SERVER_REPLY.check_size(size)
        if on_line:
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in lines:
                await on_line(line)
    return b"".join(chunks)


def _refusal(address: str, status: int, body: bytes, key: str | None) -> EngineError:
    if key:  # a proxy may echo the request's headers
        body = body.replace(key.encode(), b"[key]")
    message = f"{address} answered {status}: {excerpt(body)}"
    if status == 401:
        message += ". Put the server's key in VLLM_API_KEY."
    if status == _NOT_FOUND and body == _UNKNOWN_ROUTE:
        return NoSuchRoute(message)
    if is_retryable(status) or status == _NOT_FOUND:
        return ServerError(message)
    return EngineError(message, retryable=False)
