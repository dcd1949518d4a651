from pathlib import Path

import pytest

from agentsdk import load_config
from agentsdk.store import read_rollouts
from agentsdk_trainers import train
from tests.trainers.loop.toy import toy_config, weight_gap


def loud_reward(response):
    """Large, so that TRL's 1e-4 beside the deviation, where we add 1e-6, does not matter."""
    return 1000.0 * response.count("\N{REPLACEMENT CHARACTER}")


@pytest.mark.slow
def test_trl_given_our_samples_ends_with_our_weights(tiny_model, tmp_path, monkeypatch):
    from trl import GRPOTrainer

    from benchmarks.trl_side import train_with_trl

    model = Path(tiny_model())
    rows = [{"prompt": f"row {row}", "answer": "?"} for row in range(6)]
    keys = {"data": {"train": rows}, "rollout": {"n": 4}, "reward": f"{__name__}:loud_reward"}
    ours = train(load_config(toy_config(model, tmp_path / "ours", **keys)))
    samples = iter([rollout.samples[0] for rollout in read_rollouts(tmp_path / "ours")])

    def replay(trainer, prompts, *unused, **more):
        replies = []
        for prompt, sample in zip(prompts, samples, strict=False):
            assert sample.token_ids[: sample.turns[0].start] == prompt
            replies.append(sample.token_ids[sample.turns[0].start : sample.turns[0].end])
        return replies, None, None

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", replay)
    config, lines = load_config(toy_config(model, tmp_path / "trl", **keys)), []
    train_with_trl(config, lines.append, micro_batch=4).save_model(str(tmp_path / "trl"))

    assert [line["reward/mean"] for line in lines] == [line["reward/mean"] for line in ours.metrics]
    assert weight_gap(ours.model, tmp_path / "trl") < weight_gap(ours.model, model) / 100
