"""The examples that use other libraries, unmodified."""

import pytest
from anyio.to_thread import run_sync
from pydantic import BaseModel

from agentsdk import load_config, read_rollouts
from agentsdk.testing import ScriptedEngine, run_agent
from agentsdk_trainers import train
from tests import ROOT
from tests.scripted import ROW, agent_of, trained_texts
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
    script = {"triage": hand_off, "specialist": '"answer": 4}'}
    rollout = run_agent(f"{EXAMPLES}/openai_agents_team.py:OpenAIAgentsTeam", ROW, script)

    assert [(s.role, trained_texts(s), s.rewards) for s in rollout.samples] == [
        ("triage", [hand_off + END], {"reward": 1.0}),
        ("specialist", ['"answer": 4}' + END], {"reward": 1.0}),
    ]


class Sum(BaseModel):
    total: int


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def one_sample(ask, script):
    """`ask(endpoint)` uses a library on its defaults, and must come to 4."""

    @agent_of
    async def agent(self, params):
        return float(await ask(self.endpoint("assistant")) == 4)

    (sample,) = run_agent(agent, ROW, script).samples
    assert (trained_texts(sample), sample.rewards) == ([s + END for s in script], {"reward": 1.0})
    return sample


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_agents_sdk_calls_a_tool_and_gives_a_typed_answer(stream):
    import agents

    async def ask(endpoint):
        provider = agents.OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
        adder = agents.Agent("adder", tools=[agents.function_tool(add)], output_type=Sum)
        config = agents.RunConfig(model_provider=provider)
        if not stream:
            return (await agents.Runner.run(adder, "2 + 2?", run_config=config)).final_output.total
        result = agents.Runner.run_streamed(adder, "2 + 2?", run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output.total

    sample = one_sample(ask, [f"<think>hm</think>{ADD}", '{"total": 4}'])
    assert sum('"total"' in message["content"] for message in sample.messages[:-1]) == 1


@pytest.mark.parametrize("protocol", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai_calls_a_tool_and_retries_for_a_typed_answer(protocol, monkeypatch):
    import pydantic_ai

    async def ask(endpoint):
        for maker in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{maker}_BASE_URL", endpoint.base_url)
            monkeypatch.setenv(f"{maker}_API_KEY", endpoint.api_key)
        async with pydantic_ai.Agent(f"{protocol}:policy", tools=[add], output_type=Sum) as adder:
            return (await adder.run("2 + 2?")).output.total

    final = 'final_result", "arguments": {"total": %s}}</tool_call>'
    one_sample(ask, ['add", "arguments": {"a": 2, "b": 2}}</tool_call>', final % '"x"', final % 4])


@pytest.mark.parametrize(
    ("method", "written"),
    [("json_schema", '"total": 4}'), ("function_calling", ' {"total": 4}}</tool_call>')],
)
def test_langchain_gives_a_structured_output(method, written):
    from langchain_openai import ChatOpenAI

    async def ask(endpoint):
        model = ChatOpenAI(model="policy", base_url=endpoint.base_url, api_key=endpoint.api_key)
        return (await model.with_structured_output(Sum, method=method).ainvoke("2 + 2?")).total

    one_sample(ask, [written])


def test_smolagents_calls_a_tool_and_then_its_final_answer():
    import smolagents

    @agent_of
    async def agent(self, params):
        endpoint = self.endpoint("assistant")
        model = smolagents.OpenAIModel("m", api_base=endpoint.base_url, api_key=endpoint.api_key)
        adder = smolagents.ToolCallingAgent([smolagents.tool(add)], model, verbosity_level=0)
        return await self.grade(await run_sync(adder.run, "2 + 2?"))

    script = [
        'add", "arguments": {"a": 2, "b": 2}}',
        'final_answer", "arguments": {"answer": "4"}}',
    ]
    rollout = run_agent(agent, ROW, script, context_length=32768)
    # It rewrites its earlier calls as text, so each step is a sibling.
    assert [(trained_texts(sample), sample.rewards) for sample in rollout.samples] == [
        ([text + END], {"reward": 1.0}) for text in script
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
