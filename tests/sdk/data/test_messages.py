"""What the reader of outside messages uses, and what it refuses."""

import pytest

from agentsdk import DataError, load_rows
from agentsdk.data import conversation, tool_schemas
from agentsdk.data.messages import read_messages

ASK = {"role": "user", "content": "Go."}
REPLY = {"role": "assistant", "content": "Done."}


def calling(*ids):
    calls = [{"id": id_, "function": {"name": f"f{n}"}} for n, id_ in enumerate(ids)]
    return {"role": "assistant", "tool_calls": calls}


def result(text, **keys):
    return {"role": "tool", "content": text, **keys}


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        (["a", "b"], [result("1", tool_call_id="b"), result("0", tool_call_id="a")]),
        (["same", "same"], [result("0", tool_call_id="same"), result("1", tool_call_id="same")]),
        (["", ""], [result("1", name="f1"), result("0", name="f0")]),
        (["", ""], [result("0"), result("1")]),
    ],
)
def test_results_are_put_in_call_order(ids, results):
    _, turn, *read = read_messages([ASK, calling(*ids), *results])
    assert [(m["content"], m["name"]) for m in read] == [("0", "f0"), ("1", "f1")]
    assert [m["tool_call_id"] for m in read] == [call["id"] for call in turn["tool_calls"]]


@pytest.mark.parametrize(
    "mask",
    [{"weight": 0}, {"loss": False}, {"loss_mask": 0}, {"trainable": False}, {"masked": True}],
)
def test_every_spelling_of_a_mask_is_honoured(mask):
    assert read_messages([ASK, REPLY | mask], for_training=True)[1] == REPLY | {"weight": 0}


def test_a_part_that_is_marked_as_a_thought_is_thinking():
    reply = REPLY | {"content": [{"text": "Hm.", "thought": True}, {"text": "Done."}]}
    assert read_messages([ASK, reply])[1] == REPLY | {"reasoning_content": "Hm."}


@pytest.mark.parametrize("notes", [{"caller": {"type": "direct"}}, {"added_later": None}])
def test_a_call_may_be_as_its_client_dumps_it(notes):
    block = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}} | notes
    [call] = read_messages([ASK, REPLY | {"content": [block]}])[1]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": {"x": 1}}


def test_results_in_a_sharegpt_turn_lose_the_tags_that_the_template_adds():
    text = "<tool_response>\n0\n</tool_response>\n<tool_response>\n1\n</tool_response>\n"
    assert read_messages([{"from": "tool", "value": text}]) == [result("0"), result("1")]
    assert read_messages([{"from": "tool", "value": f"See {text}"}]) == [result(f"See {text}")]
    assert read_messages([result(text)]) == [result(text)]


