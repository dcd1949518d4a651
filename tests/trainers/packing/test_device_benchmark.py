import runpy
from dataclasses import replace

import numpy as np
import pytest

from agentsdk_trainers.backends.transformers import pack_model
from agentsdk_trainers.packing import attention
from tests import ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def run_tiny(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("sys.argv", ["device.py", "--tiny", "--repeats", "1"])
    return runpy.run_path(str(BENCHMARKS / "device.py"))["main"]


def test_it_checks_and_measures_both_ways(run_tiny, capsys):
    assert run_tiny() == 0
    assert capsys.readouterr().out.count("tokens/s") == 4


def test_it_fails_where_branches_see_each_other(run_tiny, capsys, monkeypatch):
    def causal(pack, device, fused):
        ends = np.full_like(pack.ends, len(pack.ends))
        return attention.tree_attention(replace(pack, ends=ends), device)

    monkeypatch.setattr(pack_model, "tree_attention", causal)
    assert run_tiny() == 1
    assert "WRONG" in capsys.readouterr().out
