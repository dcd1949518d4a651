"""The engine: requests go to a pool of vLLM servers, and weights reach them between requests."""

import math
import os
import resource
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import anyio

from agentsdk.common.log import warn_once
from agentsdk.common.threads import in_thread
from agentsdk.config import Base, Config, Sampling
from agentsdk.engines.base import Engine, Generation, Request, Scorer
from agentsdk.engines.vllm import probes
from agentsdk.engines.vllm.launch import Launcher, launch_here
from agentsdk.engines.vllm.member import Flight, Member
from agentsdk.engines.vllm.pool import Pool
from agentsdk.engines.vllm.requirements import check_context, check_trainable
from agentsdk.engines.vllm.server import ModelCard, ServerError
from agentsdk.engines.vllm.updates import Updates
from agentsdk.engines.vllm.watch import Watch
from agentsdk.errors import EngineError, Stalled
from agentsdk.models.pretrained import load_architecture, load_tokenizer
from agentsdk.models.routing import RouterSizes, recorded_sizes
from agentsdk.models.weights import Weights, adapter_weights

_OPEN_FILES = 1 << 16
_FAREWELL_SECONDS = 2
_ROUTING_WARNING = (
    "vLLM did not say which experts it used, or what it said is not valid, so the trainer's router "
    "chooses for those tokens. rollout/unknown_routing is their share. Start the server with "
    "--enable-return-routed-experts, or set trainer.routing_replay=false."
)
_MODE_WARNING = (
    "vLLM's logprobs cannot be used with these sampling settings, so the trainer will use its "
    "own. A temperature other than 1 needs --logprobs-mode processed_logprobs, and top-k or "
    "top-p needs raw_logprobs; no mode supports both at once."
)


