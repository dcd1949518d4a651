"""Answers the page's questions from a run folder, which may be growing."""

import functools
import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from agentsdk.analysis.compare import compare_evaluations
from agentsdk.analysis.evaluations import read_evaluation
from agentsdk.config import CheckpointConfig
from agentsdk.errors import RunError
from agentsdk.images import Image
from agentsdk.records import Rollout, Sample, total_reward
from agentsdk.store.best import find_best
from agentsdk.store.files import Damaged
from agentsdk.store.images import IMAGES, reference
from agentsdk.store.metrics import METRICS, read_metrics
from agentsdk.store.record import RECORD, is_supervised, read_record, settings_at
from agentsdk.store.rollouts import rollout_folder, step_files
from agentsdk.viewer.index import PROMPT_CHARACTERS, Entry, StepIndex
from agentsdk.viewer.queries import (
    ComparisonQuery,
    GroupQuery,
    ImageQuery,
    RolloutQuery,
    SampleQuery,
    Search,
)
from agentsdk.viewer.timeline import timeline
from agentsdk.viewer.tokens import spell

Json = dict[str, Any]

SEARCH_SECONDS = 0.5
"""A search of many steps answers after this long with what it has, and where to go on."""

_FLIPPED_ROWS = 25
"""Of the largest losses, and as many of the largest wins."""
_LONG_FIELDS = ("token_ids", "loss_mask", "logprobs", "versions", "messages", "columns", "images")


