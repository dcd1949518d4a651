"""Named evaluation sets and `data.limit`."""

import json

import pytest

from agentsdk import ConfigError, load_config
from agentsdk.data import load_data


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("a1", 1), ("a2", 3), ("b", 3)):
        lines = (json.dumps({"prompt": f"{name}.{row}"}) for row in range(count))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    return tmp_path


def opened(key, *overrides, source=None):
    data = load_config(source, ["model=any", *overrides]).data
    return load_data(data, getattr(data, key))


def test_a_limit_keeps_the_first_rows_of_each_source(files):
    whole = opened("train", "data.train=[a*.jsonl,b.jsonl]")
    rows = opened("train", "data.train=[a*.jsonl,b.jsonl]", "data.limit=2")
    assert [row["prompt"] for row in rows] == ["a1.0", "a2.0", "b.0", "b.1"]
    assert rows.source_sizes == [2, 2]
    assert rows.fingerprint != whole.fingerprint


def test_named_sets_come_from_a_file_or_from_overrides(files):
    (files / "in").mkdir()
    (files / "in/config.toml").write_text('[data.eval]\nmodel = "../b.jsonl"\napi = "../a1.jsonl"')
    overrides = ["data.eval.both=a*.jsonl", "data.limit=2"]
    rows = opened("eval", *overrides, source="in/config.toml")
    assert [(rows.set_of(place), row["prompt"]) for place, row in enumerate(rows)] == [
        *(("model", "b.0"), ("model", "b.1"), ("api", "a1.0"), ("both", "a1.0"), ("both", "a2.0"))
    ]
    assert opened("eval", "data.eval=b.jsonl", source="in/config.toml").set_of(0) is None
    with pytest.raises(ConfigError, match="a set's name"):
        opened("eval", "data.eval.a/b=b.jsonl")


def test_training_data_is_asked_for_only_when_it_is_needed(files):
    assert len(opened("eval", "data.eval=b.jsonl")) == 3
    with pytest.raises(ConfigError, match=r"data\.train is not set"):
        opened("train", "data.eval=b.jsonl")
