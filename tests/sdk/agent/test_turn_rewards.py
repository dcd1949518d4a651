import pytest

from agentsdk.testing import run_agent
from tests.scripted import ROW, agent_of


def only_sample(play):
    @agent_of
    async def agent(self, params):
        await play(self.chat("player", "hi"), params)

    (sample,) = run_agent(agent, ROW, "x").samples
    return sample


def test_turn_rewards_add_up_on_the_last_reply():
    async def play(chat, params):
        for rewards in ([0.5, 0.25], [], [2]):
            await chat.reply(params)
            for reward in rewards:
                chat.reward_turn(reward)

    sample = only_sample(play)
    assert [turn.reward for turn in sample.turns] == [0.75, None, 2]
    assert sample.rewards == {"turns": 2.75}


@pytest.mark.parametrize(("replies_between", "warnings"), [(True, 1), (False, 0)])
def test_overwriting_a_reward_between_turns_warns_once(caplog, replies_between, warnings):
    async def play(chat, params):
        for turn in range(3):
            if replies_between or not turn:
                await chat.reply(params)
            chat.reward(turn)

    assert only_sample(play).rewards == {"reward": 2}
    assert sum("reward_turn" in message for message in caplog.messages) == warnings


def test_a_turn_reward_before_any_reply_is_dropped_with_a_warning(caplog):
    async def play(chat, params):
        chat.reward_turn(1)
        await chat.reply(params)

    assert only_sample(play).rewards == {}
    assert "'player' had not replied yet" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((float("nan"),), "must be finite"), (("1",), "must be a number"), ((1, object()), "state")],
)
def test_a_bad_turn_reward_names_its_cause(arguments, message):
    async def play(chat, params):
        await chat.reply(params)
        chat.reward_turn(*arguments)

    with pytest.raises(AssertionError, match=message):
        only_sample(play)


def test_the_default_state_ignores_the_ids_of_tool_calls():
    async def play(chat, params):
        for call_id, result in (("a", "same"), ("b", "same"), ("c", "other")):
            await chat.reply(params)
            chat.add("tool", result, name="look", tool_call_id=call_id)
        await chat.reply(params)

    first, same, again, other = (turn.state for turn in only_sample(play).turns)
    assert same == again
    assert len({first, same, other}) == 3
