"""Plans for published models at full size. Their folders hold no weights."""

import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from agentsdk import ConfigError, RunError, load_config
from agentsdk.cli.app import app
from agentsdk.config import LoraConfig
from agentsdk.runtime.deployment import Machine
from agentsdk.runtime.memory import plan_memory
from agentsdk.runtime.memory.estimate import BACKWARD, SAMPLING, engines, peak
from agentsdk.runtime.memory.shape import read_shape
from agentsdk.runtime.memory.trainer import RankMemory, Split
from agentsdk.runtime.models.devices import GIB, Memory, find_device
from agentsdk.runtime.models.loading import load_model, named_weights
from agentsdk_trainers import train
from agentsdk_trainers.backends.packing.trees import bare_sample, build_packs
from agentsdk_trainers.backends.transformers.local import LocalBackend
from tests.deployed import on_vllm
from tests.families import every_family
from tests.shapes import save_shape
from tests.trainers.loop.toy import Pair, history, toy_config, weight_gap

GPU, CPU = find_device("cuda"), find_device("cpu")
VLLM, ON_DEVICE = "engine.command=sh", "trainer.offload_optimizer=false"
NO_SAVINGS = ["trainer.activation_checkpointing=false", "trainer.pack_tokens=4096", ON_DEVICE]


@pytest.fixture
def configure(tmp_path):
    def configure(model, *settings, **changes):
        keys = {
            "model": save_shape(model, tmp_path, **changes),
            "data": {"train": [{"prompt": "a"}]},
        }
        return load_config(keys, settings)

    return configure


def plan_for(config, card, free=None, trains=True):
    memory = Memory(card * GIB, (free or card) * GIB)
    return plan_memory(config, "train" if trains else "sample", Machine(GPU), memory)


def advice_of(plan):
    with pytest.raises(ConfigError, match="Any one of these makes it fit") as refusal:
        plan.check()
    return re.findall(r"^  (\S+=.*)$", str(refusal.value), re.MULTILINE)


@pytest.mark.parametrize(
    ("model", "billions", "active"), [("Qwen3-4B", 4.0, 3.6), ("Qwen3-30B-A3B", 30.5, 2.7)]
)
def test_the_counts_are_the_published_ones(configure, model, billions, active):
    """The active 3.3 billion of the second include 0.6 in its embeddings."""
    shape = read_shape(configure(model).bases()[0])
    assert (round(shape.parameters / 1e9, 1), round(shape.active / 1e9, 1)) == (billions, active)


@every_family("Gemma 4", "Qwen3-MoE")
def test_every_family_counts_what_is_loaded(family, name):
    [base] = load_config({"model": family(name), "data": {"train": "x.jsonl"}}).bases()
    loaded = named_weights(load_model(base, CPU, CPU.dtype(None), 0), base.name)
    expected = sum(weight.numel() for weight in loaded.values())
    assert read_shape(base).parameters == pytest.approx(expected, rel=0.1)


def test_an_adapter_has_the_size_that_peft_gives_it(tiny_model):
    lora = LoraConfig(rank=3, targets=("q_proj", "down_proj"))
    [base] = load_config({"model": tiny_model(), "lora": lora, "data": {"train": "x"}}).bases()
    adapter = named_weights(load_model(base, CPU, CPU.dtype(None), 0), base.name)
    assert read_shape(base).adapter(lora) == sum(weight.numel() for weight in adapter.values())


def test_experts_and_context_are_divided_between_their_ranks(configure):
    config = configure("Qwen3-30B-A3B", "trainer.backend=megatron", "trainer.workers=32")
    group = on_vllm(config)
    whole, split = (
        RankMemory(config, group, read_shape(group.policies), GPU, Split(32, **more))
        for more in ({}, {"expert": 8, "context": 4})
    )
    experts = 48 * 128 * 3 * 2048 * 768
    assert whole.gradients - split.gradients == 4 * experts * 7 / 8
    assert split.pack(32_768) < 0.3 * whole.pack(32_768)


def test_a_replica_is_sharded_between_its_own_ranks_alone(configure):
    node, replicated = (
        plan_for(configure("Qwen3-4B", VLLM, ON_DEVICE, *keys), 80).phases["optimizer step"]
        for keys in (["trainer.workers=8"], ["trainer.workers=32", "trainer.shard_size=8"])
    )
    assert replicated == node


@pytest.mark.slow
def test_a_chat_that_outgrows_a_card_is_split_as_far_as_the_heads_allow(configure):
    long_chats = (VLLM, "trainer.workers=8", "sampling.max_tokens=200000")
    (advice,) = [
        a
        for a in advice_of(plan_for(configure("Qwen3-4B", *long_chats), 64))
        if "context_parallel" in a
    ]
    plan_for(configure("Qwen3-4B", *long_chats, *advice.split()), 64).check()
    one_head = configure("Qwen3-4B", *long_chats, num_key_value_heads=1)
    with pytest.raises(ConfigError) as refusal:
        plan_for(one_head, 64).check()
    assert "context_parallel" not in str(refusal.value)


