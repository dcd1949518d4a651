"""`agentsdk compare` as a Python call.

`compare` reads the evaluations, refuses those that cannot be compared, lines their rows up, and
leaves the arithmetic to `paired.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from agentsdk.analysis.evaluations import Evaluation, Name, read_evaluations
from agentsdk.analysis.paired import Difference, Scores, paired_difference, row_changes
from agentsdk.errors import ConfigError, did_you_mean
from agentsdk.store.record import changed_settings, is_reward_key, scoring_changes

_PREFIX = "eval/"


@dataclass(frozen=True, slots=True)
class FlippedRow:
    """A row whose score differs between the two sides.

    Attributes:
        row: Its index in the data of A's first run.
        prompt: The text of the last message in its prompt.
        a: Its mean score in A.
        b: Its mean score in B.
        rollouts_a: The ids of its rollouts in A's first run, as `agentsdk show` takes them.
        rollouts_b: The same for B.

    Example:
        lost = [row.prompt for row in compare("runs/a", "runs/b").flipped if row.b < row.a]
    """

    row: int
    prompt: str
    a: float
    b: float
    rollouts_a: list[str]
    rollouts_b: list[str]


@dataclass(frozen=True, slots=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        a: The evaluations of side A, each as `RUN@STEP` or as a folder.
        b: Those of side B.
        metric: The name of the metric that was asked for.
        difference: How that metric differs.
        flipped: The rows on which it differs, from the largest loss to the largest win.
        metrics: The difference in every score that both sides have, by the metric's name.
        notes: What else differs between the evaluations, and so may explain the difference.

    Example:
        print(compare("runs/a", "runs/b").metrics["eval/component/format"].mean)
    """

    a: list[str]
    b: list[str]
    metric: str
    difference: Difference
    flipped: list[FlippedRow]
    metrics: dict[str, Difference]
    notes: list[str]


def compare(
    a: Name | Sequence[Name], b: Name | Sequence[Name], *, metric: str = "eval/reward"
) -> Comparison:
    """Compare two sets of evaluations row by row. No model is loaded.

    Rows are matched by their content. Evaluations of other rows, with another reward, or with
    missing rollouts are refused. With several runs on a side, the interval also covers the variance
    between their seeds.

    Args:
        a: A training run, whose last evaluation is taken; `RUN@STEP` or `RUN@best`; or the folder
            of an `eval` or a `rollout`. For several seeds, a list of these or a glob.
        b: The other side, in the same forms. Differences are B minus A.
        metric: The score that `difference` and `flipped` are about.

    Example:
        result = compare("runs/grpo-*", "runs/gdpo-*")
        print(result.difference.mean, result.difference.interval)
    """
    return compare_evaluations(_read_side(a, "A"), _read_side(b, "B"), metric)


def compare_evaluations(
    side_a: Sequence[Evaluation], side_b: Sequence[Evaluation], metric: str = "eval/reward"
) -> Comparison:
    if any(each.settings["resolved"]["reward"] for each in (*side_a, *side_b)):
        side_a = [each.with_reward_named() for each in side_a]
        side_b = [each.with_reward_named() for each in side_b]
    evaluations = [*side_a, *side_b]
    numbers = _line_up_rows(evaluations)
    name = metric.removeprefix(_PREFIX)
    first, *others = evaluations
    for other in others:
        _refuse_unlike(first, other, name)

    metrics = {}
    flipped: list[FlippedRow] = []
    for each in first.scores:
        if any(_unlike(first, other, each) for other in others):
            continue
        scores = _score_matrix(evaluations, numbers, each)
        known = ~np.isnan(scores).any(axis=0)
        if not known.any():
            continue
        of_a, of_b = np.split(scores[:, known], [len(side_a)])
        metrics[_PREFIX + each] = paired_difference(of_a, of_b)
        if each == name:
            rows = np.array(numbers)[[0, len(side_a)]][:, known]
            flipped = _flipped(first, side_b[0], rows.T.tolist(), of_a, of_b)
    if _PREFIX + name not in metrics:
        raise ConfigError(
            f"The evaluations have no score {metric!r} in common."
            f"{did_you_mean(_PREFIX + name, metrics)} They share: {', '.join(metrics) or 'none'}."
        )
    return Comparison(
        a=[evaluation.label for evaluation in side_a],
        b=[evaluation.label for evaluation in side_b],
        metric=_PREFIX + name,
        difference=metrics[_PREFIX + name],
        flipped=flipped,
        metrics=metrics,
        notes=list(dict.fromkeys(_notes(side_a, side_b))),
    )


def _read_side(names: Name | Sequence[Name], side: str) -> list[Evaluation]:
    evaluations = read_evaluations(names)
    if not evaluations:
        raise ConfigError(f"Side {side} names no run.")
    runs = [evaluation.run.resolve() for evaluation in evaluations]
    for evaluation, run in zip(evaluations, runs, strict=True):
        if runs.count(run) > 1:
            raise ConfigError(
                f"Side {side} has {evaluation.run} more than once. The runs of a side count as "
                "independent seeds, so name one step of each."
            )
    others = [evaluation.label for evaluation in evaluations if not evaluation.is_of_training]
    if 0 < len(others) < len(evaluations):  # `runs/x-*` also matches `runs/x-1-eval`
        raise ConfigError(
            f"Side {side} mixes training runs with the results of `eval` or `rollout`, which would "
            f"count as seeds. Leave out {', '.join(others)}."
        )
    return evaluations