class VllmEngine(Engine):
    """Uses the servers of `engine.url`, or else starts some, through `launcher` if given."""

    _pool: Pool
    _updates: Updates
    _watch: Watch
    _vocabulary: int
    _routers: RouterSizes | None

    def __init__(self, config: Config, base: Base, *, launcher: Launcher | None = None) -> None:
        self._config = config
        self._base = base
        self._engine, self._model = base.engine, base.model
        self._launcher = launcher or partial(launch_here, config, base)
        self._modes: dict[str, probes.LogprobsMode] = {}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        _allow_many_sockets()
        async with AsyncExitStack() as stack:
            started = [] if self._engine.url else stack.enter_context(self._launcher())
            members = [Member(url) for url in self._engine.url]
            members += [Member(p.url, p, f"{self._base.name}-{i}") for i, p in enumerate(started)]
            stall = self._engine.stall_timeout or _default_stall(self._config.rollout.timeout)
            self._pool = Pool(members, stall)
            self._updates = Updates(self._config, self._base, self._pool)
            start_seconds = self._engine.start_timeout
            self._watch = Watch(self._pool, self._updates, self._refresh, start_seconds)
            stack.push_async_callback(self._close)
            architecture = await in_thread(load_architecture, self._base.first)
            self._vocabulary = architecture.get_text_config().vocab_size
            self._routers = await in_thread(recorded_sizes, self._config, self._base)
            await self._watch.start()
            for name, policy in self._base.items():
                if policy.adapter:
                    await self.update_weights(name, adapter_weights(policy.adapter), 0)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def generate(self, request: Request) -> Generation:
        """One try, unless it was our own weight update that left it with nothing."""
        group = request.group_id or request.rollout_id
        while True:
            await self._updates.restore_discarded()
            member = await self._pool.choose(group)
            updates_before = self._updates.count
            try:
                generation = await self._complete(request, member)
            except EngineError as error:
                undisturbed = self._pool.is_open and self._updates.count == updates_before
                if isinstance(error, ServerError) and not undisturbed:
                    continue
                if error.retryable:
                    self._pool.move(group, member)
                error.server = member.name
                raise
            # A reply that outlasts an update may have been sampled before it or after it.
            known_version = self._updates.count == updates_before
            if known_version and (generation.token_ids or self._pool.is_open):
                return generation

    async def score(self, policy: str, token_ids: list[int], start: int) -> list[float]:
        member = await self._pool.choose("")
        # A prompt must leave room for a token, so the last one of a full context stays unknown.
        prompt = token_ids[: (member.card.max_model_len or len(token_ids) + 1) - 1]
        try:
            # A long prompt takes many of the server's steps, but at most one for each token.
            with member.flying(Flight(self._pool.clock(), len(prompt))):
                values = await member.score(self._served_as(policy, member)[0], prompt)
        except EngineError as error:
            if error.retryable:
                self._pool.move("", member)
            raise
        return (values + [math.nan] * (len(token_ids) - len(values)))[start:]

    async def check_tokenizer(self) -> None:
        await self._updates.restore_discarded()
        tokenizer = await in_thread(load_tokenizer, self._base.first)
        for member in self._pool.up:
            await probes.check_tokenizer(member, tokenizer)

    def gives_logprobs(self, sampling: Sampling) -> bool:
        return all(mode.suits(sampling) for mode in self._modes.values())

    async def update_weights(self, policy: str, weights: Weights, version: int) -> None:
        from agentsdk.models.stored import StoredWeights

        check_trainable(self._config, self._base, self._pool.up)
        await self._updates.publish(policy, StoredWeights(weights, self._base[policy]), version)

    async def verify(self, policy: str, score: Scorer) -> None:
        check_trainable(self._config, self._base, self._pool.up)
        tokenizer = await in_thread(load_tokenizer, self._base.first)
        tempered = Sampling(temperature=self._config.sampling.temperature or 1)
        temperature = tempered.temperature if self.gives_logprobs(tempered) else 1.0
        for member in self._pool.up:
            model, _ = self._served_as(policy, member)
            await probes.check_tokenizer(member, tokenizer)
            limit = probes.tolerance(self._config.trainer, member.workers[0])
            await probes.check_logprobs(member, model, tokenizer, score, temperature, limit)

    @asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        if self._engine.url or not self._engine.share_devices:
            yield
            return
        async with self._pool.closed(lends_devices=True):
            keep = not self._updates.discard_weights()
            await self._pool.each(partial(Member.sleep, keep_weights=keep))
            yield
            if keep:  # else the next update wakes them
                await self._pool.each(Member.wake)

    async def _complete(self, request: Request, member: Member) -> Generation:
        sampling = _fitted(request, member)
        model, version = self._served_as(request.policy, member)
        identity, sent = member.identity, anyio.current_time()
        start = request.routing_from
        routing = (self._routers, start) if self._routers and start is not None else None
        with member.flying(Flight(self._pool.clock(), sampling.max_tokens)):
            reply = await member.complete(
                model, request.token_ids, sampling, request.seed, version, routing
            )
            if routing and reply.routing is None and reply.finish_reason != "abort":
                warn_once(_ROUTING_WARNING)
            # A server that restarted answers as before, but from the weights that it started with.
            if self._updates.replace_base and not (
                await self._updates.holds(member, sent) and member.identity == identity
            ):
                raise ServerError(f"{member.url} has restarted, and lost its weights.")
            return replace(self._checked(reply, sampling, member), server=member.name)

    def _served_as(self, policy: str, member: Member) -> tuple[str, int]:
        """The model to ask for, and its version. An adapter starts as the bare base."""
        update = self._updates.current.get(policy)
        if update is None:
            return member.card.id, 0
        return update.label if update.adapter else member.card.id, update.version

    def _checked(self, generation: Generation, sampling: Sampling, member: Member) -> Generation:
        ids = generation.token_ids
        if len(ids) > sampling.max_tokens or max(ids, default=0) >= self._vocabulary:
            raise EngineError(
                f"{member.url} gave {len(ids)} tokens with ids up to {max(ids)}, where at most "
                f"{sampling.max_tokens} tokens with ids below {self._vocabulary} were expected. "
                f"Does it serve {self._model}?"
            )
        if not self.gives_logprobs(sampling):
            warn_once(_MODE_WARNING)
            return replace(generation, logprobs=[math.nan] * len(ids))
        if math.isnan(sum(generation.logprobs)):
            warn_once("vLLM gave logprobs that are missing or not valid. They count as unknown.")
        return generation

    async def _refresh(self, member: Member) -> None:
        if member.asleep and self._updates.discarded:
            return
        await member.wake()  # it may have been left out while it slept
        await member.identify()
        check_context(self._base, member)
        member.answers, member.problem = True, "it waits for the next update of the weights."
        if await self._updates.catch_up(member):
            self._modes[member.url] = await self._measure_mode(member)
            member.up = True
            if not _may_serve(member.card, self._model):
                warn_once(f"{member.url} serves {member.card.id}. Is that {self._model}?")

    async def _measure_mode(self, member: Member) -> probes.LogprobsMode:
        """The other servers wait for this, so only a lone one may take its time."""
        with anyio.move_on_after(self._pool.stall_seconds if self._pool.members[1:] else None):
            return await probes.measure_mode(member)
        raise Stalled("it has sampled nothing within engine.stall_timeout.")

    async def _close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._watch.stop()
            for member in self._pool.members:
                # An adapter that stays behind is harmless: no other run asks for its name.
                with anyio.move_on_after(_FAREWELL_SECONDS), suppress(EngineError):
                    await self._updates.unload_adapters(member)
                await member.disconnect()
            self._updates.close()


def _default_stall(rollout_timeout: float) -> float:
    return min(max(rollout_timeout / 10, 2.0), 120.0)


def _may_serve(card: ModelCard, model: str) -> bool:
    """By name, unless both are folders of this machine: every run exports to one named `model`."""
    if card.root and os.access(card.root, os.R_OK) and Path(model).is_dir():
        return Path(card.root).samefile(model)
    return Path(model).name in {Path(name).name for name in (card.id, card.root) if name}


def _fitted(request: Request, member: Member) -> Sampling:
    """A server may have been started with less context than the model has."""
    limit = member.card.max_model_len
    room = (limit or math.inf) - len(request.token_ids)
    if not 0 < room < request.sampling.max_tokens:
        return request.sampling
    warn_once(
        f"{member.url} ends replies at {limit} tokens per chat. Set context_length to that number."
    )
    return request.sampling.model_copy(update={"max_tokens": room})


def _allow_many_sockets() -> None:
    """Each request in flight holds one, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
