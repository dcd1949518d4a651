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

from agentsdk.records import Rollout
from tests.sdk.viewer.runs import TOKENIZER, chromium, open_run, sample, viewer

SAMPLES, SIBLINGS, GROUP_SIZE = 100_000, 2, 10


def write(folder: Path, steps: int) -> None:
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefgh ", k=100)) for _ in range(2000)]
    pool = [sample(text, "solver", rng.choice(texts), text, rng.random()) for text in texts]
    per_step = SAMPLES // SIBLINGS // steps
    with open_run(folder) as run:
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
