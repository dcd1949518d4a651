"""The benchmarks on a server that answers at once do all the work that they report."""

import re

import pytest

from benchmarks import large_step, long_chat

pytestmark = pytest.mark.slow


def test_the_large_step_has_the_tokens_that_it_describes(capsys):
    large_step.main(["--prompts", "2"])
    assert f"agentsdk: {2 * 8 * 5 * 2000:,} tokens" in capsys.readouterr().out


def test_the_long_chat_runs_in_every_way(capsys):
    long_chat.main(["--turns", "4"])
    assert re.findall(r"([a-z/]+) \d+\.\d\d", capsys.readouterr().out) == long_chat.WAYS
