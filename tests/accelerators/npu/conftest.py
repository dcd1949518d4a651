"""These run only under `python -m pytest -p tests.accelerators.standin tests/accelerators/npu`."""

import sys

import pytest

standin = sys.modules.get("tests.accelerators.standin")
collect_ignore_glob = [] if standin else ["test_*.py"]


@pytest.fixture(autouse=True)
def counts():
    """The calls on the device since the test began. No test may leave attention unfused."""
    standin.counts.clear()
    yield standin.counts
    assert standin.counts["unfused_attention"] == 0