def test_an_offloading_megatron_rank_keeps_only_its_bfloat16_weights_beside_an_engine(configure):
    keys = ("trainer.backend=megatron", "trainer.offload_optimizer=true", "algorithm.kl_coef=0.1")
    config = configure("Qwen3-4B", VLLM, *keys)
    parts = plan_for(config, 80).phases["sampling"]
    assert parts["weights"] == 2 * read_shape(config.bases()[0]).parameters
    assert parts["gradients"] == parts["optimizer"] == parts["reference"] == 0


@pytest.mark.parametrize(
    ("model", "card", "recomputes", "offloads"),
    [
        ("Qwen2.5-1.5B", 80, False, False),
        ("Qwen2.5-1.5B", 42, True, False),
        ("Qwen3-4B", 80, False, True),
    ],
)
def test_the_defaults_fit_one_card(configure, model, card, recomputes, offloads):
    plan = plan_for(configure(model, VLLM), card)
    plan.check()
    trainer = plan.config.trainer
    assert (trainer.activation_checkpointing, trainer.offload_optimizer) == (recomputes, offloads)
    assert peak(plan.phases) < 0.92 * card * GIB


def step_packs(config, reply_tokens):
    """The packs of a step whose prompts have 256 tokens."""
    rng = random.Random(0)
    prompts = [rng.choices(range(50_000), k=256) for _ in range(config.rollout.prompts)]
    samples = [
        bare_sample(prompt, rng.choices(range(50_000), k=reply_tokens))
        for prompt in prompts
        for _ in range(config.rollout.n)
    ]
    return build_packs(samples, {}, budget=config.trainer.pack_tokens)


def test_packs_grow_into_free_memory_and_cost_nothing_else(configure):
    step = (VLLM, "rollout.prompts=32", "rollout.n=8", "sampling.max_tokens=512")
    grown = plan_for(configure("Qwen2.5-1.5B", *step), 80)
    small = plan_for(configure("Qwen2.5-1.5B", *step, "trainer.pack_tokens=4096"), 80)

    assert grown.choices == small.choices | {"trainer.pack_tokens": 14_336}
    assert 0.85 * 80 * GIB < sum(grown.phases[BACKWARD].values()) <= 0.9 * 80 * GIB
    # A group has 256 + 8 × 511 tokens: three fit a grown pack, and not even one a small pack.
    assert len(step_packs(grown.config, 512)) == 11
    assert len(step_packs(small.config, 512)) == 40


def test_packs_do_not_shrink_for_an_optimizer_step_that_barely_fits(configure):
    plan = plan_for(configure("Qwen3-4B", VLLM), 80, free=76)
    plan.check()
    assert sum(plan.phases["optimizer step"].values()) > 0.9 * 76 * GIB
    assert plan.config.trainer.pack_tokens >= 4096


def test_every_rank_gets_a_grown_pack_even_of_short_replies(configure):
    step = (VLLM, "trainer.workers=8", "rollout.prompts=64", "sampling.max_tokens=512")
    config = plan_for(configure("Qwen2.5-1.5B", *step), 80).config
    assert config.trainer.pack_tokens == 8192 and len(step_packs(config, 128)) >= 8
    in_halves = configure("Qwen2.5-1.5B", *step, "algorithm.prompts_per_update=32")
    assert plan_for(in_halves, 80).config.trainer.pack_tokens == 4096


def test_packs_do_not_take_the_cache_of_an_engine_that_samples_meanwhile(configure):
    def pack_tokens(*settings):
        config = configure("Qwen2.5-1.5B", VLLM, "rollout.max_staleness=1", *settings)
        return plan_for(config, 80).config.trainer.pack_tokens

    assert pack_tokens() == 4096 < pack_tokens("engine.share_devices=false")


def test_vllm_gets_what_is_free_beside_the_trainer(configure):
    def share(*settings, **options):
        config = configure("Qwen2.5-1.5B", VLLM, *settings)
        return plan_for(config, 80, **options).config.engine.memory_share

    # The bfloat16 model, its float32 masters and their two moments.
    state, reference = 14 * 1.544e9 / GIB, 2 * 1.544e9 / GIB
    assert share() == pytest.approx((72 - 3 - state) / 80, abs=0.011)
    assert share(free=70) == pytest.approx((63 - 3 - state) / 80, abs=0.011)
    assert share("algorithm.kl_coef=0.1") == pytest.approx(share() - reference / 80, abs=0.011)
    assert share("rollout.max_staleness=1") < share() - 0.2
    assert share(trains=False) > 0.85
    assert share("engine.share_devices=false") == "auto"
    assert share("engine.args=['--gpu_memory_utilization=0.3']") == "auto"


