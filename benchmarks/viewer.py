"""How fast a made-up run of 100,000 samples and 20 million tokens is written, and then opens.

    python -m benchmarks.viewer [STEPS]

Needs chromium on PATH. With STEPS = 1 the whole run is one file.
"""

import os
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from agentsdk.config import Config
from agentsdk.records import Rollout, Sample, Turn
from agentsdk.store import RunFolder
from tests.sdk.viewer.runs import chromium, viewer
from tests.tiny import tiny_tokenizer

SAMPLES, SIBLINGS, GROUP_SIZE = 100_000, 2, 10
TOKENIZER = tiny_tokenizer()


def sample(prompt: str, reply: str, rng: random.Random) -> Sample:
    context, sampled = (TOKENIZER.backend_tokenizer.encode(text).ids for text in (prompt, reply))
    return Sample(
        *("", reply, "solver", "default"),
        token_ids=context + sampled,
        loss_mask=[0] * len(context) + [1] * len(sampled),
        logprobs=[-rng.expovariate(1.5) for _ in sampled],
        versions=[0] * len(sampled),
        turns=[Turn(len(context), len(context) + len(sampled), 1.0, "stop")],
        messages=[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}],
        rewards={"reward": rng.random()},
    )


def write(folder: Path, steps: int) -> None:
    rng = random.Random(0)
    texts = ["".join(rng.choices("bcdefghi ", k=100)) for _ in range(2000)]
    pool = [sample(rng.choice(texts), text, rng) for text in texts]
    config = Config(model="tiny", data={"train": "rows.jsonl"}, out=folder)
    per_step = SAMPLES // SIBLINGS // steps
    with RunFolder(config, "train", {}) as run:
        run.save_tokenizer("default", TOKENIZER)
        for step in range(1, steps + 1):
            numbers = range((step - 1) * per_step, step * per_step)
            rollouts = (
                Rollout(
                    *(str(n), str(n // GROUP_SIZE), n // GROUP_SIZE, step, "ok"),
                    rewards={"reward": rng.random()},
                    samples=[replace(s, rollout_id=str(n)) for s in rng.sample(pool, SIBLINGS)],
                )
                for n in numbers
            )
            run.write_rollouts(step, rollouts)
            figures = {f"log/figure{i}": rng.random() for i in range(30)}
            run.write_metrics({"step": step, "reward/mean": rng.random(), **figures})


def time_views(folder: Path) -> None:
    views = {
        "curves": ("#view=curves", ".plot svg"),
        "first conversation": ("#view=rollouts", ".message"),
        "search that finds nothing": ("#view=rollouts&text=xyz", "text=No rollout matches"),
    }
    with viewer(folder) as url, chromium() as browser:
        for name, (place, ready) in views.items():
            page = browser.new_page()
            began = time.perf_counter()
            page.goto(url + place)
            page.locator(ready).first.wait_for(timeout=300_000)
            print(f"{name}: {time.perf_counter() - began:.2f} s")
            page.close()


def main(steps: int = 100) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.process_time()
        write(folder, steps)
        size = sum(path.stat().st_size for path in folder.glob("rollouts/*")) / 1e6
        print(f"{steps} steps written: {time.process_time() - began:.1f} s of CPU, {size:.0f} MB")
        time_views(folder)
    print(f"load average {os.getloadavg()[0]:.1f} on {len(os.sched_getaffinity(0))} cores")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
