import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from agentsdk.models.devices import HOST
from agentsdk_trainers.packing import attention
from agentsdk_trainers.packing.attention import flex_mask, tree_attention
from agentsdk_trainers.packing.trees import build_packs
from tests.trainers.packing.samples import make_sample, random_samples


def fan(prefix, branches, length):
    return [make_sample(i, [0] * prefix, ([i + 1] * (length + 1), 1.0)) for i in range(branches)]


SHAPES = {
    "random": random_samples(0, groups=4, longest=70),
    "tiny branches": fan(20, 200, 3),
    "long prefix": fan(500, 3, 290),
    "nothing shared": [
        make_sample(i, [i] * length, ([1], 1.0)) for i, length in enumerate([3, 200, 9, 300, 1])
    ],
    "one node": fan(1, 1, 0),
}


def one_pack(samples):
    (pack,) = build_packs(samples, {}, budget=10**6)
    return pack


def inputs(pack):
    torch.manual_seed(0)
    return [torch.randn(1, heads, len(pack.tokens), 16, requires_grad=True) for heads in (4, 2, 2)]


def visible_pairs(pack):
    visible = torch.eye(len(pack.tokens), dtype=torch.bool)
    for node, parent in enumerate(pack.parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    return visible


def dense_attention(pack, q, k, v):
    scores = q @ k.repeat_interleave(2, 1).mT * 0.3
    return scores.masked_fill(~visible_pairs(pack), -torch.inf).softmax(-1) @ v.repeat_interleave(
        2, 1
    )


@pytest.mark.parametrize("kept_keys", [2048, 300])
@pytest.mark.parametrize("shape", SHAPES)
def test_blocks_equal_dense_attention(shape, kept_keys, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_KEPT_KEYS", kept_keys)
    pack = one_pack(SHAPES[shape])
    qkv = inputs(pack)
    ours, dense = tree_attention(pack, HOST)(*qkv, 0.3), dense_attention(pack, *qkv)
    upstream = torch.randn_like(dense)
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(
        torch.autograd.grad(ours, qkv, upstream),
        torch.autograd.grad(dense, qkv, upstream),
        atol=3e-5,
        rtol=1e-5,
    )


def test_many_tiny_branches_take_few_calls(monkeypatch):
    calls, attend = [], attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *args: calls.append(1) or attend(*args))
    pack = one_pack(SHAPES["tiny branches"])
    tree_attention(pack, HOST)(*inputs(pack))
    assert len(calls) == 3


def test_what_is_kept_for_the_backward_pass_grows_linearly():
    def kept_bytes(size):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        pack = one_pack(fan(size // 2, 4, size // 8))
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            tree_attention(pack, HOST)(*inputs(pack))
        return sum(storage.nbytes() for storage in storages.values())

    assert kept_bytes(8000) < 2.1 * kept_bytes(4000)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("shape", SHAPES)
def test_the_flex_mask_equals_the_one_made_from_all_pairs(shape):
    pack = one_pack(SHAPES[shape])
    size, visible, ours = len(pack.tokens), visible_pairs(pack), flex_mask(pack, HOST)
    dense = create_block_mask(lambda b, h, q, k: visible[q, k], 1, 1, size, size, HOST.type)
    assert torch.equal(ours.to_dense(), dense.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, dense.full_kv_num_blocks)
    assert torch.equal(ours.full_kv_indices, dense.full_kv_indices)
    qkv = [tensor.detach() for tensor in inputs(pack)]
    output = flex_attention(*qkv, block_mask=ours, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(output, dense_attention(pack, *qkv))
