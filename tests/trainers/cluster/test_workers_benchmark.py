import pytest

from benchmarks import workers

pytestmark = pytest.mark.ray


def test_the_benchmark_takes_a_step_through_workers_and_ranks(cluster, capsys):
    workers.main(["--prompts", "2", "--workers", "1"])
    assert f"agentsdk: {2 * 8 * 5 * 2000:,} tokens" in capsys.readouterr().out
