import pytest

from agentsdk.config import Config
from agentsdk.store import RunFolder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def open_run(out):
    def open_run(kind="train", rows="abc", **keys):
        config = Config(**{"model": "tiny", "data": {"train": "rows.jsonl"}, "out": out} | keys)
        return RunFolder(config, kind, {"data.train": rows})

    return open_run
