"""Given replies, as for supervised training, get the tokens that a live chat would have."""

from datetime import datetime

import pytest

from agentsdk import Sample
from agentsdk.agent.token_log import given_samples
from agentsdk.config import PolicyConfig
from agentsdk.policies.policy import Policy
from agentsdk.policies.template import Template
from tests.scripted import trained_texts
from tests.sdk.policies.templates import tokenizer_of

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
MESSAGES = [
    {"role": "user", "content": "Example?"},
    {"role": "assistant", "content": "Example."},
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "7", "tool_call_id": "1"},
    {"role": "assistant", "content": "It is 7."},
]
HERMES = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>'


def samples_of(tokenizer, messages, replies):
    template = Template(tokenizer, started=datetime(2030, 1, 1))
    policy = Policy("p", PolicyConfig(), None, template, context_length=999)
    return given_samples(
        policy,
        messages,
        (),
        replies,
        lambda part: Sample("r", "c", "a", "p", [], [], [], [], [], part),
    )


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("qwen2_5", [HERMES, "It is 7.<|im_end|>"]),
        ("gemma4", ["<|tool_call>call:f{a:1}<tool_call|><|tool_response>", "It is 7.<turn|>"]),
        ("llama3_1", ['{"name": "f", "parameters": {"a": 1}}<|eot_id|>', "It is 7.<|eot_id|>"]),
    ],
)
def test_the_tokens_are_the_templates_and_the_chosen_replies_are_trained(name, trained):
    tokenizer = tokenizer_of(name)
    (sample,) = samples_of(tokenizer, MESSAGES, {3, 5})

    whole = tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    assert sample.token_ids == tokenizer.encode(whole.removesuffix("\n"))
    assert trained_texts(sample, tokenizer) == trained
    assert sample.messages == MESSAGES


def test_a_call_inside_a_replys_text_is_trained_as_the_templates_own_tokens():
    tokenizer = tokenizer_of("qwen2_5")
    reply = {
        "role": "assistant",
        "content": '<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>',
    }
    (sample,) = samples_of(tokenizer, [MESSAGES[0], reply], {1})
    assert sample.token_ids[sample.turns[0].start :] == tokenizer.encode(HERMES)