def test_two_models_share_the_card(configure):
    config = configure("Qwen2.5-1.5B", VLLM, "policies.judge.frozen=true", "engine.servers=1")
    plan = plan_for(config, 80)
    first, second = (base.engine for base in plan.config.bases())
    assert first.memory_share == second.memory_share and second.command == "sh"
    assert 0.88 < sum(plan.phases[SAMPLING].values()) / 80 / GIB < 0.93


def test_models_on_different_cards_each_get_their_whole_card(configure):
    ranks = ["trainer.backend=fsdp", "trainer.workers=2"]
    alone = plan_for(configure("Qwen2.5-1.5B", VLLM, *ranks), 80).config.engine.memory_share
    plan = plan_for(configure("Qwen2.5-1.5B", VLLM, *ranks, "policies.judge.frozen=true"), 80)

    assert [group.server_devices for group in plan.deployment.groups.values()] == [((0,),), ((1,),)]
    assert [group.engine.memory_share for group in plan.config.bases()] == [alone, alone]
    # Beside each: half of the trainer's 14 bytes a parameter, and two processes.
    assert alone == pytest.approx((72 - 3 - 7 * 1.544e9 / GIB) / 80, abs=0.04)
    plan.check()


def test_the_embedded_cache_follows_the_card_and_the_work(configure):
    config = configure("Qwen3-4B", "lora.rank=8", "rollout.prompts=32")
    small, large = (plan_for(config, card).config.engine.cache_gb for card in (24, 80))
    assert 2 < small < 8 and 25 < large < 35
    few = configure("Qwen3-4B", "lora.rank=8", "rollout.prompts=2", "context_length=2048")
    assert plan_for(few, 80).config.engine.cache_gb == 16 * 2048 * 36 * 2 * 1024 * 2 / GIB


@pytest.mark.parametrize(
    ("model", "card", "settings", "expected"),
    [
        ("Qwen3-4B", 40, [], "lora.rank=16"),
        ("Qwen2.5-1.5B", 40, NO_SAVINGS, "trainer.activation_checkpointing=true"),
        ("Qwen2.5-1.5B", 40, ["engine.memory_share=0.9", ON_DEVICE], "engine.memory_share=0.3"),
        ("Qwen2.5-1.5B", 40, ["engine.memory_share=0.1"], "engine.memory_share=0.2"),
        ("Qwen3-30B-A3B", 40, [], "engine.tensor_parallel="),
        ("Qwen3-4B", 40, ["lora.rank=8", "context_length=262144"], "context_length="),
    ],
)
@pytest.mark.slow
def test_a_refusal_names_keys_that_make_it_fit(configure, model, card, settings, expected):
    plan = plan_for(configure(model, VLLM, *settings), card)
    advice = advice_of(plan)
    assert any(expected in line for line in advice), advice
    for line in advice:
        plan_for(load_config(plan.given, line.split()), card).check()


@pytest.mark.parametrize(("devices", "heads_on_each"), [(1, 4), (2, 2), (4, 1), (8, 1)])
def test_each_device_of_a_server_caches_whole_heads(configure, devices, heads_on_each):
    config = configure("Qwen3-30B-A3B", VLLM, f"engine.tensor_parallel={devices}")
    [engine] = engines(config, plan_for(config, 80, trains=False).inputs)
    assert engine.cache_for(1000) == 1000 * 48 * 2 * heads_on_each * 128 * 2


def test_a_server_is_refused_a_size_that_does_not_divide_the_heads(configure):
    config = configure("Qwen2.5-1.5B", VLLM, "engine.tensor_parallel=8")
    with pytest.raises(ConfigError, match="must divide the 12 attention heads"):
        plan_for(config, 80, trains=False).check()


def test_advice_names_no_server_size_that_vllm_refuses(configure):
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    plan = plan_for(configure("Qwen3-30B-A3B", VLLM, **heads), 24, trains=False)
    with pytest.raises(ConfigError, match="The run needs at least") as refusal:
        plan.check()
    assert "engine.tensor_parallel=4" not in str(refusal.value)


def test_a_quantised_model_is_not_refused_for_its_unquantised_size(configure):
    config = configure("Qwen3-30B-A3B", VLLM, quantization_config={"quant_method": "awq"})
    assert plan_for(config, 24, trains=False)._problem() is None


def test_a_context_that_cannot_be_filled_is_only_a_warning(configure, caplog):
    plan_for(configure("Qwen3-4B", "context_length=262144", "trainer.workers=8"), 80).check()
    assert re.search(r"more than about \d{6} tokens will not fit.*262144", caplog.text)


