import re
import shutil
import subprocess
import sys

import pytest

from tests import ROOT


@pytest.mark.slow
def test_both_sides_do_the_same_work_but_for_sharing(tiny_model, tmp_path):
    command = ["-m", "benchmarks.step", "short", "--model", tiny_model(), "--steps=1", "--warmup=1"]
    for package in ("agentsdk", "agents", "trainers"):
        shutil.copytree(ROOT / package, tmp_path / package)
    command += ["--release", str(tmp_path)]
    run = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    def row(title):
        return map(int, re.search(rf"\| {title} \| (\d+) .*? \| (\d+) ", run.stdout).groups())

    generated, generated_by_trl = row("Tokens generated")
    trained, trained_by_trl = row("Tokens through the trainer")
    assert 0.8 * 32 * 16 < min(generated, generated_by_trl) <= 32 * 16
    # TRL runs each of the four prompts eight times, and we run their common start only once.
    assert 0 < trained - generated < (trained_by_trl - generated_by_trl) / 8
    assert list(row("Samples skipped")) == [0, 0]
    assert "times as fast as one of TRL" in run.stdout
    assert f"That ran from {tmp_path.resolve()}" in run.stdout
