"""Rewards in TRL's form, lists of rewards, and `reward_options`."""

import functools
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest

from agentsdk import ConfigError, DataError, RunError, load_config, register_reward
from agentsdk.agent import trl_checks
from agentsdk.store.record import describe_run, scoring_changes
from agentsdk.testing import ByteTokenizer, run_agent, run_group
from agentsdk_trainers import assign_advantages
from tests.scripted import ROW, agent_of, repeat_of

CHAT = [{"role": "user", "content": "2+2?"}]
SEEN = {}


@register_reward("spy")
def spy(prompts, completions, **kwargs):
    SEEN.clear()
    SEEN.update(prompts=prompts, completions=completions, **kwargs)
    return [1.0]


@register_reward("typed_spy")
def typed_spy(completions: list[list[dict]], solution, **kwargs):
    return spy(completions=completions, solution=solution, **kwargs)


@register_reward("told")
async def told(completions, score=None, *, log_metric, log_extra, **kwargs):
    log_metric("letters", len(completions[0][0]["content"]))
    log_extra("parsed", ["four"])
    return score[0]


@register_reward("length")
def length(response, scale=1.0, offset: int = 0):
    return scale * len(response) + offset


@register_reward("scaled_one")
def scaled_one(response, scale=1.0, **others):
    return {"one": scale + others.get("extra", 0), "why": "because"}


@register_reward("at_least")
def at_least(letters):
    return functools.partial(_at_least, letters=letters)


@register_reward("between")
def between(low, high):
    return lambda response: low <= len(response) <= high


def _at_least(completions, letters, **kwargs):
    return np.array([len(completion[0]["content"]) >= letters for completion in completions])


def graded(row=ROW, script="4", agent="single_turn_agent", **config):
    return run_agent(agent, row, script, **config)


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        (CHAT, [{"role": "assistant", "content": "<think>a</think>4"}]),
        ("2+2?", "<think>a</think>4"),
    ],
)
def test_trls_arguments_follow_the_form_of_the_prompt(prompt, completion):
    rollout = graded({"prompt": prompt, "level": 3}, "<think>a</think>4", reward="spy", steps=9)
    assert rollout.rewards == {"reward": 1}
    assert (SEEN["prompts"], SEEN["completions"], SEEN["level"]) == ([prompt], [completion], [3])
    assert SEEN["completion_ids"] == [[*b"<think>a</think>4", ByteTokenizer.eos_token_id]]
    assert (SEEN["trainer_state"].global_step, SEEN["trainer_state"].max_steps) == (0, 9)
    assert "prompt" not in SEEN


def test_an_annotation_asks_for_messages_and_the_answer_is_the_solution():
    graded({"prompt": "2+2?", "answer": "4"}, reward="typed_spy")
    assert (SEEN["completions"][0][0]["content"], SEEN["solution"]) == ("4", ["4"])
    graded(ROW | {"solution": "It is 4."}, reward="typed_spy")
    assert SEEN["solution"] == ["It is 4."]
    graded({"prompt": "2+2?", "answer": "4"}, reward="spy")
    assert SEEN["solution"] == ["4"]


def test_a_completion_with_tools_is_all_since_the_users_last_message():
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    @agent_of
    async def agent(self, params):
        chat = self.chat("solver", "Hello.", tools=[add])
        await chat.reply(params)
        chat.add("user", "2+2?")
        return await self.grade(await chat.reply_with_tools(params))

    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 2}}</tool_call>'
    graded(script=["Hi.", call, "It is 4."], agent=agent, reward="spy")
    [completion] = SEEN["completions"]
    said = [(message["role"], message["content"]) for message in completion]
    assert said == [("assistant", ""), ("tool", "4"), ("assistant", "It is 4.")]
    text = ByteTokenizer().decode(SEEN["completion_ids"][0])
    assert text.startswith(call) and text.endswith("It is 4.<|im_end|>")


