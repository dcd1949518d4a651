"""The trainer's side of a run: a back end for each model group, and a trainer for each policy."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import anyio
from torch import nn

from agentsdk.common.threads import in_thread
from agentsdk.config import DEFAULT_POLICY, Config
from agentsdk.runtime.deployment import Deployment, GroupDeployment
from agentsdk.runtime.memory.shape import Shape, read_shape
from agentsdk.runtime.models.devices import GIB
from agentsdk.runtime.models.export import export_policy
from agentsdk.runtime.models.precision import mark_compute_type
from agentsdk.runtime.models.weights import Weights
from agentsdk.store.checkpoints import Check, hash_files
from agentsdk.store.files import writing
from agentsdk_trainers.algorithms.loss import PolicyLoss
from agentsdk_trainers.backends import open_backend
from agentsdk_trainers.backends.base import Backend, RankDied
from agentsdk_trainers.backends.usage import measure_usage
from agentsdk_trainers.learning_rate import check_schedule
from agentsdk_trainers.metrics import Metrics
from agentsdk_trainers.trainer import Trainer

if TYPE_CHECKING:
    from agentsdk.runtime.cluster.placement import Placement
    from agentsdk_trainers.backends.ray.backend import RayBackend


class Models:
    """The `WeightSource` of a training run."""

    def __init__(self, loss: PolicyLoss | None = None) -> None:
        self.trainers: dict[str, Trainer] = {}
        self.teacher: Trainer | None = None
        """Set where the trainer scores the teacher, and not an engine."""
        self._loss = loss
        self._backends: dict[str, Backend] = {}  # by model group
        self._ray_backends: list[RayBackend] = []
        self._shapes: dict[str, Shape] = {}  # by trained policy

    @asynccontextmanager
    async def open(
        self, config: Config, deployment: Deployment, placement: "Placement | None"
    ) -> AsyncIterator[None]:
        check_schedule(config)
        self._config, self._deployment = config, deployment
        try:
            with ExitStack() as stack:
                if deployment.backend == "local":  # this process may live on, as a notebook does
                    stack.callback(deployment.device.free_cache)
                for group in deployment.with_backend:
                    backend = await in_thread(self._open_backend, group, placement)
                    stack.callback(backend.close)
                    self._add(group, backend)
                yield
        except RankDied:
            if placement is not None:
                await in_thread(placement.wait_for_replacement)  # so that the run can reopen
            raise

    @property
    def versions(self) -> dict[str, int]:
        return {name: trainer.version for name, trainer in self.trainers.items()}

    def weights(self, policy: str) -> Weights:
        return self.trainers[policy].backend.weights(policy)

    def shared_model(self, group: GroupDeployment) -> nn.Module | None:
        return self._backends[group.name].model if group.shares_weights else None

    def save(self, folder: Path) -> None:
        dtype = self._deployment.device.dtype(self._config.trainer.dtype)
        for name, backend in self._checkpointed().items():
            backend.save(folder / name)
            mark_compute_type(folder / name, dtype)

    @property
    def check(self) -> Check:
        """How to verify a checkpoint before `load`: ranks on Ray hash their own shards."""
        return Check(hash_files=self._hash_files)

    def load(self, folder: Path, versions: Mapping[str, int]) -> None:
        for name, backend in self._checkpointed().items():
            backend.load(folder / name)
        for name, trainer in self.trainers.items():
            trainer.version = versions[name]

    def export(self, out: Path) -> list[Path]:
        """Write each trained policy, and give the folders. Those never updated come last."""
        folders = []
        for name in sorted(self.trainers, key=lambda name: self.trainers[name].version == 0):
            folder = out / "model" if name == DEFAULT_POLICY else out / "policies" / name
            with writing(folder):
                export_policy(self.weights(name), self._config.all_policies()[name], folder)
            folders.append(folder)
        return folders

    def measure_usage(self, seconds: float) -> Metrics:
        """How much of the devices the latest update used, which took this long."""
        of_ranks = [usage for backend in self._ray_backends for usage in backend.usage()]
        of_ranks = of_ranks or [measure_usage(self._config.trainer)]
        flops = sum(t.work.flops(self._shapes[name]) for name, t in self.trainers.items())
        rate = len(self._deployment.trainer_devices) * fmean(u.matmul_rate for u in of_ranks)
        return {
            "perf/flop_utilisation": flops / seconds / rate,
            "perf/peak_memory_gb": max(usage.peak_bytes for usage in of_ranks) / GIB,
        }

    def free_cache(self) -> None:
        """Hand back what torch keeps for reuse. Ranks on Ray do that after each call."""
        engines = {group.engine for group in self._deployment.groups.values()}
        # An embedded engine can use that memory as it is, and mapping it again takes time.
        if not self._deployment.ranks_on_ray and not engines <= {"embedded", None}:
            self._deployment.device.free_cache()

    async def watch_ranks(self) -> None:
        """Raise when a rank on Ray dies, which sampling alone would not notice."""
        while self._ray_backends:
            for backend in self._ray_backends:
                await anyio.to_thread.run_sync(backend.check_alive, abandon_on_cancel=True)
            await anyio.sleep(1)

    def _hash_files(self, paths: Sequence[Path]) -> dict[Path, str]:
        folders = {backend: name for name, backend in self._checkpointed().items()}
        digests: dict[Path, str] = {}
        for backend in self._ray_backends:
            own = [path for path in paths if path.parent.name == folders.get(backend)]
            digests |= backend.hash_files(own)
        return digests | hash_files([path for path in paths if path not in digests])

    def _open_backend(self, group: GroupDeployment, placement: "Placement | None") -> Backend:
        if placement is None or group.backend == "local":
            return open_backend(self._config, group.policies)
        from agentsdk_trainers.backends.ray.backend import RayBackend

        self._ray_backends.append(RayBackend(group, placement))
        return self._ray_backends[-1]

    def _add(self, group: GroupDeployment, backend: Backend) -> None:
        self._backends[group.name] = backend
        supervised = self._deployment.task == "sft"
        for name in group.policies.trained:
            self.trainers[name] = Trainer(
                self._config, backend, name, loss=self._loss, supervised=supervised
            )
            self._shapes[name] = read_shape(group.policies)
        teacher = self._config.algorithm.teacher
        if teacher and self._deployment.teacher == "trainer" and teacher in group.policies:
            self.teacher = Trainer(self._config, backend, teacher)

    def _checkpointed(self) -> dict[str, Backend]:
        """The back ends that train, by the name of their folder in a checkpoint."""
        return {
            min(group.policies.trained): self._backends[group.name]
            for group in self._deployment.with_backend
            if group.policies.trained
        }
