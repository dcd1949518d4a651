"""Whole runs with the local back end and the embedded engine."""

from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from agentsdk_trainers import train
from agentsdk_trainers.backends.transformers.local import LocalBackend
from tests import parity
from tests.trainers.loop.toy import Pair, hard_to_resume, history, toy_config, weight_gap

ADAPTERS = {"lora": {"rank": 4}, "policies": {"editor": {"lora": {"rank": 2}}}}


@pytest.mark.parametrize("keys", [{}, ADAPTERS], ids=["weights", "adapters"])
def test_a_resumed_run_equals_an_unbroken_one(tiny_model, tmp_path, counts, keys):
    def run(name, steps):
        return train(hard_to_resume(tiny_model(), tmp_path / name, steps=steps, **keys), agent=Pair)

    unbroken, _, resumed = run("unbroken", 2), run("broken", 1), run("broken", 2)

    assert counts["mm"], "nothing ran on the device"
    assert history(resumed.out) == history(unbroken.out)
    assert weight_gap(resumed.model, unbroken.model) == 0
    assert all(line["rollout/logprob_gap"] < 0.05 for line in resumed.metrics)
    if not keys:
        assert weight_gap(resumed.model, Path(tiny_model())) > 1e-4
        assert AutoModelForCausalLM.from_pretrained(resumed.model).device.type == "cpu"


def test_an_engine_with_its_own_copy_takes_the_weights(tiny_model, tmp_path):
    keys = {"engine": {"deterministic": False}, "trainer": {"dtype": "float32"}}
    config = toy_config(tiny_model(), tmp_path, rollout={"max_staleness": 1}, **keys)
    result = train(config, agent=Pair)

    assert result.metrics[0]["rollout/logprob_gap"] < 1e-4
    assert max(v for *_, samples in history(tmp_path) for _, of in samples for v in of) > 0


def test_the_host_waits_a_few_times_for_each_pack(tiny_model, counts):
    def waits(layers):
        config = parity.parity_config(tiny_model(num_hidden_layers=layers))
        backend = LocalBackend(config, config.bases()[0])
        parity.step(backend, packs)
        before = counts.copy()
        parity.step(backend, packs)
        return {kind: counts[kind] - before[kind] for kind in ("to_host", "to_device")}

    packs = parity.parity_packs()
    shallow = waits(2)
    assert shallow == waits(4)
    assert shallow["to_host"] <= len(packs) + 2  # the loss's metric, and the gradient's norm
    assert shallow["to_device"] <= 12 * len(packs)