def test_ids_that_are_unknown_are_not_made_up():
    @agent_of
    async def agent(self, params):
        return await self.grade((await self.chat("solver", "Hi.").reply(params)).text)

    graded(agent=agent, reward="spy")
    assert "completion_ids" not in SEEN
    register_reward("ids")(lambda completion_ids, **_: [len(completion_ids[0])])
    assert graded(reward="ids").rewards == {"reward": 2}
    with pytest.raises((AssertionError, DataError), match="needs completion_ids"):
        graded(agent=agent, reward="ids")


@pytest.mark.parametrize(("score", "rewards"), [(0.5, {"told": 0.5}), (None, {}), (np.nan, {})])
def test_an_async_function_may_log_and_may_give_no_score(score, rewards):
    rollout = graded(reward=["told", "math"], reward_options={"score": [[score]]})
    assert rollout.rewards == rewards | {"math": 1}
    assert (rollout.logged, rollout.notes) == ({"letters": 1}, {"parsed": ["four"]})


@pytest.mark.parametrize(("result", "message"), [(1.0, "must return a list"), ([1, 1], "2 scores")])
def test_a_result_that_is_no_list_of_one_fails_the_rollout(result, message):
    with pytest.raises(AssertionError, match=message):
        graded(reward="told", reward_options={"score": [result]})


def group_of_lengths(reward, n=5, **config):
    config |= {"reward": reward, "rollout": {"n": n}}
    row = {"prompt": "Go.", "answer": "x"}
    return run_group("single_turn_agent", row, lambda _, r: "x" * (1 + repeat_of(r)), **config)


def _right_and_short(completions, answer, cost, **kwargs):
    shortest = min(map(len, completions))
    pairs = zip(completions, answer, strict=True)
    return [(a in c) - cost[0] * (len(c) > shortest) for c, a in pairs]


async def _majority(completions, **kwargs):
    return np.array([completions.count(c) / len(completions) for c in completions])


@pytest.mark.parametrize(
    ("function", "options"), [(_right_and_short, {"cost": [0.1]}), (_majority, {})]
)
def test_a_function_that_compares_completions_stops_the_run(function, options):
    register_reward(function.__name__)(function)
    with pytest.raises(RunError, match=f"{function.__name__} compares completions.*score_group"):
        group_of_lengths(["length", function.__name__], reward_options=options)


def test_a_function_that_compares_completions_is_noticed_without_a_tie():
    @register_reward("not_the_longest")
    def not_the_longest(completions):
        lengths = [len(c) for c in completions]
        return [n / 100 - 0.1 * (n == max(lengths)) for n in lengths]

    with pytest.raises(RunError, match="not_the_longest compares completions"):
        group_of_lengths("not_the_longest", n=32)


def test_a_model_whose_scores_move_a_little_with_the_batch_is_not_taken_for_one_that_compares():
    rng = random.Random(0)
    functions = {
        "padded": lambda completions: [
            (len(c) - 20) / 10 + 0.03 * (len(c) < max(map(len, completions))) for c in completions
        ],
        "tied_by_rounding": lambda completions: [
            len(c) // 2 / 10 + 0.03 * (len(c) < max(map(len, completions))) for c in completions
        ],
        "varying": lambda completions: [rng.random() for _ in completions],
    }
    for name, function in functions.items():
        register_reward(name)(function)
    assert {r.status for r in group_of_lengths(list(functions), n=32)} == {"ok"}


def test_a_function_that_scores_each_completion_alone_is_not_taken_for_one_that_compares():
    rng = random.Random(0)

    def only_one(completions):
        [_] = completions
        return [1.0]

    functions = {
        "coin": lambda completions: [rng.random() < 0.5 for _ in completions],
        "rounded": lambda completions: [3 + i / 64 for i in range(len(completions))],
        "no_score": lambda completions: [None for _ in completions],
        "only_one": only_one,
    }
    for name, function in functions.items():
        register_reward(name)(function)
    for rollout in group_of_lengths(list(functions)):
        assert rollout.status == "ok"
        assert (rollout.rewards["rounded"], rollout.rewards["only_one"]) == (3, 1)
        assert rollout.calls["reward/only_one"].calls == 1


