import json

import pytest

from agentsdk.data import load_rows
from agentsdk.errors import DataError
from agentsdk_agents.rewards.rlla import rlla_reward

THINK = "<think> hm </think>"
RESPONSE = "<response> hi </response>"


def call(name, **parameters):
    return json.dumps({"name": name, "parameters": parameters})


def block(*calls):
    return "\n".join(["<tool_call>", *calls, "</tool_call>"])


A, B = call("f", x=1, y=2), call("g")
TRUTH = f"{THINK}\n{block(A, B)}"  # the most that a reply can match is 1 + 3 + 1 = 5


@pytest.mark.parametrize(
    ("calls", "matched"),
    [
        ([B, A], 5),
        ([A], 1 / 2 + 3),
        ([A, A, B], 2 / 3 + 3 + 1),
        ([call("f", x=1, y=3), B], 1 + 2 + 1),
        ([call("f", x=1, z=2), B], 1 + (1 / 3 + 1) + 1),
        ([call("f", x=0), A], 1 / 3 + 3),
        ([call("h")], 0),
        ([A, '{"name": "g"'], 0),
        (['{"name": "g", "parameters": []}'], 0),
        (["[" * 5000], 0),
    ],
)
def test_accuracy(calls, matched):
    rewards = rlla_reward(f"{THINK}\n{block(*calls)}", TRUTH)
    assert rewards == {"format_reward": 1, "accuracy_reward": pytest.approx(6 * matched / 5 - 3)}


@pytest.mark.parametrize(
    ("response", "truth", "form"),
    [
        (f"{THINK}\n{RESPONSE}", f"{THINK}\n{RESPONSE}", 1),
        (f"{TRUTH}\n{RESPONSE}", f"{TRUTH}\n{RESPONSE}", 1),
        (f"{THINK}\n{RESPONSE}\n{block(A)}", f"{TRUTH}\n{RESPONSE}", 0),
        (f"{TRUTH}\n{RESPONSE}", TRUTH, 0),
        (f"{TRUTH}\n{block(A)}", TRUTH, 0),
        (f"{THINK}{block(A)}", TRUTH, 0),
        (f"{THINK}\n<tool_call>{A}</tool_call>", TRUTH, 0),
        (block(A), TRUTH, 0),
    ],
)
def test_format(response, truth, form):
    assert rlla_reward(response, truth)["format_reward"] == form


def test_a_truth_without_calls_has_no_accuracy():
    assert rlla_reward(TRUTH, f"{THINK}\n{RESPONSE}")["accuracy_reward"] == 0


@pytest.mark.parametrize("truth", [None, block("not JSON")])
def test_a_truth_that_cannot_be_read_is_an_error(truth):
    with pytest.raises(DataError, match="ground truth"):
        rlla_reward(TRUTH, truth)


def test_matches_verl(shared):
    rows = load_rows(shared / "data/rlla-test.parquet")
    lines = (shared / "reference/rlla_rewards.jsonl").read_text().splitlines()
    assert lines
    for case in map(json.loads, lines):
        rewards = rlla_reward(case.pop("response"), rows[case.pop("row")]["answer"])
        assert rewards == pytest.approx(case, abs=1e-6)
