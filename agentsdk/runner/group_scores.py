"""What an agent's `score_group` gives, and how that joins the rollouts of its group."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace

from agentsdk.agent.agent import Agent
from agentsdk.agent.grading import Components, as_components
from agentsdk.agent.scope import Scope
from agentsdk.common.log import warn_once
from agentsdk.records import CallCounts, Rollout

Score = tuple[Components, dict[str, str]]
"""One rollout's rewards, and the texts that came with them."""


def scores_groups(agent: type[Agent]) -> bool:
    """An agent may have a helper of the same name, which must not be called for it."""
    method = getattr(agent, "score_group", None)
    if not callable(method):
        return False
    names = list(inspect.signature(method).parameters)
    if inspect.iscoroutinefunction(method) and names[2:3] == ["rollouts"]:
        return True
    warn_once(
        f"{agent.__name__}.score_group is not run on each group, because it is not written as "
        "`async def score_group(self, sampling_params, rollouts, **fields)`."
    )
    return False


def read_scores(returned: object, count: int) -> list[Score]:
    if returned is None:
        return [({}, {})] * count
    listed = isinstance(returned, Iterable) and not isinstance(returned, Mapping | str)
    if not listed or len(scores := list(returned)) != count:  # type: ignore[call-overload]
        raise ValueError(
            f"score_group must return None, or a list with a score for each of its {count} "
            f"rollouts, not {returned!r:.80}"
        )
    return [_read_score(score) for score in scores]


def add_scores(scope: Scope, score: Score, judge: Scope) -> None:
    """What the judge logged holds for every rollout that it saw."""
    live = scope.rollout
    scope.returned |= score[0]
    live.log(score[1])
    for name, numbers in judge.rollout.logged.items():
        live.logged.setdefault(name, []).extend(numbers)
    for name, texts in judge.rollout.notes.items():
        live.notes.setdefault(name, []).extend(texts)


def keep_judge(rollout: Rollout, judge: Scope) -> None:
    """Store the judge's chats, calls and warnings with one rollout. Its chats are never trained."""
    for sample in judge.samples():
        mask = [0] * len(sample.loss_mask)
        untrained = replace(sample, train=False, loss_mask=mask, logprobs=[], versions=[])
        rollout.samples.append(replace(untrained, rollout_id=rollout.rollout_id, rewards={}))
    for service, counts in judge.rollout.calls.counts.items():
        rollout.calls.setdefault(service, CallCounts())
        rollout.calls[service] += counts
    rollout.warnings += judge.rollout.warnings


def _read_score(score: object) -> Score:
    if not isinstance(score, Mapping):
        return {} if score is None else as_components(score), {}
    texts = {name: value for name, value in score.items() if isinstance(value, str)}
    return as_components({name: score[name] for name in score if name not in texts}), texts
