"""The run folder, as the one process that writes it sees it."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from agentsdk.config import Config
from agentsdk.errors import ConfigError, RunError
from agentsdk.log import logger
from agentsdk.records import Rollout
from agentsdk.store.checkpoints import Checkpoint, Checkpoints
from agentsdk.store.files import replacing, write_versioned, writing
from agentsdk.store.metrics import METRICS, append_line, keep_lines, read_metrics, whole_lines
from agentsdk.store.record import RECORD, Kind, check_same_run, describe_run, read_record
from agentsdk.store.rollouts import rollout_folder, step_file, step_files


class RunFolder:
    """Entering it takes its lock, and refuses a config that does not fit the results in it.

    `fingerprints` stand for content that must not change, by config key: {"data.train": ...}.
    """

    started: datetime
    """When the run first started. Templates that print the date keep to it after a resume."""

    def __init__(self, config: Config, kind: Kind, fingerprints: Mapping[str, str]) -> None:
        self.path = config.out.absolute()
        self._kind = kind
        self._record = describe_run(config, kind, fingerprints)
        self._checkpoints = Checkpoints(self.path, config.checkpoint.keep)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._locked())
            self.started = self._first_start()
            write_versioned(
                self.path / RECORD, {"started": self.started.isoformat()} | self._record
            )
            keep_lines(self.path / METRICS, up_to_step=math.inf)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def save_tokenizer(self, policy: str, tokenizer: Any) -> None:
        """Keep a policy's vocabulary, so that the viewer can spell tokens without the model."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            logger.warning(
                "The tokenizer of %s has no JSON form: the viewer will show ids.", policy
            )
            return
        with replacing(self.path / "tokenizers" / f"{policy}.json") as draft:
            draft.write_text(backend.to_str(), encoding="utf-8")

    def write_rollouts(
        self, step: int, rollouts: Iterable[Rollout], evaluation: bool = False
    ) -> None:
        from agentsdk.store.parquet import write_file

        write_file(step_file(self._rollouts(evaluation), step), rollouts)

    def stored_steps(self, evaluation: bool = False) -> list[int]:
        return list(step_files(self._rollouts(evaluation)))

    def read_step(self, step: int, evaluation: bool = False) -> list[Rollout]:
        from agentsdk.store.parquet import read_file

        return list(read_file(step_file(self._rollouts(evaluation), step)))

    def write_metrics(self, line: dict[str, Any]) -> None:
        """Append a line, which must have a `step`."""
        append_line(self.path / METRICS, {"step": line["step"], **line})

    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def checkpoint(self, step: int, state: dict[str, Any]) -> AbstractContextManager[Path]:
        """Give a folder to fill. Leaving commits it with `state`, which is JSON, then prunes."""
        return self._checkpoints.save(step, state)

    def latest_checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if the run never saved one."""
        checkpoint = self._checkpoints.latest()
        if checkpoint is None and self._has_results():
            logger.warning("%s stopped before its first checkpoint, so it starts over.", self.path)
        return checkpoint

    def rewind(self, step: int) -> None:
        """Drop the metrics, rollouts and checkpoints of all steps after `step`."""
        self._checkpoints.drop_after(step)
        keep_lines(self.path / METRICS, up_to_step=step)
        for evaluation in (False, True):
            for stored, path in reversed(step_files(self._rollouts(evaluation)).items()):
                if stored > step:
                    path.unlink()

    def _rollouts(self, evaluation: bool) -> Path:
        return rollout_folder(self.path, self._kind, evaluation)

    def _locked(self) -> AbstractContextManager[object]:
        import filelock

        # The system drops this lock when its holder dies, so it is never stale.
        lock = filelock.FileLock(self.path / ".lock", thread_local=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                return lock.acquire(blocking=False)
            except filelock.Timeout:
                raise RunError(
                    f"Another process is using {self.path}. Stop it, or set out= to a new folder."
                ) from None

    def _first_start(self) -> datetime:
        # Read even where there are no results: a config.json that is not ours must not be replaced.
        stored = read_record(self.path) if (self.path / RECORD).exists() else None
        if not self._has_results():
            return datetime.now().astimezone()
        if stored is None:
            raise ConfigError(
                f"{self.path} holds results but no {RECORD}. Set out= to a new folder."
            )
        check_same_run(self.path, stored, self._record)
        return datetime.fromisoformat(stored["started"])

    def _has_results(self) -> bool:
        folders = (rollout_folder(self.path, "train", evaluation) for evaluation in (False, True))
        return (
            any(map(step_files, folders))
            or bool(whole_lines(self.path / METRICS))
            or self._checkpoints.ever_saved()
        )
