"""A program written against a release keeps working. Additions are allowed; removals are not."""

import json
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from agentsdk import Agent, load_config, read_rollouts
from agentsdk.testing import run_agent
from agentsdk_trainers import assign_advantages
from agentsdk_trainers.algorithms.loss import LOSSES
from tests.released.surface import REQUIRED, facts
from tests.sdk.viewer.runs import viewer

HERE = Path(__file__).parent
RELEASED = set((HERE / "surface.txt").read_text().splitlines())


def test_every_released_name_argument_key_and_flag_is_still_there():
    promised = {fact for fact in RELEASED if not fact.endswith(REQUIRED)}
    assert sorted(promised - facts()) == []


def test_released_calls_and_configs_need_nothing_new():
    def owner(fact):
        return fact.partition("(")[0] if "(" in fact else fact.rpartition(".")[0]

    required = {fact for fact in facts() - RELEASED if fact.endswith(REQUIRED)}
    assert sorted(fact for fact in required if owner(fact) in {"", *RELEASED}) == []


@pytest.mark.parametrize("reward", ["math", "rlla"])
@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo", "gdpo"])
def test_released_rewards_and_estimators_keep_their_names(reward, estimator):
    row = {"prompt": "1 + 1?", "answer": "2" if reward == "math" else "<response>2</response>"}
    rollout = run_agent("single_turn_agent", row, "no idea", reward=reward)
    config = load_config({"model": "m", "data": {"train": [row]}, "algorithm": {"name": estimator}})
    assign_advantages([rollout], config)
    assert rollout.samples[0].advantage == 0


def test_released_losses_keep_their_names():
    assert set(LOSSES.names()) >= {"ppo", "gspo"}


def test_the_endpoint_keeps_its_route():
    class Client(Agent):
        async def run(self, sampling_params, **fields):
            assert self.endpoint("solver").base_url.endswith("/v1")
            messages = [{"role": "user", "content": "Hello"}]
            answer = await self.openai("solver").chat.completions.create(
                model="any", messages=messages
            )
            return float(answer.choices[0].message.content == "Hi")

    assert run_agent(Client, {"prompt": "unused"}, "Hi").rewards == {"reward": 1}


def test_the_viewer_keeps_its_routes_and_shows_a_released_run():
    run = HERE / "format_1" / "full"
    rollout = next(read_rollouts(run))
    group = {"step": 1, "group": rollout.group_id}
    sample = group | {"rollout": rollout.rollout_id, "sample": 0}
    routes = {"run": {}, "metrics": {}, "groups": {}, "group": group, "sample": sample}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with viewer(run) as url:
        assert b"<html" in opener.open(url).read()
        for route, query in routes.items():
            address = f"{url.rstrip('/')}/api/{route}?{urllib.parse.urlencode(query)}"
            assert json.load(opener.open(address))
