import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentsdk.policies.replies import read_reply

PROPERTIES = {"code": {"type": "string"}, "n": {"type": "integer"}}
SCHEMAS = [{"function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
F, G = ("f", {"n": 1}), ("g", {})


def calls_of(raw):
    reply = read_reply(raw, schemas=SCHEMAS)
    return reply.text, [call.error or (call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize(
    ("raw", "text", "calls"),
    [
        ('Hi<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>!', "Hi!", [F]),
        ('<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', "", [F]),
        (
            '<tool_call>\n{"name": "f", "parameters": {"n": 1}}\n{"name": "g"}\n</tool_call>',
            "",
            [F, G],
        ),
        ('<tool_call>{"name": "g"}</tool_call>\n<tool_call>{"name": "g"}</tool_call>', "", [G, G]),
        ('<|python_tag|>{"name": "f", "parameters": {"n": 1}}; {"name": "g"}', "", [F, G]),
        ('{"type": "function", "name": "f", "parameters": {"n": 1}}', "", [F]),
        ('{"answer": 4}', '{"answer": 4}', []),
        ('{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
        (
            "<tool_call>\n<function=f>\n<parameter=code>\n007\n 8\n</parameter>\n"
            "<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
            "",
            [("f", {"code": "007\n 8", "n": 7})],
        ),
        (
            '<think><tool_call>{"name": "g"}</tool_call></think>'
            '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>',
            "",
            [F],
        ),
        ('<think>cut off <tool_call>{"name": "g"}</tool_call>', "", []),
    ],
)
def test_formats(raw, text, calls):
    assert calls_of(raw) == (text, calls)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ('{"name": "f", "argum', "not valid JSON"),
        ("", "not valid JSON"),
        ('{"name": "f", "arguments": {"n": NaN}}', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"name": "f", "arguments": [1]}', "must be a JSON object"),
        ('{"arguments": {}}', 'with a "name"'),
        ('{"name": "f", "arguments": {"n": 1e999}}', "out of range"),
        ('{"name": "f", "arguments": {"n": 18446744073709551616}}', "out of range"),
        ("<function=f><parameter=n>1", "closing tag"),
    ],
    ids=lambda value: value[:20],
)
def test_a_call_that_cannot_be_read_says_why(body, error):
    _, (found,) = calls_of(f"<tool_call>{body}")
    assert error in found


TAGS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=n>"]
PIECES = [*TAGS, "</parameter>", "<think>", "</think>", '{"name": "f"', '"arguments":', *'{}[]",1']
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@given(TEXT)
def test_any_text_gives_calls_that_are_whole_or_say_why_not(raw):
    for call in read_reply(raw, schemas=SCHEMAS).tool_calls:
        assert json.loads(json.dumps(call.arguments, allow_nan=False)) == call.arguments
        assert call.error is None or call.arguments == {}


@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), min_size=1, max_size=3))
def test_written_calls_are_read_back_whatever_their_strings_hold(arguments):
    lines = [json.dumps({"name": "f", "arguments": each}) for each in arguments]
    raw = "".join(f"<tool_call>\n{line}\n</tool_call>" for line in lines)
    assert calls_of(raw) == ("", [("f", each) for each in arguments])


def test_a_reply_of_tags_alone_is_given_up_on():
    text, calls = calls_of("<tool_call>" * 100_000)
    assert (text, len(calls)) == ("", 64)


def test_xml_keeps_the_text_of_an_enum_that_the_schema_defines_apart():
    size = {"anyOf": [False, {"$ref": "#/$defs/Size"}]}
    parameters = {"properties": {"size": size}, "$defs": {"Size": {"type": "string"}}}
    reply = read_reply(
        "<tool_call><function=f><parameter=size>10</parameter></function>",
        schemas=[{"function": {"name": "f", "parameters": parameters}}],
    )
    assert reply.tool_calls[0].arguments == {"size": "10"}
