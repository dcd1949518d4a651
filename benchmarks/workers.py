"""What the step of `large_step` costs the driver, when rollout workers and ranks run on Ray.

    python -m benchmarks.workers [--prompts N] [--workers N] [--release CHECKOUT] [--save FILE]

The ranks take their packs and compute nothing. The driver's cost is the CPU time of all of its
threads, Ray's included, and its peak memory, with the pages of Ray's object store that it touched.
The release is given a back end in its own process, and is not charged for sending packs or for a
step's metrics.
`--save` writes the costs a call for the simulation in `busy_servers`.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks import large_step
from benchmarks.instant import instant_server, vllm_engine
from benchmarks.large_step import CHATS, GROUP, IdleBackend, Relay, memory, row, take_step
from benchmarks.turns import ROOT, Side, checkout, processor

RANKS = 2
WARM_UP_PROMPTS = 13  # enough tokens to start the encoder
ACTORS = ("RolloutWorker", "IdleRank", "RolloutEncoder")


class IdleRanks:
    """Takes the place of a `Placement` for `RayBackend`."""

    def start_ranks(self, rank_class):
        import ray

        class IdleRank(rank_class):
            def __init__(self, number):
                from agentsdk.runtime.models.devices import HOST

                self._number, self._backend, self._device = number, IdleBackend(), HOST

            def listen(self):
                pass

            def join(self, address, world_size, device_id):
                pass

            def load_backend(self, group):
                return self._number, True

        start = ray.remote(num_cpus=0)(IdleRank).remote
        return {start(number): "" for number in range(RANKS)}


@asynccontextmanager
async def open_cluster(config, folder, is_release):
    """Gives a runner with rollout workers, a back end, and what stores a step."""
    engines, keys = {"default": vllm_engine(config)}, {"agent": Relay, "started": datetime.now()}
    if is_release:
        from agentsdk_trainers.cluster import open_placement

        with open_placement(config) as placement:
            async with engines["default"], placement.runner(config, engines, **keys) as runner:
                yield runner, IdleBackend(), folder
        return
    from agentsdk.runtime.cluster import open_placement
    from agentsdk.runtime.deployment import deployment_here
    from agentsdk_trainers.backends.ray.backend import RayBackend

    with open_placement(config, deployment_here(config, "rollout")) as placement:
        async with engines["default"], placement.runner(engines, **keys) as runner:
            storer = SimpleNamespace(
                write_rollouts=partial(placement.storer.write_rollouts, folder)
            )
            yield runner, RayBackend(None, IdleRanks()), storer


def actor_seconds(name):
    """The CPU time so far of the actors whose class has this name."""
    children = psutil.Process().children(recursive=True)
    actors = [child for child in children if f"ray::{name}" in " ".join(child.cmdline())]
    return sum(sum(actor.cpu_times()[:2]) for actor in actors)


def run_side(report, model, url, prompts, workers, is_release):
    from agentsdk.store.folder import RunFolder

    async def measure(config, folder):
        rows = [row(number) for number in range(prompts)]
        async with open_cluster(config, folder, is_release) as (runner, backend, storer):
            first = [row(-1 - number) for number in range(WARM_UP_PROMPTS)]
            await take_step(runner, storer, first, 1, backend)  # loads what is loaded late
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
            before = {name: actor_seconds(name) for name in ACTORS}
            sampling = SamplingClock(runner)
            seconds, metrics = await take_step(sampling, storer, rows, 2, backend)
            if not is_release:
                seconds["metrics"] = measuring_seconds(sampling.rollouts, config)
            others = {name: actor_seconds(name) - then for name, then in before.items()}
            line = {"seconds": seconds, "others": others, "loop": sampling.seconds}
            return line | {"bytes": memory("VmHWM")} | metrics

    with tempfile.TemporaryDirectory() as out:
        # Ray's workers look in the working folder first, and then here.
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        os.chdir(out)
        config = large_step.step_config(model, url, Path(out, "run"))
        rollout = config.rollout.model_copy(update={"workers": workers})
        config = config.model_copy(update={"rollout": rollout})
        with RunFolder(config, "train", {}) as folder:
            line = asyncio.run(measure(config, folder))
    report(line)


class SamplingClock:
    """A runner that notes the CPU time of the event loop's thread alone, up to its last group."""

    def __init__(self, runner):
        self.config, self._runner = runner.config, runner
        self.rollouts, self.seconds, self._began = [], 0.0, time.thread_time()

    async def run_group(self, draw, step):
        group = await self._runner.run_group(draw, step=step)
        self.seconds = time.thread_time() - self._began
        self.rollouts += group
        return group


def measuring_seconds(rollouts, config):
    """What a training step also reads from every sample."""
    from agentsdk.runner.health import Health
    from agentsdk.runner.metrics import summarize
    from agentsdk_trainers.mismatch import check_logprobs, measure_staleness
    from agentsdk_trainers.step import count_groups_with_signal

    began = time.process_time()
    samples = [sample for rollout in rollouts for sample in rollout.samples]
    Health(config).review(rollouts)
    summarize(rollouts, {})
    check_logprobs(samples, SimpleNamespace(config=config))
    measure_staleness(samples, 0)
    count_groups_with_signal(rollouts)
    return time.process_time() - began


def describe(name, line):
    phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in line["seconds"].items())
    others = ", ".join(f"{actor} {seconds:.1f}" for actor, seconds in line["others"].items())
    return (
        f"{name}: {line['train/tokens']:,} tokens; the driver takes "
        f"{sum(line['seconds'].values()):.1f} CPU s ({phases}) and {line['bytes'] / 1e9:.2f} GB; "
        f"other CPU s: {others}"
    )


def costs_a_call(line, calls, direct):
    """Ray's threads could use other cores. In doubt they count for this checkout, and not for the
    release, whose driver is charged for its event loop alone while the servers sample."""
    seconds = line["seconds"]
    # The step waits for the encoder too.
    afterwards = sum(seconds.values()) - seconds["rollouts"] + line["others"]["RolloutEncoder"]
    return {
        "worker": line["others"]["RolloutWorker"] / calls,
        "driver": (seconds["rollouts"] if direct else line["loop"]) / calls,
        "afterwards": afterwards / calls,
        "direct": direct,
    }


def main(arguments=None):
    from benchmarks import workers  # a side cannot import `__main__`

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--release", type=checkout, help="a checkout of 0.1, to compare with")
    parser.add_argument("--release-prompts", type=int, help="fewer, to save time")
    parser.add_argument("--save", type=Path)
    options = parser.parse_args(arguments)
    checkouts = {"agentsdk": ROOT} | ({"release": options.release} if options.release else {})
    print(processor())
    costs = {}
    with instant_server() as (model, url):
        for name, source in checkouts.items():
            is_release = name == "release"
            prompts = (is_release and options.release_prompts) or options.prompts
            work = (model, url, prompts, options.workers, is_release)
            with Side(name, workers.run_side, *work, checkout=source) as side:
                line = side.step()
            print(describe(name, line), flush=True)
            costs[name] = costs_a_call(line, prompts * GROUP * CHATS, direct=not is_release)
    if options.save:
        options.save.write_text(json.dumps({"processor": processor(), "costs": costs}))


if __name__ == "__main__":
    main()
