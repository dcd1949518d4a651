"""Writes products-train.jsonl and products-eval.jsonl: too hard for a small model to do unaided."""

import json
import random
from itertools import combinations
from pathlib import Path

SHOWN = [(214, 37), (58, 603)]


def question(a: int, b: int) -> dict:
    return {"role": "user", "content": f"What is {a} * {b}?"}


def worked_example(a: int, b: int) -> list[dict]:
    call = {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}
    return [
        question(a, b),
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"The answer is {a * b}."},
    ]


def write(name: str, pairs: list[tuple[int, int]]) -> None:
    # A model this small calls a tool only after seeing it done. All rows share these tokens.
    examples = [message for pair in SHOWN for message in worked_example(*pair)]
    rows = ({"prompt": [*examples, question(a, b)], "answer": str(a * b)} for a, b in pairs)
    Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    pairs = random.Random(0).sample(list(combinations(range(23, 100), 2)), 48)
    write("products-train.jsonl", pairs[:32])
    write("products-eval.jsonl", pairs[32:])
