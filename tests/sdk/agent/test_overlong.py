import pytest

from agentsdk import ConfigError, load_config
from agentsdk.testing import run_agent, run_group
from agentsdk_trainers import assign_advantages
from tests.scripted import ROW, agent_of, config_of, repeat_of

KEYS = {"sampling": {"max_tokens": 20}, "algorithm": {"overlong_buffer": 8, "overlong_penalty": 2}}


def test_the_penalty_grows_through_the_buffer_and_reaches_the_advantages():
    lengths = [3, 12, 14, 20, 50]  # with the end token

    def script(prompt, request):
        return "4".rjust(lengths[repeat_of(request)] - 1)

    @agent_of
    async def agent(self, params):
        await self.chat("assistant", "hi").reply(params)
        return 1.0

    group = run_group(agent, ROW, script, rollout={"n": 5}, **KEYS)
    assert [rollout.samples[0].rewards["overlong"] for rollout in group] == [0, 0, -0.5, -2, -2]
    assert [rollout.rewards for rollout in group] == [{"reward": 1.0}] * 5

    assign_advantages(
        group, config_of(**KEYS | {"algorithm": KEYS["algorithm"] | {"name": "dr_grpo"}})
    )
    assert [r.samples[0].advantage for r in group] == pytest.approx([0.9, 0.9, 0.4, -1.1, -1.1])


def test_a_chat_gets_its_longest_replys_penalty_and_none_is_scored_by_it_alone():
    @agent_of
    async def agent(self, params):
        chat = self.chat("solver", "hi")
        await chat.reply(params)
        chat.rewrite("again")
        await chat.reply(params)
        chat.reward(1.0)
        await self.chat("unscored", "hi").reply(params)

    samples = run_agent(agent, ROW, ["x" * 15, "x" * 13, "x" * 30], **KEYS).samples
    assert [s.rewards for s in samples] == [{"reward": 1, "overlong": -1}] * 2 + [{}]


@pytest.mark.parametrize(
    ("override", "cause"),
    [("sampling.max_tokens=4", "larger than"), ("algorithm.reward_weights.a=1", "overlong=1")],
)
def test_settings_that_would_bend_or_drop_the_penalty_are_refused(override, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(config_of(**KEYS), [override])
