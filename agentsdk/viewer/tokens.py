"""A sample's tokens, spelled one by one."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_HALF_A_CHARACTER = "\ufffd"
_LONGEST_WAIT = 64  # tokens; keeps the cost linear where bytes never add up to a character


def spell(ids: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last of them.

    The library's `DecodeStream` would raise on a stray byte after a whole character.
    """

    def decode(start: int, end: int) -> str:
        return str(tokenizer.decode(ids[start:end], skip_special_tokens=False))

    pieces = []
    # Some decoders drop a leading space, so decoding starts at `context`, a piece before `done`.
    context = done = shown = 0
    for end in range(1, len(ids) + 1):
        text = decode(context, end)
        if text.endswith(_HALF_A_CHARACTER) and end < min(len(ids), done + _LONGEST_WAIT):
            pieces.append(text.rstrip(_HALF_A_CHARACTER)[shown:])
            shown += len(pieces[-1])
        else:
            pieces.append(text[shown:])
            context, done, shown = done, end, len(decode(done, end))
    return pieces
