"""Grades the final answer of a reply against a reference. Plain numbers never reach sympy."""

import functools
import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from agentsdk import DataError
from agentsdk_agents.rewards import checker

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:E[-+]?\d\d?|e[-+]\d\d)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?(?:\\?[$€£])?(?P<digits>(?<![.\d])(?:{_DIGITS})|\d+)"
    r"(?:/(?P<divisor>0*[1-9]\d*))?(?P<percent> ?\\?%)?"
)
_WORD = re.compile(r"(?<![\\A-Za-z{])(?!sqrt|sin|cos|tan|log)[A-Za-z]{3,}")
_WORDS = re.compile(r"[^\W\d_]{3,}(?: [^\W\d_]+)*")
_LABEL = re.compile(r"\banswer[*_ ]{0,3}:[*_\s]*(.+)", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_LONGEST_NUMBER = 200


class _Number(NamedTuple):
    value: Fraction
    is_percent: bool
    is_ratio: bool


def math_reward(response: str, answer: str | int | float) -> float:
    """1.0 if the reply's final answer equals the reference, and otherwise 0.0.

    Args:
        response: What the model wrote.
        answer: The reference: a number, a formula, or a whole solution that marks its answer.

    Example:
        assert math_reward("She makes $1,800.", "1800") == 1.0
    """
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        raise DataError(f"The reference answer must be text or a number, not {answer!r:.80}.")
    reference = _reference(answer if isinstance(answer, str) else f"{Decimal(str(answer)):f}")
    # Thinking is no answer, nor is thinking that never ended.
    text = response.rpartition("</think>")[2].partition("<think>")[0].replace("−", "-")
    marked = _marked_answer(text)
    if _bare(text if marked is None else marked) == _bare(reference):
        return 1.0
    if _WORDS.fullmatch(_bare(reference)):  # as a product of letters, "Pairs" would be "Paris"
        return float(_says(_bare(reference), text, marked))
    is_formula = marked is not None and (_boxed(text) is not None or not _WORD.search(marked))
    text = text if marked is None else marked
    if (expected := _number(reference)) is not None:
        if (given := _number(text) if is_formula else _last_number(text)) is not None:
            return float(_equal(given, expected))
        if not re.search(r"\d", text):
            return 0.0
    return float(checker.check(_boxed_form(reference), _boxed_form(text) if is_formula else text))


@functools.lru_cache(maxsize=65536)
def _reference(answer: str) -> str:
    answer = answer.replace("−", "-")
    reference = _marked_answer(answer) or answer.strip()
    if _number(reference) is None:
        is_blank = _bare(reference) in ("", "NaN")
        if is_blank or _is_prose(reference) or not _can_read(reference):
            raise DataError(
                f"The reference answer {answer!r:.120} cannot be read as mathematics. "
                "Give the answer alone, after #### or in \\boxed{}."
            )
    return reference


def _can_read(reference: str) -> bool:
    return bool(_WORDS.fullmatch(_bare(reference))) or checker.check(_boxed_form(reference))


def _says(words: str, text: str, marked: str | None) -> bool:
    """Whether the words are the marked answer, or else the reply's last ones."""
    wanted = words.casefold().split()
    given = re.findall(r"(?<![\\\w])\w+", (text if marked is None else marked).casefold())
    return wanted == (given[-len(wanted) :] if marked is None else given)


def _marked_answer(text: str) -> str | None:
    """What is in the last box; else after the last `####`; else after the last `Answer:`."""
    if (boxed := _boxed(text)) is not None:
        return boxed
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    if hashes and (not below or _number(line) is not None):  # not a Markdown heading
        return line
    for label in list(_LABEL.finditer(text))[-1:]:
        opens_a_solution = _is_prose(label[1]) and text[label.end() :].strip()
        if _bare(label[1]) and not opens_a_solution:
            return label[1]
    return None


def _is_prose(text: str) -> bool:
    return len(_WORD.findall(re.sub(r"\{[^{}]*\}", "", text))) > 2


def _boxed(text: str) -> str | None:
    found, start, depth = None, 0, 0
    for token in _BOX_OR_BRACE.finditer(text):
        if len(token[0]) > 2:
            start, depth = token.end(), 1
        elif depth and token[0] in "{}":
            depth += 1 if token[0] == "{" else -1
            found = found if depth else text[start : token.start()]
    return found


def _bare(text: str) -> str:
    """Without emphasis, math delimiters and a full stop."""
    text = re.sub(r"(?<!\\)\\[()[\]]|\\?\$", "", text)
    return text.lstrip("* \t\n").rstrip("*. \t\n")


def _boxed_form(text: str) -> str:
    return f"\\boxed{{{_bare(text)}}}"


def _number(text: str) -> _Number | None:
    """The number that is all of `text`."""
    found = _NUMBER.fullmatch(_bare(text).replace("{,}", ",").replace(",\\!", ","))
    return _value(found) if found else None


def _last_number(text: str) -> _Number | None:
    """None also where that number is part of a formula, as the 2 in `\\sqrt{2}` or `x^2` is."""
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    last = numbers[-1]
    before, after = text[: last.start()][-1:], text[last.end() :][:2]
    in_formula = (before and before in "^{}/") or re.match(r"[\^}]|\\[a-z]", after)
    return None if in_formula else _value(last)


def _value(found: re.Match[str]) -> _Number | None:
    if len(found[0]) > _LONGEST_NUMBER:
        return None
    value = Fraction(found["digits"].replace(",", "")) / int(found["divisor"] or 1)
    return _Number(
        -value if found["minus"] else value, *map(bool, found.group("percent", "divisor"))
    )


def _equal(a: _Number, b: _Number) -> bool:
    """As in math-verify, 50% is both 50 and 0.5, and six decimals stand for a fraction."""
    if a.value == b.value:
        return True
    first, second = (n.value / 100 if n.is_percent else n.value for n in (a, b))
    is_rounded = a.is_ratio != b.is_ratio and round(first, 6) == round(second, 6) != 0
    return first == second or is_rounded
