"""Each way in which a rollout can go wrong, against who is held to account for it."""

import asyncio
import itertools
import sys
import threading
import time
from concurrent.futures import BrokenExecutor
from contextlib import asynccontextmanager, suppress

import aiohttp
import anyio
import anyio.lowlevel
import httpx2
import pytest

from agentsdk import Agent, EngineError, RunError, Tool, ToolResult, queueing
from agentsdk.common import retries, tasks
from agentsdk.runner.health import Health
from agentsdk.runner.metrics import summarize
from agentsdk.testing import run_agent, run_group
from tests.scripted import ROW, agent_of, config_of, repeat_of

PENALISED, LEFT_OUT = ("failed", False, {"reward": -1}), ("failed", True, {})
CALL = '<tool_call>{"name": "search", "arguments": {}}</tool_call>'
REQUEST = httpx2.Request("GET", "http://127.0.0.1")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(tasks, "_SWALLOWING_SECONDS", 0)


@pytest.fixture
def named(monkeypatch):
    """`named(function)` is what a config calls it."""

    def name(function):
        monkeypatch.setattr(sys.modules[__name__], function.__name__, function, raising=False)
        return f"{__name__}:{function.__name__}"

    return name


def one(agent, script="4", rollout=(), **config):
    settings = {"n": 1, "failure_reward": -1, "retries": 2, **dict(rollout)}
    return run_group(agent, ROW, script, rollout=settings, **config)[0]


def outcome(rollout):
    assert all(sample.rewards == rollout.rewards for sample in rollout.samples)
    return rollout.status, rollout.engine_failed, rollout.rewards


def with_tool(tool):
    @agent_of
    async def agent(self, params):
        await self.chat("assistant", "hi", tools=[tool]).reply_with_tools(params)
        return 1.0

    return agent


def status_error(status):
    return httpx2.HTTPStatusError("", request=REQUEST, response=httpx2.Response(status))


def wrapped(cause):
    error = ValueError("no verdict")
    error.__cause__ = cause
    return error


class Odd(BaseException):
    pass


async def directly(function):
    await function()


async def under_gather(function):
    await asyncio.gather(asyncio.sleep(0), asyncio.gather(function()))


async def in_task_groups(function):
    async def inner():
        async with asyncio.TaskGroup() as group:
            group.create_task(function())

    async with anyio.create_task_group() as group:
        group.start_soon(inner)


@pytest.mark.parametrize("depth", [directly, under_gather, in_task_groups])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (SystemExit(0), PENALISED),
        (KeyboardInterrupt(), PENALISED),
        (Odd(), PENALISED),
        (GeneratorExit(), PENALISED),
        (ConnectionError(), PENALISED),
        (EngineError("the game server is down"), LEFT_OUT),
    ],
    ids=repr,
)
def test_what_an_agent_raises_at_any_depth(depth, error, expected):
    async def fail():
        raise error

    @agent_of
    async def agent(self, params):
        await self.chat("assistant", "hi").reply(params)
        await depth(fail)

    rollout = one(agent)
    assert outcome(rollout) == expected
    assert type(error).__name__ in rollout.error


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "expected", "tries"),
    [
        (SystemExit(0), PENALISED, 1),
        (asyncio.CancelledError(), PENALISED, 1),
        (ValueError("a bug"), PENALISED, 1),
        (status_error(400), PENALISED, 1),
        (status_error(503), LEFT_OUT, 3),
        (ConnectionResetError(), LEFT_OUT, 3),
        (TimeoutError(), LEFT_OUT, 3),
        (httpx2.ConnectError(""), LEFT_OUT, 3),
        (aiohttp.ServerDisconnectedError(), LEFT_OUT, 3),
        (BrokenExecutor(), LEFT_OUT, 3),
        (wrapped(ConnectionError()), LEFT_OUT, 3),
        (ExceptionGroup("", [KeyError(), ExceptionGroup("", [EngineError("down")])]), LEFT_OUT, 3),
        (EngineError("refused", retryable=False), LEFT_OUT, 1),
    ],
    ids=repr,
)
def test_what_a_reward_raises(named, is_async, error, expected, tries):
    def judge(response):
        raise error

    async def async_judge(response):
        raise error

    @agent_of
    async def agent(self, params):
        reply = await self.chat("assistant", "hi").reply(params)
        await under_gather(lambda: self.grade(reply))

    reward = async_judge if is_async else judge
    rollout = one(agent, reward=named(reward))
    assert outcome(rollout) == expected
    counts = rollout.calls[f"reward/{reward.__name__}"]
    assert counts.calls == counts.errors + counts.timeouts == tries


