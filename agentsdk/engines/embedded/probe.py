"""Picks the fastest decoder that gives this model's own results."""

import random
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from agentsdk.common.log import warn_once
from agentsdk.config import EngineConfig, Sampling
from agentsdk.engines.base import Request
from agentsdk.engines.embedded.batched import TILE, BatchedDecoder, TiledDecoder
from agentsdk.engines.embedded.decoder import Decoder, Job
from agentsdk.engines.embedded.plain import PlainDecoder

D = TypeVar("D", bound=Decoder)

_LENGTH = 12
_SLOTS = 16 * TILE


def choose_decoder(model: nn.Module, dtype: torch.dtype, settings: EngineConfig) -> Decoder:
    uncached = PlainDecoder(model, dtype, use_cache=False)
    token_ids = _tokens(uncached, seed=0)
    expected = uncached.forward(None, token_ids, use_cache=False).logits[0, -1]

    def matches(decoder: Decoder) -> None:
        error = _distance(_last_logits(decoder, token_ids, neighbour=5), expected)
        if not error < (1e-3 if dtype == torch.float32 else 0.1):
            raise NotImplementedError(f"its logits are off by {error:.1%}")

    kind = TiledDecoder if settings.deterministic else BatchedDecoder
    batched = kind(model, dtype, _SLOTS)
    checks: list[Callable[[BatchedDecoder], None]]
    checks = [_has_plain_layers, matches, _showed_its_windows]
    if settings.deterministic:
        checks.append(_is_invariant)
    fault = _first_fault(batched, checks)
    if fault is None:
        return kind(model, dtype, int(settings.cache_gb * 2**30) // batched.cache.slot_bytes)

    name = type(model).__name__
    warn_once(f"{name} cannot share a batch ({fault}), so it serves one request at a time.")
    cached = PlainDecoder(model, dtype, use_cache=True)
    if (fault := _first_fault(cached, [matches])) is None:
        return cached
    warn_once(f"{name} cannot use its cache ({fault}), so each token runs the whole sequence.")
    return uncached


def _first_fault(decoder: D, checks: list[Callable[[D], None]]) -> str | None:
    try:
        for check in checks:
            check(decoder)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model's own code may refuse in any way.
        return str(error) or type(error).__name__
    return None


def _has_plain_layers(decoder: BatchedDecoder) -> None:
    """Refuse what a short probe could miss."""
    kinds = set(getattr(decoder.config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(decoder.model, "_is_stateful", False):
        raise NotImplementedError("it has recurrent layers")
    if "longrope" in str(getattr(decoder.config, "rope_parameters", "")):
        raise NotImplementedError("its positions depend on the longest sequence")


def _showed_its_windows(decoder: BatchedDecoder) -> None:
    """A window that only the model's own mask knows would not show in a short probe."""
    if not decoder.layers:
        raise NotImplementedError("it has attention code of its own")
    kinds = getattr(decoder.config, "layer_types", None) or ["sliding_attention"]
    slides = "sliding_attention" in kinds and getattr(decoder.config, "sliding_window", None)
    if bool(slides) != any(layer.window for layer in decoder.layers):
        raise NotImplementedError("it does not tell its attention function of its window")


def _is_invariant(decoder: BatchedDecoder) -> None:
    """Move the same tokens through every row of a tile, beside different neighbours."""
    if any("experts" in name for name, _ in decoder.model.named_modules()):
        raise NotImplementedError("an expert's batch depends on the other requests")
    token_ids = _tokens(decoder, seed=0)
    first, *others = (_last_logits(decoder, token_ids, neighbour) for neighbour in (1, 6, 11))
    if not all(torch.equal(first, other) for other in others):
        raise NotImplementedError("its results depend on a token's row in the batch")


def _last_logits(decoder: Decoder, token_ids: list[int], neighbour: int) -> Tensor:
    """Prefill all tokens but the last and decode that one, behind `neighbour` other requests."""
    prompts = [[token] for token in _tokens(decoder, seed=neighbour)[:neighbour]]
    *others, job = (Job(Request(ids, Sampling(), 0, ""), ids) for ids in [*prompts, token_ids[:-1]])
    jobs = [*others, job] if isinstance(decoder, BatchedDecoder) else [job]
    list(decoder.step(jobs))
    job.token_ids.append(token_ids[-1])
    logits: Tensor
    [logits] = (
        row for step in decoder.step(jobs) for row, ones in zip(*step, strict=True) if job in ones
    )
    for job in jobs:
        decoder.release(job)
    decoder.forget("")
    return logits


def _tokens(decoder: Decoder, seed: int) -> list[int]:
    return random.Random(seed).choices(range(decoder.config.vocab_size), k=_LENGTH)


def _distance(logits: Tensor, expected: Tensor) -> float:
    """The spread of the error over the spread of the logits: a shift changes no probability."""
    return float((logits.float() - expected.float()).std() / expected.float().std())
