"""Supervised training and a teacher on two ranks, against transformers."""

import pytest
from pytest import approx
from transformers import AutoModelForCausalLM

from agentsdk_trainers import sft, train
from tests.trainers.loop.test_sft import CHATS, configure, transformers_loss
from tests.trainers.loop.test_teacher import TwoTurns, distil, logprobs, stored

FSDP = {"workers": 2, "device": "cpu"}
MEGATRON = FSDP | {"backend": "megatron", "tensor_parallel": 2}

pytestmark = pytest.mark.ray


def test_sft_has_the_loss_of_transformers(cluster, tiny_model, tmp_path):
    (line,) = sft(configure(tiny_model(), tmp_path, CHATS, trainer=FSDP)).metrics
    network = AutoModelForCausalLM.from_pretrained(tiny_model())
    expected = transformers_loss(network, tiny_model(), CHATS).item()
    assert line["actor/sft_loss"] == approx(expected, rel=1e-4)


@pytest.mark.parametrize("trainer", [FSDP, MEGATRON], ids=["fsdp", "megatron"])
def test_the_ranks_score_the_teacher(cluster, tiny_model, tmp_path, trainer):
    teacher = tiny_model("llama")
    (line,) = train(
        distil(tiny_model(), teacher, tmp_path, trainer=trainer), agent=TwoTurns
    ).metrics
    assert line["actor/updates"] == 1
    for sample in stored(tmp_path):
        assert sample.columns["teacher"] == approx(logprobs(teacher, sample), abs=1e-4)
