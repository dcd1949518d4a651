"""Compares `agentsdk eval RUN` with the evaluation that training itself made."""

import pytest

from agentsdk import evaluate, read_metrics, read_rollouts


def sampled(rollouts):
    return [
        (r.rollout_id, r.rewards, [(s.policy, s.token_ids, s.versions) for s in r.samples])
        for r in rollouts
    ]


def own_evaluation(run, step):
    return [r for r in read_rollouts(run, evaluation=True) if r.step == step]


def assert_evaluates_as_in_training(run, step, tolerance=0, **options):
    result = evaluate(run, step=step, **options)
    ours, theirs = list(read_rollouts(result.out)), own_evaluation(run, step)
    assert theirs and sampled(ours) == sampled(theirs)
    logprobs = [[p for r in side for s in r.samples for p in s.logprobs] for side in (ours, theirs)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=tolerance, rel=0)
    [line] = (line for line in read_metrics(run) if line["step"] == step)
    reported = {name: value for name, value in line.items() if name.startswith("eval/")}
    assert {name: result.metrics[name] for name in reported} == reported
    return result
