"""A task that a tiny random model can learn: write ASCII."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from agentsdk import Agent
from agentsdk.store import read_rollouts


def ascii_share(text):
    return sum(letter.isascii() for letter in text) / max(len(text), 1)


class Pair(Agent):
    """A writer, and an editor who sees its reply."""

    async def run(self, sampling_params, *, raw_prompt, **fields):
        draft = await self.chat("writer", raw_prompt).reply(sampling_params)
        editor = self.chat("editor", f"Edit: {draft.text}")
        final = await editor.reply(sampling_params)
        editor.reward(ascii_share(final.text))
        return ascii_share(draft.text)


def toy_config(model, out, rows=5, **keys):
    """A run that repeats exactly. Sections in `keys` are merged into these."""
    config = {
        "model": str(model),
        "out": str(out),
        "steps": 3,
        "data": {"train": [{"prompt": f"row {row}"} for row in range(rows)]},
        "rollout": {"prompts": 2, "n": 3},
        "sampling": {"max_tokens": 4},
        "engine": {"deterministic": True},
        "optim": {"lr": 1e-3},
    }
    merged = {key: config[key] | keys[key] for key in keys if isinstance(config.get(key), dict)}
    return config | keys | merged


def hard_to_resume(model, out, **keys):
    """Shuffle, warm-up and a KL term: each has state that a resume could lose."""
    return toy_config(
        model,
        out,
        data={"shuffle": True},
        optim={"warmup_steps": 6},
        algorithm={"kl_coef": 0.1},
        **keys,
    )


def evaluated(model, out, **keys):
    """The same, with an evaluation after each step."""
    config = hard_to_resume(model, out, eval={"every": 1}, **keys)
    held_out = Path(out).with_name("held-out.jsonl")  # a file, which `eval RUN` finds again
    held_out.write_text('{"prompt": "held out"}\n')
    config["data"]["eval"] = str(held_out)
    return config


def history(out):
    """The rows in their order, with all that was sampled."""
    return [
        (r.step, r.row, r.rollout_id, [(s.token_ids, s.versions) for s in r.samples])
        for r in read_rollouts(out)
    ]


def untimed(lines):
    return [
        {name: value for name, value in line.items() if not name.startswith(("time/", "perf/"))}
        for line in lines
    ]


def weight_gap(first, second):
    """The largest difference between the weights in two folders."""
    ours, theirs = (load_file(next(folder.glob("*.safetensors"))) for folder in (first, second))
    assert ours.keys() == theirs.keys()
    return max(torch.dist(ours[name], theirs[name], torch.inf).item() for name in ours)