def test_a_reward_that_exits_under_debate_fails_one_rollout(named):
    def exits(response):
        return sys.exit(0) if response == "exit" else 1.0

    def script(prompt, request):
        return "exit" if repeat_of(request) == 1 else "4"

    group = run_group("debate", ROW, script, reward=named(exits), rollout={"n": 3})
    assert [rollout.status for rollout in group] == ["ok", "failed", "ok"]


def test_a_service_that_comes_back_costs_nothing(named):
    tries = itertools.count()

    async def flaky(response):
        match next(tries):
            case 0:
                raise ConnectionError
            case 1:
                await anyio.sleep_forever()
        return 1.0

    rollout = one("single_turn_agent", reward=named(flaky), rollout={"grade_timeout": 0.05})
    assert outcome(rollout) == ("ok", False, {"reward": 1})
    metrics = summarize([rollout], {})
    assert [metrics[f"{name}/reward/flaky"] for name in ("calls", "errors", "timeouts")] == [
        3,
        1,
        1,
    ]
    assert metrics["time/reward/flaky"] > 0


def test_a_reward_that_hangs_is_left_out_even_if_the_agent_gives_a_score_in_its_place(named):
    async def hangs(response):
        await anyio.sleep_forever()

    @agent_of
    async def agent(self, params):
        with suppress(Exception):
            return await self.grade(await self.chat("assistant", "hi").reply(params))
        return 0.0

    rollout = one(agent, reward=named(hangs), rollout={"grade_timeout": 0.01})
    assert outcome(rollout) == LEFT_OUT
    assert rollout.calls["reward/hangs"].timeouts == 2


def test_a_wait_in_a_queue_does_not_count_against_a_rewards_time_limit(named):
    def queues(response):
        with queueing():
            time.sleep(0.8)
        return 1.0

    rollout = one("single_turn_agent", reward=named(queues), rollout={"grade_timeout": 0.4})
    assert outcome(rollout) == ("ok", False, {"reward": 1})


def test_async_rewards_all_run_at_once(named):
    barrier = asyncio.Barrier(512)

    async def together(response):
        return await barrier.wait() >= 0

    settings = {"n": 512, "grade_timeout": 20, "retries": 0}
    group = run_group("single_turn_agent", ROW, "4", reward=named(together), rollout=settings)
    assert {rollout.status for rollout in group} == {"ok"}


def test_an_engine_that_raises_anything_is_not_held_against_the_policy():
    assert outcome(one("single_turn_agent", MemoryError())) == LEFT_OUT


def test_a_deadline_is_the_policys_fault_unless_a_call_was_stalled():
    async def stalls(prompt, request):
        return await anyio.sleep_forever() if "again" in prompt else "4"

    @agent_of
    async def twice(self, params):
        chat = self.chat("assistant", "hi")
        await chat.reply(params)
        chat.add("user", "again")
        await chat.reply(params)

    @agent_of
    async def idles(self, params):
        await self.chat("assistant", "hi").reply(params)
        await anyio.sleep_forever()

    stalled, idle = (one(agent, stalls, {"timeout": 0.3}) for agent in (twice, idles))
    assert outcome(stalled) == ("timeout", True, {})
    assert "waiting for the engine 'default'" in stalled.error
    assert outcome(idle) == ("timeout", False, {"reward": -1})
    assert f"{__file__}:" in idle.error and "in idles" in idle.error


