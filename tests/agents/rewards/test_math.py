import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentsdk.errors import DataError
from agentsdk_agents.rewards import checker
from agentsdk_agents.rewards.math import math_reward

ENDLESS = r"\boxed{9^{9^{9^{9}}}}"


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        (r"So \boxed{3}. No: \boxed{18}, after 2 tries.", "18", 1),
        (r"\boxed{17}, or 18", "18", 0),
        (r"\boxed{\$1{,}800.00}", 1800, 1),
        ("#### 18\nThat took 2 steps.", "18", 1),
        ("#### Step 1\nAdd them to get 18.", "18", 1),
        ("#### Step 1\nAdd them to get 18.", "1", 0),
        ("**Answer:** 18\nI checked 2 times.", "18", 1),
        ("Answer: $18 a day.\nThat is 2 more.", "18", 1),
        ("Answer: First add 9 and 9 together.\nThat gives 18.", "18", 1),
        ("Answer: unknown\nWe had 18.", "18", 0),
        ("3 + 4 = 7.", "7", 1),
        ("3 + 4 = 7.", "4", 0),
        ("It is 1,234.", "Add 1,000 and 234.\n#### 1,234", 1),
        ("It is 1,234.", "234", 0),
        ("It is −5", "-5", 1),
        ("It is -5", "5", 0),
        ("10-5", "-5", 0),
        ("It is 2.50", 2.5, 1),
        ("It is .5", "1/2", 1),
        ("It is 3/4", "4", 0),
        ("0.333333", "1/3", 1),
        ("0.33", "1/3", 0),
        ("It is 50%", "50", 1),
        ("It is 50%", "0.5", 1),
        ("0.0000001", 1e-7, 1),
        ("1230", "1.23E+03", 1),
        ("0.0000002", 1e-7, 0),
        ("100000000000000000001", "100000000000000000000", 0),
        ("It is 0", 0, 1),
        ("<think>\\boxed{18}</think>It is 17.", "18", 0),
        ("<think>Perhaps 18", "18", 0),
        ("I do not know.", "18", 0),
        ("", "0", 0),
        ("Paris", "Paris", 1),
        ("It is **paris**.", "Paris", 1),
        (r"\boxed{\text{New York}}", "New York", 1),
        ("Answer: Zürich", "Zürich", 1),
        (r"\boxed{Pairs}", "Paris", 0),
        (r"\boxed{not even}", "even", 0),
        ("Paris, or Rome", "Paris", 0),
    ],
)
def test_plain_numbers_and_words_need_no_checker(monkeypatch, response, answer, reward):
    monkeypatch.setattr(checker, "check", lambda *_: pytest.fail("the checker was asked"))
    assert math_reward(response, answer) == reward


FORMULAS = [
    (r"\boxed{\frac{2}{4}}", "0.5", 1),
    (r"\boxed{0.5}", r"\dfrac{1}{2}", 1),
    (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
    (r"\boxed{2\sqrt{2}}", r"So it is $\boxed{\sqrt{8}}$.", 1),
    (r"\boxed{18 \text{ dollars}}", "18", 1),
    (r"\boxed{x = 18}", "18", 1),
    (r"\boxed{17, 18}", "18", 0),
    (r"\boxed{\{2, 1\}}", r"\{1, 2\}", 1),
    (r"\boxed{[1, 2)}", "[1, 2]", 0),
    (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
    (r"Answer: $\frac{\pi}{2}$", r"\pi/2", 1),
    (r"Answer: 2x", "2", 0),
    (r"Answer: 3 + 4 = 7", "7", 1),
    (r"It is $\sqrt{2}$.", "2", 0),
    (r"It is $\frac{1}{2}$.", "2", 0),
    (r"It is $\frac{1}{2}$.", "0.5", 1),
]


def test_formulas_from_many_threads():
    with ThreadPoolExecutor(8) as threads:
        graded = threads.map(lambda case: (*case[:2], math_reward(*case[:2])), FORMULAS)
        assert list(graded) == FORMULAS


@pytest.mark.parametrize(
    "answer", [None, "", "$$", float("nan"), ["1"], "ask the teacher", r"\frac{"]
)
def test_a_reference_that_cannot_be_read_is_an_error(answer):
    with pytest.raises(DataError, match="reference answer"):
        math_reward("no answer", answer)


def test_a_hung_check_is_stopped_and_the_next_one_works(caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checker, "SECONDS", 0.5)
        assert not checker.check(r"\boxed{2}", ENDLESS)
    assert "scores 0" in caplog.text
    assert checker.check(r"\boxed{2}", r"\boxed{1 + 1}")


def test_a_checker_needs_no_main_guard_and_dies_with_a_killed_run(tmp_path):
    script = tmp_path / "run.py"
    script.write_text(r"""
import os, signal
from agentsdk_agents.rewards.math import math_reward
print(math_reward(r"\boxed{1 + 1}", "2"), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    # The checker shares the pipe of stderr, so this returns only when it has ended too.
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (run.stdout, run.returncode) == ("1.0\n", -signal.SIGKILL)


def test_agrees_with_the_labels_of_gsm8k(shared):
    lines = (shared / "reference/gsm8k_graded.jsonl").read_text().splitlines()
    agree = [
        math_reward(c["response"], c["answer"]) == c["correct"] for c in map(json.loads, lines)
    ]
    assert sum(agree) >= 0.99 * len(agree) > 0


def test_whole_gsm8k_solutions_are_references(shared):
    for line in (shared / "data/gsm8k-test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        number = int(solution.split()[-1].replace(",", ""))
        assert [math_reward(f"I get {n}.", solution) for n in (number, number + 1)] == [1, 0]
