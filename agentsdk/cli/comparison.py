"""Prints paired differences: those of `agentsdk compare`, and the table that closes a run."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentsdk.analysis.compare import Comparison, FlippedRow, compare_evaluations
from agentsdk.analysis.evaluations import read_evaluation
from agentsdk.analysis.paired import Difference
from agentsdk.cli.display import printable
from agentsdk.config.kept_steps import parse_kept_step
from agentsdk.errors import AgentSDKError
from agentsdk.store.metrics import is_incomplete
from agentsdk.store.record import comparable_lines, read_record

_PAIRED_HEADS = ["change", "95% interval", "wins", "losses"]
_SCORES = tuple(
    f"eval/{start}" for start in ("reward", "role/", "component/", "log/", "source/", "pass@")
)


def show(result: Comparison, rows: int) -> None:
    """`rows` is how many wins, and how many losses, are listed."""
    print(printable(f"A: {', '.join(result.a)}\nB: {', '.join(result.b)}\n"))
    table = [["", "A", "B", *_PAIRED_HEADS, "rows"]]
    for name in _without_repeats(list(result.metrics), keep=result.metric):
        paired = result.metrics[name]
        means = [f"{paired.a:.3f}", f"{paired.b:.3f}"]
        table.append([name, *means, *_paired_cells(paired), str(paired.rows)])
    _print_table(table)
    print(printable(f"\n{_verdict(result)}"))
    for note in result.notes:
        print(printable(f"note: {note}"))

    if rows and result.flipped:
        _list_rows("won", [row for row in reversed(result.flipped) if row.b > row.a], rows)
        _list_rows("lost", [row for row in result.flipped if row.b < row.a], rows)
        kept = parse_kept_step(result.b[0])
        run = shlex.quote(str(kept.run if kept else result.b[0]))
        example = result.flipped[0].rollouts_b[0]
        print(printable(f"\nRead a rollout with: agentsdk show {run} {example}"))


def progress_of_run(run: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    """The first and the last evaluation that were complete, and were scored alike."""
    evaluations = [line for line in lines if "eval/reward" in line and not is_incomplete(line)]
    parts = comparable_lines(read_record(run), evaluations)
    if len(parts) > 1:
        print(
            f"\nEvaluations before step {parts[-1][0]['step']} were scored under other settings, "
            "so they are not compared."
        )
    if not parts or len(parts[-1]) < 2:
        return
    first, last = parts[-1][0], parts[-1][-1]
    try:
        a, b = (read_evaluation(run, line["step"]) for line in (first, last))
        differences = compare_evaluations([a], [b]).metrics
    except AgentSDKError as error:  # the run has succeeded, even if its rollouts were deleted
        print(printable(f"\nThe evaluations cannot be paired: {error}"))
        differences = {}

    before = f"step {first['step']}" if first["step"] else "before"
    table = [["", before, f"after (step {last['step']})", *_PAIRED_HEADS]]
    names = [n for n in first if n in last and (n.startswith(_SCORES) or n in differences)]
    for name in _without_repeats(names):
        paired = _paired_cells(differences[name]) if name in differences else []
        table.append([name, f"{first[name]:.3f}", f"{last[name]:.3f}", *paired])
    print()
    _print_table(table)
    print()


def _without_repeats(names: list[str], keep: str = "") -> list[str]:
    """A reward that is one number is also its only component."""
    components = {name.partition("/component/")[2] for name in names} - {""}
    if components != {"reward"}:
        return names
    return [name for name in names if "/component/" not in name or name == keep]


def _paired_cells(paired: Difference) -> list[str]:
    change = f"{paired.mean:+.3f}" + ("" if paired.stderr is None else f" ± {paired.stderr:.3f}")
    interval = "{:+.3f} to {:+.3f}".format(*paired.interval) if paired.interval else "-"
    return [change, interval, str(paired.wins), str(paired.losses)]


def _verdict(result: Comparison) -> str:
    interval = result.difference.interval
    if interval is None:
        verdict = f"These rows give no interval for {result.metric}."
    elif interval[0] > 0 or interval[1] < 0:
        direction = "higher" if interval[0] > 0 else "lower"
        verdict = f"B's {result.metric} is {direction} than A's, by more than chance explains."
    else:
        verdict = f"Chance can explain the difference in {result.metric}: its interval includes 0."
    alone = [side for side, runs in (("A", result.a), ("B", result.b)) if len(runs) == 1]
    if alone:
        subject = "each side" if len(alone) == 2 else alone[0]
        verdict += f"\nThe interval does not cover other training seeds, as {subject} has one run."
    return verdict


def _list_rows(verb: str, flipped: Sequence[FlippedRow], limit: int) -> None:
    if not flipped:
        return
    part = f" (the largest {limit} of {len(flipped)})" if len(flipped) > limit else ""
    print(f"\nRows that B {verb}{part}:")
    table = [["row", "A", "B", "rollout in A", "rollout in B", "prompt"]]
    for row in flipped[:limit]:
        prompt = " ".join(row.prompt.split())
        prompt = prompt if len(prompt) <= 50 else f"{prompt[:49]}…"
        ids = [row.rollouts_a[0], row.rollouts_b[0]]
        table.append([str(row.row), f"{row.a:.3g}", f"{row.b:.3g}", *ids, prompt])
    _print_table(table)


def _print_table(table: Sequence[Sequence[str]]) -> None:
    """The first line has every column."""
    widths = [
        max(len(line[column]) for line in table if column < len(line))
        for column in range(len(table[0]))
    ]
    for line in table:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=False))
        print(printable("  ".join(cells).rstrip()))
