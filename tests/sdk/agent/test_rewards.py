import threading
import time

import numpy as np
import pytest

from agentsdk import register_reward
from agentsdk.testing import run_agent, run_group
from tests.scripted import ROW, agent_of

spinning = []


def spin(response):
    spinning.append(threading.current_thread())
    while True:
        time.sleep(0.001)


@register_reward("echo")
async def echo(response, ground_truth, level):
    return {"length": len(response), "right": response == ground_truth, "level": level}


def rewards_by_role(agent):
    rollout = run_agent(agent, ROW, "x")
    return rollout.rewards, {sample.role: sample.rewards for sample in rollout.samples}


def test_rewards_merge_by_name_and_the_nearest_wins():
    @agent_of
    async def helper(self, params):
        await self.chat("helper", "hi").reply(params)
        return {"accuracy": 0.25}

    @agent_of
    async def agent(self, params):
        chats = {role: self.chat(role, "hi") for role in ("plain", "own", "by_role", "absent")}
        chats["judge"] = self.chat("judge", "hi", train=False)
        for chat in chats.values():
            await chat.reply(params)
        chats["own"].reward(format=0.0)
        self.reward("own", format=0.5, style=2)
        self.reward("by_role", accuracy=np.float32(0.5))
        chats["absent"].reward(accuracy=None)
        result = await self.call(helper)
        assert (result.reply.text, result.rewards) == ("x", {"accuracy": 0.25})
        return {"accuracy": True, "format": 1.0, "unknown": None}

    assert rewards_by_role(agent) == (
        {"accuracy": 1.0, "format": 1.0},
        {
            "plain": {"accuracy": 1.0, "format": 1.0},
            "own": {"accuracy": 1.0, "format": 0.0, "style": 2.0},
            "by_role": {"accuracy": 0.5, "format": 1.0},
            "absent": {"format": 1.0},
            "judge": {},
            "helper": {"accuracy": 0.25, "format": 1.0},
        },
    )


def test_where_run_returns_none_the_team_reports_the_mean_and_no_chat_inherits_it():
    @agent_of
    async def agent(self, params):
        for role, reward in (("a", 1.0), ("b", 0.0), ("c", None)):
            chat = self.chat(role, "hi")
            await chat.reply(params)
            chat.reward(reward)

    assert rewards_by_role(agent) == (
        {"reward": 0.5},
        {"a": {"reward": 1.0}, "b": {"reward": 0.0}, "c": {}},
    )


@pytest.mark.parametrize(
    ("reward", "message"), [(float("nan"), "must be finite"), ("1", "must be a number")]
)
def test_a_reward_that_is_no_finite_number_fails_the_rollout(reward, message):
    @agent_of
    async def agent(self, params):
        return reward

    with pytest.raises(AssertionError, match=message):
        run_agent(agent, ROW, "x")


def test_a_reward_gets_the_fields_that_it_names_and_data_source_can_pick_it():
    row = ROW | {"level": 3, "data_source": "echo", "response": "a column of the same name"}
    rollout = run_agent("single_turn_agent", row, "4")
    assert rollout.rewards == {"length": 1.0, "right": 1.0, "level": 3.0}


def test_a_field_that_the_reward_lacks_is_named():
    with pytest.raises(AssertionError, match="The reward echo needs the field 'level'"):
        run_agent("single_turn_agent", ROW, "4", reward="echo")


def test_a_reward_that_spins_is_stopped_at_its_deadline():
    config = {"reward": f"{__name__}:spin", "rollout": {"n": 1, "grade_timeout": 0.2}}
    (rollout,) = run_group("single_turn_agent", ROW, "4", **config)

    assert (rollout.status, rollout.rewards) == ("failed", {})
    assert "rollout.grade_timeout" in rollout.error
    spinning[0].join(10)
    assert not spinning[0].is_alive()


def test_a_roles_reward_reaches_chats_that_are_not_trained():
    @agent_of
    async def agent(self, params):
        await self.chat("player", "hi").reply(params)
        self.reward("player", 1.0)

    rollout = run_agent(agent, ROW, "x", policies={"player": {"frozen": True}})
    assert (rollout.samples[0].rewards, rollout.rewards) == ({"reward": 1.0}, {"reward": 1.0})


def test_a_call_gives_the_last_reply_also_where_an_earlier_chat_spoke_it():
    @agent_of
    async def critique(self, params):
        solver, critic = self.chat("solver", "hi"), self.chat("critic", "hi")
        for chat in (solver, critic, solver):
            await chat.reply(params)

    @agent_of
    async def agent(self, params):
        assert (await self.call(critique)).reply.text == "final"

    run_agent(agent, ROW, {"solver": ["draft", "final"], "critic": "review"})
