"""`agentsdk train … | tee log`, when its reader goes away and a signal comes."""

import json
import os
import signal
import subprocess
import sys

import pytest

from agentsdk import read_metrics
from tests import ROOT

pytestmark = pytest.mark.slow

# One process imports torch, and forks for each case.
PROGRAM = """
import json, os, signal, sys
import anyio
from agentsdk import register
from agentsdk.cli import main
from agentsdk_trainers import Trainer, train
from tests.trainers.loop.toy import Pair

def strike(now):
    global reader
    if now == (during, 2) and reader is not None:
        os.close(reader)
        reader = None
        print("lost", flush=True)
        for _ in range(2 if number == signal.SIGHUP else bool(number)):
            os.kill(os.getpid(), number)

@register("struck")
class Struck(Pair):
    async def run(self, sampling_params, **fields):
        strike(("sampling", self.step))
        if number and self.step > 1 and reader is None:
            await anyio.sleep_forever()
        print("sampling", flush=True)
        return await super().run(sampling_params, **fields)

def update_policy(self, rollouts, step, update=Trainer.update_policy):
    strike(("training", step))
    return update(self, rollouts, step)

Trainer.update_policy = update_policy
signal.signal(signal.SIGHUP, signal.SIG_DFL)
import transformers.models.qwen3.modeling_qwen3, torch._dynamo
cases, settings = json.loads(sys.argv[1]), sys.argv[2:]
for number, during, out in cases:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    reader, writer = os.pipe()
    os.dup2(writer, 1), os.dup2(writer, 2)
    sys.argv = ["agentsdk", "train", "agent=struck", f"out={out}", *settings]
    main()
"""
SIGNALS = (0, signal.SIGHUP, signal.SIGTERM, signal.SIGINT)


def test_every_finished_step_is_kept_and_the_status_tells_the_truth(model, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"prompt": "a"}\n')
    moments = ("sampling", "training")
    cases = [(n, during, str(tmp_path / f"{n}-{during}")) for n in SIGNALS for during in moments]
    settings = [f"model={model}", f"data.train={rows}", "steps=3", "sampling.max_tokens=4"]
    settings += ["rollout.prompts=1", "rollout.n=3"]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(cases), *settings],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=550,
    )
    assert done.returncode == 0, done.stderr
    for (number, during, out), status in zip(cases, done.stdout.split(), strict=True):
        kept = 3 if not number else 1 if during == "sampling" else 2
        saved = json.loads((tmp_path / out / "checkpointed.json").read_text())["step"]
        assert (saved, int(status)) == (kept, number and 128 + number), (number, during)
        assert all(line["rollout/failed"] == 0 for line in read_metrics(out))


STUBBORN = """
import asyncio, os, signal, sys, time
from agentsdk import Agent
from agentsdk.common import tasks, threads
from agentsdk.testing import run_group

tasks._SWALLOWING_SECONDS = threads._BLOCKED_SECONDS = 0.05

class Stubborn(Agent):
    async def run(self, sampling_params):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)
        while True:
            try:
                await asyncio.sleep(1)
            except:
                pass

run_group(Stubborn, {"question": "?"}, "4", rollout={"n": 1})
"""


def test_code_that_blocks_and_then_ignores_sigterm_is_named_and_the_process_ends():
    done = subprocess.run(
        [sys.executable, "-c", STUBBORN], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 128 + signal.SIGTERM
    assert "in run keeps the run from stopping" in done.stderr
    assert "in run ignores its cancellation" in done.stderr


ABANDONED = """
import os, signal, sys
import torch
from agentsdk.common import threads

def compute():
    os.kill(os.getpid(), signal.SIGTERM)
    while True:
        torch.ones(64, 64).sum().item()

threads.run_sync(getattr(threads, sys.argv[1]), compute)
"""


@pytest.mark.parametrize("way", ["in_thread", "in_model_thread"])
def test_a_thread_that_is_left_inside_torch_does_not_abort_the_exit(way):
    done = subprocess.run(
        [sys.executable, "-c", ABANDONED, way], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert "Traceback" not in done.stderr


IMPATIENT = """
import atexit, os, signal, threading, time
from agentsdk.common import threads

def block():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(300)

signal.signal(signal.SIGINT, signal.default_int_handler)
exiting = threading.Event()
atexit.register(exiting.set)

def press_ctrl_c():
    exiting.wait()
    time.sleep(0.5)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

threading.Thread(target=press_ctrl_c, daemon=True).start()
threads.run_sync(threads.in_thread, block)
"""


def test_ctrl_c_ends_the_wait_for_a_blocked_thread_without_a_traceback():
    done = subprocess.run(
        [sys.executable, "-c", IMPATIENT], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert "Traceback" not in done.stderr
