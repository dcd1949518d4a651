"""Warns of LaTeX that was typed into JSON or TOML with single backslashes."""

import re

from agentsdk.common.log import warn_once

_LATEX_AS_ESCAPE = re.compile(
    r"\\(?<!\\\\)(?:[bf][a-z]{2,}|t(?:imes|heta|frac|riangle|ext(?:bf|it)?\{|ilde|au\b)"
    r"|r(?:ight|angle|ho\b)|n(?:abla|otin|eq(?! *=))(?![a-z]))"
)


def warn_of_lost_latex(json_text: str, place: str) -> bool:
    """JSON and TOML read the start of a command such as \\frac as a control character."""
    if found := _LATEX_AS_ESCAPE.search(json_text):
        warn_once(
            f"{place}: {found[0]} has a single backslash, so {found[0][:2]} is read as a control "
            f"character. If it is LaTeX, write \\{found[0]}, here and wherever else it occurs."
        )
    return bool(found)
