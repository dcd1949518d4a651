import pytest
import torch

from agentsdk.runtime.engines.embedded import fused
from agentsdk.runtime.engines.embedded.fused import FusedDecoder
from tests.sdk.runtime.engines.embedded.support import (
    assert_true_logprobs,
    branching_requests,
    engine_for,
    generate_all,
    plain_logprobs,
    plain_model,
)

pytestmark = pytest.mark.anyio

WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "mistral": {"sliding_window": 10},
    "qwen2": WINDOW,
    "qwen3": WINDOW | {"rms_norm_eps": 0.1},
}


@torch.no_grad()
def trained_looking(folder):
    """A new model's norms are all ones and its biases zeros, which would hide a mix-up."""
    model = plain_model(folder)
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.add_(0.3 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize("family", FAMILIES)
async def test_fused_layers_sample_and_score_as_transformers_does(tiny_model, family):
    folder = tiny_model(family, **FAMILIES[family])
    model, requests = trained_looking(folder), branching_requests()
    async with engine_for(folder, model) as engine:
        assert type(engine._decoder) is FusedDecoder
        replies = await generate_all(engine, requests)
        prompt, reply = requests[0].token_ids, replies[0]
        scores = await engine.score("default", prompt + reply.token_ids, len(prompt))
    assert_true_logprobs(model, requests, replies)
    expected = plain_logprobs(model, requests[0], reply)[range(len(scores)), reply.token_ids]
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "deterministic"), [("llama", False), ("llama", True), ("granite", False)]
)
async def test_a_stray_window_is_ignored_as_in_training(tiny_model, family, deterministic):
    folder, requests = tiny_model(family, sliding_window=16), branching_requests()
    async with engine_for(folder, engine={"deterministic": deterministic}) as engine:
        replies = await generate_all(engine, requests)
    assert_true_logprobs(plain_model(folder), requests, replies)


async def test_a_layer_that_differs_runs_its_own_code(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(fused, "swiglu", lambda gate, up: torch.relu(gate) * up)
    requests = branching_requests()
    async with engine_for(tiny_model()) as engine:
        replies = await generate_all(engine, requests)
    assert_true_logprobs(plain_model(tiny_model()), requests, replies)
    assert "without fused layers (its logits are off" in caplog.text
    assert "one request at a time" not in caplog.text
