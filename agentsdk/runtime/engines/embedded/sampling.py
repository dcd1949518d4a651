"""From logits to tokens: one uniform number a token, looked up in the cumulative distribution."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from agentsdk.common.seeds import derive_seed
from agentsdk.errors import RunError
from agentsdk.runtime.engines.embedded.decoder import Job, Logits

_GRAINS = 2**48
"""Probability is summed in whole grains: exact, and so the same on every run of any device."""


class Settings(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


def sample(logits: Logits, rows_at_once: int) -> Iterator[tuple[Job, int, float]]:
    """Each job's next token and its logprob. Jobs that share a row and settings share the work."""
    groups: dict[Settings, dict[int, list[Job]]] = defaultdict(lambda: defaultdict(list))
    for row, jobs in enumerate(logits.jobs):
        for job in jobs:
            asked = job.request.sampling
            groups[Settings(asked.temperature, asked.top_k, asked.top_p)][row].append(job)
    for settings, by_row in groups.items():
        rows = list(by_row)
        for start in range(0, len(rows), rows_at_once):
            some = rows[start : start + rows_at_once]
            is_run = some[-1] - some[0] + 1 == len(some)  # a slice copies nothing
            values = logits.values[some[0] : some[-1] + 1] if is_run else logits.values[some]
            yield from _sample_rows(values, [by_row[row] for row in some], settings)


def _sample_rows(
    logits: Tensor, jobs: list[list[Job]], settings: Settings
) -> Iterator[tuple[Job, int, float]]:
    width = max(map(len, jobs))
    uniforms = [[_uniform(job) for job in row] + [0.0] * (width - len(row)) for row in jobs]
    tokens, logprobs = draw(logits, torch.tensor(uniforms, dtype=torch.float64), settings)
    for row in zip(jobs, tokens.tolist(), logprobs.tolist(), strict=True):
        yield from zip(*row, strict=False)


def _uniform(job: Job) -> float:
    # By position, so that a reply that is continued after an abort draws no number twice.
    return (derive_seed(job.request.seed, len(job.token_ids)) >> 10) / 2**53


def draw(logits: Tensor, uniforms: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """A token and its logprob for each uniform of a row. Greedy logprobs have temperature 1."""
    temperature = max(settings.temperature or 1.0, 1e-20)  # a smaller one would overflow
    logprobs = (logits.float() / temperature).log_softmax(-1)
    # One NaN or infinity among the logits spoils the whole row.
    if logprobs[:, 0].isnan().any():
        raise RunError("The model's logits are not finite: its weights have diverged or overflow.")
    if settings.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True).expand(uniforms.shape)
    else:
        probs = _truncate(logprobs.exp(), settings.top_k, settings.top_p)
        cumulative = probs.mul_(_GRAINS).long().cumsum_(-1)
        targets = (uniforms * cumulative[:, -1:].to(uniforms)).long()
        tokens = torch.searchsorted(cumulative, targets.to(logits.device), right=True)
    return tokens, logprobs.gather(-1, tokens)


def _truncate(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zero all but the top k, and then all but the top p of those. Ties with the last one stay."""
    if 0 < top_k < probs.shape[-1]:
        probs = probs * (probs >= probs.topk(top_k).values[:, -1:])
    if top_p < 1:
        probs = probs * (probs >= _least_kept(probs, top_p * probs.sum(-1, keepdim=True)))
    return probs


def _least_kept(probs: Tensor, mass: Tensor, count: int = 128) -> Tensor:
    """The smallest probability that top-p keeps. It sorts the top `count`, or more if needed."""
    top = probs.topk(min(count, probs.shape[-1])).values
    short = (top * _GRAINS).long().cumsum(-1) < (mass * _GRAINS).long()
    if count < probs.shape[-1] and short[:, -1].any():
        return _least_kept(probs, mass, 16 * count)
    return top.gather(-1, short[:, :-1].sum(-1, keepdim=True))
