"""What `benchmarks.step` runs: for each workload, its rows, its agent and the size of a step."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from agentsdk import Agent, load_config, load_rows
from agentsdk_agents import SolverRewriterSelector, rlla_reward

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
QUICKSTART = EXAMPLES / "multi_agent" / "quickstart.toml"
SUMS = EXAMPLES / "multi_agent" / "sums-train.jsonl"


@dataclass(frozen=True)
class Workload:
    prompts: int
    n: int
    max_tokens: int
    file: str | None = None
    """Under `data/` in AGENTSDK_SHARED. Without one, the rows are two-number sums."""
    reward: str = "last_number"
    agent: str | None = None
    """A class of this file. TRL cannot run those."""
    trl_batch: int = 1
    """Samples a backward pass in TRL. On a CPU it is fastest at some hundreds of tokens a pass."""
    pack_tokens: int = 2560
    """The same for us: room for one group, where a step does not fit TRL's memory in one pack."""


WORKLOADS = {
    "short": Workload(4, 8, 16, trl_batch=8),
    "long-prompts": Workload(2, 8, 48, "rlla-test.parquet", reward="rlla", pack_tokens=1536),
    "long-answers": Workload(2, 4, 192, "gsm8k-train-2000.jsonl", trl_batch=2, pack_tokens=1024),
    "team": Workload(2, 4, 12, agent="NoisyTeam"),
    "tool-chat": Workload(2, 4, 16, agent="ToolChat"),
}


def last_number(response, answer):
    """The ready math reward would start a sympy process in the middle of some timed step."""
    given, right = (re.findall(r"\d+", text.replace(",", ""))[-1:] for text in (response, answer))
    return float(given == right)


def rlla(response, ground_truth):
    return sum(rlla_reward(response, ground_truth).values())


# Noise makes the rewards of a group differ, so that no sample can be skipped.
def noisy_last_number(response, answer):
    return last_number(response, answer) + random.random()


def noisy_rlla(response, ground_truth):
    return rlla(response, ground_truth) + random.random()


class OneReply(Agent):
    """The default agent, but a row says how long its reply may be."""

    async def run(self, sampling_params, *, raw_prompt, max_tokens, **fields):
        chat = self.chat("assistant", raw_prompt)
        return await self.grade(await chat.reply(sampling_params, max_tokens=max_tokens))


class NoisyTeam(SolverRewriterSelector):
    """The quickstart's team. A selector with an unreadable pick would get 0, and no noise."""

    async def run(self, sampling_params, *, raw_prompt, **fields):
        picked = await super().run(sampling_params, raw_prompt=raw_prompt)
        for attempt in self.graded:
            attempt.chat.reward(self.rng.random())
        return picked


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class ToolChat(Agent):
    """Six replies. A tool answers each but the last, called or not, so all chats are that long."""

    async def run(self, sampling_params, *, raw_prompt, answer, **fields):
        chat = self.chat("assistant", raw_prompt, tools=[add])
        for turn in range(5):
            await chat.reply(sampling_params)
            chat.add("tool", str(answer), name="add", tool_call_id=f"call_{turn}")
        return await self.grade(await chat.reply(sampling_params))


def workload_config(workload, model, path, warmup, steps, dtype):
    """The config as a mapping that lacks only `out`.

    Warm-up steps have short rows and replies. They are there to load libraries and to make
    AdamW's moments, which count towards the peak memory of every later step.
    """
    cheap = [
        row | {"max_tokens": 4} for row in typical_rows(SUMS, model, warmup * workload.prompts)
    ]
    timed = typical_rows(path, model, steps * workload.prompts)
    config = {
        "model": model,
        "steps": warmup + steps,
        "agent": f"{__name__}:{workload.agent or 'OneReply'}",
        "reward": f"{__name__}:noisy_{workload.reward}",
        "data": {"train": cheap + [row | {"max_tokens": workload.max_tokens} for row in timed]},
        "rollout": {"prompts": workload.prompts, "n": workload.n},
        "sampling": {"max_tokens": workload.max_tokens},
        "optim": {"lr": 1e-9},  # replies keep their length
        "trainer": {"device": "cpu", "dtype": dtype, "pack_tokens": workload.pack_tokens},
        "checkpoint": {"every": warmup + steps + 1},
    }
    if workload.agent == "NoisyTeam":
        config["agent_options"] = load_config(QUICKSTART).agent_options
    return config


def typical_rows(path, model, count):
    """The rows whose prompts are nearest the median length, in order of length.

    So all steps cost about the same, and TRL has almost no prompt to pad.
    """
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [{"prompt": row["raw_prompt"], "answer": row["answer"]} for row in load_rows(path)]
    if len(rows) < count:
        raise SystemExit(f"So many steps need {count} rows, but {path} has {len(rows)}.")
    rows.sort(key=lambda row: sum(len(tokenizer.encode(m["content"])) for m in row["prompt"]))
    first = (len(rows) - count) // 2
    return rows[first : first + count]
