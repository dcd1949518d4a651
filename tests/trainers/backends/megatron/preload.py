"""The slow imports, done once for all ranks."""

import gc

from transformers import MixtralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM

from agentsdk_trainers.backends.megatron.backend import MegatronBackend
from tests.trainers.backends.megatron import test_experts

__all__ = [
    "MegatronBackend",
    "MixtralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "test_experts",
]

gc.freeze()  # Or each rank's collector would touch, and so copy, all of this.