@pytest.mark.parametrize(
    ("error", "remote", "expected", "counts"),
    [
        (KeyError("page"), False, "ok", (1, 1, 0)),
        (SystemExit(0), False, "ok", (1, 1, 0)),
        (None, False, "ok", (1, 0, 1)),
        (None, True, "failed", (2, 0, 2)),
        (ConnectionRefusedError(), False, "failed", (3, 3, 0)),
    ],
)
def test_a_tools_errors_are_counted_and_stored(error, remote, expected, counts):
    async def search() -> str:
        if error:
            raise error
        await anyio.sleep_forever()

    agent = with_tool(Tool.from_function(search, remote=remote))
    rollout = one(agent, [CALL, "4"], tools={"timeout": 0.02})
    assert (rollout.status, rollout.engine_failed) == (expected, expected == "failed")
    found = rollout.calls["tool/search"]
    assert (found.calls, found.errors, found.timeouts) == counts
    (call,) = rollout.samples[0].messages[1]["tool_calls"]
    assert (type(error).__name__ if error else "no answer") in rollout.tool_errors[call["id"]]


@pytest.mark.parametrize(("remote", "status", "tries"), [(False, "ok", 1), (True, "failed", 3)])
def test_an_address_that_the_policy_made_up_is_no_outage(remote, status, tries):
    def fetch(url: str) -> str:
        raise ConnectionError("no such host")

    call = '<tool_call>{"name": "fetch", "arguments": {"url": "http://made.up"}}</tool_call>'
    rollout = one(with_tool(Tool.from_function(fetch, remote=remote)), [call, "4"])
    assert (rollout.status, rollout.calls["tool/fetch"].calls) == (status, tries)
    told = [m["content"] for m in rollout.samples[0].messages if m["role"] == "tool"]
    assert told == ([] if remote else ["Error: ConnectionError: no such host"])


def test_a_bad_call_is_the_policys_mistake_and_no_fault_of_the_tool():
    def search(query: str) -> str:
        return query

    metrics = summarize([one(with_tool(search), [CALL + "<tool_call>{", "4"])], {})
    assert metrics["rollout/tool_errors"] == 2
    assert "errors/tool/search" not in metrics


def test_the_tool_result_that_an_agent_failed_after_is_stored():
    def search() -> str:
        return "not a number"

    @agent_of
    async def agent(self, params):
        chat = self.chat("assistant", "hi", tools=[search])
        (result,) = await chat.call_tools(await chat.reply(params))
        return float(result.text)

    assert one(agent, CALL).samples[0].messages[-1]["content"] == "not a number"


@pytest.mark.parametrize("kind", ["engine", "tool", "reward"])
def test_calls_end_with_their_rollout_and_leave_its_record_alone(named, kind):
    waiting, cancelled, left = asyncio.Event(), [], []

    async def search(response: str = "") -> str:
        waiting.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.append(kind)

    async def fail():
        await waiting.wait()
        raise KeyError

    @agent_of
    async def agent(self, params):
        if left:  # the second rollout looks on
            await asyncio.wait(left)
            return len(cancelled)
        chat = self.chat("assistant", "hi", tools=[search])
        reply = await chat.reply(params)
        calls = {
            "engine": lambda: self.chat("slow", "hi").reply(params),
            "tool": lambda: chat.call_tools(reply),
            "reward": lambda: self.grade(reply),
        }
        left.append(asyncio.create_task(calls[kind]()))
        return await asyncio.gather(left[0], fail())

    script = {"assistant": CALL, "slow": lambda *_: search()}
    settings = {"n": 2, "concurrency": 1, "timeout": 20}
    first, second = run_group(agent, ROW, script, reward=named(search), rollout=settings)
    assert (first.status, second.rewards, left[0].cancelled()) == ("failed", {"reward": 1}, True)
    assert [len(sample.messages) for sample in first.samples] == [2]


@pytest.mark.parametrize("depth", [directly, under_gather])
@pytest.mark.parametrize("script", ["4", EngineError("down", retryable=False)], ids=repr)
def test_a_bare_except_that_retries_for_ever_is_abandoned_and_named(depth, script, caplog):
    @agent_of
    async def agent(self, params):
        async def stubborn():
            while True:
                try:  # noqa: SIM105
                    await self.chat("assistant", "hi").reply(params)
                except:  # noqa: E722
                    pass

        await depth(stubborn)

    rollout = one(agent, script, {"timeout": 0.1 if script == "4" else 20})
    assert rollout.status == ("timeout" if script == "4" else "failed")
    assert "in stubborn ignores its cancellation" in caplog.text