def test_a_result_that_is_flagged_as_an_error_says_so():
    block = {"type": "tool_result", "tool_use_id": "a", "content": "No file.", "is_error": True}
    messages = read_messages([ASK, calling("a"), {"role": "user", "content": [block]}])
    assert messages[-1]["content"] == "Error: No file."


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([ASK, REPLY | {"weight": 0.1}], "weight must be 0 or 1"),
        ([ASK | {"trainable": True}, REPLY], "only replies are learned"),
        ([ASK, REPLY | {"content": [{"type": "text", "text": "a", "train": False}]}], "whole"),
        ([ASK, REPLY | {"reasoning_details": [{"text": "a"}]}], "'reasoning_details'"),
        ([ASK | {"content": [{"type": "input_audio", "input_audio": {}}]}], "not audio"),
        ([ASK | {"thinking": "Hm."}], "only an assistant's message"),
        ([ASK, calling("a"), result("0", tool_call_id="z")], "'z', which no call has"),
        ([ASK, calling("a", "b"), result("1", tool_call_id="b")], "'f0' has no result"),
        ([ASK, REPLY | {"weight": 0}, calling("a")], "only one of them is masked"),
        ([ASK, REPLY | {"function_call": {"name": "f", "city": "Oslo"}}], "outside its arguments"),
        ([ASK, REPLY | {"function_call": {"name": "f", "arguments": "Oslo"}}], "an object"),
        ([ASK, REPLY | {"channel": "analysis"}], "'channel'"),
        ([ASK | {"functions": '[{"name": "f"}]'}, REPLY], "'functions'"),
        ([ASK, calling("a"), result([{"title": "Oslo", "text": "A city."}])], "'title' would be"),
        ([ASK, calling("a"), result(["12", "7"])], "as one text"),
    ],
)
def test_what_cannot_be_learned_as_it_is_meant_is_refused(messages, cause):
    with pytest.raises(ValueError, match=cause):
        read_messages(messages, for_training=True)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"label": False}, "label is false"),
        ({"chosen": "Better."}, "`chosen`"),
        ({"loss_mask": [0, 1]}, "'loss_mask' would be ignored"),
        ({"weight": 0.5}, "'weight' would be ignored"),
        ({"enable_thinking": False}, "chat_template_kwargs"),
        ({"completion_mask": [0, 1]}, "'completion_mask' would be ignored"),
        ({"system_prompt": "Be brief."}, "'system_prompt' would be ignored"),
        ({"messages": [ASK, REPLY, ASK], "response": "Again."}, "'response' would be ignored"),
        ({"messages": None, "instruction": "Who?", "output": "Ann", "context": "Ann ran."}, "cont"),
        ({"messages": None, "prompt": "Who?", "completion": "Ann", "reasoning": "Hm."}, "reason"),
    ],
)
def test_a_column_that_other_trainers_read_is_refused(columns, cause):
    with pytest.raises(ValueError, match=cause):
        conversation({"messages": [ASK, REPLY]} | columns, for_training=True)


def test_columns_that_agree_with_the_chat_are_accepted():
    row = {"messages": [ASK, REPLY], "chosen": [ASK, REPLY], "label": True, "weight": 1.0}
    notes = {"system_prompt": "Go.", "reasoning": "off", "response": "Another model's."}
    assert conversation(row | notes, for_training=True) == [ASK, REPLY]


def test_a_system_column_reaches_the_prompt_in_rl():
    system = {"role": "system", "content": "Be brief."}
    for row in ({"messages": [ASK]}, {"instruction": "Go.", "input": "", "output": "Done."}):
        assert load_rows([row | {"system": "Be brief."}])[0]["raw_prompt"] == [system, ASK]
    with pytest.raises(DataError, match="row 0: the column `system` and the chat's"):
        load_rows([{"messages": [system, ASK], "system": "Be long."}])


def test_a_misspelt_role_is_refused():
    with pytest.raises(DataError, match="row 0: a message has the role 'assistent'"):
        load_rows([{"messages": [ASK, REPLY | {"role": "assistent"}, ASK]}])


def test_tools_in_each_form():
    schema = {"type": "object"}
    function = {"name": "f", "parameters": schema}
    plain = [{"type": "function", "function": function}]
    for row in (
        {"tools": plain},
        {"tools": [{"type": "function", **function}]},
        {"tools": [{"name": "f", "input_schema": schema}]},
        {"functions": [function]},
    ):
        assert tool_schemas(row) == plain


def test_the_fingerprint_of_rows_from_python_is_the_released_one():
    call = {"function": {"name": "f", "arguments": '{"b": 1, "a": 2}'}, "id": "x"}
    turns = [("human", "a"), ("function_call", '{"name": "f"}'), ("observation", "b"), ("gpt", "c")]
    rows = [
        {"messages": [ASK, {"role": "Assistant", "tool_calls": [call]}, result("1"), REPLY]},
        {"messages": [{"from": speaker, "value": text} for speaker, text in turns]},
        {"question": "2 + 2?", "answer": "long", "reward_model": {"ground_truth": "4"}},
    ]
    assert load_rows(rows).fingerprint == (
        "85341d1d1b2dcfdf1974f2939ee6db096fdac7058e9b15fa7ea51d2e6bec5fcb"
    )
