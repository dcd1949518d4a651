"""Each kernel against the plain function, whose gradients come from autograd in float64."""

import pytest
import torch
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from agentsdk.runtime.models.cpu_kernels import RmsNorm, Rotation, SwiGlu


def assert_equal_in_both_passes(kernel, reference, inputs, frozen=()):
    results = []
    for function, dtype in ((kernel, torch.float32), (reference, torch.float64)):
        leaves = [x.to(dtype).clone().requires_grad_(i not in frozen) for i, x in enumerate(inputs)]
        output = function(*(leaf.clone() for leaf in leaves))
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        output.backward(upstream.to(dtype))
        results.append([output, *(leaf.grad for leaf in leaves)])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-4)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("shape", [(1, 9, 16), (1, 9, 3, 16), (9, 1, 16), (0, 16)])
@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
def test_the_norm(shape, frozen):
    states = random(*shape)
    states.view(-1, 16)[:1] = 0  # as the embedding of a padding token is
    assert_equal_in_both_passes(
        lambda states, weight: RmsNorm.apply(states, weight, 1e-2),
        lambda states, weight: torch.rms_norm(states, [16], weight, 1e-2),
        [states, random(16)],
        frozen,
    )


def test_the_rotation():
    angles = random(1, 9, 8).repeat(1, 1, 2)
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()  # YaRN scales both
    assert_equal_in_both_passes(
        lambda heads: Rotation.apply(heads.transpose(1, 2), cos, sin[..., :8]),
        lambda heads: apply_rotary_pos_emb(*[heads.transpose(1, 2)] * 2, cos, sin)[0],
        [random(1, 9, 3, 16)],
    )


def test_swiglu_on_the_halves_of_one_product():
    assert_equal_in_both_passes(
        lambda both: SwiGlu.apply(*both.chunk(2, dim=-1)),
        lambda both: silu(both[..., :8]) * both[..., 8:],
        [5 * random(9, 16)],
    )


def test_a_second_backward_pass_through_swiglu_is_an_error_and_no_wrong_gradient():
    leaf = random(9, 16).requires_grad_()
    total = SwiGlu.apply(leaf + 1, leaf + 2).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()