def test_a_function_that_gives_one_score_to_all_gets_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(trl_checks, "_SCORES_WATCHED", 4)
    register_reward("constant")(lambda completions: [1 for _ in completions])
    register_reward("letters")(lambda completions: [len(c) for c in completions])
    group_of_lengths(["constant", "letters"])
    [warning] = caplog.messages
    assert warning.startswith("The reward constant has given 1.0 to each of its first 4")


def test_a_weight_may_name_a_function_that_applies_to_no_row_of_a_step():
    def advantages(weights):
        config = {"reward": ["length", "other_task"]}
        rollouts = group_of_lengths(**config)
        config |= {"model": "m", "algorithm": {"name": "dr_grpo", "reward_weights": weights}}
        assign_advantages(rollouts, load_config(config))
        return [rollout.samples[0].advantage for rollout in rollouts]

    register_reward("other_task")(lambda completions: [None for _ in completions])
    assert advantages({"length": 2, "other_task": 1}) == [-4, -2, 0, 2, 4]
    with pytest.raises(RunError, match="names 'other'"):
        advantages({"length": 2, "other": 1})


def test_a_trl_function_that_does_not_apply_leaves_the_others_to_count():
    def advantages(*rewards):
        rollouts = group_of_lengths(list(rewards))
        config = {"model": "m", "reward": list(rewards), "algorithm": {"name": "dr_grpo"}}
        assign_advantages(rollouts, load_config(config | {"rollout": {"max_failure_rate": 1}}))
        return [rollout.samples[0].advantage for rollout in rollouts]

    register_reward("odd")(lambda completions: [5 if len(c) % 2 else None for c in completions])
    assert advantages("length", "odd") == [0, -4, 2, -2, 4]  # the totals are 6, 2, 8, 4 and 10

    # Where no function applies, or one of our own form has no score, the chat is not trained.
    register_reward("own_odd")(lambda response: 5 if len(response) % 2 else None)
    assert advantages("odd") == [0, None, 0, None, 0]
    assert advantages("length", "own_odd") == [-2, None, 0, None, 2]


def test_a_weight_for_a_function_that_returns_components_is_refused():
    algorithm = {"reward_weights": {"length": 1, "scaled_one": 2}}
    with pytest.raises(RunError, match="scaled_one, which returns the components one"):
        graded(reward=["length", "scaled_one"], algorithm=algorithm)


