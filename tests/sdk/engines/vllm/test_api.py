import json
import traceback
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from anyio.to_thread import run_sync

from agentsdk import Agent, read_rollouts
from agentsdk.commands.doctor import diagnose
from agentsdk.commands.rollouts import evaluate
from agentsdk.config import Config, PolicyConfig, Sampling
from agentsdk.errors import ConfigError, EngineError
from agentsdk.policies.api import ApiClient

pytestmark = pytest.mark.anyio

KEY = "sk-very-secret"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)


@asynccontextmanager
async def endpoint(answer):
    """`answer(request)` gives the response. Yields the `api` keys and the requests so far."""

    async def handle(http):
        requests.append(await http.json() | {"key": http.headers["Authorization"]})
        return answer(requests[-1])

    requests, app = [], web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield {"base_url": url, "key_env": "JUDGE_KEY"}, requests
    finally:
        await runner.cleanup()


def says(finish_reason="stop", **message):
    return web.json_response({"choices": [{"message": message, "finish_reason": finish_reason}]})


async def ask(response, messages=HELLO):
    async with (
        endpoint(lambda request: response) as (api, requests),
        ApiClient(PolicyConfig(model="judge", api=api)) as client,
    ):
        return await client.reply(messages, [], Sampling(max_tokens=9), 2**62 + 5), requests[0]


async def test_a_reply_is_split_and_the_request_has_the_endpoints_form():
    earlier = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    said = {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [earlier]}
    written = ('{"x": 2}', "{", "[]", json.dumps({"x": 2**64}), json.dumps({"x": "\ud800"}))
    calls = [{"id": "a", "function": {"name": "f", "arguments": a}} for a in written]
    response = says("length", content="<think>why</think> Yes", tool_calls=calls)
    reply, request = await ask(response, [*HELLO, said])

    assert (reply.text, reply.reasoning, reply.finish_reason) == ("Yes", "why", "length")
    read = [(call.arguments, call.error is None) for call in reply.tool_calls]
    assert read == [({"x": 2}, True), *[({}, False)] * 4]
    assert (request["key"], request["max_tokens"], request["seed"]) == (f"Bearer {KEY}", 9, 5)
    assert "reasoning_content" not in request["messages"][1]
    assert request["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'


@pytest.mark.parametrize(
    ("status", "body", "retryable"),
    [
        (401, json.dumps({"error": {"message": f"Wrong key {KEY}"}}), False),
        (429, "slow down", True),
        (503, "", True),
        (200, f"<html>{KEY}</html>", True),
        (200, '{"choices": []}', True),
        (200, "[" * 100 + "]" * 100, False),
    ],
)
async def test_a_failure_is_typed_and_never_shows_the_key(status, body, retryable):
    with pytest.raises(EngineError) as caught:
        await ask(web.Response(status=status, text=body))
    assert caught.value.retryable == retryable
    assert KEY not in "".join(traceback.format_exception(caught.value))


async def test_a_chat_that_is_too_long_gets_an_empty_reply():
    error = {"error": {"message": "Too long", "code": "context_length_exceeded"}}
    reply, _ = await ask(web.json_response(error, status=400))
    assert (reply.text, reply.finish_reason) == ("", "context")


def test_a_missing_key_is_named():
    api = {"base_url": "http://127.0.0.1:1/v1", "key_env": "NO_SUCH_KEY"}
    with pytest.raises(ConfigError, match="NO_SUCH_KEY"):
        ApiClient(PolicyConfig(model="judge", api=api))


class Echo(Agent):
    async def run(self, sampling_params, *, raw_prompt, **fields):
        reply = await self.chat("solver", raw_prompt).reply(sampling_params)
        return float(reply.text == "yes")


async def test_an_endpoint_is_evaluated_and_its_key_is_not_stored(tmp_path):
    def answer(request):
        word = request["messages"][0]["content"]
        return web.Response(status=403, text=KEY) if word == "fail" else says(content=word)

    rows = [{"prompt": word} for word in ("yes", "yes", "no", "fail")]
    async with endpoint(answer) as (api, _):
        config = Config(model="judge", api=api, data={"train": rows}, out=tmp_path / "run")
        result = await run_sync(lambda: evaluate(config, agent=Echo))
        findings = await run_sync(list, diagnose(config))

    rollouts = list(read_rollouts(result.out))
    assert [rollout.rewards.get("reward") for rollout in rollouts] == [1, 1, 0, None]
    assert "403" in rollouts[3].error and KEY not in repr(rollouts)
    assert not any(KEY.encode() in file.read_bytes() for file in result.out.rglob("*.json*"))
    assert (findings[-1].ok, findings[-1].detail) == (True, "judge answers")


async def test_a_chat_that_is_too_long_for_the_endpoint_counts_as_truncated(tmp_path):
    error = {"error": {"message": "Too long", "code": "context_length_exceeded"}}
    async with endpoint(lambda request: web.json_response(error, status=400)) as (api, _):
        config = Config(model="judge", api=api, data={"train": [{"prompt": "?"}]}, out=tmp_path)
        result = await run_sync(lambda: evaluate(config, agent=Echo))
    assert result.metrics["eval/truncated"] == 1
