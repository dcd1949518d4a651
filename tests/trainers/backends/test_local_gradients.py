import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tests.tiny import BEYOND_PLAIN_ATTENTION
from tests.trainers.backends.local_setup import (
    WeightedLoss,
    backend_gradient,
    distance,
    local_backend,
    packs_of,
    plain_gradient,
)
from tests.trainers.backends.packing.samples import near_and_far_forks, plain_scores, random_samples

SHARED = {
    "qwen2": {"tie_word_embeddings": False},
    "llama": {},
    "gpt2": {"resid_pdrop": 0.5, "attn_pdrop": 0.5},
    "granite": {"logits_scaling": 0.25},
    "cohere": {"logit_scale": 3.0},
    "gemma2": {"attn_logit_softcapping": None, "final_logit_softcapping": 1.0},
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "attn_layer_indices": [1]}
UNSHARED = {
    "bamba": (MAMBA, "some of its layers"),
    "bloom": ({}, "attention code of its own"),
}


def assert_same_gradient(backend, plain, samples, packs, loss):
    ours, _ = backend_gradient(backend, packs, loss)
    assert distance(ours, plain_gradient(plain, samples, loss)) < 1e-5


@pytest.fixture(scope="module")
def qwen3(tiny_model):
    return local_backend(tiny_model()), AutoModelForCausalLM.from_pretrained(tiny_model())


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(1, 400), st.booleans(), st.sampled_from([0.0, 0.3]))
def test_the_gradient_is_the_sample_by_sample_one_at_any_pack_size(
    qwen3, seed, budget, share, entropy
):
    samples = random_samples(seed)
    assert_same_gradient(*qwen3, samples, packs_of(samples, budget, share), WeightedLoss(entropy))


@pytest.mark.parametrize("family", SHARED)
def test_other_families_share_prefixes_with_their_own_logits_and_no_dropout(tiny_model, family):
    folder, samples = tiny_model(family, **SHARED[family]), random_samples(1, groups=2, n=3)
    backend, plain = local_backend(folder), AutoModelForCausalLM.from_pretrained(folder)
    assert backend.shares_prefixes
    assert_same_gradient(backend, plain, samples, packs_of(samples), WeightedLoss(0.3))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", BEYOND_PLAIN_ATTENTION)
def test_windows_caps_sinks_and_recurrent_layers_share_prefixes(tiny_model, family, recompute):
    folder, samples = tiny_model(family, **BEYOND_PLAIN_ATTENTION[family]), near_and_far_forks()
    backend = local_backend(folder, trainer={"activation_checkpointing": recompute})
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert backend.shares_prefixes
    assert_same_gradient(backend, plain, samples, packs_of(samples), WeightedLoss(0.3))


@pytest.mark.parametrize("family", UNSHARED)
def test_a_model_that_cannot_run_a_tree_is_found_out_and_run_whole(tiny_model, family, caplog):
    overrides, reason = UNSHARED[family]
    folder, samples = tiny_model(family, **overrides), random_samples(1, groups=2, n=2)
    backend, plain = local_backend(folder), AutoModelForCausalLM.from_pretrained(folder)
    assert not backend.shares_prefixes
    assert reason in caplog.text
    for share in (False, True):
        packs = packs_of(samples, share=share)
        assert_same_gradient(backend, plain, samples, packs, WeightedLoss())


def test_a_window_that_only_the_mask_knows_is_an_obstacle_unless_it_spans_the_context(
    tiny_model, caplog
):
    folder = tiny_model("phimoe", sliding_window=10, num_local_experts=4)
    assert local_backend(folder, context_length=10).shares_prefixes
    assert not local_backend(folder).shares_prefixes
    assert "sliding window" in caplog.text


def test_the_trial_finds_a_leak_between_branches_that_nothing_declares(tiny_model, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    def leaky(self, hidden, forward=LlamaMLP.forward):
        return forward(self, hidden) + 0.1 * torch.nn.functional.pad(hidden, (0, 0, 1, -1))

    monkeypatch.setattr(LlamaMLP, "forward", leaky)
    assert not local_backend(tiny_model("llama")).shares_prefixes


def test_recomputed_layers_and_chunks_give_the_same_gradient(tiny_model, monkeypatch):
    monkeypatch.setattr("agentsdk.runtime.models.devices.Device.logits_per_chunk", 260 * 7)
    folder, samples = tiny_model("gpt2", **SHARED["gpt2"]), random_samples(2)
    backend = local_backend(folder, trainer={"activation_checkpointing": True})
    calls = []
    backend.model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert_same_gradient(backend, plain, samples, packs_of(samples), WeightedLoss(0.3))
    assert len(calls) == 2


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_large_layers_add_up_their_gradients_over_packs_and_chunks(
    tiny_model, monkeypatch, family, recompute
):
    monkeypatch.setattr("agentsdk.runtime.models.cpu_matmul._LEAST_WEIGHTS", 0)
    monkeypatch.setattr("agentsdk.runtime.models.devices.Device.logits_per_chunk", 260 * 7)
    folder, samples = tiny_model(family, **SHARED[family]), random_samples(2, groups=2, n=3)
    backend = local_backend(folder, trainer={"activation_checkpointing": recompute})
    plain, packs = AutoModelForCausalLM.from_pretrained(folder), packs_of(samples, budget=40)
    assert len(packs) > 1
    assert_same_gradient(backend, plain, samples, packs, WeightedLoss(0.3))


def test_scores_are_those_of_plain_transformers(qwen3):
    (backend, plain), samples = qwen3, random_samples(3)
    packs = packs_of(samples, budget=60)
    for pack, scores in zip(packs, backend.score("default", packs, entropy=True), strict=True):
        expected = [torch.stack(plain_scores(plain, samples[place])) for place in pack.samples]
        expected = torch.cat(expected, dim=1).detach()
        np.testing.assert_allclose([scores.logprobs, scores.entropy], expected, atol=1e-5)
    assert backend.model.config._attn_implementation == "sdpa"


def test_bfloat16_arithmetic_trains_float32_weights(tiny_model, qwen3):
    backend, samples = local_backend(tiny_model(), trainer={"dtype": "bfloat16"}), random_samples(4)
    ours, _ = backend_gradient(backend, packs_of(samples), WeightedLoss(0.3))
    assert backend.shares_prefixes
    assert ours.dtype == torch.float32
    assert 1e-4 < distance(ours, plain_gradient(qwen3[1], samples, WeightedLoss(0.3))) < 0.05