@pytest.mark.parametrize("trains", [True, False])
def test_a_long_context_alone_gets_no_run_refused(configure, trains):
    config = configure("Qwen3-4B", "context_length=262144", "lora.rank=8")
    plan = plan_memory(
        config, "train" if trains else "sample", Machine(CPU), Memory(32 * GIB, 32 * GIB)
    )
    plan.check()
    whole_context = 262_144 * 36 * 2 * 1024 * 4 / GIB
    assert 2 < plan.config.engine.cache_gb < 32 < whole_context


def test_a_context_that_cannot_be_filled_leaves_room_to_share_prefixes(configure):
    plan = plan_for(configure("Qwen3-4B", VLLM, "context_length=262144", "trainer.workers=8"), 80)
    plan.check()
    trainer = plan.config.trainer
    assert trainer.activation_checkpointing and trainer.pack_tokens >= 4096


def test_doctor_plans_for_a_card_that_is_not_here(configure, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1 + 1?", "answer": "2"}')
    model = configure("Qwen3-4B").model
    absent = "engine.command=vllm-of-the-cluster"
    command = ["doctor", f"model={model}", f"data.train={tmp_path}/rows.jsonl", absent, "--card"]
    fits, refused = (CliRunner().invoke(app, [*command, size]) for size in ("80", "24"))

    assert (fits.exit_code, refused.exit_code) == (0, 1), fits.output
    assert re.search(r"weights +22\.5 +22\.5 +22\.5", fits.output)
    share = re.search(r"engine.memory_share=(\S+)", fits.output)[1]
    assert f"--gpu-memory-utilization {share}" in fits.output
    assert "FAIL  memory: The run needs at least" in refused.output


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choices_on_a_larger_host(tiny_model, tmp_path, monkeypatch):
    def run(name, steps, gib):
        monkeypatch.setattr(type(CPU), "memory", lambda self: Memory(*[int(gib * GIB)] * 2))
        recomputed.clear()
        return train(toy_config(tiny_model(), tmp_path / name, steps=steps), agent=Pair)

    def update(self, *args, real=LocalBackend.update):
        recomputed.append(
            (self.config.trainer.activation_checkpointing, self.config.trainer.pack_tokens)
        )
        return real(self, *args)

    recomputed = []
    monkeypatch.setattr(LocalBackend, "update", update)
    unbroken, _, resumed = run("unbroken", 2, 0.59), run("broken", 1, 0.59), run("broken", 2, 64)
    kept = json.loads((resumed.out / "memory.json").read_text())["choices"]

    assert recomputed == [(kept["trainer.activation_checkpointing"], kept["trainer.pack_tokens"])]
    assert recomputed != [(False, 4096)]
    assert history(resumed.out) == history(unbroken.out)
    assert weight_gap(resumed.model, unbroken.model) == 0
    with pytest.raises(ConfigError, match="The run needs at least"):
        run("refused", 1, 0.4)


def test_running_out_of_memory_gives_advice(tiny_model, tmp_path, monkeypatch):
    def too_large(*args):
        return torch.empty(2**60, dtype=torch.bool)

    monkeypatch.setattr(LocalBackend, "_backward", too_large)
    config = toy_config(tiny_model(), tmp_path, trainer={"pack_tokens": 100_000})
    with pytest.raises(RunError, match="can't allocate memory") as error:
        train(config, agent=Pair)
    assert "\n  trainer.activation_checkpointing=true\n  trainer.pack_tokens=50000\n" in str(
        error.value
    )


def test_a_step_logs_the_arithmetic_that_it_needed_and_its_peak(tiny_model, tmp_path, monkeypatch):
    packs = []
    monkeypatch.setattr(
        LocalBackend, "update", lambda _, __, own, *a: packs.extend(own) or {"grad_norm": 1.0}
    )
    monkeypatch.setattr("agentsdk_trainers.backends.usage.matmul_rate", lambda *_: 1e9)
    clock = SimpleNamespace(perf_counter=itertools.count(0, 2).__next__)
    monkeypatch.setattr("agentsdk_trainers.step.time", clock)
    [line] = train(toy_config(tiny_model(), tmp_path, steps=1), agent=Pair).metrics

    [pack], weights = packs, 2 * (2 * 64 * (128 + 64) + 3 * 64 * 96)
    attention = 2 * 2 * 128 * sum(pack.positions + 1)
    forward = 2 * (len(pack.tokens) * weights + attention + len(set(pack.sources)) * 260 * 64)
    assert line["perf/flop_utilisation"] == pytest.approx(3 * forward / 2e9, rel=0.01)
    assert 0.1 < line["perf/peak_memory_gb"] < 100
