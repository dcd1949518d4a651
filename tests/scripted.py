"""Short cuts for tests that run agents on a scripted engine."""

from itertools import groupby

from agentsdk import Agent, Config
from agentsdk.testing import ByteTokenizer

ROW = {"question": "2+2?", "answer": "4"}


def agent_of(run):
    """An agent from a bare `async def run(self, params, **fields)`."""
    return type(run.__name__, (Agent,), {"run": run})


def trained_texts(sample, tokenizer=None):
    """The text of each run of tokens that has mask 1."""
    decode = (tokenizer or ByteTokenizer()).decode
    runs = groupby(zip(sample.token_ids, sample.loss_mask, strict=True), key=lambda pair: pair[1])
    return [decode([token for token, _ in run]) for trained, run in runs if trained]


def text_of(sample, tokenizer=None):
    return (tokenizer or ByteTokenizer()).decode(sample.token_ids)


def repeat_of(request):
    """Which rollout of its group a request belongs to."""
    return int(request.rollout_id.rpartition("-")[2])


def config_of(**keys):
    return Config(model="scripted", data={"train": [ROW]}, **keys)
