"""Finds the evaluation that `RUN` or `RUN@STEP` names, and reads each row's scores from it."""

import glob
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from agentsdk.config import CheckpointConfig, EvalConfig
from agentsdk.config.kept_steps import parse_kept_step
from agentsdk.content import text_of
from agentsdk.errors import ConfigError
from agentsdk.records import Rollout
from agentsdk.runner.metrics import scores_by_row
from agentsdk.store.best import find_best
from agentsdk.store.metrics import is_incomplete, read_metrics
from agentsdk.store.parquet import read_file
from agentsdk.store.record import evaluation_settings, read_record
from agentsdk.store.rollouts import rollout_folder, step_files, without_texts

Name = str | PathLike[str]


@dataclass(frozen=True, slots=True)
class Row:
    content: str | None
    """A digest of its columns. Format 1 did not store them."""
    prompt: str
    rollout_ids: list[str]


@dataclass(frozen=True, slots=True)
class Evaluation:
    label: str
    run: Path
    is_of_training: bool
    settings: dict[str, Any]
    """The `resolved` values and the `fingerprints` under which it was scored."""
    rows: dict[int, Row]
    scores: dict[str, dict[int, float]]
    """By metric, without `eval/`, and then by row."""
    rewards_called: set[str]
    notes: list[str]
    """Why its scores may not show what the trained weights can do."""

    def with_reward_named(self) -> "Evaluation":
        """Where `reward` was not set and one function graded every row, as if it had been."""
        resolved = self.settings["resolved"]
        if resolved["reward"] or len(self.rewards_called) != 1:
            return self
        [name] = self.rewards_called
        return replace(self, settings=self.settings | {"resolved": resolved | {"reward": name}})

    def numbers_by_content(self) -> dict[tuple[str | None, int], int]:
        """The number of each row. Rows of equal content are told apart by their order."""
        seen = Counter[str | None]()
        numbers = {}
        for number, row in self.rows.items():
            numbers[row.content, seen[row.content]] = number
            seen[row.content] += 1
        return numbers


def read_evaluations(names: Name | Sequence[Name]) -> list[Evaluation]:
    """A name is `RUN` or `RUN@STEP`, where `RUN` may be a glob. Commas separate names."""
    texts = [fspath(names)] if isinstance(names, str | PathLike) else [fspath(n) for n in names]
    evaluations = []
    for text in texts:
        is_one = Path(_split(text)[0]).is_dir()
        for name in [text] if is_one else filter(None, text.split(",")):
            pattern, step = _split(name)
            matches = [] if Path(pattern).is_dir() else glob.glob(pattern)  # noqa: PTH207
            runs = sorted(Path(match) for match in matches if Path(match).is_dir())
            evaluations += [read_evaluation(run, step) for run in runs or [Path(pattern)]]
    return evaluations


def _split(name: str) -> tuple[str, int | str | None]:
    kept = parse_kept_step(name)
    if kept:
        return str(kept.run), kept.step
    run, _, step = name.rpartition("@")
    if run and step.isalpha() and not Path(name).is_dir():
        raise ConfigError(f"{name}: after @ comes a step's number or best.")
    return name, None


