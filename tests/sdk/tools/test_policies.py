"""Two trained policies and a frozen judge, through `train` on the embedded engine."""

from statistics import fmean, stdev

import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentsdk import read_rollouts
from agentsdk_trainers import train
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.trainers.loop.toy import Pair, toy_config

SIZES = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
OTHER_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


class Judged(Pair):
    """The judge and the writer also answer one question greedily, which shows what has moved."""

    async def run(self, sampling_params, *, raw_prompt, **fields):
        await self.chat("judge", raw_prompt).reply(sampling_params)
        for role in ("judge", "writer"):
            await self.chat(role, "Well?").reply(sampling_params, temperature=0, max_tokens=8)
        return await super().run(sampling_params, raw_prompt=raw_prompt)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    tokenizer = tiny_tokenizer(OTHER_TEMPLATE, eos="<|eot|>", special=("<|turn|>",))
    tokenizer.add_tokens(["Edit: "])
    folder = tmp_path_factory.mktemp("other")
    save_tiny_model(folder, "llama", seed=1, vocab_size=len(tokenizer), **SIZES)
    tokenizer.save_pretrained(folder)
    return str(folder)


def with_gradient(folder, samples):
    """The model, with the policy gradient of one group's samples worked out one by one."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    rewards = [sample.rewards["reward"] for sample in samples]
    for sample, reward in zip(samples, rewards, strict=True):
        ids, trained = torch.tensor(sample.token_ids), torch.tensor(sample.loss_mask[1:]).bool()
        logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
        advantage = (reward - fmean(rewards)) / (stdev(rewards) + 1e-6)
        (-advantage * logprobs[trained].mean() / len(samples)).backward()
    return model


def test_each_policy_follows_the_gradient_of_its_own_tokens(tiny_model, other_model, tmp_path):
    model = tiny_model(**SIZES)
    policies = {"editor": {"model": other_model}, "judge": {"frozen": True}}
    config = toy_config(model, tmp_path, steps=1, rollout={"prompts": 1, "n": 4}, policies=policies)
    (line,) = train(config, agent=Judged).metrics

    rollouts = list(read_rollouts(tmp_path))
    for rollout in rollouts:
        assert {sample.policy for sample in rollout.samples} == {"default", "editor", "judge"}
        assert {sample.rollout_id for sample in rollout.samples} == {rollout.rollout_id}
    for policy, source, exported, metric in (
        ("default", model, "model", "actor/grad_norm"),
        ("editor", other_model, "policies/editor", "policies/editor/actor/grad_norm"),
    ):
        own = [s for r in rollouts for s in r.samples if s.policy == policy and s.logprobs]
        before = with_gradient(source, own)
        after = AutoModelForCausalLM.from_pretrained(tmp_path / exported)
        gradient = torch.cat([weight.grad.flatten() for weight in before.parameters()])
        pairs = zip(after.parameters(), before.parameters(), strict=True)
        moved = torch.cat([(new - old).flatten() for new, old in pairs])
        assert line[metric] == approx(gradient.norm().item(), rel=1e-3)
        clear = gradient.abs() > 1e-4  # there, Adam's first step is the rate against the sign
        assert clear.float().mean() > 0.5
        assert torch.allclose(moved[clear], -1e-3 * gradient[clear].sign(), atol=1e-5)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "policies/editor")
    assert tokenizer.decode(own[0].token_ids).startswith("<|turn|>user:Edit: ")
    assert tokenizer.convert_tokens_to_ids("Edit: ") in own[0].token_ids


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["all weights", "adapters"])
def test_the_judge_stays_the_model_that_was_loaded(tiny_model, tmp_path, lora):
    policies = {"editor": {"lora": lora}, "judge": {"frozen": True}}
    keys = {"steps": 2, "lora": lora, "policies": policies, "optim": {"lr": 0.1}}
    train(toy_config(tiny_model(**SIZES), tmp_path, **keys), agent=Judged)

    greedy = {
        (rollout.step, sample.role): sample.token_ids
        for rollout in read_rollouts(tmp_path)
        for sample in rollout.samples
        if sample.turns[0].temperature == 0
    }
    assert greedy[1, "writer"] == greedy[1, "judge"] == greedy[2, "judge"] != greedy[2, "writer"]
