"""Our losses against the installed TRL's own code, on random inputs."""

import math
from collections import defaultdict
from unittest.mock import Mock

import pytest
import torch
from pytest import approx
from trl import GRPOTrainer

from tests.trainers.algorithms.test_loss import evaluate

LENGTHS = [1, 7, 4, 7, 2, 5]
MASK = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
NO_DUAL_CLIP = {"dual_clip": 1e9}
BY_SEQUENCE = {"aggregation": "seq-mean-token-mean"}
BY_TOKEN = {"aggregation": "token-mean"}

# Our keys, and the attributes of TRL's trainer that mean the same.
LOSSES = {
    "ppo": (BY_SEQUENCE | NO_DUAL_CLIP, {"loss_type": "grpo"}),
    "dapo": (
        BY_TOKEN | NO_DUAL_CLIP | {"clip_high": 0.28},
        {"loss_type": "dapo", "epsilon_high": 0.28},
    ),
    "gspo": (
        BY_SEQUENCE | {"loss": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    ),
    "cispo": (
        BY_TOKEN | {"loss": "cispo", "clip_high": 0.5},
        {"loss_type": "cispo", "epsilon_high": 1.5},
    ),
    "sapo": (BY_SEQUENCE | {"loss": "sapo", "sapo_tau_negative": 1.7}, {"loss_type": "sapo"}),
}
IMPORTANCE = {
    "token_truncate": ({"importance_cap": 1.5}, None),
    "token_mask": ({"importance_mask": (0.7, 1.5)}, 0.7),
    "sequence_mask": ({"importance": "sequence", "importance_mask": (0.7, 1.5)}, 0.7),
}


def trl_loss(logprobs, old, engine, advantages, **attributes):
    """TRL's `_compute_loss`, on a stand-in for its trainer whose model gives `logprobs`."""
    off = ("aux_loss_enabled", "_entropy_bonus_enabled", "off_policy_mask_threshold")
    defaults = dict.fromkeys(off) | {
        "_metrics": {"eval": defaultdict(list)},
        "_get_per_token_logps_and_entropies": lambda *_, **__: (logprobs, logprobs.detach(), None),
        "model": Mock(training=False),
        "args": Mock(delta=None, sapo_temperature_pos=1.0, sapo_temperature_neg=1.7),
        "accelerator": Mock(
            gather=lambda x: x, reduce=lambda x, **_: x, num_processes=1, device="cpu"
        ),
        "top_entropy_quantile": 1.0,
        "importance_sampling_level": "token",
        "beta": 0.0,
        "epsilon_low": 0.2,
        "epsilon_high": 0.2,
        "vllm_importance_sampling_clip_max": 1.5,
    }
    ids = MASK.long()
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), ids)
    inputs |= {"old_per_token_logps": old, "sampling_per_token_logps": engine}
    inputs |= {"advantages": advantages, "num_items_in_batch": MASK.sum()}
    return GRPOTrainer._compute_loss(Mock(**defaults | attributes), None, inputs)


def rows(values):
    return [row[:length].tolist() for row, length in zip(values, LENGTHS, strict=True)]


@pytest.mark.parametrize("importance", IMPORTANCE)
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient_equal_trls(name, importance):
    (keys, attributes), (more_keys, lower) = LOSSES[name], IMPORTANCE[importance]
    torch.manual_seed(len(name + importance))
    old = -2 - torch.rand(MASK.shape)
    logprobs = (old + 0.5 * torch.randn(MASK.shape)).requires_grad_()
    engine, advantages = old + 0.3 * torch.randn(MASK.shape), torch.randn(MASK.shape)
    engine[1, 2] = math.nan
    expected = trl_loss(
        *(logprobs, old, engine, advantages),
        vllm_importance_sampling_mode=importance,
        vllm_importance_sampling_clip_min=lower,
        **attributes,
    )
    expected.backward()

    columns = {"old": rows(old), "engine": rows(engine), "advantage": rows(advantages)}
    loss, _, gradient = evaluate(rows(logprobs), [0] * 6, 8, columns, **keys, **more_keys)

    assert logprobs.grad.any()
    assert loss == approx(expected.item(), abs=1e-6)
    assert gradient == approx(logprobs.grad[MASK].tolist(), abs=1e-6)
