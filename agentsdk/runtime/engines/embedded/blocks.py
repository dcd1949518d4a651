"""Plans attention for a flat batch, so that its work follows the pairs that are visible.

Requests that share a prefix form a block, which reads each of its slots once. Blocks of like shape
are padded into a stack, which is one call of the kernel.
"""

from typing import NamedTuple

import numpy as np

from agentsdk.runtime.models.indices import Ints

MAX_QUERIES = 256
"""The most tokens in one block. It bounds the size of the block's mask."""
_MAX_SLOTS = 2**16
"""Slots that a stack of several blocks may read, which bounds their copy."""
_READ_COST, _BLOCK_COST = 6, 200
"""Reading a slot, and starting a block, cost about as much as this many query-key pairs."""


class TokenSpan(NamedTuple):
    """The last `size` tokens of the path `slots`, which lie in the batch from `row` on."""

    slots: Ints
    size: int
    row: int

    @property
    def positions(self) -> Ints:
        return np.arange(len(self.slots) - self.size, len(self.slots))


class Block(NamedTuple):
    """A key is an ancestor of the queries from `first` up to `end` that are at least as deep."""

    queries: Ints
    """Two lines: each query's row in the batch, and its position."""
    keys: Ints
    """Four lines: each key's slot, its position, `first` and `end`."""


def plan_blocks(spans: list[TokenSpan], window: int | None = None) -> list[Block]:
    """Join neighbours in the tree while that is cheaper than a block of their own."""
    plans: list[list[tuple[TokenSpan, int]]] = []
    queries = slots = 0
    for span in sorted(spans, key=lambda span: span.slots.tobytes()):
        shared = _common_length(plans[-1][-1][0].slots, span.slots) if plans else 0
        seen = min(len(span.slots), window + span.size) if window else len(span.slots)
        own = min(seen, len(span.slots) - shared)
        # The cost of adding this span to the last block, and of giving it a new one.
        joined = (slots + own) * (queries + span.size + _READ_COST)
        apart = slots * (queries + _READ_COST) + seen * (span.size + _READ_COST) + _BLOCK_COST
        if not plans or joined > apart or queries + span.size > MAX_QUERIES:
            plans.append([])
            queries = slots = shared = 0
            own = seen
        plans[-1].append((span, shared))
        queries += span.size
        slots += own
    return [_block(plan, window) for plan in plans]


def stack_blocks(blocks: list[Block], call_cost: int) -> list[Block]:
    """Pad blocks of a similar shape into stacks. A stack's arrays have one more axis, for blocks.

    Padding may add a quarter to a stack's work, and `call_cost` pairs, which one more call costs.
    """
    stacks: list[list[Block]] = []
    height = width = useful = 0
    for block in sorted(blocks, key=lambda b: (b.queries.shape[1].bit_length(), b.keys.shape[1])):
        queries = block.queries.shape[1] + _READ_COST
        keys = block.keys.shape[1]
        height, width = max(height, queries), max(width, keys)
        useful += queries * keys
        slots = (len(stacks[-1]) + 1) * width if stacks else 0
        if not stacks or slots > _MAX_SLOTS or slots * height > 1.25 * useful + call_cost:
            stacks.append([])
            height, width, useful = queries, keys, queries * keys
        stacks[-1].append(block)
    return [_stacked(stack) for stack in stacks]


def _block(plan: list[tuple[TokenSpan, int]], window: int | None) -> Block:
    """The spans come in tree order, each with the number of slots that it shares with the last."""
    rows = np.concatenate([np.arange(span.row, span.row + span.size) for span, _ in plan])
    keys = np.empty((4, sum(len(span.slots) - shared for span, shared in plan)), np.int64)
    seen = np.zeros(keys.shape[1], np.bool_)
    key_slots, key_positions, key_firsts, key_ends = keys
    path = np.arange(0)  # the keys that lie on the latest span's path
    first = width = 0  # the queries and the keys so far
    for span, shared in plan:
        own = slice(width, width + len(span.slots) - shared)
        key_slots[own] = span.slots[shared:]
        key_positions[own] = np.arange(shared, len(span.slots))
        key_firsts[own] = first
        key_ends[own] = len(rows)
        key_ends[path[shared:]] = first  # no later query sees the branch that this span leaves
        path = np.concatenate([path[:shared], np.arange(own.start, own.stop)])
        seen[path[1 - span.size - window :] if window else own] = True
        first += span.size
        width = own.stop
    positions = np.concatenate([span.positions for span, _ in plan])
    keys = keys[:, seen] if window else keys
    # In the order of their slots, the keys are read from memory in long runs.
    return Block(np.stack([rows, positions]), keys[:, keys[0].argsort()])


def _stacked(blocks: list[Block]) -> Block:
    """Padding repeats a block's last query, and adds keys that no query sees."""
    height, width = (max(part.shape[1] for part in parts) for parts in zip(*blocks, strict=True))
    queries = np.empty((2, len(blocks), height), np.int64)
    keys = np.zeros((4, len(blocks), width), np.int64)
    for place, block in enumerate(blocks):
        count = block.queries.shape[1]
        queries[:, place] = block.queries[:, np.minimum(np.arange(height), count - 1)]
        keys[0, place] = block.keys[0, 0]  # A slot that was never written may hold a NaN.
        keys[:, place, : block.keys.shape[1]] = block.keys
        keys[3, place, keys[3, place] == count] = height
    return Block(queries, keys)


def _common_length(first: Ints, second: Ints) -> int:
    # Paths in a tree never meet again once they have parted.
    length = min(len(first), len(second))
    return int(np.count_nonzero(first[:length] == second[:length]))
