"""A task that needs a team: two witnesses each know one number, and an adder hears only them.

Each number is from 2 to 9, so a role that knows one of them can guess at most 1 sum in 8.
"""

import asyncio
import random

from agentsdk import Agent

TOTAL = "How many apples in all?"


def after_examples(examples: dict[str, str], question: str) -> list[dict[str, str]]:
    """A model this small needs worked examples, as earlier turns, to get any reward at all."""
    messages = []
    for asked, answered in examples.items():
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return [*messages, {"role": "user", "content": question}]


def note(name: str, apples: int, rng: random.Random) -> str:
    """What one witness knows, with a fact that does not matter."""
    facts = [f"{name} has {apples} apples.", f"{name} has {rng.randint(2, 9)} pens."]
    rng.shuffle(facts)
    return " ".join(facts)


class Witnesses(Agent):
    """Only the sum is rewarded. No one tells a witness what it should have said."""

    WITNESS = {
        "Kim has 5 pens. Kim has 1 apples.\nHow many apples does Kim have?": "Kim has 1 apples.",
        "Lee has 10 apples. Lee has 3 pens.\nHow many apples does Lee have?": "Lee has 10 apples.",
    }
    ADDER = {
        f"Kim has 1 apples. Lee has 10 apples.\n{TOTAL}": "1 + 10 = 11",
        f"Max has 4 apples. Amy has 1 apples.\n{TOTAL}": "4 + 1 = 5",
    }

    async def run(self, sampling_params, *, apples: dict[str, int], **fields):
        witnesses = []
        for name, count in apples.items():
            question = f"{note(name, count, self.group_rng)}\nHow many apples does {name} have?"
            witnesses.append(self.chat("witness", after_examples(self.WITNESS, question)))
        reports = await asyncio.gather(*(chat.reply(sampling_params) for chat in witnesses))
        heard = " ".join(report.text.strip() for report in reports)
        adder = self.chat("adder", after_examples(self.ADDER, f"{heard}\n{TOTAL}"))
        return await self.grade(await adder.reply(sampling_params))


class Alone(Agent):
    """For comparison: one chat that sees both notes."""

    EXAMPLES = {
        f"Kim has 5 pens. Kim has 1 apples. Lee has 10 apples. Lee has 3 pens.\n{TOTAL}": (
            "1 + 10 = 11"
        ),
        f"Max has 4 apples. Max has 6 pens. Amy has 2 pens. Amy has 1 apples.\n{TOTAL}": (
            "4 + 1 = 5"
        ),
    }

    async def run(self, sampling_params, *, apples: dict[str, int], **fields):
        notes = " ".join(note(name, count, self.group_rng) for name, count in apples.items())
        adder = self.chat("adder", after_examples(self.EXAMPLES, f"{notes}\n{TOTAL}"))
        return await self.grade(await adder.reply(sampling_params))
