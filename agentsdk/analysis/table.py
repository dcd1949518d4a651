"""A run's rollouts as flat rows, for pandas and its kind."""

import functools
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from agentsdk.analysis.evaluations import prompt_text
from agentsdk.records import Rollout, stored_replies
from agentsdk.runner.metrics import is_truncated, known_scores
from agentsdk.store import read_rollouts
from agentsdk.store.record import evaluation_settings, read_record, settings_at


def read_table(
    run_folder: str | PathLike[str], *, evaluation: bool = False
) -> list[dict[str, Any]]:
    """A flat dict for each rollout of a run. All have the same keys, with None for what one lacks.

    The keys are `step`, `row`, `rollout_id`, `group_id`, `agent`, `data_source`, `eval_set`,
    `status`, `reward`, `replies`, `reply_tokens`, `truncated`, `seconds`, `prompt`, `output` and
    `error`. After them come `role/NAME`, `component/NAME`, `log/NAME` and `note/NAME`, and
    `field/NAME` for each column of the data that holds text or a number.

    `reward` is None for a rollout that got none, as after a crash. The run's metrics count that as
    wrong unless a service failed, while a mean in pandas would skip it.

    Args:
        run_folder: The run's `out`.
        evaluation: Read the rollouts of its evaluations during training instead.

    Example:
        table = pandas.DataFrame(read_table("runs/default"))
        print(table.fillna({"reward": 0}).groupby("step")["reward"].mean())
    """
    record = read_record(Path(run_folder))

    @functools.cache
    def weights_at(step: int) -> Mapping[str, float]:
        if evaluation:
            settings = evaluation_settings(record, step)["resolved"]
        else:
            settings = settings_at(record, step)
        return dict(settings["algorithm.reward_weights"])

    rollouts = read_rollouts(Path(run_folder), evaluation=evaluation)
    rows = [_flat(rollout, weights_at(rollout.step)) for rollout in rollouts]
    empty = dict.fromkeys(name for row in rows for name in row)
    return [empty | row for row in rows]


def _flat(rollout: Rollout, weights: Mapping[str, float]) -> dict[str, Any]:
    scores = known_scores(rollout, weights)
    turns = [turn for sample in rollout.samples for turn in sample.turns]
    # A policy behind an API has replies, but no turns that could count their tokens.
    replies = sum(len(sample.turns or stored_replies(sample)) for sample in rollout.samples)
    row = {
        "step": rollout.step,
        "row": rollout.row,
        "rollout_id": rollout.rollout_id,
        "group_id": rollout.group_id,
        "agent": rollout.agent,
        "data_source": rollout.data_source,
        "eval_set": rollout.eval_set,
        "status": rollout.status,
        "reward": scores.pop("reward", None),
        "replies": replies,
        "reply_tokens": sum(turn.end - turn.start for turn in turns) if turns else None,
        "truncated": is_truncated(rollout),
        "seconds": rollout.seconds,
        "prompt": prompt_text(rollout) or None,
        "output": rollout.output,
        "error": rollout.error,
    }
    row |= scores
    row |= {f"log/{name}": value for name, value in rollout.logged.items()}
    row |= {f"note/{name}": "\n".join(texts) for name, texts in rollout.notes.items()}
    for name, value in (rollout.fields or {}).items():
        if isinstance(value, str | int | float):
            row[f"field/{name}"] = value
    return row
