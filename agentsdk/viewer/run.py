"""Answers the page's questions from a run folder, which may be growing."""

import functools
import time
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from agentsdk.errors import RunError
from agentsdk.records import Rollout, Sample, total_reward
from agentsdk.store.files import Damaged
from agentsdk.store.metrics import METRICS, read_metrics
from agentsdk.store.record import RECORD, read_record
from agentsdk.store.rollouts import rollout_folder, step_files
from agentsdk.viewer.index import Entry, StepIndex
from agentsdk.viewer.queries import GroupQuery, SampleQuery, Search
from agentsdk.viewer.tokens import spell

Json = dict[str, Any]

PAGE_GROUPS = 25
SEARCH_SECONDS = 0.5
"""A search of many steps answers after this long with what it has, and where to go on."""

_LONG_FIELDS = ("token_ids", "loss_mask", "logprobs", "versions", "turns", "messages", "columns")


class RunView:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._record()

    def overview(self) -> Json:
        record, metrics = self._record(), self._folder / METRICS
        training = record["kind"] == "train"
        return {
            "name": self._folder.name,
            **{key: record[key] for key in ("kind", "started", "config", "resolved")},
            "steps": list(self._files(evaluation=False)),
            "evaluations": list(self._files(evaluation=True)) if training else [],
            "metrics_changed": metrics.stat().st_mtime if metrics.exists() else None,
        }

    def metrics(self) -> list[Json]:
        self._inside(self._folder / METRICS)
        return read_metrics(self._folder)

    def groups(self, search: Search) -> Json:
        """A page of the groups that match. `next` is what to add to the search for the next one."""
        groups: list[Json] = []
        roles: set[str] = set()
        deadline = time.monotonic() + SEARCH_SECONDS
        for visited, (step, path) in enumerate(self._searched(search)):
            if visited and (len(groups) == PAGE_GROUPS or time.monotonic() > deadline):
                return _page(groups, roles, {"from_step": step, "from_group": 0})
            index = self._index(path)
            roles.update(index.roles)
            room = PAGE_GROUPS - len(groups)
            found = list(islice(index.matches(search), room + 1))
            groups += _summaries(index, step, found[:room], search.role)
            if len(found) > room:
                return _page(groups, roles, {"from_step": step, "from_group": found[room][0]})
            search = search.model_copy(update={"from_group": 0})
        return _page(groups, roles, None)

    def group(self, query: GroupQuery) -> list[Json]:
        """Its rollouts, without their tokens and messages."""
        index, entries = self._find(query)
        weights = self._weights()
        return [_outline(rollout, weights) for rollout in index.rollouts(entries)]

    def sample(self, query: SampleQuery) -> Json:
        index, entries = self._find(query)
        found = index.rollouts([entry for entry in entries if entry.rollout_id == query.rollout])
        if not found or query.sample >= len(found[0].samples):
            raise RunError(f"There is no sample {query.sample} of rollout {query.rollout!r}.")
        sample = found[0].samples[query.sample]
        content = {name: getattr(sample, name) for name in _LONG_FIELDS}
        return content | {"turns": list(map(asdict, sample.turns)), "pieces": self._spell(sample)}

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
        if path is None or query.group not in (index := self._index(path)).groups:
            raise RunError(f"There is no group {query.group!r} in step {query.step}.")
        return index, index.groups[query.group]

    def _spell(self, sample: Sample) -> list[str] | None:
        files = {path.stem: path for path in self._folder.glob("tokenizers/*.json")}
        if (path := files.get(sample.policy)) is None:
            return None
        return spell(sample.token_ids, _tokenizer(self._inside(path), path.stat().st_mtime_ns))

    def _index(self, path: Path) -> StepIndex:
        return _index(self._inside(path), path.stat().st_mtime_ns, tuple(self._weights().items()))

    def _files(self, evaluation: bool) -> dict[int, Path]:
        return step_files(rollout_folder(self._folder, self._record()["kind"], evaluation))

    def _weights(self) -> dict[str, float]:
        return dict(self._record()["resolved"]["algorithm.reward_weights"])

    def _record(self) -> Json:
        self._inside(self._folder / RECORD)
        return read_record(self._folder)

    def _inside(self, path: Path) -> Path:
        if not path.resolve().is_relative_to(self._folder):
            raise RunError(f"{path} links to a place outside the run folder, so it is not shown.")
        return path


@functools.lru_cache(maxsize=32)
def _index(path: Path, changed: int, weights: tuple[tuple[str, float], ...]) -> StepIndex:
    return StepIndex(path, dict(weights))


@functools.lru_cache(maxsize=4)
def _tokenizer(path: Path, changed: int) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no error class of its own
        raise Damaged(f"{path} cannot be read: {error}") from error


def _page(groups: list[Json], roles: set[str], rest: Json | None) -> Json:
    return {"groups": groups, "roles": sorted(roles), "next": rest}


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
        origin = {"step": step, "row": entries[0].row, "data_source": entries[0].data_source}
        yield {**origin, "group_id": group_id, "prompt": prompt, "rollouts": rollouts}


def _outline(rollout: Rollout, weights: dict[str, float]) -> Json:
    samples = [
        {
            **_short_fields(sample, weights),
            "baselines": {name: asdict(baseline) for name, baseline in sample.baselines.items()},
            "tokens": len(sample.token_ids),
            "trained_tokens": sum(sample.loss_mask),
        }
        for sample in rollout.samples
    ]
    return {**_short_fields(rollout, weights), "samples": samples}


def _short_fields(record: Rollout | Sample, weights: dict[str, float]) -> Json:
    unshown = (*_LONG_FIELDS, "fields", "tools")
    names = [field.name for field in fields(record) if field.name not in unshown]
    values = {name: getattr(record, name) for name in names}
    return {**values, "reward": total_reward(record.rewards, weights)}
