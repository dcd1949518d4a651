"""The examples that use other libraries, unmodified."""

import pytest

from agentsdk import load_config, read_rollouts
from agentsdk.testing import ScriptedEngine, run_agent
from agentsdk_trainers import train
from tests import ROOT
from tests.scripted import ROW, trained_texts
from tests.tiny import real_template, tiny_tokenizer

EXAMPLES = ROOT / "examples" / "existing_agents"
END = "<|im_end|>"
ADD = '<tool_call>\n{"name": "add",   "arguments": {"b": 2, "a": 2}}\n</tool_call>'


@pytest.mark.parametrize(
    "agent", ["openai_client.py:OpenAIClient", "langgraph_agent.py:LangGraphAgent"]
)
def test_a_tool_loop_is_one_token_exact_sample(agent):
    (sample,) = run_agent(f"{EXAMPLES}/{agent}", ROW, [ADD, ADD, "It is 4."]).samples

    assert trained_texts(sample) == [ADD + END, ADD + END, "It is 4." + END]
    assert [m["content"] for m in sample.messages if m["role"] == "tool"] == ["4", "4"]
    assert sample.rewards == {"reward": 1.0}


def test_a_hand_off_in_the_openai_agents_sdk_gives_two_siblings():
    hand_off = '<tool_call>{"name": "transfer_to_specialist", "arguments": {}}</tool_call>'
    script = {"triage": hand_off, "specialist": "4"}
    rollout = run_agent(f"{EXAMPLES}/openai_agents_team.py:OpenAIAgentsTeam", ROW, script)

    assert [(s.role, trained_texts(s), s.rewards) for s in rollout.samples] == [
        ("triage", [hand_off + END], {"reward": 1.0}),
        ("specialist", ["4" + END], {"reward": 1.0}),
    ]


def test_a_ported_verl_loop_gives_the_samples_of_tool_agent():
    def sample(agent, **config):
        engine = ScriptedEngine([ADD + ADD, ADD, "4"], tiny_tokenizer(real_template("qwen2_5")))
        (s,) = run_agent(agent, ROW, engine, **config).samples
        return s.role, s.token_ids, s.loss_mask, s.logprobs, s.turns, s.versions, s.rewards

    options = {"tools": [f"{EXAMPLES}/verl_loop.py:add"]}
    ported = sample(f"{EXAMPLES}/verl_loop.py:VerlLoop")
    assert ported == sample("tool_agent", agent_options=options)
    assert sum(ported[2]) == 3 * len(ADD) + 1 + 3


@pytest.mark.slow
def test_an_openai_agents_team_trains_on_a_real_model(tmp_path):
    small = ["steps=3", "rollout.prompts=2", "sampling.max_tokens=12", f"out={tmp_path}"]
    metrics = train(load_config(EXAMPLES / "config.toml", small)).metrics

    assert max(line["rollout/logprob_gap"] for line in metrics) < 1e-3
    assert metrics[-1]["actor/version"] >= 1
    assert {rollout.status for rollout in read_rollouts(tmp_path)} == {"ok"}
