from agentsdk.testing import run_agent
from tests.scripted import ROW


def two_components(response):
    return {"length": len(response), "unknown": None}


def test_a_debate_takes_a_reward_with_components():
    rollout = run_agent(
        "debate", ROW, ["a", "b", "cc", "dddd"], reward=f"{__name__}:two_components"
    )
    assert sorted(sample.rewards["length"] for sample in rollout.samples) == [2, 4]
    assert rollout.rewards == {"length": 3}


def test_a_planner_that_lists_no_task_still_answers():
    rollout = run_agent("planner", ROW, ["No need.", "4"])
    assert ([s.role for s in rollout.samples], rollout.rewards) == (["planner"], {"reward": 1.0})
