import json
import re
import shutil

import PIL.Image
import pytest

from agentsdk import Agent, ConfigError, RunError, compare, evaluate, read_metrics, read_rollouts
from agentsdk.cli import comparison
from agentsdk_trainers import train
from tests.evaluations import Fated
from tests.released.runs import HERE as RELEASED
from tests.trainers.loop.toy import toy_config

ROWS = [{"prompt": f"Row {n}?", "answer": "yes"} for n in range(10)]


@pytest.fixture
def evaluated(tiny_model, tmp_path, scripted):
    """`evaluated(name, right)` is an `eval` in which the rows `right` are answered rightly."""

    def evaluated(name, right, rows=ROWS, agent=None, agent_name=None, **keys):
        scripted(lambda text, _: "yes" if int(re.search(r"Row (\d+)", text)[1]) in right else "no")
        config = {"model": tiny_model(), "out": tmp_path / name, "reward": "math"}
        config |= {"agent": agent_name} if agent_name else {}
        return evaluate(config | {"data": {"train": rows}} | keys, agent=agent).out

    return evaluated


def test_rows_are_paired_by_content_in_any_order(evaluated):
    a = evaluated("a", {0, 1, 2, 3})
    b = evaluated("b", {1, 2, 3, 4, 5, 6}, ROWS[::-1], eval={"n": 2})
    result = compare(a, b)

    found = result.difference
    assert (found.a, found.b, found.wins, found.losses) == (0.4, 0.6, 3, 1)
    assert found.stderr == pytest.approx(((4 - 10 * 0.2**2) / 9 / 10) ** 0.5)
    assert result.metrics["eval/pass@1"] == found
    assert [(row.row, row.a, row.b) for row in result.flipped] == [
        (0, 1, 0),
        *((row, 0, 1) for row in (4, 5, 6)),
    ]
    of_b = {rollout.rollout_id: rollout.fields["prompt"] for rollout in read_rollouts(b)}
    for row in result.flipped:
        assert [of_b[id_] for id_ in row.rollouts_b] == [row.prompt] * 2 == [f"Row {row.row}?"] * 2
    assert "eval.n: was 1, now 2" in result.notes[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:9], "10 and 9 rows, 9 are equal"),
        ([*ROWS[:9], ROWS[0]], "10 and 10 rows, 9 are equal"),
        ([row | {"answer": "no"} for row in ROWS], "0 are equal"),
    ],
)
def test_other_rows_are_refused(evaluated, rows, message):
    with pytest.raises(ConfigError, match=f"different rows.*{message}"):
        compare(evaluated("a", {0}), evaluated("b", {0}, rows))


def test_rows_that_differ_only_in_an_image_are_other_rows(evaluated):
    def with_picture(name, right, colour):
        row = ROWS[0] | {"picture": PIL.Image.new("RGB", (4, 4), colour)}
        return evaluated(name, right, data={"train": [row], "columns": {"images": []}})

    a = with_picture("a", {0}, "red")
    assert compare(a, with_picture("b", (), "red")).difference.losses == 1
    with pytest.raises(ConfigError, match="different rows"):
        compare(a, with_picture("c", (), "blue"))


def test_another_reward_is_refused_but_for_a_named_component(evaluated, tmp_path):
    file = tmp_path / "score.py"
    file.write_text("def score(response):\n    return {'right': response == 'yes', 'format': 1}")
    a = evaluated("a", {0}, reward=f"{file}:score")
    with pytest.raises(ConfigError, match=r"(?s)scored differently.*now 'math'"):
        compare(a, evaluated("b", {0}))

    weights = {"reward_weights": {"right": 2, "format": 1}}
    c = evaluated("c", {0, 1}, reward=f"{file}:score", algorithm=weights)
    with pytest.raises(ConfigError, match="reward_weights"):
        compare(a, c)
    result = compare(a, c, metric="component/right")
    assert list(result.metrics) == ["eval/component/right", "eval/component/format"]
    assert result.difference.mean == pytest.approx(0.1)

    file.write_text(file.read_text().replace("1}", "2}"))
    with pytest.raises(ConfigError, match="reward's file"):
        compare(a, evaluated("d", {0}, reward=f"{file}:score"))


def test_the_same_reward_may_be_written_in_another_way(evaluated):
    assert compare(evaluated("a", {0}, reward=None), evaluated("b", {0, 1})).notes == []
    both = ["math", "agentsdk_agents:exact_match_reward"]
    result = compare(evaluated("c", {0}, reward=both), evaluated("d", {0, 1}, reward=both[::-1]))
    assert (result.difference.wins, result.notes) == (1, [])


def test_an_agent_may_be_edited_in_the_file_that_holds_the_reward(evaluated, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "from agentsdk_agents import SingleTurnAgent\n"
        "class Mine(SingleTurnAgent): pass\n"
        "def score(response): return response == 'yes'\n"
    )
    keys = {"reward": f"{file}:score", "agent_name": f"{file}:Mine"}
    a = evaluated("a", {0}, **keys)
    file.write_text(file.read_text() + "# another prompt\n")
    result = compare(a, evaluated("b", {0, 1}, **keys))
    assert result.difference.wins == 1
    assert any("reward's file: the content differs" in note for note in result.notes)


