"""A small made-up run, and the viewer as a user starts it."""

import random
import shutil
import subprocess
import sys
from contextlib import contextmanager

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from agentsdk.config import Config
from agentsdk.records import Baseline, Rollout, Sample, Turn
from agentsdk.store import RunFolder

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
TRACEBACK = f'Traceback (most recent call last):\n  File "team.py", line 7\nKeyError: {MARKUP}'


class ByteTokenizer:
    def __init__(self):
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.backend_tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, []))
        self.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.backend_tokenizer.decoder = decoders.ByteLevel()


TOKENIZER = ByteTokenizer()


def sample(rollout_id, role, prompt, reply, reward, chat_id="0", tokenizer=TOKENIZER):
    context, sampled = (tokenizer.backend_tokenizer.encode(text).ids for text in (prompt, reply))
    rng = random.Random(rollout_id)
    return Sample(
        *(rollout_id, chat_id, role, "default"),
        token_ids=context + sampled,
        loss_mask=[0] * len(context) + [1] * len(sampled),
        logprobs=[-rng.expovariate(1.5) for _ in sampled],
        versions=[0] * len(sampled),
        turns=[Turn(len(context), len(context) + len(sampled), 1.0, "stop")],
        messages=[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}],
        rewards={"reward": reward},
    )


def plain_group(step, row, evaluation=False):
    rollouts = []
    for repeat in range(2):
        id_, reward = f"0-{row}-{repeat}", float(repeat)
        solver = sample(id_, "solver", f"Question {row}?", f"Answer {row}.{repeat}", reward)
        rollouts.append(
            Rollout(id_, f"0-{row}", row, step, "ok", None, {"reward": reward}, [solver])
        )
        rollouts[-1].evaluation = evaluation
    return rollouts


def team_group(step, row):
    """Solver rewards are [1, 0] in one rollout and [0] in the next: mean 1/4, variance 3/8."""
    solvers = [
        sample("a", "solver", "Add 2 and é.", MARKUP, 1.0),
        sample("a", "solver", "Add 2 and é.", "No idea", 0.0, chat_id="1"),
        sample("b", "solver", "Add 2 and é.", 'Say "né"', 0.0),
    ]
    for solver in solvers:
        reward, std = solver.rewards["reward"], (3 / 8) ** 0.5
        solver.baselines = {"total": Baseline("solver", reward, 0.25, std, 2)}
        solver.advantage, solver.loss_weight = (reward - 0.25) / (std + 1e-6), 0.002
    solvers[2].logprobs[:3] = [-0.693147, float("nan"), -5.0]
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": MARKUP}}}
    solvers[0].messages[1] |= {"reasoning_content": "Let me think.", "tool_calls": [call]}
    solvers[0].messages.append({"role": "tool", "content": "lone \ud800 surrogate"})
    critic = sample("a", MARKUP, "Judge it.", "Wrong", 7.0, chat_id="2")
    critic.baselines, critic.advantage = {"total": Baseline(MARKUP, 7.0, 7.0, 0.0, 1)}, 0.0
    return [
        Rollout("a", "team", row, step, "ok", None, {"reward": 0.5}, [*solvers[:2], critic]),
        Rollout("b", "team", row, step, "ok", None, {"reward": 0.0}, solvers[2:]),
        Rollout("c", "team", row, step, "failed", TRACEBACK),
    ]


def open_run(path, kind="train"):
    return RunFolder(Config(model="tiny", data={"train": "rows.jsonl"}, out=path), kind, {})


def write_run(path):
    """Steps 1 and 2 have 20 plain groups each, step 3 has the team, and step 0 an evaluation."""
    with open_run(path) as run:
        run.save_tokenizer("default", TOKENIZER)
        run.write_rollouts(0, plain_group(0, 900, evaluation=True), evaluation=True)
        run.write_metrics({"step": 0, "eval/reward": 0.5, "eval/stderr": 0.1})
        for step in (1, 2):
            rows = range(20 * step - 20, 20 * step)
            run.write_rollouts(step, [r for row in rows for r in plain_group(step, row)])
        run.write_rollouts(3, team_group(3, 40))
        for step in (1, 2, 3):
            line = {"step": step, "reward/mean": step / 8, "reward/role/solver": 0.1}
            line |= {"time/sample": 2.0, "time/train": 1.0, "actor/kl": float("nan")}
            run.write_metrics(line | {f"log/{MARKUP}": 1.0, "policies/critic/actor/kl": 0.25})
    return path


@contextmanager
def viewer(run_folder):
    code = "import sys; from agentsdk.viewer import serve; serve(sys.argv[1])"
    command = [sys.executable, "-c", code, str(run_folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    offline = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    offline.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=offline)
