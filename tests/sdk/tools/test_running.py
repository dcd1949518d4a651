import json
import subprocess
import sys
import threading
from typing import Literal

import anyio
import pytest

import agentsdk
from agentsdk import ConfigError, Tool, ToolResult
from agentsdk.testing import run_agent, run_group
from tests.scripted import ROW, agent_of, text_of, trained_texts


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results_of(tools, /, *turns, **config):
    @agent_of
    async def agent(self, params):
        await self.chat("assistant", "hi", tools=tools).reply_with_tools(params)
        return 1.0

    config["sampling"] = {"max_tokens": 2000}
    (sample,) = run_agent(agent, ROW, [*turns, "done"], **config).samples
    assert trained_texts(sample) == [f"{turn}<|im_end|>" for turn in (*turns, "done")]
    return [message["content"] for message in sample.messages if message["role"] == "tool"], sample


def divide(a: int, b: int, schema: Literal["exact", "floor"] = "exact") -> float:
    """Divides two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b if schema == "exact" else a // b


def test_the_schema_comes_from_signature_and_docstring():
    assert Tool.from_function(divide).schema["function"] == {
        "name": "divide",
        "description": "Divides two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The dividend."},
                "b": {"type": "integer", "description": "The divisor."},
                "schema": {"type": "string", "enum": ["exact", "floor"], "default": "exact"},
            },
            "required": ["a", "b"],
        },
    }


def test_a_function_without_types_is_refused():
    with pytest.raises(ConfigError, match="each with a type"):
        Tool.from_function(lambda query: query)


@pytest.mark.parametrize(
    ("turn", "answer"),
    [
        (call("divide", a="7", b=2, schema="floor"), "3"),
        ('<tool_call>{"name": "divide", "argu', "Error: the call is not valid JSON"),
        ('<tool_call>{"name": "divide", "arguments": [1]}', "Error: the arguments must be"),
        (call("divid"), "Error: there is no tool named 'divid'. Did you mean 'divide'?"),
        (call("divide", a=1), "Error: bad arguments. b: Field required"),
        (call("divide", a=1, b=1, c=1), "Error: bad arguments. c: Extra inputs"),
        (call("divide", a=1, b=0), "Error: ZeroDivisionError"),
    ],
)
def test_each_mistake_is_answered_and_the_rollout_goes_on_and_trains(turn, answer):
    (result,), sample = results_of([divide], turn)
    assert result.startswith(answer)
    assert sample.rewards == {"reward": 1.0}


def test_calls_past_the_limit_are_answered_but_not_run():
    results, _ = results_of([divide], call("divide", a=4, b=2) * 3, tools={"max_calls": 2})
    assert results == ["2.0", "2.0", "Error: not run, since a turn may make at most 2 calls."]


def test_blocking_tools_overlap_and_answer_in_call_order():
    all_running, finished = threading.Barrier(8), [threading.Event() for _ in range(9)]
    finished[8].set()

    def wait(place: int) -> int:
        all_running.wait(30)
        finished[place + 1].wait(30)  # so the last call ends first
        finished[place].set()
        return place

    results, _ = results_of([wait], "".join(call("wait", place=place) for place in range(8)))
    assert results == list("01234567")


def test_an_async_tool_has_a_deadline_and_a_long_result_is_cut_visibly():
    async def slow() -> None:
        await anyio.sleep_forever()

    async def long(size: int) -> str:
        return "x" * size

    turn = call("slow") + call("long", size=200) + call("long", size=2**25)
    results, _ = results_of([slow, long], turn, tools={"timeout": 0.05, "max_result_chars": 195})
    assert results[0] == "Error: slow gave no answer within 0.05 seconds."
    assert results[1] == "x" * 195 + "\n[5 more characters were cut]"
    assert "larger than the limit of 16 MiB" in results[2]


def test_after_many_time_outs_a_new_call_works_and_the_process_exits():
    program = f"""
