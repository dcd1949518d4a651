from functools import partial

import pytest

from tests.sdk.engines.vllm.fake import config_for


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("agentsdk.engines.vllm.watch._RECHECK_SECONDS", 0.02)
    monkeypatch.setattr("agentsdk.common.retries.FIRST_BACKOFF_SECONDS", 0.01)


@pytest.fixture
def configure(tiny_model, tmp_path):
    """`configure(servers, engine={...}, **keys)` is a config that uses those servers."""
    return partial(config_for, tiny_model(), tmp_path / "run")
