"""One real vLLM with a real chat model, which each test finds as the one before left it."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import aiohttp
import psutil
import pytest
import torch

from agentsdk import open_team, read_rollouts
from agentsdk.common.threads import run_sync
from agentsdk.config import Config, Sampling
from agentsdk.errors import RunError
from agentsdk.policies.generation import Request
from agentsdk.policies.pretrained import load_tokenizer
from agentsdk.runtime.engines.vllm import VllmEngine
from agentsdk.runtime.engines.vllm.launch import launch_here
from agentsdk.runtime.engines.vllm.weight_sync import sync
from agentsdk.runtime.models.devices import HOST
from agentsdk.runtime.models.loading import load_model, named_weights, use_policy
from agentsdk_trainers import train
from tests.deployed import on_vllm
from tests.sdk.commands.serving import ask, chat_pieces, served
from tests.sdk.runtime.engines.vllm.fake import Tensors, engine_for
from tests.tiny import CHAT_MODEL

pytestmark = pytest.mark.slow

# Over 128 tokens, which is a block of the prefix cache: a stale cache would show.
PROBLEM = "Here is a list of numbers: " + ", ".join(map(str, range(10, 35))) + ". Name any animal."
LONG_PROMPT = list(range(1000, 1140))
SECRET = "correct-horse-9"
ADAPTERS = {
    "lora": {"rank": 4, "alpha": 12},
    "policies": {"rewriter": {"lora": {"rank": 8}}, "selector": {"frozen": True}},
}


def spelling(response, **fields):
    """A reward that differs between any two replies, so that every step has a signal."""
    return sum(response.encode()) % 97 / 97


def team_config(out, **keys):
    settings = {
        "model": CHAT_MODEL,
        "out": out,
        "context_length": 512,
        "agent": "solver_rewriter_selector",
        "agent_options": {"n": 1},
        "reward": f"{__file__}:spelling",
        "data": {"train": [{"prompt": PROBLEM}]},
        "steps": 2,
        "rollout": {"prompts": 1, "n": 2},
        "sampling": {"max_tokens": 3, "temperature": 1.2},
        "optim": {"lr": 3e-5},
    }
    return Config(**settings | keys)


@pytest.fixture(scope="module")
def server(vllm_cpu, tmp_path_factory):
    engine = {"command": vllm_cpu}
    engine["args"] = ["--additional-config", json.dumps({"api_key": SECRET})]
    config = team_config(tmp_path_factory.mktemp("server"), engine=engine, **ADAPTERS)

    async def wait_until_ready():
        async with engine_on(started[0], config):
            pass

    shared_memory = set(Path("/dev/shm").iterdir())
    with launch_here(config, on_vllm(config)) as started, pytest.MonkeyPatch.context() as patch:
        run_sync(wait_until_ready)
        patch.setenv("VLLM_API_KEY", started[0].key)  # for the tests that use it as engine.url
        yield started[0]
        leader = psutil.Process(started[0]._process.pid)
        processes = [leader, *leader.children(recursive=True)]
        mapped = {Path(part.path) for process in processes for part in process.memory_maps()}
    assert not mapped & set(Path("/dev/shm").iterdir()) - shared_memory


def engine_on(server, config):
    """An engine that takes the server for one that it has started."""
    return VllmEngine(config, on_vllm(config), launcher=lambda: nullcontext([server]))


@pytest.mark.anyio
async def test_every_route_needs_the_key_and_no_origin_is_allowed(server):
    key = {"Authorization": f"Bearer {server.key}"}
    browser = {"Origin": "http://example.test", "Access-Control-Request-Method": "POST"}
    # vLLM logs all of its routes as it starts, also those that its schema leaves out.
    log = server._log.read_text()
    listed = re.findall(r"Route: (\S+), Methods: (.+)", log)
    routes = {(m, path) for path, methods in listed for m in [*methods.split(", "), "OPTIONS"]}
    assert {("POST", "/collective_rpc"), ("POST", "/pause"), ("GET", "/docs")} <= routes
    print(f"{len(listed)} routes")
    async with aiohttp.ClientSession(server.url) as http:
        for method, path in routes | {("GET", "/metrics"), ("GET", "/no/such/route")}:
            for headers in (browser, {"Authorization": "Bearer wrong"}):
                async with http.request(method, path, headers=headers) as response:
                    assert response.status == 401, (method, path)
                    assert "Access-Control-Allow-Origin" not in response.headers
        async with http.get("/health", headers=key | browser) as response:
            assert response.status == 200
            assert "Access-Control-Allow-Origin" not in response.headers
    assert "additional_config" in log and SECRET not in log and server.key not in log


@pytest.mark.anyio
@pytest.mark.parametrize("is_ours", [True, False])
async def test_the_sixth_stop_string_ends_a_reply(server, tmp_path, is_ours):
    config = team_config(tmp_path, engine={"url": server.url})
    tokenizer = load_tokenizer(config)
    prompt = tokenizer.encode("1, 2, 3, 4,")
    sampling = Sampling(temperature=0, max_tokens=12, stop=[*"abcde", "6"])
    engine = engine_on(server, team_config(tmp_path)) if is_ours else engine_for(config)
    async with engine:
        generation = await engine.generate(Request(prompt, sampling, 0))
    assert (tokenizer.decode(generation.token_ids), generation.finish_reason) == (" 5, 6", "stop")


@pytest.mark.anyio
async def test_a_served_reply_is_streamed_with_the_text_of_the_whole_one(server):
    greedy = {"max_tokens": 400, "temperature": 0, "stop": [*"!#$%&", " 9"]}  # two are not sent
    config = {"model": CHAT_MODEL, "context_length": 512, "sampling": greedy}
    config["engine"] = {"url": server.url}
    async with open_team(config) as team, served(team) as client:
        for question, limit in (("Count: 1, 2, 3, 4,", 40), ("Say hello in Chinese.", 12)):
            pieces, reason = await chat_pieces(client, question, max_tokens=limit)
            whole = (await ask(client, question, max_tokens=limit)).choices[0]
            assert ("".join(pieces), reason) == (whole.message.content, whole.finish_reason)
            assert len(pieces) > 1

        await ask(client, "What is 2+2?")  # a whole reply, with no thinking
        whole = await ask(client, "Tell a story.", max_tokens=40)
        first, _, _ = whole.choices[0].message.content.partition(" ")
        stopped = await ask(client, "Tell a story.", stop=" ")
        assert stopped.choices[0].message.content == first
        assert stopped.usage.completion_tokens < 10 < whole.usage.completion_tokens


@pytest.mark.anyio
async def test_requests_without_a_seed_follow_the_servers(server, tmp_path):
    async def sampled_after(seed):
        await replica.rpc("agentsdk_seed", None, seed=seed)
        sampling = Sampling(temperature=2, max_tokens=6)
        return (await replica.complete(replica.card.id, [100], sampling, None)).token_ids

    async with engine_on(server, team_config(tmp_path)) as engine:
        [replica] = engine._pool.replicas
        assert await sampled_after(1) == await sampled_after(1) != await sampled_after(2)


@pytest.mark.parametrize("way", ["shared_memory", "folder", "broadcast"])
def test_the_team_trains_on_the_weights_that_it_samples_with(server, tmp_path, way, caplog):
    result = train(team_config(tmp_path, engine={"url": server.url, "weight_transfer": way}))

    assert [line["rollout/logprob_gap"] < 1e-3 for line in result.metrics] == [True, True]
    assert "shared memory" not in caplog.text
    samples = [s for r in read_rollouts(tmp_path) if r.step == 2 for s in r.samples]
    assert {version for sample in samples for version in sample.versions} == {1}
    assert min(sample.turns[0].start for sample in samples) > 128


def test_a_missed_update_at_a_rate_of_a_millionth_stops_the_run(server, tmp_path, monkeypatch):
    async def miss_the_second(server, update):
        if update.version <= 1:
            await load(server, update)

    load = sync._load_folder
    monkeypatch.setattr(sync, "_load_folder", miss_the_second)
    config = team_config(tmp_path, engine={"url": server.url}, optim={"lr": 1e-6}, steps=3)
    with pytest.raises(RunError, match=r"version 2: the checksums differ in 31 of 31.*stale"):
        train(config)


def test_two_adapters_train_beside_a_frozen_judge(server, tmp_path):
    config = team_config(tmp_path, engine={"url": server.url}, optim={"lr": 1e-3}, **ADAPTERS)
    result = train(config)

    for line in result.metrics:
        assert line["rollout/logprob_gap"] < 1e-3
        assert line["policies/rewriter/rollout/logprob_gap"] < 1e-3
    rollout = list(read_rollouts(tmp_path))[-1]
    versions = {sample.policy: set(sample.versions) for sample in rollout.samples}
    assert versions == {"default": {1}, "rewriter": {1}, "selector": set()}
    assert {sample.rollout_id for sample in rollout.samples} == {rollout.rollout_id}


def scorer(model, policy):
    def score(ids, start, temperature):
        with torch.no_grad(), use_policy(model, policy):
            logits = model(torch.tensor([ids]), logits_to_keep=len(ids) - start + 1).logits[0, :-1]
        logprobs = (logits / temperature).log_softmax(-1)
        return logprobs.gather(1, torch.tensor(ids[start:])[:, None])[:, 0].tolist()

    return score


async def gap(engine, policy, score):
    request = Request(LONG_PROMPT, Sampling(max_tokens=2, temperature=0.5), 0, policy)
    generation = await engine.generate(request)
    ours = score(LONG_PROMPT + generation.token_ids, len(LONG_PROMPT), 0.5)
    return max(abs(a - b) for a, b in zip(ours, generation.logprobs, strict=True))


@pytest.mark.anyio
@pytest.mark.parametrize("keys", [{}, ADAPTERS], ids=["whole", "adapters"])
async def test_each_policy_has_its_own_weights_after_an_update_and_a_sleep(server, tmp_path, keys):
    config = team_config(tmp_path, **keys)
    policies = config.bases()[0]
    model = load_model(policies, HOST, torch.float32, 0)
    async with engine_on(server, config) as engine:
        assert await gap(engine, "default", scorer(model, "default")) < 1e-3
        torch.manual_seed(0)
        for name in (name for name, policy in policies.items() if policy.trained):
            weights = named_weights(model, name)
            for weight in weights.values():
                weight.data += 3e-3 * torch.randn(weight.shape[-1])
            with pytest.raises(RunError, match="stale weights"):
                await engine.verify(name, scorer(model, name))
            await engine.update_weights(name, Tensors(weights), 1)
        await gap(engine, "default", scorer(model, "default"))
        async with engine.asleep():
            assert engine._weight_sync.discarded == (not keys)
        for name in policies:
            assert await gap(engine, name, scorer(model, name)) < 1e-3


@pytest.mark.parametrize(
    ("mode", "faults"), [("sync", "freeze kill freeze"), ("async", "kill freeze kill")]
)
def test_a_run_outlives_three_faults_with_true_versions(vllm_cpu, mode, faults):
    """Half of the cases. Without arguments, the script runs them all."""
    script = Path(__file__).parents[5] / "benchmarks" / "healing.py"
    options = ["--command", vllm_cpu, "--mode", mode, "--faults", *faults.split()]
    run = subprocess.run(
        [sys.executable, script, *options], capture_output=True, text=True, timeout=1500
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "0 false, and 0 rollouts lost" in run.stdout
    assert run.stderr.count("Starting the vLLM server") == 3