def test_each_function_of_a_list_gets_its_options_and_gives_its_components():
    options = {"scale": 2, "letters": 3, "length": {"scale": "1e1"}, "scaled_one": {"extra": 5}}
    rewards = ["math", "length", "scaled_one", "at_least"]
    rollout = graded(ROW | {"scale": 99}, "= 4", reward=rewards, reward_options=options)
    assert rollout.rewards == {"math": 1, "length": 30, "one": 7, "at_least": 1}
    assert rollout.notes == {"why": ["because"]}
    assert {f"reward/{name}" for name in rewards} < rollout.calls.keys()
    assert graded(reward=["math"]).rewards == {"math": 1}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"reward": "length", "reward_options": {"scal": 2}}, "Did you mean 'scale'"),
        ({"reward": "scaled_one", "reward_options": {"extra": 2}}, "scaled_one.extra"),
        ({"reward": "length", "reward_options": {"length": {"x": 2}}}, "length.x is not"),
        ({"reward": "length", "reward_options": {"offset": "many"}}, "must be a number"),
        ({"reward_options": {"scale": 2}}, "not an argument of the reward math"),
        ({"reward": "between", "reward_options": {"low": 1}}, "Set reward_options.high"),
        ({"reward": ["length", "lenght"]}, "no reward named 'lenght'"),
        ({"reward": ["a.py:score", "b.py:score"]}, "two are named 'score'"),
        ({"reward": [spy]}, "register_reward"),
    ],
)
def test_a_mistake_stops_the_start(config, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        graded(**config)


def test_a_factory_is_known_by_its_options():
    assert graded(reward="between", reward_options={"low": 1, "high": 2}).rewards == {"reward": 1}
    with pytest.raises(RunError, match="returned a function"):
        graded(reward="at_least")


def test_a_class_is_a_factory_and_a_whole_number_stays_one():
    @register_reward("nth")
    @dataclass
    class Nth:
        place: int

        async def __call__(self, completion_ids, **kwargs):
            return [ids[self.place] for ids in completion_ids]

    assert graded(reward="nth", reward_options={"place": "0"}).rewards == {"reward": ord("4")}


def test_two_functions_cannot_give_one_component():
    register_reward("one")(lambda response: 1)
    with pytest.raises(RunError, match="component 'one'"):
        graded(reward=["one", "scaled_one"])


def test_a_list_is_read_from_the_command_line_and_known_by_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config(*overrides):
        return load_config({"model": "m"}, overrides)

    listed = ["math", f"{tmp_path}/a.py:f"]
    for text in ("math,a.py:f", "[math, a.py:f]", '["math", "a.py:f"]'):
        assert config(f"reward={text}").reward == listed
    assert config("reward=./x,y/a.py:f").reward == f"{tmp_path}/x,y/a.py:f"
    assert config("reward=").reward is config("reward=[]").reward is None

    records = []
    for source in ("f = 1", "f = 2"):
        (tmp_path / "a.py").write_text(source)
        records.append(describe_run(config("reward=math,a.py:f"), "train", {}))
    assert scoring_changes(*records) == ["reward's file: the content differs"]
    other = describe_run(config("reward=math,a.py:f", "reward_options.a=1"), "train", {})
    assert scoring_changes(records[1], other) == ["reward_options: was {}, now {'a': 1}"]


@pytest.mark.slow
def test_trls_own_rewards_give_the_values_of_its_trainer(tiny_model, tmp_path):
    """`GRPOTrainer` scores the same completions as one batch."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, rewards

    options = {
        "get_cosine_scaled_reward": {"max_len": 60},
        "get_repetition_penalty_reward": {},
        "get_soft_overlong_punishment": {"max_completion_len": 40, "soft_punish_cache": 30},
    }
    names = list(rewards.__all__)
    names = [name for name in names if callable(getattr(rewards, name))]
    assert len(names) >= 6
    functions = [getattr(rewards, name) for name in names]
    functions = [
        f(**options[n]) if n in options else f for n, f in zip(names, functions, strict=True)
    ]
    cases = [
        (r"\frac{1}{3}", r"<think>Hm.</think>It is \boxed{\frac{1}{3}}"),
        (r"\frac{1}{3}", r"\boxed{\frac{1}{2}}"),
        ("4", r"<think>\boxed{4} no no no no no no no"),
        ("ask me", r"<think></think>\boxed{4}"),
        ("4", ""),
    ]
    rows = [{"prompt": CHAT, "solution": solution} for solution, _ in cases]
    settings = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = GRPOTrainer(tiny_model(), functions, settings, Dataset.from_list(rows))
    expected = trainer._calculate_rewards(
        rows,
        [row["prompt"] for row in rows],
        [[{"role": "assistant", "content": text}] for _, text in cases],
        [[*text.encode(), ByteTokenizer.eos_token_id] for _, text in cases],
    )
    assert expected.isnan().any() and len(expected.nan_to_num().unique()) > 6

    specs = [f"trl.rewards:{name}" for name in names]
    for row, (_, text), theirs in zip(rows, cases, expected.tolist(), strict=True):
        ours = graded(row, text, reward=specs, reward_options=options).rewards
        assert [ours.get(name, np.nan) for name in names] == pytest.approx(theirs, nan_ok=True)