class RunView:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder.resolve(), name
        self._record()

    def overview(self) -> Json:
        record = self._record()
        metrics = self._folder / METRICS
        training = record["kind"] == "train"
        fingerprints = record["fingerprints"]
        steps = self._written(evaluation=False)
        evaluations = self._written(evaluation=True) if training else {}
        changed = self._inside(metrics).stat().st_mtime if metrics.exists() else None
        data = record["resolved"]["data.eval"]
        return {
            "name": self._name,
            "id": _run_id(record),
            "command": "sft" if is_supervised(record) else record["kind"],
            **{key: record[key] for key in ("kind", "started", "config", "resolved", "history")},
            "steps": list(steps),
            "evaluations": list(evaluations),
            # A resumed run writes some steps anew, and the page must then let go of the old ones.
            "written": {"steps": steps, "evaluations": evaluations},
            "evaluated_data": fingerprints.get("data.eval", fingerprints.get("data.train")),
            "metrics_changed": changed,
            "sets": sorted(data) if isinstance(data, dict) and record["kind"] != "rollout" else [],
            "stopped_early": training and self._stopped_early(record, max(steps, default=0)),
        }

    def metrics(self) -> list[Json]:
        self._inside(self._folder / METRICS)
        return read_metrics(self._folder)

    def groups(self, search: Search) -> Json:
        """A page of the groups that match. `next` is what to add to the search for the next one."""
        page: Json = {"groups": [], "roles": [], "problems": [], "next": None}
        deadline = time.monotonic() + SEARCH_SECONDS
        for visited, (step, path) in enumerate(self._searched(search)):
            if visited and (len(page["groups"]) == search.limit or time.monotonic() > deadline):
                return page | {"next": {"from_step": step, "from_group": 0}}
            try:
                self._fill(page, self._index(step, path), step, search)
            except Damaged as problem:
                page["problems"].append(str(problem))
            if page["next"]:
                break
            search = search.model_copy(update={"from_group": 0})
        return page

    def group(self, query: GroupQuery) -> list[Json]:
        """The outlines of a group's rollouts: all but their tokens and messages."""
        index, entries = self._find(query)
        weights = self._weights(query.step)
        return [_outline(rollout, weights) for rollout in index.rollouts(entries)]

    def rollout(self, query: RolloutQuery) -> Json:
        """The messages, timeline and row of one rollout. `sample` gives the tokens."""
        index, rollout = self._find_rollout(query)
        by_component = any(sample.baselines.keys() - {"total"} for sample in rollout.samples)
        return {
            "timeline": timeline(rollout),
            "messages": [_as_shown(sample.messages) for sample in rollout.samples],
            "fields": _as_shown(rollout.fields),
            "whitening": index.whitening if by_component else {},
        }

    def sample(self, query: SampleQuery) -> Json:
        _, rollout = self._find_rollout(query)
        if query.sample >= len(rollout.samples):
            raise RunError(f"There is no sample {query.sample} of rollout {query.rollout!r}.")
        sample = rollout.samples[query.sample]
        content = {name: getattr(sample, name) for name in _LONG_FIELDS}
        content["messages"] = _as_shown(sample.messages)
        content["images"] = _as_shown(list(map(asdict, sample.images)))
        return content | {"turns": list(map(asdict, sample.turns)), "pieces": self._spell(sample)}

    def image(self, query: ImageQuery) -> bytes | None:
        file = self._folder / IMAGES / query.file
        return self._inside(file).read_bytes() if file.is_file() else None

    def comparison(self, other: "RunView", query: ComparisonQuery) -> Json:
        """The other run's evaluation against this one's, row by row."""
        files = self._evaluation_files(query.step)
        other._evaluation_files(query.other_step)
        a = read_evaluation(self._folder, query.step)
        b = read_evaluation(other._folder, query.other_step)
        result = compare_evaluations([a], [b])
        flipped = result.flipped
        if len(flipped) > 2 * _FLIPPED_ROWS:
            flipped = flipped[:_FLIPPED_ROWS] + flipped[-_FLIPPED_ROWS:]
        step_of_row = {
            entries[0].row: step
            for step, path in files.items()
            for entries in self._index(step, path).groups.values()
        }
        rows = [
            {
                "row": row.row,
                "step": step_of_row[row.row],
                "prompt": row.prompt[:PROMPT_CHARACTERS],
                "a": row.a,
                "b": row.b,
            }
            for row in flipped
        ]
        return {"difference": asdict(result.difference), "flipped": rows, "notes": result.notes}

    def _evaluation_files(self, step: int | None) -> dict[int, Path]:
        """Raises unless all that a comparison reads is inside the run folder."""
        self._inside(self._folder / METRICS)
        files = self._files(evaluation=True)
        return {its: self._inside(path) for its, path in files.items() if step in (None, its)}

    def _stopped_early(self, record: Json, last_step: int) -> bool:
        """Whether `checkpoint.patience` has ended the run."""
        resolved = record["resolved"]
        if resolved.get("checkpoint.patience") is None or last_step >= resolved["steps"]:
            return False
        keys = {name: resolved[f"checkpoint.{name}"] for name in ("best", "best_mode", "patience")}
        return find_best(record, self.metrics(), CheckpointConfig(**keys), kept=()).out_of_patience

    def _fill(self, page: Json, index: StepIndex, step: int, search: Search) -> None:
        room = search.limit - len(page["groups"])
        found = list(islice(index.matches(search), room + 1))
        page["groups"] += list(_summaries(index, step, found[:room], search.role))
        page["roles"] = sorted({*page["roles"], *index.roles})
        if len(found) > room:
            page["next"] = {"from_step": step, "from_group": found[room][0]}

    def _searched(self, search: Search) -> Iterator[tuple[int, Path]]:
        """Training is shown newest first, and the chunks of other runs in the order of the data."""
        files = list(self._files(search.evaluation).items())
        sign = -1 if self._record()["kind"] == "train" else 1
        for step, path in files[::sign]:
            reached = search.from_step is None or sign * step >= sign * search.from_step
            if reached and search.step in (None, step):
                yield step, path

    def _find(self, query: GroupQuery) -> tuple[StepIndex, list[Entry]]:
        path = self._files(query.evaluation).get(query.step)
        if path is None:
            raise RunError(
                f"Step {query.step} is not stored. A run that resumes drops the steps after its "
                "checkpoint, and runs them again."
            )
        index = self._index(query.step, path)
        if query.group not in index.groups:
            raise RunError(f"There is no group {query.group!r} in step {query.step}.")
        return index, index.groups[query.group]

    def _find_rollout(self, query: RolloutQuery) -> tuple[StepIndex, Rollout]:
        index, entries = self._find(query)
        found = index.rollouts([entry for entry in entries if entry.rollout_id == query.rollout])
        if not found:
            raise RunError(f"There is no rollout {query.rollout!r} in group {query.group!r}.")
        return index, found[0]

    def _spell(self, sample: Sample) -> list[str] | None:
        files = {path.stem: path for path in self._folder.glob("tokenizers/*.json")}
        path = files.get(sample.policy)
        if path is None:
            return None
        return spell(sample.token_ids, _tokenizer(self._inside(path), path.stat().st_mtime_ns))

    def _index(self, step: int, path: Path) -> StepIndex:
        weights = tuple(self._weights(step).items())
        return _index(self._inside(path), path.stat().st_mtime_ns, weights)

    def _written(self, evaluation: bool) -> dict[int, float]:
        """When each step was stored."""
        times = {}
        for step, path in self._files(evaluation).items():
            with suppress(FileNotFoundError):  # a run that resumes has just dropped it
                times[step] = path.stat().st_mtime
        return times

    def _files(self, evaluation: bool) -> dict[int, Path]:
        return step_files(rollout_folder(self._folder, self._record()["kind"], evaluation))

    def _weights(self, step: int) -> dict[str, float]:
        return dict(settings_at(self._record(), step)["algorithm.reward_weights"])

    def _record(self) -> Json:
        self._inside(self._folder / RECORD)
        return read_record(self._folder)

    def _inside(self, path: Path) -> Path:
        if not path.resolve().is_relative_to(self._folder):
            raise RunError(f"{path} links to a place outside the run folder, so it is not shown.")
        return path


