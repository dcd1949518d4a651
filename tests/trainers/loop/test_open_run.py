import asyncio
import runpy
from pathlib import Path

import pytest

from agentsdk import RunError, load_config, read_metrics, read_rollouts
from agentsdk_trainers import open_run, train
from tests import ROOT
from tests.trainers.loop.toy import Pair, hard_to_resume, history, toy_config, untimed, weight_gap

pytestmark = pytest.mark.anyio


async def test_a_loop_that_draws_the_rows_of_train_ends_with_its_weights(model, tmp_path):
    config = hard_to_resume(model, tmp_path / "train", steps=4)  # shuffled, into a second epoch
    result = train(config, agent=Pair)
    drawn = [[r.row for r in read_rollouts(result.out) if r.step == s][::3] for s in (1, 2, 3, 4)]
    for stop in (2, 4):  # with a resume on the way
        async with open_run(config | {"out": str(tmp_path / "own")}, agent=Pair) as run:
            while run.step < stop:
                rows = [{"prompt": f"row {row}"} for row in drawn[run.step]]
                await run.update(await run.sample(rows))
    assert weight_gap(result.model, tmp_path / "own" / "model") == 0
    assert weight_gap(result.model, Path(model)) > 1e-4
    assert untimed(read_metrics(tmp_path / "own")) == untimed(result.metrics)
    assert [r[2:] for r in history(tmp_path / "own")] == [r[2:] for r in history(result.out)]
    assert [r[1] for r in history(tmp_path / "own")][::3] == list(range(8))


async def test_advantages_that_the_user_set_are_kept_and_the_others_computed(model, tmp_path):
    async with open_run(toy_config(model, tmp_path), agent=Pair) as run:
        rollouts = await run.sample([{"prompt": "mine"}, {"prompt": "theirs"}])
        rollouts[0].samples[0].advantage = 2.5
        metrics = await run.update(rollouts)
    stored = [[s.advantage for s in r.samples] for r in read_rollouts(tmp_path)]
    assert stored[:3] == [[2.5, None], [None, None], [None, None]]
    assert sum(writer for writer, _ in stored[3:]) == pytest.approx(0, abs=1e-5)
    assert (metrics["step"], metrics["train/samples"]) == (1, 1 + 6)


async def test_an_error_in_the_loop_comes_out_as_it_is_and_keeps_step_and_state(model, tmp_path):
    with pytest.raises(KeyError, match="mine"):
        async with open_run(toy_config(model, tmp_path), agent=Pair) as run:
            await run.update(await run.sample())
            run.state["level"] = [2]
            raise KeyError("mine")
    assert not (tmp_path / "model").exists()
    async with open_run(toy_config(model, tmp_path), agent=Pair) as run:
        assert (run.step, run.state) == (1, {"level": [2]})
        assert [r.row for r in await run.sample()][::3] == [2, 3]


@pytest.mark.parametrize("staleness", [0, 1])
async def test_sampling_during_an_update_needs_staleness(model, tmp_path, staleness):
    config = toy_config(model, tmp_path, rollout={"max_staleness": staleness})
    async with open_run(config, agent=Pair) as run:
        rollouts = await run.sample([{"prompt": "a"}])
        _, ahead = await asyncio.gather(
            run.update(rollouts), run.sample([{"prompt": "b"}]), return_exceptions=True
        )
        if staleness:
            assert (await run.update(ahead))["rollout/staleness_max"] == 1
        else:
            assert isinstance(ahead, RunError) and "rollout.max_staleness" in str(ahead)


async def test_the_curriculum_example_moves_up_and_resumes_at_its_level(model, tmp_path, capsys):
    (tmp_path / "always.py").write_text("def score(response):\n    return 1.0\n")
    main = runpy.run_path(str(ROOT / "examples/own_loop/curriculum.py"))["main"]
    keys = [f"model={model}", f"out={tmp_path / 'run'}", f"reward={tmp_path}/always.py:score"]
    for steps in (2, 3):
        await main(load_config(ROOT / "examples/own_loop/config.toml", [*keys, f"steps={steps}"]))
    assert capsys.readouterr().out.splitlines() == [f"step {i}, level {i}: 1.00" for i in (1, 2, 3)]
