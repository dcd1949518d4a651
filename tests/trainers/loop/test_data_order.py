"""Weighted sources and solved prompts, in whole training runs."""

from agentsdk import Agent, read_rollouts
from agentsdk_trainers import train
from tests.trainers.loop.toy import ascii_share, history, toy_config, untimed, weight_gap


class Solver(Agent):
    """It always solves the prompts that say "easy"."""

    async def run(self, sampling_params, *, raw_prompt, text):
        reply = await self.chat("solver", raw_prompt).reply(sampling_params)
        return {"accuracy": float(text == "easy"), "style": ascii_share(reply.text)}


def config(model, out, sources, steps, **data):
    rows = [[{"text": text} for text in source.split()] for source in sources]
    data |= {"train": rows, "columns": {"prompt": "text"}}
    return toy_config(model, out, steps=steps, data=data, eval={"success": "accuracy"})


def rows_by_step(out):
    drawn = {(r.step, r.group_id): r.row for r in read_rollouts(out)}
    steps = sorted({step for step, _ in drawn})
    return [[row for (step, _), row in drawn.items() if step == wanted] for wanted in steps]


def test_a_resumed_mix_leaves_out_the_same_prompts_as_an_unbroken_one(model, tmp_path):
    def run(name, steps):
        sources = ["easy hard", "hard"]
        settings = config(model, tmp_path / name, sources, steps, weights=[3, 1], skip_solved=2)
        return train(settings, agent=Solver)

    whole = run("whole", 5)
    # The mix is 0 1 2 0, 1 0 2 1, 0 1 2 0, 1 0 2 1, and row 0 is solved at its second visit.
    assert rows_by_step(whole.out) == [[0, 1], [2, 0], [1, 2], [1, 1], [2, 1]]
    assert [line["data/solved"] for line in whole.metrics] == [0, 1, 1, 1, 1]
    for steps in (1, 3, 5):  # in the middle of a streak, and after it
        broken = run("broken", steps)
    assert history(broken.out) == history(whole.out)
    assert untimed(broken.metrics) == untimed(whole.metrics)
    assert weight_gap(broken.model, whole.model) == 0


def test_solved_prompts_come_back_when_too_few_are_left(model, tmp_path, caplog):
    result = train(config(model, tmp_path, ["easy hard easy"], 3, skip_solved=1), agent=Solver)
    assert rows_by_step(result.out) == [[0, 1], [2, 1], [2, 0]]
    assert "2 of 3 prompts are solved" in caplog.text
