import json
import shutil

import pytest

from agentsdk_trainers import train
from tests.released.runs import HERE as RELEASED

ADAPTER = {"rank": 2}
POLICIES = {
    "two_models": {"policies": {"editor": {}, "judge": {"frozen": True}}},
    "two_adapters": {
        "lora": ADAPTER,
        "policies": {"editor": {"lora": ADAPTER}, "judge": {"frozen": True}},
    },
}


@pytest.fixture(scope="session")
def configure(tiny_model, tmp_path_factory):
    """`configure("two_adapters", out, **keys)`: a writer, an editor and a judge, from files."""
    folder = tmp_path_factory.mktemp("inputs")
    for name, count in (("train", 5), ("eval", 3)):
        rows = [json.dumps({"prompt": f"{name} {row}", "answer": "-"}) for row in range(count)]
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
    config = {
        "model": tiny_model(**sizes),
        "agent": f"{RELEASED / 'team.py'}:Team",
        "reward": f"{RELEASED / 'team.py'}:ascii_share",
        "data": {name: str(folder / f"{name}.jsonl") for name in ("train", "eval")},
        "steps": 3,
        "rollout": {"prompts": 2, "n": 3},
        "sampling": {"max_tokens": 4},
        "engine": {"deterministic": True},
        "optim": {"lr": 0.05},
        "eval": {"every": 1, "n": 2},
        "checkpoint": {"every": 1, "keep": 2},
    }
    return lambda kind, out, **keys: config | POLICIES.get(kind, {}) | {"out": out} | keys


@pytest.fixture(scope="session")
def trained(configure, tmp_path_factory):
    """`trained(kind)` is a run that keeps the steps 2 and 3. Tests only add evaluations to it."""
    runs = {}

    def run(kind):
        if kind not in runs:
            runs[kind] = train(configure(kind, tmp_path_factory.mktemp(kind) / "run")).out
        return runs[kind]

    return run


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