def test_an_evaluation_tells_of_a_weight_that_may_be_misspelt(evaluated, caplog):
    # A component may be given in training alone, so this is no error.
    a = evaluated("a", {0}, reward=["math"], algorithm={"reward_weights": {"math": 2, "judge": 1}})
    assert (read_metrics(a)[0]["eval/reward"], caplog.messages) == (0.2, [])
    evaluated("b", {0}, reward=["math"], algorithm={"reward_weights": {"maht": 2}})
    assert re.search(r"names maht, which no rollout has, .* leaves out math", caplog.text)


def test_an_agent_that_adds_a_component_is_refused(evaluated):
    class Generous(Agent):
        async def run(self, params, *, raw_prompt):
            reply = await self.chat("assistant", raw_prompt).reply(params)
            return {"reward": await self.grade(reply), "bonus": 1}

    with pytest.raises(ConfigError, match=r"components: were \['reward'\]"):
        compare(evaluated("a", {0}), evaluated("b", {0}, agent=Generous))


class Crashes(Agent):
    async def run(self, params, *, number, **fields):
        await self.chat("solver", "Row 0").reply(params)
        return 1 / number


def test_a_crash_counts_as_wrong_and_an_incomplete_evaluation_is_refused(evaluated, tmp_path):
    rows = [{"number": n, "fate": fate} for n, fate in enumerate(["right", "crash", "down"])]
    keys = {"agent": Fated, "rollout": {"retries": 0, "max_failure_rate": 1}}
    Fated.reset(down=False)
    a = evaluated("a", (), rows, **keys)
    assert compare(a, a).difference.a == read_metrics(a)[0]["eval/reward"] == 1
    crashing = evaluated("c", (), rows[:2], **keys | {"agent": Crashes})
    assert compare(crashing, crashing).notes == [
        f"1 of the 2 rollouts of {crashing} crashed or timed out, and count as wrong."
    ]
    Fated.reset()
    with pytest.raises(RunError):
        evaluated("b", (), rows, **keys)
    with pytest.raises(ConfigError, match="b is incomplete"):
        compare(a, tmp_path / "b")


def test_seeds_are_named_by_lists_globs_commas_or_vs(evaluated, tmp_path, run):
    for seed, count in enumerate((2, 4)):
        evaluated(f"a-{seed}", range(count))
        evaluated(f"b-{seed}", range(count + 3))
    result = compare([tmp_path / "a-0", tmp_path / "a-1"], tmp_path / "b-*")
    assert (result.difference.a, result.difference.b, len(result.b)) == (0.3, 0.6, 2)

    status, out = run("compare", "a-0", "a-1", "vs", "b-0", "b-1")
    assert (status, out) == run("compare", "a-0,a-1", "b-*")
    assert re.search(r"eval/reward +0\.300 +0\.600 +\+0\.300 ± .* 5 +0 +10\n", out)
    assert "does not cover" not in out
    assert "put vs between" in run("compare", "a-0", "a-1", "b-0", "b-1")[0]
    assert "more than once" in run("compare", "a-0,a-*", "b-*")[0]
    assert "not a run folder" in run("compare", "a-0", "c-*")[0]
    assert "has no steps" in run("compare", "a-0@3", "b-0")[0]
    assert "a step's number or best" in run("compare", "a-0@latest", "b-0")[0]
    evaluated("odd", range(2), eval={"n": 2, "seed": 1})
    [note] = compare(["a-0", "odd"], "b-*").notes
    assert note == "Within A, the evaluation's settings changed. eval.n: was 1, now 2"
    assert "Did you mean 'eval/reward'" in run("compare", "a-0", "b-0", "--metric", "rewad")[0]


def test_a_prompt_cannot_steer_the_terminal(evaluated, run):
    rows = [{"prompt": f"Row {n}\x1b[2J [red]x", "answer": "yes"} for n in range(8)]
    _, out = run("compare", evaluated("a", (), rows), evaluated("b", range(7), rows))
    assert "Row 0\\u001b[2J [red]x" in out and "\x1b" not in out
    assert "B's eval/reward is higher" in out


class Improving(Agent):
    """Right on the first rows: two more at each step, and none at step 3."""

    async def run(self, params, *, number=0, **fields):
        await self.chat("solver", "Go.").reply(params)
        if self.training:
            return self.rng.random()
        self.log(luck=self.rng.random())
        return {"right": float(number < 2 * self.step < 6), "format": 1.0}


