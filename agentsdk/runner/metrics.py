"""Metrics of a set of rollouts. A figure that is unknown is left out, never reported as 0."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev

from agentsdk.common.log import warn_once
from agentsdk.config import EvalConfig
from agentsdk.records import Rollout, total_reward
from agentsdk.runner.health import total_calls

Metrics = dict[str, float]


def summarize(rollouts: Sequence[Rollout], weights: Mapping[str, float]) -> Metrics:
    """The `reward/*`, `log/*` and `rollout/*` metrics of a step."""
    totals = [total_reward(rollout.rewards, weights) for rollout in rollouts]
    metrics = _means(("reward/mean", total) for total in totals)
    metrics |= _breakdown(rollouts, weights, "reward/", "log/")
    return metrics | _outcomes(rollouts, "rollout/") | _calls(rollouts, "")


def evaluation_metrics(
    rollouts: Sequence[Rollout], weights: Mapping[str, float], config: EvalConfig
) -> Metrics:
    """The `eval/*` metrics of all rows together, and `eval/set/NAME/*` of each named set."""
    metrics = _evaluated(rollouts, weights, config)
    for name in dict.fromkeys(rollout.eval_set for rollout in rollouts if rollout.eval_set):
        own = _evaluated([r for r in rollouts if r.eval_set == name], weights, config)
        metrics |= {key.replace("eval/", f"eval/set/{name}/", 1): own[key] for key in own}
    return metrics


def _evaluated(
    rollouts: Sequence[Rollout], weights: Mapping[str, float], config: EvalConfig
) -> Metrics:
    """Each row weighs the same, and the standard error is over rows."""
    totals = [total_reward(rollout.rewards, weights) for rollout in rollouts]
    # A crash must not score better than a wrong answer, also where rewards are negative.
    worst = min([0.0, *(total for total in totals if total is not None)])
    by_row: dict[int, list[float]] = defaultdict(list)
    sources = {rollout.row: rollout.data_source for rollout in rollouts}
    for rollout, total in zip(rollouts, totals, strict=True):
        if total is not None and rollout.status in ("ok", "empty"):
            by_row[rollout.row].append(total)
        elif rollout.status != "ok" and not rollout.engine_failed:
            by_row[rollout.row].append(worst)
    means = {row: fmean(scores) for row, scores in by_row.items()}
    metrics = _means(("eval/reward", mean) for mean in means.values())
    if len(means) > 1:
        metrics["eval/stderr"] = stdev(means.values()) / math.sqrt(len(means))
    metrics |= _means(_pass_at_k(rollouts, weights, config))
    metrics |= _means(
        (f"eval/source/{sources[row]}", m) for row, m in means.items() if sources[row]
    )
    metrics |= _breakdown(rollouts, weights, "eval/", "eval/log/")
    return metrics | _outcomes(rollouts, "eval/") | _calls(rollouts, "eval/")


def passed(rollout: Rollout, weights: Mapping[str, float], config: EvalConfig) -> bool | None:
    """Whether the rollout counts as a success; None where that is unknown, as after an outage."""
    if rollout.status not in ("ok", "empty"):
        return None if rollout.engine_failed else False
    value = total_reward(rollout.rewards, weights)
    if config.success:
        known = _breakdown([rollout], weights, "", "log/")
        value = known.get(f"component/{config.success}", known.get(f"log/{config.success}"))
        if value is None and rollout.rewards:
            names = sorted({*rollout.rewards, *rollout.logged})
            warn_once(
                f"eval.success is {config.success!r}, but a rollout has only {', '.join(names)}. "
                "Such rollouts count neither as passed nor as failed."
            )
    if value is None:
        return False if rollout.status == "empty" else None
    return value >= config.success_threshold


def _pass_at_k(
    rollouts: Sequence[Rollout], weights: Mapping[str, float], config: EvalConfig
) -> Iterable[tuple[str, float]]:
    """For each row, the unbiased chance that one of k rollouts passes, for k = 1, 2, 4, …, n."""
    by_row: dict[int, list[bool]] = defaultdict(list)
    for rollout in rollouts:
        if (verdict := passed(rollout, weights, config)) is not None:
            by_row[rollout.row].append(verdict)
    for verdicts in by_row.values():
        n, missed = len(verdicts), verdicts.count(False)
        for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
            yield f"eval/pass@{k}", 1 - math.comb(missed, k) / math.comb(n, k)


def _breakdown(
    rollouts: Sequence[Rollout], weights: Mapping[str, float], prefix: str, log_prefix: str
) -> Metrics:
    """By role and by component. Each rollout counts once, however many chats it has."""
    pairs: list[tuple[str, float]] = []
    for rollout in rollouts:
        chats = [sample for sample in rollout.samples if sample.part == 0]
        own = _means((f"{prefix}role/{s.role}", total_reward(s.rewards, weights)) for s in chats)
        if rollout.status in ("ok", "empty"):  # the components of `failure_reward` measure nothing
            own |= _means(
                (f"{prefix}component/{k}", v) for s in chats for k, v in s.rewards.items()
            )
            own |= {f"{prefix}component/{name}": value for name, value in rollout.rewards.items()}
        own |= {f"{log_prefix}{name}": value for name, value in rollout.logged.items()}
        pairs += own.items()
    return _means(pairs)


def _outcomes(rollouts: Sequence[Rollout], prefix: str) -> Metrics:
    turns = [turn for r in rollouts for sample in r.samples for turn in sample.turns]
    metrics = _means((f"{prefix}reply_tokens", turn.end - turn.start) for turn in turns)
    metrics[f"{prefix}count"] = len(rollouts)
    for status in ("failed", "timeout", "empty"):
        metrics[f"{prefix}{status}"] = sum(rollout.status == status for rollout in rollouts)
    metrics[f"{prefix}unscored"] = sum(r.status == "ok" and not r.rewards for r in rollouts)
    metrics[f"{prefix}truncated"] = sum(map(_truncated, rollouts))
    metrics[f"{prefix}outage"] = sum(rollout.engine_failed for rollout in rollouts)
    metrics[f"{prefix}tool_errors"] = sum(len(rollout.tool_errors) for rollout in rollouts)
    return metrics


def _calls(rollouts: Sequence[Rollout], prefix: str) -> Metrics:
    metrics: Metrics = {}
    for service, counts in total_calls(rollouts).items():
        if counts.calls:
            metrics[f"{prefix}calls/{service}"] = counts.calls
            metrics[f"{prefix}errors/{service}"] = counts.errors
            metrics[f"{prefix}timeouts/{service}"] = counts.timeouts
            metrics[f"time/{prefix}{service}"] = counts.seconds / counts.calls
    return metrics


def _truncated(rollout: Rollout) -> bool:
    turns = (turn for sample in rollout.samples for turn in sample.turns)
    cut_off = any(turn.finish_reason == "length" for turn in turns)
    return rollout.out_of_context or cut_off or any(s.truncated for s in rollout.samples)


def _means(pairs: Iterable[tuple[str, float | None]]) -> Metrics:
    values: dict[str, list[float]] = defaultdict(list)
    for name, value in pairs:
        if value is not None:
            values[name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}