def _line_up_rows(evaluations: Sequence[Evaluation]) -> list[list[int]]:
    """For each evaluation, the numbers that it gives to the rows of the first one."""
    first = evaluations[0]
    wanted = first.numbers_by_content()
    lined_up = []
    for evaluation in evaluations:
        own = evaluation.numbers_by_content()
        if (None, 0) in wanted or (None, 0) in own:  # format 1 knows only the data as a whole
            same_data = _data_fingerprint(first) == _data_fingerprint(evaluation)
            if same_data and first.rows.keys() == evaluation.rows.keys():
                lined_up.append(list(first.rows))
                continue
            detail = "their data differs"
        elif own.keys() == wanted.keys():
            lined_up.append([own[content] for content in wanted])
            continue
        else:
            shared = len(own.keys() & wanted.keys())
            detail = (
                f"of their {len(wanted)} and {len(own)} rows, {shared} are equal in every column"
            )
        raise ConfigError(
            f"{first.label} and {evaluation.label} were evaluated on different rows: {detail}. "
            "Evaluate both with `agentsdk eval RUN data.eval=FILE`, and compare the folders that "
            "it names."
        )
    return lined_up


def _data_fingerprint(evaluation: Evaluation) -> str:
    fingerprints = evaluation.settings["fingerprints"]
    return str(fingerprints.get("data.eval") or fingerprints["data.train"])


def _refuse_unlike(first: Evaluation, other: Evaluation, metric: str) -> None:
    reasons = _unlike(first, other, metric)
    if reasons:
        lines = "".join(f"\n  {reason}" for reason in reasons)
        raise ConfigError(
            f"{first.label} and {other.label} were scored differently:{lines}\nEvaluate both "
            "alike with `agentsdk eval RUN key=value`, and compare the folders that it names. Or "
            "choose a part that means the same in both, as in --metric component/NAME."
        )


def _unlike(first: Evaluation, other: Evaluation, metric: str) -> list[str]:
    """Why this score would not mean the same in the two evaluations."""
    if metric.startswith("set/"):
        metric = metric.split("/", 2)[-1]
    if metric.startswith(("component/", "log/")) and metric != "component/reward":
        return []  # its name says what it measures, and `_notes` tells of any change
    changes = changed_settings(first.settings, other.settings)
    if _shares_the_agents_file(first) and _shares_the_agents_file(other):
        changes.pop("reward's file", None)  # it changes with any prompt, and `_notes` tells of it
    reasons = [line for key, line in changes.items() if is_reward_key(key)]
    if metric.startswith("pass@"):
        reasons += [line for key, line in changes.items() if key.startswith("eval.success")]
    # An agent may compute its own reward, which no key of the config then describes.
    parts = [_components(evaluation) for evaluation in (first, other)]
    if any(key.startswith("agent") for key in changes) and all(parts) and parts[0] != parts[1]:
        reasons.append(f"the reward's components: were {parts[0]}, now {parts[1]}")
    return reasons


def _shares_the_agents_file(evaluation: Evaluation) -> bool:
    fingerprints = evaluation.settings["fingerprints"]
    return bool(fingerprints.get("reward's file") == fingerprints.get("agent's file"))


def _components(evaluation: Evaluation) -> list[str]:
    names = (name for name in evaluation.scores if name.startswith("component/"))
    weights = evaluation.settings["resolved"]["algorithm.reward_weights"]
    components = (name.removeprefix("component/") for name in names)
    return sorted(name for name in components if not weights or weights.get(name))


def _score_matrix(
    evaluations: Sequence[Evaluation], numbers: Sequence[Sequence[int]], metric: str
) -> Scores:
    """A line for each evaluation and a column for each row, with NaN where it has no such score."""
    lines = []
    for evaluation, rows in zip(evaluations, numbers, strict=True):
        by_row = evaluation.scores.get(metric, {})
        lines.append([by_row.get(row, np.nan) for row in rows])
    return np.array(lines)


def _flipped(
    first_a: Evaluation, first_b: Evaluation, rows: Sequence[Sequence[int]], a: Scores, b: Scores
) -> list[FlippedRow]:
    changes = row_changes(a, b)
    flipped = []
    for place in np.argsort(changes, kind="stable"):
        if changes[place]:
            in_a, in_b = rows[place]
            flipped.append(
                FlippedRow(
                    row=in_a,
                    prompt=first_a.rows[in_a].prompt,
                    a=float(a[:, place].mean()),
                    b=float(b[:, place].mean()),
                    rollouts_a=first_a.rows[in_a].rollout_ids,
                    rollouts_b=first_b.rows[in_b].rollout_ids,
                )
            )
    return flipped


def _notes(side_a: Sequence[Evaluation], side_b: Sequence[Evaluation]) -> Iterator[str]:
    yield from (note for each in (*side_a, *side_b) for note in each.notes)
    for change in scoring_changes(side_a[0].settings, side_b[0].settings):
        yield f"From A to B, the evaluation's settings changed. {change}"
    for name, (first, *others) in (("A", side_a), ("B", side_b)):
        for other in others:
            yield from _notes_within(name, first, other)
        steps = {each.label.rpartition("@")[2] for each in (first, *others) if each.is_of_training}
        if len(steps) > 1:
            yield f"The runs of {name} are at different steps."


def _notes_within(side: str, first: Evaluation, other: Evaluation) -> Iterator[str]:
    if not first.is_of_training:  # the weights or `eval.seed` are what is meant to differ
        for change in scoring_changes(first.settings, other.settings):
            if not change.startswith("eval.seed"):
                yield f"Within {side}, the evaluation's settings changed. {change}"
        return
    changes = changed_settings(first.settings, other.settings)
    if not changes:
        yield f"{first.label} and {other.label} have the same seed, but count as two."
    if keys := [key for key in changes if not key.endswith("seed")]:
        yield f"The runs of {side} differ in more than their seed: {', '.join(keys)}."
