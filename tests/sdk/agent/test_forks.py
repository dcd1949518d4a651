from transformers import AutoTokenizer

from agentsdk import read_rollouts, rollout
from tests.scripted import ROW, agent_of
from tests.tiny import save_tiny_model, tiny_tokenizer


def test_a_fork_to_a_policy_with_another_tokenizer_starts_from_the_messages(tiny_model, tmp_path):
    other = save_tiny_model(tmp_path / "other")
    tiny_tokenizer(eos="<|im_start|>", special=("<|im_end|>",)).save_pretrained(other)  # swapped

    @agent_of
    async def agent(self, params):
        trunk = self.chat("writer", "hi")
        await trunk.reply(params)
        trunk.add("user", "more")
        await trunk.fork("editor").reply(params)

    config = {
        "model": tiny_model(),
        "policies": {"editor": {"model": str(other)}},
        "data": {"train": [ROW]},
        "rollout": {"n": 1},
        "sampling": {"max_tokens": 2},
        "out": tmp_path / "run",
    }
    ((trunk, fork),) = (r.samples for r in read_rollouts(rollout(config, agent=agent).out))

    expected = AutoTokenizer.from_pretrained(other).apply_chat_template(
        fork.messages[:-1], add_generation_prompt=True, return_dict=False
    )
    assert fork.token_ids[: fork.turns[0].start] == expected
    assert trunk.token_ids[0] != expected[0]
