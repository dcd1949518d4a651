"""Notices a reward function in TRL's form that cannot work with one completion at a time.

A function that compares completions, such as a relative length penalty, scores two of them
otherwise together than alone. So a few of the first pairs within a prompt are scored again
together. If a common score, such as 1 for a right answer, then splits, that is proof. Other pairs
must move far, and several of them, because a batched reward model also changes its scores a little
with the batch, and may tie by rounding.
"""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agentsdk.common.log import warn_once
from agentsdk.errors import RunError

Arguments = Mapping[str, Any]
ScoreAll = Callable[[Arguments], Awaitable[Any]]
"""Calls the function with these arguments."""

_SCORES_WATCHED = 128
_TIES_TRIED = 8
_COMMON_TEXTS, _COMMON_SHARE = 3, 0.25
_GAPS_TRIED = 4
_GAPS_AS_PROOF = 3
_SCORES_FOR_A_RANGE = 16
_FAR = 0.1  # of the range of the scores
_REPEATS = 8  # so that a judge whose verdicts vary cannot pass for a function that compares


class _Scored(NamedTuple):
    text: str
    score: object
    arguments: Arguments


@dataclass(slots=True)
class _Watched:
    scores: list[object] = field(default_factory=list)
    by_prompt: dict[str, list[_Scored]] = field(default_factory=lambda: defaultdict(list))
    ties_tried: int = 0
    gaps_tried: int = 0
    gaps_moved: int = 0

    async def shows_comparing(self, prompt: str, new: _Scored, score_all: ScoreAll) -> bool:
        others = [other for other in self.by_prompt[prompt] if other.text != new.text]
        self.by_prompt[prompt].append(new)
        ties = [other for other in others if other.score == new.score]
        if ties and self._is_common(new.score):
            if self.ties_tried == _TIES_TRIED:
                return False
            self.ties_tried += 1
            return await _gap_moves(score_all, ties[-1], new, gap=0.0, slack=1e-6)

        numbers = [score for score in self.scores if isinstance(score, float)]
        if not others or len(numbers) < _SCORES_FOR_A_RANGE or self.gaps_tried == _GAPS_TRIED:
            return False
        other = others[-1]
        if not (isinstance(other.score, float) and isinstance(new.score, float)):
            return False
        self.gaps_tried += 1
        slack = _FAR * (max(numbers) - min(numbers))
        if await _gap_moves(score_all, other, new, new.score - other.score, slack):
            self.gaps_moved += 1
        return self.gaps_moved >= _GAPS_AS_PROOF

    def _is_common(self, score: object) -> bool:
        seen = [each for of_prompt in self.by_prompt.values() for each in of_prompt]
        texts = {each.text for each in seen}
        with_score = {each.text for each in seen if each.score == score}
        return len(with_score) >= max(_COMMON_TEXTS, _COMMON_SHARE * len(texts))


class FirstScores:
    def __init__(self) -> None:
        self._watched: dict[str, _Watched] = defaultdict(_Watched)

    async def add(
        self,
        name: str,
        score: object,
        *,
        prompt: str,
        text: str,
        arguments: Arguments,
        score_all: ScoreAll,
    ) -> None:
        """Raises `RunError` if the function turns out to compare completions."""
        watched = self._watched[name]
        if len(watched.scores) == _SCORES_WATCHED:
            watched.by_prompt.clear()
            return
        watched.scores.append(score)
        if watched.scores.count(score) == _SCORES_WATCHED:
            warn_once(
                f"The reward {name} has given {score} to each of its first {_SCORES_WATCHED} "
                "completions. If that is not what they earned, check their form: each is a list "
                "of messages, unless the row's `prompt` is text or `completions` is annotated as "
                "list[str]."
            )

        if await watched.shows_comparing(prompt, _Scored(text, score, arguments), score_all):
            raise RunError(
                f"The reward {name} compares completions with each other: it scores two of them "
                "otherwise together than alone. Here each rollout is graded alone when it "
                "finishes, so take it out of `reward`, and call it from the agent's `score_group`, "
                "which sees the whole group. To grade each alone all the same, call it from a "
                "reward that takes `response` first."
            )


async def _gap_moves(score_all: ScoreAll, a: _Scored, b: _Scored, gap: float, slack: float) -> bool:
    """Whether `b` scores `gap` above `a` each time that they are alone, and never together."""

    def holds(first: Any, last: Any) -> bool:
        if first is None or last is None or math.isnan(first) or math.isnan(last):
            return True
        # Two percent is more than bfloat16's rounding.
        return math.isclose(first + gap, last, rel_tol=0.02, abs_tol=slack)

    try:
        for _ in range(_REPEATS):
            # With one of them twice, a vote or a reward for variety tells them apart too.
            first, _, last = await score_all(_joined([a.arguments, a.arguments, b.arguments]))
            if holds(first, last):
                return False
            [first], [last] = await score_all(a.arguments), await score_all(b.arguments)
            if not holds(first, last):
                return False
    except Exception:  # no rollout needs these calls, and one that fails shows no comparison
        return False
    return True


def _joined(calls: Sequence[Arguments]) -> Arguments:
    """The arguments for all these completions. An option is the same object in every call."""
    first, last = calls[0], calls[-1]
    return {
        name: [item for call in calls for item in call[name]]
        if isinstance(value, list) and value is not last[name]
        else value
        for name, value in first.items()
    }
