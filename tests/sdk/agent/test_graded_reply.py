"""A reward sees the reply as the chat understood it."""

import pytest

from agentsdk import Reply
from agentsdk.testing import ScriptedEngine, run_agent
from tests.scripted import ROW, agent_of
from tests.sdk.policies.templates import tokenizer_of

GUESS = "Perhaps 41, or 42"
CALL = '<tool_call>\n{"name": "f", "parameters": {"n": 1}}\n</tool_call>'


def graded(script, template="qwen2_5", answer="42", columns=(), **config):
    engine = ScriptedEngine(script, tokenizer_of(template))
    return run_agent(
        "single_turn_agent", ROW | {"answer": answer} | dict(columns), engine, **config
    ).rewards


@pytest.mark.parametrize("template", ["qwen3_5_think", "deepseek_r1_distill", "glm5"])
@pytest.mark.parametrize("columns", [{}, {"reply": "42"}])
def test_thinking_that_the_template_opened_is_no_answer(template, columns):
    cut = {"max_tokens": len(GUESS)}
    assert graded(f"{GUESS}, or 43", template, columns=columns, sampling=cut) == {"reward": 0}
    assert graded("Perhaps 41</think>42", template, columns=columns) == {"reward": 1}


@pytest.mark.parametrize(
    ("template", "raw"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>\\boxed{42}<|end|><|start|>assistant<|channel|>final<|message|>41",
        ),
        ("gemma4", "<|channel>thought\n\\boxed{42}<channel|>41"),
        ("mistral_medium_3_5", "[THINK]\\boxed{42}[/THINK]41"),
    ],
)
def test_thinking_in_any_format_is_no_answer(template, raw):
    assert (graded(raw, template), graded(raw, template, "41")) == ({"reward": 0}, {"reward": 1})


@pytest.mark.parametrize("as_text", [False, True])
def test_a_call_that_was_not_run_is_no_answer(as_text):
    def python(code: str) -> str:
        return "try again"

    @agent_of
    async def agent(self, params):
        reply = await self.chat("assistant", "17 * 23?", [python]).reply_with_tools(
            params, max_turns=2
        )
        return await self.grade(reply.raw if as_text else reply)

    call = '<tool_call>{"name": "python", "arguments": {"code": "print(391)"}}</tool_call>'
    assert run_agent(agent, ROW | {"answer": "391"}, call).rewards == {"reward": 0}


def test_an_answer_tag_that_is_the_stop_string_still_marks_the_answer():
    raw, stop = r"<answer>3\sqrt{2}</answer>", {"stop": "</answer>"}
    assert graded(raw, answer=r"3\sqrt{2}", sampling=stop) == {"reward": 1}
    assert graded(raw, answer="2", sampling=stop) == {"reward": 0}


def test_rlla_knows_thinking_that_the_template_opened():
    def rlla(raw):
        return list(
            graded(raw, "qwen3_5_think", f"<think>a</think>\n{CALL}", reward="rlla").values()
        )

    assert rlla(f"I could write {CALL}") == [0, -3]
    assert rlla(f"Yes.</think>\n{CALL}") == [1, 3]


def with_reply(response, reply):
    return {"raw": len(response), "text": len(reply.text), "tokens": reply.tokens}


def with_column(response, reply):
    return len(reply)


def with_any_field(response, **fields):
    return float(any(isinstance(value, Reply) for value in fields.values()))


def test_a_users_reward_gets_raw_and_the_reply_only_if_it_asks():
    raw = "<think>hm</think>42"  # the two tags and the end are a token each
    assert graded(raw, "qwen3", reward=f"{__name__}:with_reply") == {
        "raw": 19,
        "text": 2,
        "tokens": 7,
    }
    assert graded(raw, reward=f"{__name__}:with_any_field") == {"reward": 0}
    assert graded(raw, columns={"reply": "abc"}, reward=f"{__name__}:with_column") == {"reward": 3}