# `changed` is only part of the caches' keys, so that a file that is written anew is read anew.
@functools.lru_cache(maxsize=32)
def _index(path: Path, changed: int, weights: tuple[tuple[str, float], ...]) -> StepIndex:
    return StepIndex(path, dict(weights))


@functools.lru_cache(maxsize=4)
def _tokenizer(path: Path, changed: int) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no error class of its own
        raise Damaged(f"{path} cannot be read: {error}") from error


def _run_id(record: Json) -> str:
    """The same in every viewer, also after the folder has been moved or the run resumed."""
    first_start = [record["kind"], record["started"], record["history"][0]]
    return hashlib.sha256(json.dumps(first_start, sort_keys=True).encode()).hexdigest()[:6]


def _summaries(
    index: StepIndex, step: int, found: list[tuple[int, str, set[str]]], role: str | None
) -> Iterator[Json]:
    prompts = index.prompts([group_id for _, group_id, _ in found])
    for (_, group_id, matching), prompt in zip(found, prompts, strict=True):
        entries = index.groups[group_id]
        rollouts = [
            {
                "rollout_id": entry.rollout_id,
                "status": entry.status,
                "reward": entry.reward_of(role),
                "matches": entry.rollout_id in matching,
            }
            for entry in entries
        ]
        origin = {name: getattr(entries[0], name) for name in ("row", "data_source", "eval_set")}
        yield {**origin, "step": step, "group_id": group_id, "prompt": prompt, "rollouts": rollouts}


def _as_shown(value: Any, key: str = "") -> Any:
    """Images become references, and a call's arguments text: a browser rounds long integers."""
    if isinstance(value, Image):
        return reference(value)
    if key == "arguments" and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, dict):
        return {name: _as_shown(item, name) for name, item in value.items()}
    return list(map(_as_shown, value)) if isinstance(value, list) else value


def _outline(rollout: Rollout, weights: dict[str, float]) -> Json:
    samples = [
        {
            **_short_fields(sample, (*_LONG_FIELDS, "tools", "routing"), weights),
            "tokens": len(sample.token_ids),
            "trained_tokens": sum(sample.loss_mask),
        }
        for sample in rollout.samples
    ]
    return {**_short_fields(rollout, ("samples", "fields"), weights), "samples": samples}


def _short_fields(
    record: Rollout | Sample, unshown: tuple[str, ...], weights: dict[str, float]
) -> Json:
    blanks: Json = dict.fromkeys(unshown)
    values = asdict(replace(record, **blanks))
    shown = {name: value for name, value in values.items() if name not in blanks}
    return shown | {"reward": total_reward(record.rewards, weights)}