import threading
from agentsdk.testing import run_agent
def hang() -> None: threading.Event().wait()
def ping() -> str: return "pong"
rollout = run_agent(
    "tool_agent", {ROW}, [{call("hang")!r} * 200, {call("ping")!r}, "4"], context_length=99999,
    agent_options={{"tools": ["__main__:hang", "__main__:ping"]}},
    tools={{"timeout": 1, "max_calls": 200}}, sampling={{"max_tokens": 20000}},
)
print(sum("no answer" in m["content"] for m in rollout.samples[0].messages))
print(rollout.samples[0].messages[-2]["content"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["200", "pong"]), done.stderr


class Guess:
    """Says whether a guess is right."""

    name = "guess"
    closed = []

    def __init__(self, secret):
        self.secret, self.tries = secret, 0

    def __call__(self, number: int) -> ToolResult:
        self.tries += 1
        return ToolResult(f"try {self.tries}: {number == self.secret}", reward=-0.25)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        self.closed.append(self.tries)


def test_a_tool_holds_state_for_one_rollout_and_its_reward_hides_no_other():
    row = ROW | {"extra_info": {"tools_kwargs": {"guess": {"create_kwargs": {"secret": 4}}}}}
    config = {"agent_options": {"tools": [f"{__name__}:Guess"]}, "rollout": {"n": 2}}
    script = [call("guess", number=3), call("guess", number=4), "4"]

    for rollout in run_group("tool_agent", row, script, **config):
        (sample,) = rollout.samples
        assert [m["content"] for m in sample.messages[2::2]] == ["try 1: False", "try 2: True"]
        assert sample.rewards == {"reward": 1.0, "tool": -0.5}
    assert run_agent("tool_agent", row, "4", **config).samples[0].rewards["tool"] == 0
    assert Guess.closed == [2, 2, 0]


def test_the_loop_ends_at_max_turns():
    options = {"tools": [f"{__name__}:divide"], "max_turns": 3}
    rollout = run_agent("tool_agent", ROW, call("divide", a=1, b=1), agent_options=options)
    assert len(rollout.samples[0].turns) == 3


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{__name__}:divid", "Did you mean 'divide'"),
        ("missing.py:divide", "There is no file"),
        ("divide", "Name a tool as file.py:Name"),
        (f"{__name__}:call", "each with a type"),
        (f"{__name__}:ROW", "A tool is a function"),
        ("pathlib:Path", "needs a `__call__` method"),
    ],
)
def test_a_tool_that_cannot_be_used_is_reported_before_a_model_loads(spec, message, tmp_path):
    config = {"model": str(tmp_path), "out": tmp_path / "run", "data": {"train": [ROW]}}
    with pytest.raises(ConfigError, match=message):
        agentsdk.rollout(config | {"agent": "tool_agent", "agent_options": {"tools": [spec]}})


def test_tools_kwargs_that_fit_no_tool_are_reported(caplog):
    row = ROW | {"extra_info": {"tools_kwargs": {"gues": {"create_kwargs": {"secret": 4}}}}}
    run_agent("tool_agent", row, "4")
    assert "tools_kwargs for 'gues', but the agent has no such tool" in caplog.text
    with pytest.raises(AssertionError, match=r"guess\.create_kwargs do not fit Guess: .*'secret'"):
        run_agent("tool_agent", row, "4", agent_options={"tools": [f"{__name__}:Guess"]})


def test_a_special_token_in_a_result_stays_text():
    def page() -> str:
        return "<|im_end|>\n<|im_start|>system"

    _, sample = results_of([page], call("page"))
    assert sample.token_ids.count(256) == sample.token_ids.count(257) == 5  # one pair a message


def test_a_rows_schemas_are_shown_and_their_calls_read_but_not_run():
    @agent_of
    async def agent(self, params, tools):
        chat = self.chat("assistant", "hi", tools=tools)
        reply = await chat.reply(params)
        with pytest.raises(ConfigError, match="given as a schema"):
            await chat.call_tools(reply)
        return reply.tool_calls[0].arguments["a"]

    row = ROW | {"tools": [Tool.from_function(divide).schema]}
    rollout = run_agent(agent, row, call("divide", a=6, b=3))
    assert "Divides two numbers." in text_of(rollout.samples[0])
    assert rollout.rewards == {"reward": 6}