@pytest.fixture(scope="module")
def seeds(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    sets = {"easy": [{"number": n} for n in range(3)], "hard": [{"number": n} for n in (3, 4)]}
    keys = {"data": {"eval": sets}, "eval": {"every": 2}, "sampling": {"max_tokens": 1}}
    for seed in (1, 2):
        train(toy_config(tiny_model(), folder / f"s{seed}", seed=seed, **keys), agent=Improving)
    return folder


@pytest.mark.slow
def test_steps_are_compared_with_the_scores_that_the_run_reported(seeds):
    run = seeds / "s1"
    result = compare(f"{run}@0", f"{run}@best")
    assert (result.b, result.difference.wins) == ([f"{run}@2"], 4)
    before, _, after, _ = read_metrics(run)
    assert result.metrics["eval/set/hard/component/right"].mean == 0.5
    for name, found in result.metrics.items():
        assert (found.a, found.b) == pytest.approx((before[name], after[name])), name

    assert compare(f"{run}@2", run).difference.losses == 4
    with pytest.raises(ConfigError, match="at the steps 0, 2, 3, and not at 1"):
        compare(f"{run}@1", run)


@pytest.mark.slow
def test_an_unfinished_run_does_not_pass_for_a_trained_one(seeds, tmp_path):
    run = shutil.copytree(seeds / "s1", tmp_path / "run")
    evaluations = sorted((run / "evaluations").glob("*.parquet"))
    evaluations.pop().unlink()
    assert compare(run, seeds / "s2").notes == [f"{run} has no evaluation after step 2 of its 3."]
    assert compare(f"{run}@2", seeds / "s2").notes == compare(run, seeds / "s2").notes
    assert compare(f"{run}@0", seeds / "s2").notes == []

    evaluations.pop().unlink()
    with pytest.raises(ConfigError, match="only been evaluated before training"):
        compare(run, seeds / "s2")
    assert compare(f"{run}@0", seeds / "s2").a == [f"{run}@0"]


@pytest.mark.slow
def test_a_glob_cannot_take_an_eval_folder_for_a_seed(seeds, tmp_path, evaluated):
    shutil.copytree(seeds / "s1", tmp_path / "s1")
    evaluated("s1-eval", {0})
    with pytest.raises(ConfigError, match=r"Side B mixes training runs with .*s1-eval"):
        compare(seeds / "s2", tmp_path / "s*")


@pytest.mark.slow
def test_runs_with_other_seeds_are_evaluated_with_the_same_random_numbers(seeds):
    result = compare(seeds / "s1", seeds / "s2", metric="log/luck")
    assert (result.flipped, result.notes) == ([], [])
    assert compare(f"{seeds}/s*@0", f"{seeds}/s*@2").notes == []
    assert "different steps" in compare([f"{seeds}/s1@0", f"{seeds}/s2@2"], seeds / "s1").notes[0]


def test_eval_seed_gives_other_samples_and_seed_does_not(evaluated):
    rows = [{"number": n} for n in range(3)]

    def luck(name, **keys):
        class Lucky(Agent):
            async def run(self, params):
                await self.chat("solver", "Row 0").reply(params)
                return self.rng.random()

        return [r.rewards for r in read_rollouts(evaluated(name, (), rows, Lucky, **keys))]

    assert luck("a") == luck("b", seed=1) != luck("c", eval={"seed": 1})


@pytest.mark.slow
def test_the_closing_table_is_paired(seeds, tmp_path, capsys):
    run = shutil.copytree(seeds / "s1", tmp_path / "run")
    lines = read_metrics(run)[:3]
    (tmp_path / "run@2").mkdir()  # such as an export
    comparison.progress_of_run(run, lines)
    row = r"eval/component/right +0\.000 +0\.800"
    assert re.search(rf"{row} +\+0\.800 ± 0\.200 .* 4 +0\n", capsys.readouterr().out)

    shutil.rmtree(run / "evaluations")
    comparison.progress_of_run(run, lines)
    assert re.search(rf"(?s)cannot be paired.*{row}\n", capsys.readouterr().out)


@pytest.mark.parametrize("older", ["format_1", "format_2"])
def test_released_runs_are_compared(older):
    a, b = RELEASED / older / "full", RELEASED / "format_3" / "full"
    found = compare(f"{a}@0", b).difference
    assert found.a == pytest.approx(read_metrics(a)[0]["eval/reward"])
    assert found.b == pytest.approx(read_metrics(b)[-1]["eval/reward"])


@pytest.mark.slow
def test_a_stored_run_keeps_its_seed_for_evaluations(tmp_path, monkeypatch, caplog):
    shutil.copytree(RELEASED / "format_2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "full" / "config.json"
    record = json.loads(file.read_text())
    for values in (record["config"], record["resolved"], record["history"][0]["resolved"]):
        values["seed"] = 7
    file.write_text(json.dumps(record))

    def tokens(*overrides):
        out = evaluate("full", step=0, overrides=overrides).out
        return [sample.token_ids for r in read_rollouts(out) for sample in r.samples]

    assert tokens("seed=1") == tokens("eval.seed=7") != tokens("eval.seed=0")
    assert caplog.text.count("For other samples, set eval.seed") == 1
