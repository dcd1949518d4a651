import json
import struct
import sys

import pytest

from agentsdk.config import Config
from agentsdk.store import trackers
from agentsdk.store.trackers import open_trackers

KEY = "k3y-of-the-search-service"


def config(out, **track):
    keys = {"data": {"train": "rows.jsonl"}, "agent_options": {"api_key": KEY}}
    return Config(model="tiny", out=out, track=track, **keys)


def test_tensorboard_reads_back_what_was_logged(out):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    with open_trackers(config(out, tensorboard=True)) as log:
        log({"step": 0, "eval/pass@1": 0.25})
        log({"step": 1, "reward/mean": 0.5, "actor/kl": None})
    (file,) = (out / "tensorboard").iterdir()
    events = EventFileLoader(str(file)).Load()
    found = [(e.step, v.tag, make_ndarray(v.tensor)) for e in events for v in e.summary.value]
    assert found == [(0, "eval/pass@1", 0.25), (1, "reward/mean", 0.5)]


def wandb_history(path):
    """A small offline file is a 7-byte header, then records behind a checksum, length and type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        (length,) = struct.unpack_from("<H", data, 4)
        items, data = Record.FromString(data[7 : 7 + length]).history.item, data[7 + length :]
        if line := {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}:
            yield line["step"], line["reward/mean"]


@pytest.mark.slow
def test_wandb_gets_a_resumed_run_under_one_id_and_no_secret(out, tmp_path, monkeypatch, caplog):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["agentsdk", "train", f"agent_options.api_key={KEY}"])
    try:
        for steps in ([1, 2], [2, 3]):
            with open_trackers(config(out, wandb="demo")) as log:
                for step in steps:
                    log({"step": step, "reward/mean": step / 4})
            (file,) = (out / "wandb" / "latest-run").glob("*.wandb")
            assert file.name == f"run-{(out / 'wandb' / 'id').read_text()}.wandb"
            assert list(wandb_history(file)) == [(step, step / 4) for step in steps]
    finally:
        wandb.teardown()
    assert "failed" not in caplog.text
    stored = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert b"api_key" in stored and KEY.encode() not in stored


def test_a_missing_library_ends_no_run(out, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with open_trackers(config(out, wandb="demo")) as log:
        log({"step": 1})
    assert "pip install '.[wandb]'" in caplog.text


def test_a_failing_tracker_is_reported_once_and_tried_again(out, monkeypatch, caplog):
    calls = []

    def fail(self, *line):
        calls.append(line)
        raise ConnectionError("no route")

    monkeypatch.setattr(trackers.TensorBoard, "log", fail)
    with pytest.raises(KeyError), open_trackers(config(out, tensorboard=True)) as log:
        log({"step": 1})
        log({"step": 2})
        raise KeyError("the run's own error is not swallowed")
    assert len(calls) == 2 and caplog.text.count("ConnectionError: no route") == 1
