"""The slow imports, done once for all ranks."""

import gc

from transformers import Qwen2ForCausalLM, Qwen3ForCausalLM

from agentsdk_trainers.backends.megatron.backend import MegatronBackend
from tests.trainers.backends.megatron import test_ranks

__all__ = ["MegatronBackend", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "test_ranks"]

gc.freeze()  # Or each rank's collector would touch, and so copy, all of this.
