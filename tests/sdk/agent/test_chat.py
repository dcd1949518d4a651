import asyncio
import math

import anyio
import pytest

from agentsdk import EngineError, Generation
from agentsdk.common import retries
from agentsdk.testing import ScriptedEngine, run_agent, run_group
from tests.scripted import ROW, agent_of, text_of, trained_texts

END = "<|im_end|>"


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_BACKOFF_SECONDS", 0)


def generation(text, reason, version=0):
    ids = list(text.encode())
    return Generation(ids, [-0.5] * len(ids), reason, [version] * len(ids))


def only_reply(script, **config):
    replies = []

    @agent_of
    async def agent(self, params):
        replies.append(await self.chat("assistant", "hi").reply(params))

    return run_agent(agent, ROW, script, **config), replies[0]


def test_a_reply_is_split_into_thinking_text_and_calls():
    raw = '<think>hm</think>\nSure.<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    _, reply = only_reply(raw)
    assert (reply.raw, reply.text, reply.reasoning) == (raw, "Sure.", "hm")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", {"x": 1})]


def test_a_stop_string_is_trained_but_left_out_of_the_text():
    rollout, reply = only_reply("4\nQ: more", sampling={"stop": "\nQ:"})
    assert (reply.raw, reply.text, reply.finish_reason) == ("4\nQ:", "4", "stop")
    assert trained_texts(rollout.samples[0]) == ["4\nQ:"]


def test_a_reply_of_only_the_end_token_trains_that_token():
    rollout, reply = only_reply("")
    assert reply.raw == ""
    assert trained_texts(rollout.samples[0]) == [END]


def test_each_turn_keeps_its_temperature_and_a_greedy_one_is_not_trained():
    @agent_of
    async def agent(self, params):
        chat = self.chat("assistant", "hi")
        for temperature in (0.5, 0, 1.5):
            await chat.reply(params, temperature=temperature)

    (sample,) = run_agent(agent, ROW, ["a", "b", "c"]).samples
    assert trained_texts(sample) == ["a" + END, "c" + END]
    assert sample.temperatures == [0.5, 0.5, 1.5, 1.5]
    assert sample.logprobs == [-1.0] * 4


def test_a_fork_starts_unscored_and_trains_only_its_own_tokens():
    @agent_of
    async def agent(self, params):
        trunk = self.chat("writer", "hi")
        await trunk.reply(params)
        trunk.reward(1.0)
        trunk.add("user", "more")
        fork = trunk.fork(role="editor")
        await asyncio.gather(trunk.reply(params), fork.reply(params))
        fork.add("user", "again")
        await fork.reply(params)
        trunk.fork()  # never replies, so it leaves no sample

    trunk, fork = run_agent(agent, ROW, {"writer": ["a", "b"], "editor": ["c", "d"]}).samples
    assert trained_texts(trunk) == ["a" + END, "b" + END]
    assert trained_texts(fork) == ["c" + END, "d" + END]
    assert fork.token_ids[: fork.turns[0].start] == trunk.token_ids[: trunk.turns[1].start]
    assert (trunk.rewards, fork.rewards) == ({"reward": 1.0}, {})
    assert len(fork.messages) == 6


def test_no_more_is_asked_for_than_the_context_holds_and_a_full_chat_ends_as_truncated():
    seen = []

    @agent_of
    async def agent(self, params):
        chat = self.chat("assistant", "x" * 31)  # 19 tokens of template around it
        seen.append(chat.room)
        await chat.reply(params)
        chat.add("tool", "y" * 1000)
        seen.extend([chat.room, await chat.reply(params)])

    engine = ScriptedEngine("ok")
    rollout = run_agent(agent, ROW, engine, context_length=64)
    assert [(len(r.token_ids), r.sampling.max_tokens) for r in engine.requests] == [(50, 14)]
    assert seen[:2] == [14, 0]
    assert (seen[2].raw, seen[2].finish_reason) == ("", "context")
    assert rollout.out_of_context
    assert text_of(rollout.samples[0]).endswith("ok" + END)


@pytest.mark.parametrize("asks", [1, 2])
def test_a_loop_that_goes_on_with_a_full_chat_is_warned_of(asks, caplog):
    @agent_of
    async def agent(self, params):
        chat = self.chat("assistant", "x" * 100)
        for _ in range(asks):
            await chat.reply(params)

    run_agent(agent, ROW, "unused", context_length=64)
    assert ("scoring empty replies" in caplog.text) == (asks == 2)