def agent_with(lifespan):
    async def run(self, params):
        await anyio.lowlevel.checkpoint()
        return self.shared

    opens = classmethod(asynccontextmanager(lifespan))
    return type("Team", (Agent,), {"run": run, "lifespan": opens})


def test_a_lifespan_that_hangs_on_opening_is_named_and_then_stops_the_run(caplog):
    async def connect(cls, options):
        yield await anyio.sleep_forever()

    with pytest.raises(RunError, match=r"rollout.setup_timeout, 0.1 s, at .*:\d+ in connect"):
        one(agent_with(connect), rollout={"timeout": 0.01, "setup_timeout": 0.1})
    assert "Team.lifespan is still opening" in caplog.text


def test_a_lifespan_that_hangs_on_closing_is_named_and_cancelled(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "STOP_SECONDS", 0.05)

    async def disconnect(cls, options):
        yield 1.0
        await anyio.sleep_forever()

    assert one(agent_with(disconnect)).rewards == {"reward": 1}
    assert "Team.lifespan did not end" in caplog.text and "in disconnect" in caplog.text


def test_a_lifespan_is_retried_after_an_outage_but_not_after_an_exit():
    errors = [ConnectionError()]

    async def connect(cls, options):
        if errors:
            raise errors.pop()
        yield 1.0

    assert one(agent_with(connect)).rewards == {"reward": 1}
    errors.append(SystemExit(0))
    with pytest.raises(RunError, match=r"could not be set up.*SystemExit\(0\)"):
        one(agent_with(connect))


def test_a_tool_that_fails_every_call_gets_a_warning_and_then_stops_the_run(caplog):
    works = threading.Event()

    def search() -> ToolResult:
        return ToolResult("found") if works.is_set() else {}["index"]

    def step():
        return run_group(with_tool(search), ROW, [CALL, "4"], rollout={"n": 4})

    broken, health = step(), Health(config_of())
    works.set()
    steps = [broken, broken, step(), broken, broken]
    caplog.clear()
    for rollouts in steps:
        health.review(rollouts)
    (warning,) = caplog.messages
    assert "tool 'search' failed: KeyError: 'index' (4 times so far)\nTraceback" in warning
    with pytest.raises(RunError, match=r"(?s)tool 'search' has failed all its 12 calls.*KeyError"):
        health.review(broken)


def test_warnings_of_one_kind_come_as_one_with_a_count(caplog):
    lengths = itertools.count(100)

    @agent_of
    async def agent(self, params):
        await self.chat("judge", "x" * next(lengths)).reply(params)

    run_group(agent, ROW, "4", context_length=64, rollout={"n": 64})
    (warning,) = caplog.messages
    assert "no room" in warning and "(64 times so far)" in warning


def test_a_failure_reward_does_not_show_in_the_mean_of_a_component():
    places = itertools.count()

    @agent_of
    async def agent(self, params):
        await self.chat("assistant", "hi").reply(params)
        return {"accuracy": 1 / bool(next(places)), "length": 10}

    weights = {"accuracy": 1, "length": -0.001}
    config = {"rollout": {"n": 4, "failure_reward": -1}, "algorithm": {"reward_weights": weights}}
    metrics = summarize(run_group(agent, ROW, "4", **config), weights)
    assert metrics["reward/component/length"] == 10
    assert metrics["reward/mean"] == pytest.approx((3 * 0.99 - 1) / 4)


def test_a_script_plays_a_role_that_has_an_api():
    @agent_of
    async def agent(self, params):
        return float((await self.chat("judge", "hi").reply(params)).text)

    api = {"base_url": "http://127.0.0.1:9/v1", "key_env": "A_KEY_THAT_IS_NOT_SET"}
    rollout = run_agent(agent, ROW, {"judge": "7"}, policies={"judge": {"model": "m", "api": api}})
    assert (rollout.rewards, rollout.samples[0].train) == ({"reward": 7}, False)


def half(response):
    return 0.5


def test_a_file_that_a_test_names_is_found_beside_that_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rollout = run_agent("single_turn_agent", ROW, "4", reward="test_whose_fault.py:half")
    assert rollout.rewards == {"reward": 0.5}
