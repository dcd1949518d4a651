import asyncio
import itertools
from contextlib import nullcontext
from datetime import datetime

import pytest

from agentsdk import EngineError
from agentsdk.engines.vllm import VllmEngine, launch
from agentsdk.runner.metrics import summarize
from agentsdk.runner.runner import Draw, Runner
from tests.scripted import agent_of
from tests.sdk.engines.vllm.fake import engine_for, sample, serving, shifted, until
from tests.sdk.engines.vllm.sick import ILLNESSES, SickServer

pytestmark = pytest.mark.anyio
QUICK = {"stall_timeout": 0.3}


@agent_of
async def solver(self, params):
    await self.chat("solver", "hi").reply(params)
    return 1.0


async def step(config, engine, groups=8):
    async with Runner(config, {"default": engine}, agent=solver, started=datetime.now()) as runner:
        runs = (runner.run_group(Draw(row, 0, {}), step=1) for row in range(groups))
        return [rollout for group in await asyncio.gather(*runs) for rollout in group]


@pytest.fixture
def patient(configure):
    """On a busy machine a healthy server may be left out too, so rollouts must outlast that."""
    rollout = {"n": 2, "retries": 50, "failure_reward": -1}
    return lambda servers, **engine: configure(
        servers, QUICK | engine, rollout=rollout, sampling={"max_tokens": 2}
    )


@pytest.mark.parametrize("illness", ILLNESSES)
async def test_a_sick_server_stays_out_until_it_samples_again(patient, illness):
    async with (
        serving(SickServer(), SickServer()) as (sick, healthy),
        engine_for(config := patient([sick, healthy], stall_timeout=1)) as engine,
    ):
        member, sick.illness = engine._pool.members[0], illness
        first = await step(config, engine)
        await until(lambda: not member.up)
        second = await step(config, engine)
        sick.illness = None
        await until(lambda: member.up)
    assert {rollout.status for rollout in first + second} == {"ok"}
    kind = "errors" if illness == "500" else "timeouts"
    assert summarize(first, {})[f"{kind}/server/127.0.0.1:{sick.port}"] >= 2
    assert f"calls/server/127.0.0.1:{sick.port}" not in summarize(second, {})


async def test_one_lost_call_on_a_healthy_server_is_noticed(patient):
    async with serving(SickServer()) as (server,), engine_for(patient([server])) as engine:
        server.illness = lambda request: "hang" if request["max_tokens"] == 2 else None
        with pytest.raises(EngineError, match="stalled"):
            await sample(engine, tokens=2)


async def test_a_server_that_fails_all_but_the_probe_is_left_out(patient):
    async with (
        serving(SickServer(), SickServer()) as (sick, healthy),
        engine_for(patient([sick, healthy])) as engine,
    ):
        sick.illness = lambda request: "500" if request["max_tokens"] == 2 else None
        while "calls failed" not in engine._pool.members[0].problem:
            calls = (sample(engine, tokens=2) for _ in range(32))
            await asyncio.gather(*calls, return_exceptions=True)
        assert not engine._pool.members[0].up


async def test_a_busy_server_that_still_makes_tokens_is_waited_for(patient):
    async with (
        serving(SickServer()) as (server,),
        engine_for(patient([server], stall_timeout=1)) as engine,
    ):
        free, server.tokens = asyncio.Event(), itertools.count()
        server.before_token = lambda _: free.wait()
        server.requests.clear()
        reply = asyncio.ensure_future(sample(engine))
        await until(lambda: len(server.requests) > 2)  # so one probe has gone unanswered
        free.set()
        assert await reply == [(0, 0)]


async def test_a_frozen_server_does_not_hold_up_a_weight_update(patient):
    async with (
        serving(SickServer(), SickServer()) as servers,
        engine_for(patient(servers, stall_timeout=1)) as engine,
    ):
        servers[0].frozen = True
        for version in (1, 2):
            await engine.update_weights("default", shifted(version), version)
            assert await sample(engine) == [(version, version)]


async def test_no_token_has_a_false_version_after_a_restart_between_two_checks(configure):
    async with serving(SickServer()) as (server,), engine_for(configure([server])) as engine:
        await engine.update_weights("default", shifted(1), 1)
        assert await sample(engine) == [(1, 1)]
        await server.restart()
        await engine._pool.members[0].disconnect()  # as its idle connections do by themselves
        with pytest.raises(EngineError, match="has restarted"):
            await sample(engine)
        await until(lambda: server.label and engine._pool.up)
        assert await sample(engine) == [(1, 1)]


class Restartable:
    def __init__(self, server):
        self.url, self._server, self._loop = server.url, server, asyncio.get_running_loop()

    def restart(self):
        self._server.illness = None
        asyncio.run_coroutine_threadsafe(self._server.restart(), self._loop).result()

    def running(self):
        return True

    def log_tail(self):
        return ""


@pytest.mark.parametrize(
    ("trouble", "way"), [("dies", "folder"), ("dies", "broadcast"), ("hangs", "folder")]
)
async def test_a_started_server_is_started_again_with_the_current_weights(patient, trouble, way):
    config = patient([], weight_transfer=way)
    async with serving(SickServer()) as (server,):
        launcher = nullcontext([Restartable(server)])
        async with VllmEngine(config, config.bases()[0], launcher=lambda: launcher) as engine:
            await engine.update_weights("default", shifted(3), 3)
            if trouble == "dies":
                await server.kill()
            server.illness = "hang"
            rollouts = await step(config, engine, groups=2)
    for (chat,) in (rollout.samples for rollout in rollouts):
        assert (chat.versions, chat.token_ids[-1] - chat.token_ids[-2]) == ([3, 3], 1 + 3)
    assert summarize(rollouts, {})["calls/server/default-0"] > len(rollouts)


async def test_a_process_restarts_on_its_port_with_its_log(configure, tmp_path):
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\necho "started $*"\nexec sleep 600\n')
    program.chmod(0o755)
    config = configure([], {"command": str(program)})
    with launch.launch_here(config, config.bases()[0]) as (process,):
        await until(lambda: "started serve" in process.log_tail())
        process.restart()
        port = f"--port {process.url.rpartition(':')[2]}"
        await until(lambda: process.log_tail().count(port) == 2)
        assert process.running()
    process.restart()
    assert not process.running()