def test_a_prompt_that_fits_only_without_its_tools_is_reported_by_row(caplog):
    def search(query: str) -> str:
        return query

    @agent_of
    async def agent(self, params):
        await self.chat("assistant", "hi", tools=[search]).reply(params)

    rollout = run_agent(agent, ROW, "unused", context_length=100)
    assert rollout.status == "empty"
    assert "Row 0" in rollout.error
    assert "with its tool list" in rollout.error
    assert rollout.error in caplog.text


def test_a_failed_attempt_leaves_nothing_behind():
    rollout, reply = only_reply([EngineError("cut after 3 tokens"), "1234"])
    assert reply.raw == "1234"
    assert sum(rollout.samples[0].loss_mask) == len(rollout.samples[0].logprobs) == 5


def test_an_aborted_reply_goes_on_from_its_tokens_and_each_token_knows_its_version():
    engine = ScriptedEngine([generation("ab", "abort", 3), generation("cde", "length", 4)])
    rollout, reply = only_reply(engine, sampling={"max_tokens": 5})
    first, second = engine.requests
    assert second.token_ids == first.token_ids + list(b"ab")
    assert (second.sampling.max_tokens, reply.raw, reply.finish_reason) == (3, "abcde", "length")
    assert second.seed != first.seed
    assert rollout.samples[0].versions == [3, 3, 4, 4, 4]


def test_a_stop_string_across_an_abort_still_stops():
    script = [generation("aST", "abort"), generation("OPxx", "length")]
    rollout, reply = only_reply(script, sampling={"stop": "STOP"})
    assert (reply.raw, reply.finish_reason) == ("aSTOP", "stop")
    assert len(rollout.samples[0].logprobs) == 5


def test_an_abort_with_no_tokens_is_never_graded():
    config = {"rollout": {"n": 1, "failure_reward": -1}}
    (rollout,) = run_group("single_turn_agent", ROW, generation("", "abort"), **config)
    assert (rollout.status, rollout.engine_failed, rollout.rewards) == ("failed", True, {})


def test_unknown_logprobs_stay_unknown():
    rollout, _ = only_reply(Generation([65, 66], [math.nan, 0.0], "length", [0, 0]))
    assert math.isnan(rollout.samples[0].logprobs[0])
    assert rollout.samples[0].logprobs[1] == 0.0


def test_seeds_and_ids_do_not_depend_on_which_task_is_first():
    def seeds(delays):
        @agent_of
        async def helper(self, params, raw_prompt):
            await self.chat("worker", raw_prompt).reply(params)

        @agent_of
        async def agent(self, params):
            async def branch(topic, delay):
                await anyio.sleep(delay)
                await self.chat("writer", topic).reply(params)
                await self.call(helper, raw_prompt=topic)

            async with anyio.create_task_group() as tasks:
                for topic, delay in zip("ab", delays, strict=True):
                    tasks.start_soon(branch, topic, delay)

        engine = ScriptedEngine("x")
        run_group(agent, ROW, engine, rollout={"n": 2})
        return [(r.rollout_id, r.chat_id, tuple(r.token_ids), r.seed) for r in engine.requests]

    one, other = seeds([0, 0.02]), seeds([0.02, 0])
    assert one != other
    assert sorted(one) == sorted(other)
    assert len({seed for *_, seed in one}) == 8


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda chat, params: chat.reply(params, max_token=5), "Did you mean 'max_tokens'"),
        (lambda chat, params: chat.reply(params, temperature=-1), "'temperature'"),
        (lambda chat, params: chat.add("user", 5), "must be text"),
        (lambda chat, params: asyncio.gather(chat.reply(params), chat.reply(params)), "fork it"),
    ],
)
def test_mistakes_are_named(mistake, message):
    @agent_of
    async def agent(self, params):
        await mistake(self.chat("assistant", "hi"), params)

    with pytest.raises(AssertionError, match=message):
        run_agent(agent, ROW, "x")


def test_a_reply_in_a_prompt_is_its_text():
    @agent_of
    async def agent(self, params):
        draft = await self.chat("solver", "hi").reply(params)
        await self.chat("critic", f"Check: {draft}").reply(params)

    rollout = run_agent(agent, ROW, "<think>Hm.</think>Six.")
    assert rollout.samples[1].messages[0]["content"] == "Check: Six."


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        (lambda self: self.chat("solver", "hi").reply("hello"), "use chat.add"),
        (lambda self: self.chat("solver", "hi", tools=len), "as a list"),
        (lambda self: self.grade(None), "`await` missing"),
    ],
)
def test_a_beginners_slip_is_named(slip, hint):
    @agent_of
    async def agent(self, params):
        await slip(self)

    assert hint in run_group(agent, ROW, "4")[0].error
