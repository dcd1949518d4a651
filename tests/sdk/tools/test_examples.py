import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentsdk import Tool, load_config, load_rows
from agentsdk.testing import run_agent, run_group
from tests import ROOT
from tests.scripted import ROW, repeat_of, text_of, trained_texts
from tests.sdk.tools.test_running import call

EXAMPLES = ROOT / "examples"
calculator = Tool.find(f"{EXAMPLES}/tools/calculator.py:calculator")


def play(example, row, script, n):
    """A group on one row of the example's data, under its config. Here a token is one byte."""
    config = load_config(EXAMPLES / example / "cpu.toml")
    keys = config.model_dump(include={"agent_options", "reward", "algorithm"})
    sampling = {"stop": config.sampling.stop}
    fields = load_rows(config.data.train)[row]
    fields.pop("raw_prompt", None)
    return run_group(config.agent, fields, script, sampling=sampling, rollout={"n": n}, **keys)


@pytest.mark.parametrize(
    ("expression", "value"),
    [(" -(2 + 3) * 4", "-20"), ("0.1 + 0.2", "0.3"), ("7 // 2 % 2", "1"), ("2 ** 70", str(2**70))],
)
def test_the_calculator_calculates(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("9**9**9", "too large"),
        ("0.1 ** -10**9", "too large"),
        ("10**99 * 10**99", "too large"),
        ("1e999", "too large"),
        ("(-1) ** 0.5", "not a real number"),
        ("1 << 10**9", "not arithmetic"),
        ("'a' * 9", "not arithmetic"),
        ("print(1)", "not arithmetic"),
        ("2 +", "not arithmetic"),
        ("-" * 1000 + "1", "at most 200"),
    ],
    ids=lambda value: value[:20],
)
def test_the_calculator_refuses_all_else(expression, error):
    with pytest.raises(ValueError, match=error):
        calculator(expression)


@given(st.lists(st.sampled_from([*"0199.+-*/%()", "**", "**"])).map("".join))
def test_any_expression_gives_a_bounded_number_or_an_error(expression):
    try:
        assert abs(float(calculator(expression))) <= 1e100
    except (ValueError, ArithmeticError) as error:
        assert str(error)


def test_the_tools_example_rewards_a_model_that_follows_its_worked_examples():
    def script(prompt, request):
        last = prompt.rpartition("<|im_start|>user\n")[2]
        if result := re.match(r"<tool_response>\n(\d+)", last):
            return f"The answer is {result[1]}."
        product = re.match(r"What is (.*)\?", last)[1]
        return "1234" if repeat_of(request) else call("calculator", expression=product) + " So"

    called, guessed = play("tools", 0, script, n=2)
    assert (called.rewards, guessed.rewards) == ({"reward": 1.0}, {"reward": 0.0})
    assert trained_texts(called.samples[0])[0].endswith("</tool_call>")
    shown = json.dumps({"name": "calculator", "arguments": {"expression": "214 * 37"}})
    assert f"assistant\n<tool_call>\n{shown}\n</tool_call><|im_end|>" in text_of(called.samples[0])


def test_the_answer_checker_charges_for_all_but_the_first_right_answer():
    kwargs = {"calc_gsm8k_reward": {"create_kwargs": {"ground_truth": "4"}}}
    turn = "".join(call("calc_gsm8k_reward", answer=answer) for answer in ("3", "4", 4))
    (sample,) = run_agent(
        "tool_agent",
        ROW | {"extra_info": {"tools_kwargs": kwargs}},
        [turn, "#### 4"],
        agent_options={"tools": [f"{EXAMPLES}/tools/gsm8k_tool.py:CheckAnswer"]},
    ).samples
    assert [m["content"] for m in sample.messages[2:5]] == ["Wrong.", "Right.", "Right."]
    assert sample.rewards == {"reward": 1.0, "tool": -0.1}


def test_the_gdpo_example_scores_accuracy_and_format_apart():
    replies = ["6 + 5 = 11.", "It is 12", "The sum of 6 and 5 is, I think, 11", "Well"]
    group = play("gdpo", 0, lambda _, request: replies[repeat_of(request)], n=4)
    scores = [(r.rewards["accuracy_reward"], r.rewards["format_reward"]) for r in group]
    assert scores == [(3, 1), (-3, 1), (3, 0), (-3, 0)]


def test_self_play_gives_each_side_its_own_result():
    moves = [["1", "3", "I take 1"], ["2", "3"], ["3", "3"], ["all"]]  # from five stones
    group = play("self_play", 3, lambda _, request: moves[repeat_of(request)].pop(0), n=4)
    assert [{s.role: s.rewards["reward"] for s in r.samples} for r in group] == [
        {"first": 1, "second": -1},
        {"first": -1, "second": 1},
        {"first": 1, "second": -1},
        {"first": -1},
    ]
    assert [rollout.logged["legal"] for rollout in group] == [1, 1, 0.5, 0]
    assert trained_texts(group[0].samples[0]) == ["1<|im_end|>", "I take 1<|im_end|>"]
