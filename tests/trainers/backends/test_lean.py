import gc

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from agentsdk.runtime.models import cpu_matmul
from agentsdk.runtime.models.devices import HOST
from agentsdk_trainers.backends.transformers.lean import saving_memory
from agentsdk_trainers.backends.transformers.pack_model import PackModel
from tests.trainers.backends.local_setup import packs_of
from tests.trainers.backends.packing.samples import near_and_far_forks


def kept_bytes_and_gradients(model, lean, dtype=torch.float32, fused=False):
    packed, (pack,) = PackModel(model, HOST, dtype, fused=fused), packs_of(near_and_far_forks())
    packed.lean = lean
    with packed.running():
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = packed(pack).logprobs.sum()
        loss.backward()
    gradients = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    return sum(event.self_cpu_memory_usage for event in profile.events()), gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_less_is_kept_and_no_bit_of_the_gradient_changes(tiny_model, family, dtype):
    folder = tiny_model(family, tie_word_embeddings=False, intermediate_size=256)
    model = AutoModelForCausalLM.from_pretrained(folder)
    gc.collect()  # Tensors of other tests must not be freed under the profiler.
    (less, ours), (more, plain) = (kept_bytes_and_gradients(model, x, dtype) for x in (True, False))
    assert less < 0.8 * more
    assert all(map(torch.equal, ours, plain))


def test_the_fused_kernels_keep_no_more_than_the_plain_path_and_their_norms_outputs(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model("llama", intermediate_size=256))
    gc.collect()
    fused, ours = kept_bytes_and_gradients(model, lean=True, fused=True)
    plain, expected = kept_bytes_and_gradients(model, lean=True)
    (pack,), config = packs_of(near_and_far_forks()), model.config
    norm_outputs = (2 * config.num_hidden_layers + 1) * len(pack.tokens) * config.hidden_size * 4
    assert fused <= plain + norm_outputs
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("least_weights", [0, 2**30])
def test_a_tied_table_gets_one_dense_gradient(tiny_model, monkeypatch, least_weights):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    _, plain = kept_bytes_and_gradients(model, lean=False)
    monkeypatch.setattr(cpu_matmul, "_LEAST_WEIGHTS", least_weights)
    _, ours = kept_bytes_and_gradients(model, lean=True)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-5)
    table = model.get_input_embeddings()
    assert not table.sparse and isinstance(table.weight, nn.Parameter)


def test_a_saved_tensor_that_is_changed_in_place_is_still_an_error(tiny_model):
    with saving_memory(AutoModelForCausalLM.from_pretrained(tiny_model())):
        result = torch.ones(3, requires_grad=True).exp().add_(1)
    with pytest.raises(RuntimeError, match="in place"):
        result.sum().backward()
