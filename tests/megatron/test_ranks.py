"""The Megatron back end on real gloo ranks, against the local back end and transformers."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from agentsdk.errors import RunError
from agentsdk_trainers.backends.local import LocalBackend
from agentsdk_trainers.export import export_policy
from tests.megatron.ranks import Whole, on_ranks
from tests.parity import (
    LR,
    POLICY,
    ParityLoss,
    assert_agrees,
    distance,
    local_trace,
    parity_config,
    parity_packs,
    step,
    trace,
    weights_of,
)
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.slow

VOCABULARY = 261  # Odd, so tensor parallelism pads it.
PACKS = parity_packs(VOCABULARY)
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 16.0}
MODELS = {
    "qwen3": {},
    "llama": {"tie_word_embeddings": False, "rope_parameters": SCALED | LLAMA_3},
    "qwen2": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_hidden_layers": 3,
        "rope_parameters": SCALED | {"rope_type": "yarn"},
    },
}
LAYOUTS = {
    "tp2": {"workers": 2, "tensor_parallel": 2},
    "pp2": {"workers": 2, "pipeline_parallel": 2},
    "dp2": {"workers": 2},
    "tp2-pp2": {"workers": 4, "tensor_parallel": 2, "pipeline_parallel": 2},
    "tp2-dp2": {"workers": 4, "tensor_parallel": 2, "activation_checkpointing": True},
    "pp2-dp2": {"workers": 4, "pipeline_parallel": 2, "activation_checkpointing": True},
    "pp3": {"workers": 3, "pipeline_parallel": 3},
    "dp3": {"workers": 3},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Norms and biases are random too, and the Llama is stored in several files."""

    @functools.cache
    def folder(family):
        path = tmp_path_factory.mktemp(family)
        save_tiny_model(path, family, vocab_size=VOCABULARY, **MODELS[family])
        model = AutoModelForCausalLM.from_pretrained(path)
        for weight in model.parameters():
            weight.data = weight.data + 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
        (path / "model.safetensors").unlink()
        model.save_pretrained(path, max_shard_size="200KB" if family == "llama" else "1GB")
        return str(path)

    return folder


@pytest.fixture(scope="module")
def local(model, tmp_path_factory):
    return functools.cache(
        lambda family: local_trace(model(family), PACKS, tmp_path_factory.mktemp("local"))
    )


def megatron(model, layout, **trainer):
    return parity_config(model, backend="megatron", **LAYOUTS[layout], **trainer)


def trace_and_export(config, folder):
    backend = Whole(config)
    traced = trace(backend, PACKS, folder / "checkpoint")
    if dist.get_rank() == 0:
        export_policy(backend.weights(POLICY), config.all_policies()[POLICY], folder / "model")
    else:
        weights_of(backend)
    return traced


def resume(config, checkpoint):
    backend = Whole(config)
    backend.load(checkpoint)
    return finish(backend)


def finish(backend):
    step(backend, PACKS)
    step(backend, PACKS)
    return weights_of(backend)


def change(end, start):
    return {name: weight - start[name] for name, weight in end.items()}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((f, layout) for f in ("qwen3", "llama") for layout in ("tp2", "pp2", "dp2", "tp2-pp2")),
        ("qwen2", "tp2-dp2"),
        ("qwen2", "pp3"),
        ("qwen3", "pp2-dp2"),
    ],
)
def test_agrees_with_the_local_back_end_and_exports(family, layout, model, local, tmp_path):
    traces = on_ranks(tmp_path, trace_and_export, megatron(model(family), layout), tmp_path)

    for of_rank in traces:
        distances = assert_agrees(of_rank, local(family))
    print(family, layout, {key: f"{value:.1e}" for key, value in distances.items()})
    exported, problems = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(problems.values())
    assert distance(change(dict(exported.named_parameters()), of_rank.start), of_rank.change) == 0
    tied = exported.lm_head.weight is exported.model.embed_tokens.weight
    assert tied == (family != "llama")


def test_a_checkpoint_moves_between_layouts_and_back_ends(model, local, tmp_path):
    folder, expected = model("qwen3"), local("qwen3")
    on_ranks(tmp_path, trace_and_export, megatron(folder, "tp2-pp2"), tmp_path)
    config = parity_config(folder)
    alone = LocalBackend(config, config.all_policies())
    alone.load(tmp_path / "checkpoint")
    alone.save(tmp_path / "local")

    ends = [
        on_ranks(tmp_path, resume, megatron(folder, "dp3"), tmp_path / "checkpoint")[0],
        finish(alone),
        on_ranks(tmp_path, resume, megatron(folder, "tp2-dp2"), tmp_path / "local")[0],
    ]

    for end in ends:
        assert distance(change(end, expected.start), expected.change) < 1e-3


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "pp2-dp2"), ("bfloat16", "tp2-dp2")])
def test_a_resumed_run_equals_the_unbroken_one(dtype, layout, model, local, tmp_path):
    config = megatron(model("qwen3"), layout, dtype=dtype)
    unbroken, *_ = on_ranks(tmp_path, trace_and_export, config, tmp_path)

    end, *_ = on_ranks(tmp_path, resume, config, tmp_path / "checkpoint")

    assert distance(change(end, unbroken.start), unbroken.change) == 0
    # bfloat16 rounds the arithmetic, and never the weights that are trained.
    assert distance(unbroken.start, local("qwen3").start) == 0
    error = distance(unbroken.gradient, local("qwen3").gradient)
    print(dtype, error)
    assert error < 0.05
    assert (error > 1e-4) == (dtype == "bfloat16")


class OnePackIsNan(ParityLoss):
    def __call__(self, pack, logprobs, entropy):
        loss, metrics = super().__call__(pack, logprobs, entropy)
        return loss * (math.nan if 0 in pack.samples else 1), metrics


def steps_around_bad_input(config, other_checkpoint):
    backend = Whole(config)
    assert backend.score(POLICY, []) == []
    with pytest.raises(RunError, match=r"it lacks default\.model\.layers\.\d\.self_attn\.._norm"):
        backend.load(other_checkpoint)
    step(backend, PACKS)
    assert math.isnan(backend.update(POLICY, PACKS, OnePackIsNan(), LR)["grad_norm"])
    assert backend.update(POLICY, [], ParityLoss(), LR) == {"grad_norm": 0}
    return finish(backend)


def test_a_non_finite_gradient_or_a_foreign_checkpoint_leaves_no_trace(model, local, tmp_path):
    config = parity_config(model("llama"))
    LocalBackend(config, config.all_policies()).save(tmp_path / "llama")
    config, expected = megatron(model("qwen3"), "pp2-dp2"), local("qwen3")

    end, *_ = on_ranks(tmp_path, steps_around_bad_input, config, tmp_path / "llama")

    assert distance(change(end, expected.start), expected.change) < 1e-3
