"""A sample's tokens, spelled one by one."""

import functools
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

_LONGEST_CHARACTER = 4  # bytes in UTF-8, and so tokens


def spell(ids: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last of them."""
    decode: Any = functools.partial(tokenizer.decode, skip_special_tokens=False)
    pieces = []
    # Some decoders drop a leading space, so each token is decoded behind the piece before it.
    context = done = 0
    for end in range(1, len(ids) + 1):
        text = decode(ids[context:end])
        if text.endswith("\ufffd") and end - done < _LONGEST_CHARACTER and end < len(ids):
            pieces.append("")
        else:
            pieces.append(text[len(decode(ids[context:done])) :])
            context, done = done, end
    return pieces
