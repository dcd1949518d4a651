"""A training loop of your own: the sums get larger whenever the policy has mastered them.

Arguments are keys to change: python examples/own_loop/curriculum.py steps=4
Run it again after an interruption, and it resumes at the same step and level.
"""

import asyncio
import random
import sys
from pathlib import Path

import agentsdk
import agentsdk_trainers


def make_rows(level: int, count: int, seed: int) -> list[dict[str, str]]:
    rng = random.Random(seed)
    pairs = [(rng.randint(1, 5 * level), rng.randint(1, 5 * level)) for _ in range(count)]
    return [
        {"question": f"What is {a}+{b}? Answer briefly.", "answer": str(a + b)} for a, b in pairs
    ]


async def main(config: agentsdk.Config) -> None:
    async with agentsdk_trainers.open_run(config) as run:
        run.state.setdefault("level", 1)  # run.state is saved with each checkpoint
        while run.step < config.steps:
            rows = make_rows(run.state["level"], config.rollout.prompts, seed=run.step)
            rollouts = await run.sample(rows)
            metrics = await run.update(rollouts)
            print(f"step {run.step}, level {run.state['level']}: {metrics['reward/mean']:.2f}")
            if metrics["reward/mean"] >= 0.7:
                run.state["level"] += 1
            if run.step % config.checkpoint.every == 0:
                await run.save()


if __name__ == "__main__":
    asyncio.run(main(agentsdk.load_config(Path(__file__).with_name("config.toml"), sys.argv[1:])))