def read_evaluation(run: Path, step: int | str | None) -> Evaluation:
    record = read_record(run)
    is_of_training = record["kind"] == "train"
    files = step_files(rollout_folder(run, record["kind"], evaluation=True))
    notes = []
    if is_of_training:
        line = _line_of_step(run, record, step, files)
        label = f"{run}@{line['step']}"
        settings = evaluation_settings(record, line["step"])
        paths = [files[line["step"]]]
        steps = record["resolved"]["steps"]
        if line["step"] == max(files) < steps:
            notes.append(f"{run} has no evaluation after step {line['step']} of its {steps}.")
    else:
        if step is not None:
            raise ConfigError(f"{run} is no training run, so it has no steps. Leave out @{step}.")
        lines = read_metrics(run)
        if not lines:
            raise ConfigError(f"{run} has not finished. The command that started it completes it.")
        line, label, settings, paths = lines[-1], str(run), record, list(files.values())

    rows, rollouts = _read_rollouts(paths)
    if is_incomplete(line) or any(rollout.engine_failed for rollout in rollouts):
        raise ConfigError(
            f"The evaluation of {label} is incomplete, because a service failed. The command that "
            "started it runs the missing rollouts."
        )
    if failed := sum(rollout.status in ("failed", "timeout") for rollout in rollouts):
        notes.append(
            f"{failed} of the {len(rollouts)} rollouts of {label} crashed or timed out, and count "
            "as wrong."
        )
    scores = _scores(rollouts, settings["resolved"], line)
    services = {service.partition("/") for rollout in rollouts for service in rollout.calls}
    called = {name for kind, _, name in services if kind == "reward"}
    return Evaluation(label, run, is_of_training, settings, rows, scores, called, notes)


def _line_of_step(
    run: Path, record: Mapping[str, Any], step: int | str | None, files: Mapping[int, Path]
) -> dict[str, Any]:
    lines = read_metrics(run)
    evaluated = {line["step"]: line for line in lines if line["step"] in files}
    if step == "best":
        keys = {
            name: record["resolved"].get(f"checkpoint.{name}") for name in ("best", "best_mode")
        }
        choice = CheckpointConfig(**keys) if keys["best"] else CheckpointConfig(best="eval/reward")
        step = find_best(record, lines, choice, evaluated).step
    elif step is None:
        step = max(evaluated, default=None)
        if step == 0:
            raise ConfigError(
                f"{run} has only been evaluated before training, which is {run}@0. Let it finish, "
                f"or evaluate its checkpoint with `agentsdk eval {run}`, and compare the folder "
                "that it names."
            )
    if isinstance(step, int) and step in evaluated:
        return evaluated[step]
    if not evaluated:
        raise ConfigError(
            f"{run} has no evaluation with rollouts. Make one with `agentsdk eval {run} "
            "data.eval=FILE`, and compare the folder that it names."
        )
    raise ConfigError(
        f"{run} was evaluated at the steps {', '.join(map(str, evaluated))}, and not at {step}. "
        f"Evaluate a kept step with `agentsdk eval {run} --step N`, and compare the folder that "
        "it names."
    )


def _scores(
    rollouts: Sequence[Rollout], resolved: Mapping[str, Any], line: Mapping[str, Any]
) -> dict[str, dict[int, float]]:
    passing = None
    if any(name.endswith("/pass@1") for name in line):
        passing = EvalConfig(
            success=resolved.get("eval.success"),
            success_threshold=resolved.get("eval.success_threshold", 1.0),
        )
    return scores_by_row(rollouts, resolved["algorithm.reward_weights"], passing)


def _read_rollouts(paths: Sequence[Path]) -> tuple[dict[int, Row], list[Rollout]]:
    rows: dict[int, Row] = {}
    rollouts = []
    for path in paths:
        for rollout in read_file(path):
            if rollout.row not in rows:
                rows[rollout.row] = Row(_digest(rollout.fields), prompt_text(rollout), [])
            rows[rollout.row].rollout_ids.append(rollout.rollout_id)
            rollouts.append(without_texts(rollout))
    return dict(sorted(rows.items())), rollouts


def _digest(fields: Mapping[str, Any] | None) -> str | None:
    if fields is None:
        return None
    text = json.dumps(fields, sort_keys=True, default=repr)  # that of an image has its hash
    return hashlib.sha256(text.encode()).hexdigest()


def prompt_text(rollout: Rollout) -> str:
    """The text of the last message in the row's prompt. It is empty for a row without one."""
    messages = (rollout.fields or {}).get("raw_prompt") or [{}]
    return text_of(messages[-1].get("content") or "")
