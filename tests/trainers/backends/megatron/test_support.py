"""What the Megatron back end refuses, before any rank starts and without Megatron."""

import sys

import pytest
from transformers import AutoConfig

from agentsdk.config import Config
from agentsdk.config.trainer import TrainerConfig
from agentsdk.errors import ConfigError
from agentsdk_trainers.backends.megatron.support import check_supported

SIZES = {"num_hidden_layers": 6, "num_key_value_heads": 4, "intermediate_size": 98}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core", None)

    def check(family="qwen3", architecture=None, lora=None, **trainer):
        AutoConfig.for_model(family, **SIZES | (architecture or {})).save_pretrained(tmp_path)
        trainer |= {"backend": "megatron", "workers": 24}
        config = Config(model=str(tmp_path), data={"train": "x.jsonl"}, lora=lora, trainer=trainer)
        return check_supported(config, config.bases()[0])

    return check


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral"])
def test_accepts_its_families(check, family):
    assert check(family, tensor_parallel=2, pipeline_parallel=3) is None


def test_accepts_a_window_that_is_switched_off_as_in_qwen_2_5(check):
    assert check("qwen2", {"sliding_window": 32768, "use_sliding_window": False}) is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"family": "gpt2"}, "family is gpt2, not one of llama, qwen2, qwen3"),
        ({"family": "qwen3_moe", "architecture": {"mlp_only_layers": [0]}}, "only some of its"),
        ({"family": "mixtral", "architecture": {"sliding_window": 8}}, "sliding window"),
        ({"family": "qwen3_moe", "expert_parallel": 3}, "3 does not divide num_local_experts"),
        ({"expert_parallel": 2}, "has no experts"),
        ({"lora": {}}, "trains no adapters"),
        ({"architecture": {"use_sliding_window": True, "max_window_layers": 3}}, "sliding window"),
        ({"architecture": {"rope_parameters": DYNAMIC}}, "rope_type is dynamic"),
        ({"architecture": {"hidden_act": "gelu"}}, "hidden_act is gelu"),
        ({"architecture": {"attention_bias": True}}, "sets attention_bias"),
        ({"family": "llama", "architecture": {"mlp_bias": True}}, "sets mlp_bias"),
        ({"architecture": {"quantization_config": {"quant_method": "fp8"}}}, "quantization"),
        ({"tensor_parallel": 8}, "tensor_parallel = 8 does not divide num_key_value_heads = 4"),
        ({"tensor_parallel": 4}, "tensor_parallel = 4 does not divide intermediate_size = 98"),
        ({"pipeline_parallel": 4}, "pipeline_parallel = 4 does not divide num_hidden_layers = 6"),
    ],
)
def test_refuses_with_the_cause(check, given, message):
    with pytest.raises(ConfigError, match=message):
        check(**given)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"backend": "fsdp"}, 'expert_parallel needs backend = "megatron"'),
        ({"backend": "megatron", "pipeline_parallel": 2}, "workers / pipeline_parallel = 2"),
    ],
)
def test_experts_need_enough_megatron_ranks_in_a_stage(keys, message):
    with pytest.raises(ValueError, match=message):
        TrainerConfig(workers=4, expert_parallel=4, **keys)
