"""Write the small run folders that every later release must open and resume.

At a release with a new format version: python -m tests.released.runs
It writes tests/released/format_N with the code that is installed, and never replaces a folder.
"""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import agentsdk
import agentsdk_trainers
from tests.tiny import save_tiny_model

HERE = Path(__file__).parent
STORED_STEPS, RESUMED_STEPS = 2, 4

_COMMON = {
    "model": "model",
    "agent": "team.py:Team",
    "reward": "team.py:ascii_share",
    "data": {"train": "train.jsonl", "eval": "eval.jsonl", "shuffle": True},
    "rollout": {"prompts": 2, "n": 3},
    "sampling": {"max_tokens": 4},
    "engine": {"deterministic": True},
    "optim": {"lr": 1e-2, "warmup_steps": 6},
    "steps": STORED_STEPS,
}
_ADAPTER = {"rank": 2, "targets": ["q_proj", "down_proj"]}
CONFIGS = {
    "full": _COMMON
    | {
        "rollout": {"prompts": 2, "n": 3, "refills": 1},
        "eval": {"n": 2},
        "algorithm": {"kl_coef": 0.1, "entropy_coef": 0.01},
    },
    "adapters": _COMMON
    | {
        "lora": _ADAPTER,
        "policies": {"editor": {"lora": _ADAPTER}, "judge": {"frozen": True}},
        "data": {"train": [{"prompt": f"row {row}"} for row in range(5)], "eval": "eval.jsonl"},
    },
    "eval": _COMMON | {"rollout": {"concurrency": 2}, "eval": {"n": 2}},
}


def run(name, **keys):
    """Start or resume one of the runs, in the current folder."""
    command = agentsdk.evaluate if name == "eval" else agentsdk_trainers.train
    return command(CONFIGS[name] | {"out": name} | keys)


def contents(folder):
    """All the rollouts of a run folder, as JSON values."""
    rollouts = [*agentsdk.read_rollouts(folder), *agentsdk.read_rollouts(folder, evaluation=True)]
    return json.loads(json.dumps([dataclasses.asdict(rollout) for rollout in rollouts]))


def _write_inputs():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
    save_tiny_model(Path("model"), **sizes, initializer_range=0.5)
    shutil.copy(HERE / "team.py", "team.py")
    for name, count in (("train", 5), ("eval", 2)):
        rows = ({"prompt": f"{name} {row}", "data_source": "letters"} for row in range(count))
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _make_portable(root):
    """Paths become relative, as in a config that was written by hand. Locks and bytecode go."""
    for file in [file for file in root.rglob("*") if file.is_file()]:
        if file.name == ".lock" or file.suffix == ".pyc":
            file.unlink()
        elif str(root).encode() in file.read_bytes():
            # A path in config.json is relative to that file. Any other file names only the model.
            parent = "../" if file.parent.parent == root else ""
            assert file.suffix in (".json", ".md"), f"{file} holds a path of this machine"
            file.write_text(file.read_text().replace(f"{root}/", parent))


def _expected(name):
    """What the writing release reads from a run, and what it gets when it resumes the run."""
    expected = {"rollouts": contents(name)}
    if name != "eval":
        expected["resumed"] = run(name, steps=RESUMED_STEPS).metrics[STORED_STEPS + 1 :]
    return expected


def main():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write_inputs()
        for name in CONFIGS:
            run(name)
        _make_portable(Path.cwd())
        version = json.loads(Path("full/config.json").read_text())["format"]
        target = HERE / f"format_{version}"
        shutil.copytree(".", target, ignore=shutil.ignore_patterns("__pycache__"))
        for name in CONFIGS:
            (target / f"{name}.expected.json").write_text(json.dumps(_expected(name)) + "\n")
    print(f"Wrote {target}.")


if __name__ == "__main__":
    main()
