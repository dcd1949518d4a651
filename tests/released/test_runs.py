"""What a release stored opens and resumes, whole. `runs.py` writes the folders."""

import json
import shutil
from pathlib import Path

import pytest

from agentsdk import load_config, read_metrics
from tests.released.runs import CONFIGS, HERE, RESUMED_STEPS, STORED_STEPS, contents, run

TIMED = ("time/", "perf/")


@pytest.fixture(params=sorted(folder.name for folder in HERE.glob("format_*")), autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    shutil.copytree(HERE / request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def expected(name):
    return json.loads(Path(f"{name}.expected.json").read_text())


def cut_to(today, released):
    """`today` without the fields that have been added since `released`."""
    if isinstance(released, dict):
        return {name: cut_to(today[name], value) for name, value in released.items()}
    if isinstance(released, list):
        return [cut_to(*pair) for pair in zip(today, released, strict=True)]
    return today


def assert_same_figures(today, released):
    """Every released metric is still reported. Another CPU may round differently."""
    assert sorted(released.keys() - today.keys()) == []
    untimed = {name: value for name, value in released.items() if not name.startswith(TIMED)}
    assert cut_to(today, untimed) == pytest.approx(untimed, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_stored_run_opens_whole(name):
    rollouts = expected(name)["rollouts"]
    assert cut_to(contents(name), rollouts) == rollouts
    lines = Path(name, "metrics.jsonl").read_text().splitlines()
    assert read_metrics(name) == [json.loads(line) for line in lines]


@pytest.mark.parametrize("name", ["full", "eval"])
def test_a_stored_config_loads(name):
    assert load_config(name) == load_config(CONFIGS[name] | {"out": name})


@pytest.mark.parametrize("name", ["full", "adapters"])
def test_a_stored_run_resumes_as_its_release_would_have(name):
    """The last step's figures depend on the weights, the optimizer and the order of the rows."""
    before, released = read_metrics(name), expected(name)
    after = run(name, steps=RESUMED_STEPS).metrics
    assert after[: STORED_STEPS + 1] == before
    for today, line in zip(after[STORED_STEPS + 1 :], released["resumed"], strict=True):
        assert_same_figures(today, line)
    kept = [rollout for rollout in contents(name) if rollout["step"] <= STORED_STEPS]
    assert cut_to(kept, released["rollouts"]) == released["rollouts"]


def test_a_stored_evaluation_goes_on_where_it_stopped():
    [line] = read_metrics("eval")
    del line["step"]
    assert_same_figures(run("eval").metrics, line)

    Path("eval/metrics.jsonl").unlink()
    max(Path("eval/rollouts").iterdir()).unlink()
    assert_same_figures(run("eval").metrics, line)
    tokens = [[sample["token_ids"] for sample in r["samples"]] for r in contents("eval")]
    rollouts = expected("eval")["rollouts"]
    assert tokens == [[sample["token_ids"] for sample in r["samples"]] for r in rollouts]
