"""The run folder, as the one process that writes it sees it."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from agentsdk.common.log import logger
from agentsdk.common.secrets import hide
from agentsdk.config import Config
from agentsdk.errors import ConfigError, RunError
from agentsdk.records import Rollout
from agentsdk.store.checkpoints import Checkpoint, Checkpoints
from agentsdk.store.files import replacing, write_versioned, writing
from agentsdk.store.metrics import METRICS, append_line, keep_lines, read_metrics, whole_lines
from agentsdk.store.record import RECORD, Kind, check_same_run, describe_run, read_record
from agentsdk.store.rollouts import rollout_folder, step_file, step_files

# All that a run may replace or delete, beside its metrics.
_RESULTS = (
    *("model/*", "policies/*/config.json", "policies/*/adapter_config.json"),
    *("checkpoints/step-*", "checkpointed.json", "rollouts/step-*", "evaluations/step-*"),
)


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
            self._check_chunks()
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

        write_file(step_file(self._rollouts(evaluation), step), map(_without_secrets, rollouts))

    def stored_steps(self, evaluation: bool = False) -> list[int]:
        return list(step_files(self._rollouts(evaluation)))

    def read_step(self, step: int) -> list[Rollout]:
        from agentsdk.store.parquet import read_file

        return list(read_file(step_file(self._rollouts(False), step)))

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
        if checkpoint is None:
            self._warn_of_lost_steps()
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
        if (result := self._any_result()) is None:
            return datetime.now().astimezone()
        if stored is None:
            raise ConfigError(
                f"{self.path} holds results but no {RECORD}, and a run could replace {result}. "
                "Set out= to a new folder."
            )
        changed = check_same_run(self.path, stored, self._record)
        if changed and not self._checkpoints.ever_saved():
            self._warn_of_lost_steps()
            self.rewind(-1)  # the evaluation before training was made under the old settings
        return datetime.fromisoformat(stored["started"])

    def _check_chunks(self) -> None:
        """`rollout` and `eval` go on after the last chunk, so a gap would lose and double rows."""
        for expected, step in enumerate([] if self._kind == "train" else self.stored_steps(), 1):
            if step > expected:
                raise RunError(
                    f"{step_file(self._rollouts(False), expected)} is missing. Restore it, or "
                    "delete the files after it to run their rows again."
                )

    def _warn_of_lost_steps(self) -> None:
        if any([*self.stored_steps(), *(line["step"] for line in self.metrics())]):
            logger.warning("%s stopped before its first checkpoint, so it starts over.", self.path)

    def _any_result(self) -> Path | None:
        if whole_lines(self.path / METRICS):
            return self.path / METRICS
        return next((path for pattern in _RESULTS for path in self.path.glob(pattern)), None)


def _without_secrets(rollout: Rollout) -> Rollout:
    """The message of a failed request often quotes its URL or headers."""
    return replace(
        rollout,
        error=rollout.error and hide(rollout.error),
        warnings=list(map(hide, rollout.warnings)),
        tool_errors={call: hide(error) for call, error in rollout.tool_errors.items()},
        calls={k: replace(c, error=c.error and hide(c.error)) for k, c in rollout.calls.items()},
    )
