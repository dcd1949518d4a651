"""The order of the rows, as a pure function: there is no state to save and no list to shuffle."""

from agentsdk.common.seeds import derive_seed
from agentsdk.config import Config

_ROUNDS = 12  # fewer leave the permutations of a handful of rows unevenly likely


def shuffle_seed(config: Config) -> int | None:
    """None where the rows of `data.train` keep their order."""
    seed = config.seed if config.data.seed is None else config.data.seed
    return seed if config.data.shuffle else None


def draw_order(draw: int, size: int, seed: int | None) -> tuple[int, int]:
    """The epoch and the row of draw number `draw`, from 0, in the endless stream of `size` rows."""
    epoch, row = divmod(draw, size)
    if seed is None:
        return epoch, row
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    key = derive_seed("shuffle", seed, epoch)
    # Following a permutation of a larger range until it is back in ours permutes ours.
    while (row := _feistel(row, 1 << half_bits, key)) >= size:
        pass
    return epoch, row


def _feistel(number: int, base: int, key: int) -> int:
    """A permutation of range(base * base)."""
    left, right = divmod(number, base)
    for turn in range(_ROUNDS):
        left, right = right, (left + derive_seed(key, turn, right)) % base
    return left * base + right
