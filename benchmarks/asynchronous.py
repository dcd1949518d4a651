"""A SIMULATION of asynchronous against synchronous training, with long-tailed reply lengths.

    python -m benchmarks.asynchronous

The loop, runner, packing and run folder are the real ones. The engine and the optimizer step only
sleep. They sleep independently, as they would on separate devices.
"""

import argparse
import math
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import anyio

from agentsdk import Agent
from agentsdk.engines.base import Engine, Generation
from agentsdk_trainers import team, train
from agentsdk_trainers.backends.local import LocalBackend
from tests.tiny import save_tiny_model

SLOTS = 64  # replies that the engine decodes at once: all of one step
DECODE_SECONDS = 2e-3  # a token, for each slot
TRAIN_SECONDS = 5e-5  # a token
MEDIAN_TOKENS, SIGMA, MAX_TOKENS = 100, 1.0, 2048  # of a log-normal length


class SleepingEngine(Engine):
    """A weight update cuts every reply that is under way."""

    def __init__(self):
        self.slots, self.updated = anyio.Semaphore(SLOTS), anyio.Event()
        self.version, self.written = 0, Counter()

    async def generate(self, request):
        rng = random.Random(request.rollout_id)
        length = min(math.ceil(rng.lognormvariate(math.log(MEDIAN_TOKENS), SIGMA)), MAX_TOKENS)
        count = left = length - self.written[request.rollout_id]
        async with self.slots:
            version, began = self.version, time.perf_counter()
            with anyio.move_on_after(left * DECODE_SECONDS):
                await self.updated.wait()
                count = min(left, int((time.perf_counter() - began) / DECODE_SECONDS))
        self.written[request.rollout_id] += count
        reason = "length" if count == left else "abort"
        return Generation(
            rng.choices(range(90), k=count), [-1.0] * count, reason, [version] * count
        )

    async def update_weights(self, policy, weights, version):
        self.version = version
        self.updated.set()
        self.updated = anyio.Event()


def sleeping_update(backend, policy, packs, loss, lr):
    time.sleep(TRAIN_SECONDS * sum(len(pack.tokens) for pack in packs))
    return {"grad_norm": 1.0}


class Guess(Agent):
    async def run(self, sampling_params, *, raw_prompt, **fields):
        await self.chat("solver", raw_prompt).reply(sampling_params)
        return self.rng.random()


def simulate(model, out, steps, staleness):
    config = {
        "model": str(model),
        "out": out,
        "steps": steps,
        "data": {"train": [{"prompt": str(row)} for row in range(8 * steps)]},
        "rollout": {"prompts": 8, "n": 8, "max_staleness": staleness},
        "sampling": {"max_tokens": MAX_TOKENS},
        "checkpoint": {"every": steps},
    }
    with (
        patch.object(team, "open_engine", lambda *_, **__: SleepingEngine()),
        patch.object(LocalBackend, "update", sleeping_update),
    ):
        lines = train(config, agent=Guess).metrics
    seconds, tokens = (sum(line[key] for line in lines) for key in ("time/step", "train/tokens"))
    return tokens, seconds, max(line["rollout/staleness_max"] for line in lines)


def main(steps, folder):
    model = save_tiny_model(folder / "tiny", max_position_embeddings=2 * MAX_TOKENS)
    print("Simulation: the engine and the optimizer step only sleep.")
    print("max_staleness  tokens  seconds  oldest token  throughput")
    synchronous = None
    for staleness in (0, 1, 2, 4):
        tokens, seconds, oldest = simulate(model, folder / str(staleness), steps, staleness)
        synchronous = synchronous or tokens / seconds
        gain = tokens / seconds / synchronous
        print(f"{staleness:13}  {tokens:6}  {seconds:7.1f}  {oldest:12}  {gain:9.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().steps, Path(temporary))
