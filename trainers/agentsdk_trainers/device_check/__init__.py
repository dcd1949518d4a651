"""`agentsdk doctor --device`: tries this machine's device on a random model, with no download.

workload     is the model and its samples
checks       runs kernels, a gradient, a checkpoint and a weight update
collectives  starts two ranks
speed        times training beside padded transformers
"""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from agentsdk.commands.doctor import Finding, diagnose, finding
from agentsdk.common.threads import run_sync
from agentsdk_trainers.device_check import checks
from agentsdk_trainers.device_check.collectives import check_collectives
from agentsdk_trainers.device_check.speed import measure_speed
from agentsdk_trainers.device_check.workload import Workload


def check_device(settings: Sequence[str] = ()) -> Iterator[Finding]:
    """`settings` are keys such as `trainer.dtype=float32`. It goes on after a failure."""
    disable_progress_bar()  # they would end up in the report
    yield from diagnose()
    with tempfile.TemporaryDirectory(prefix="agentsdk-") as folder:
        work = Workload.create(Path(folder), settings)
        yield Finding("model", True, work.describe())
        for name, check in {
            "kernels": partial(checks.check_kernels, work),
            "gradient": partial(checks.check_gradient, work),
            "checkpoint": partial(checks.check_checkpoint, work),
            "speed": partial(measure_speed, work),
            "collectives": partial(check_collectives, work.device, Path(folder)),
            "vLLM": partial(run_sync, checks.check_vllm, work),
        }.items():
            yield finding(name, check)
            work.device.free_cache()
