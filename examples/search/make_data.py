"""Writes a corpus about invented islands, and questions that no model can answer without it."""

import json
import random
from pathlib import Path

STARTS = ["Bren", "Cal", "Dor", "Fen", "Gil", "Hol", "Kes", "Lor", "Mar", "Nor"]
ENDS = ["nock", "wick", "mouth", "holm"]
FACTS = [
    ("The mayor of {} is {}.", "Who is the mayor of {}?", ["Ada", "Boris", "Clara", "Omar", "Mei"]),
    ("{} is known for its {}.", "What is {} known for?", ["wool", "salt", "honey", "glass", "tea"]),
    ("The flag of {} is {}.", "What colour is the flag of {}?", ["red", "blue", "green", "white"]),
]
SHOWN = [("Tarvey", 0, "Ivan"), ("Ulsay", 1, "cheese")]


def worked_example(island: str, fact: int, answer: str) -> list[dict]:
    passage, question, _ = FACTS[fact]
    reply = (
        f"<search>{question.format(island)}</search>\n"
        f"<information>{passage.format(island, answer)}</information>\n<answer>{answer}</answer>"
    )
    return [
        {"role": "user", "content": question.format(island)},
        {"role": "assistant", "content": reply},
    ]


def write(name: str, rows: list[dict]) -> None:
    Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    rng = random.Random(0)
    islands = rng.sample([start + end for start in STARTS for end in ENDS], 20)
    # A model this small searches only after seeing it done. All rows share these tokens.
    examples = [message for shown in SHOWN for message in worked_example(*shown)]
    corpus, rows = [], []
    for island in islands:
        for passage, question, answers in FACTS:
            answer, asked = (
                rng.choice(answers),
                {"role": "user", "content": question.format(island)},
            )
            corpus.append({"text": passage.format(island, answer)})
            rows.append({"prompt": [*examples, asked], "answer": answer})
    write("corpus.jsonl", corpus)
    write("train.jsonl", rows[:42])
    write("eval.jsonl", rows[42:])  # about islands that training never asks about
