import pytest

from agentsdk import Rollout, Sample
from agentsdk.runner.metrics import evaluation_metrics, summarize


def outcome(row, reward=None, status="ok", chats=(), **more):
    rewards = {} if reward is None else {"reward": reward}
    samples = [
        Sample("", "", role, "default", [], [], [], [], [], rewards={"reward": value})
        for role, value in chats
    ]
    return Rollout("", "", row, 0, status, rewards=rewards, samples=samples, **more)


def test_reward_standard_error_pass_at_k_and_sources():
    rollouts = [outcome(0, r, data_source="a") for r in (1, 0, 0, 0)]
    rollouts += [outcome(1, r, data_source="b") for r in (1, 1, 1, 0)]
    metrics = evaluation_metrics(rollouts, {})

    expected = {"reward": 0.5, "stderr": 0.25, "source/a": 0.25, "source/b": 0.75}
    expected |= {"pass@1": 0.5, "pass@2": (0.5 + 1) / 2, "pass@4": 1.0}
    assert {name: metrics[f"eval/{name}"] for name in expected} == pytest.approx(expected)


def test_an_agents_failure_counts_against_the_score_and_an_engines_does_not():
    rollouts = [outcome(0, 1), outcome(1, status="timeout"), outcome(2, status="empty")]
    rollouts += [outcome(3, status="failed", engine_failed=True), outcome(4)]
    metrics = evaluation_metrics(rollouts, {})
    assert metrics["eval/reward"] == pytest.approx(1 / 3)
    assert [metrics[f"eval/{k}"] for k in ("failed", "timeout", "empty", "unscored")] == [1] * 4


@pytest.mark.parametrize("failure_reward", [None, 0])
def test_a_crash_never_scores_above_a_wrong_answer(failure_reward):
    metrics = evaluation_metrics([outcome(0, -3), outcome(1, failure_reward, "failed")], {})
    assert metrics["eval/reward"] == -3


def test_a_roles_reward_counts_each_rollout_once():
    rollouts = [outcome(0, 1, chats=[("solver", 1)] * 3), outcome(0, 0, chats=[("solver", 0)])]
    assert summarize(rollouts, {})["reward/role/solver"] == 0.5


def test_with_no_reward_there_is_no_mean():
    assert "reward/mean" not in summarize([outcome(0, status="failed")], {})
