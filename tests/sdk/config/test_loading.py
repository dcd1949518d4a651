import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentsdk.config import Config
from agentsdk.config.keys import keys_under
from agentsdk.config.loading import load_config
from agentsdk.data import load_rows
from agentsdk.errors import ConfigError, DataError

BASE = {"model": "org/name", "data": {"train": "/rows.jsonl"}}
TOML = 'model = "org/name" # Zoë\nsteps = 3\n\n[data]\ntrain = "/rows.jsonl"\n'


def value_of(key, text):
    value = load_config(BASE, [f"{key}={text}"])
    for name in key.split("."):
        value = value[name] if isinstance(value, dict) else getattr(value, name)
    return value


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("steps", "12", 12),
        ("optim.lr", "1e-5", 1e-5),
        ("data.shuffle", "True", True),
        ("model", "1.10", "1.10"),
        ("model", "a=b", "a=b"),
        ("track.wandb", "true", "true"),
        ("track.wandb", "null", "null"),
        ("track.wandb", "", None),
        ("eval.every", "none", None),
        ("optim.betas", "0.8,0.9", (0.8, 0.9)),
        ("sampling.stop_token_ids", "[1, 2]", (1, 2)),
        ("sampling.stop", "12, ", ("12, ",)),
        ("sampling.stop", r'["\n", "[END]"]', ("\n", "[END]")),
        ("engine.url", "http://a:1", ("http://a:1",)),
        ("engine.url", "[http://a:1,http://b:1]", ("http://a:1", "http://b:1")),
        ("engine.args", "--names a,b", ("--names", "a,b")),
        ("eval.sampling.temperature", "0", 0.0),
        ("eval.sampling.stop", "1", ["1"]),
        ("algorithm.reward_weights.Format", "2", 2.0),
        ("policies.Judge.lora.rank", "4", 4),
        ("policies.judge.roles", "1,b", ("1", "b")),
        ("chat_template_kwargs.enable_thinking", "False", False),
        ("agent_options.n", "2", 2),
        ("agent_options.code", "007", "007"),
        ("agent_options.version", "1.10", "1.10"),
        ("agent_options.day", "2026-01-02", "2026-01-02"),
        ("agent_options.text", '"5" # five', '"5" # five'),
        ("agent_options.text", '"5"', "5"),
        ("agent_options.a.b", "[x, 2]", ["x", 2]),
        ("agent_options.table", "{a = 1}", {"a": 1}),
        ("data.train", "[/a.csv, /b.csv]", ["/a.csv", "/b.csv"]),
        ("data.train", "/a.jsonl,/b.jsonl", ["/a.jsonl", "/b.jsonl"]),
        ("data.train", "hf:org/a:main@train,/b/*", ["hf:org/a:main@train", "/b/*"]),
        ("data.train", "/Lee, Kim/a.csv", "/Lee, Kim/a.csv"),
        ("data.weights", "3,1", (3.0, 1.0)),
    ],
)
def test_an_override_takes_the_type_of_its_field(key, text, expected):
    assert repr(value_of(key, text)) == repr(expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.promts=2", "There is no key 'rollout.promts'. Did you mean 'rollout.prompts'"),
        ("rolout.n=2", "Did you mean 'rollout.n'"),
        ("lr=1", "Did you mean 'optim.lr'"),
        ("max_tokens=1", "Did you mean 'sampling.max_tokens'"),
        ("eval.sampling.temprature=1", "Did you mean 'eval.sampling.temperature'"),
        ("policies.a.lora.rnk=1", "Did you mean 'policies.a.lora.rank'"),
        ("steps.x=1", "There is no key 'steps.x'"),
        ("steps", "not of the form key=value"),
        ("steps=many", "steps should be a valid integer.*not 'many'"),
        ("rollout.n=0", "rollout.n should be greater than or equal to 1"),
        ("optim.lr=nan", "optim.lr should be a finite number"),
        ("eval.sampling.top_p=2", "eval.sampling.top_p should be less than or equal to 1"),
        ("sampling.stop=[END]", "write it as JSON or TOML"),
        ("model=\udcff", "The value of model cannot be read"),
        ("out=", "out: '' is not a path"),
        ("policies.default.frozen=true", "a policy cannot be named 'default'"),
        ("agent_options.a=" + "[" * 5000, "nested deeper"),
        ("agent_options" + ".a" * 5000 + "=1", "nested deeper"),
    ],
    ids=lambda text: ascii(text)[:30],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(BASE, [override])


def test_the_required_key_is_asked_for():
    with pytest.raises(ConfigError, match=r"model is not set"):
        load_config()


def test_overrides_keep_the_rest_and_leave_the_source_alone():
    source = {**BASE, "agent_options": {"a": {"b": 1}}, "policies": {"p": {"frozen": True}}}
    config = load_config(load_config(source), ["agent_options.a.c=2", "seed=1", "seed=2"])
    assert (config.agent_options, config.seed) == ({"a": {"b": 1, "c": 2}}, 2)
    assert config.policies["p"].model_fields_set == {"frozen"}
    assert source["agent_options"] == {"a": {"b": 1}}


def test_paths_follow_their_file_and_overrides_the_current_folder(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    (folder / "tiny").mkdir(parents=True)
    (folder / "run.toml").write_text("""
        model = "tiny"
        out = "../runs/a"
        agent = "team.py:Team"
        reward = "package.module:score"
        chat_template = "chat.jinja"
        agent_options = {tools = ["tools.py:add"], note = "see tools.py"}
        data = {train = ["a.csv", "more/*.csv"]}
        engine.command = "./vllm --from http://a"
        policies.own = {model = "./other", chat_template = "own.jinja", engine.command = "vllm"}
        policies.hub = {model = "org/name"}
        policies.remote = {model = "tiny", api.base_url = "http://127.0.0.1:1/v1"}
    """)
    monkeypatch.chdir(tmp_path)
    config = load_config("my project/run.toml", ["data.eval=test.csv"])
    assert (config.model, config.out) == (f"{folder}/tiny", tmp_path / "runs/a")
    assert (config.agent, config.reward) == (f"{folder}/team.py:Team", "package.module:score")
    assert config.chat_template == f"{folder}/chat.jinja"
    assert config.agent_options == {"tools": [f"{folder}/tools.py:add"], "note": "see tools.py"}
    assert config.data.train == [f"{folder}/a.csv", f"{folder}/more/*.csv"]
    assert config.data.eval == f"{tmp_path}/test.csv"
    assert config.engine.command == f"'{folder}/vllm' --from http://a"
    own, hub, remote = config.policies.values()
    assert (own.model, own.chat_template) == (f"{folder}/other", f"{folder}/own.jinja")
    assert (own.engine.command, hub.model, remote.model) == ("vllm", "org/name", "tiny")
    assert load_config(BASE).out == tmp_path / "runs/default"
    monkeypatch.chdir(folder)
    assert load_config(config) == config


@pytest.mark.parametrize(
    "content",
    [
        TOML.encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.replace("\n", "\r\n").encode(),
        TOML.replace("steps", '" Steps "').replace("[data]", "[DATA]").encode(),
    ],
)
def test_the_file_may_be_saved_in_any_way(tmp_path, content):
    (tmp_path / "a.toml").write_bytes(content)
    assert load_config(tmp_path / "a.toml") == load_config({**BASE, "steps": 3})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("agent = “a”", "line 1.*straight quotes"),
        ("agent = debate", "needs straight quotes"),
        (r'out = "C:\Users\kim"', "needs single quotes"),
        ("sead = 1", "a.toml: There is no key 'sead'. Did you mean 'seed'"),
        ("seed = true", "seed must be a number, not true"),
        ("Steps = 4", "steps is given twice"),
        ("rollout = 4", "rollout should be a table of keys, not 4"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, line, message):
    (tmp_path / "a.toml").write_text(f"{line}\n{TOML}")
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "a.toml")


def test_a_file_whose_name_has_a_comma_is_one_file(tmp_path):
    (tmp_path / "v1.0,final.csv").touch()
    assert value_of("data.train", tmp_path / "v1.0,final.csv") == f"{tmp_path}/v1.0,final.csv"


def test_latex_in_double_quotes_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text(f'agent_options.hint = "Use \\boxed{{}}."\n{TOML}')
    with pytest.raises(ConfigError, match=r"a\.toml: \\boxed has a single backslash"):
        load_config(tmp_path / "a.toml")


def test_a_file_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "a.toml").write_bytes(TOML.encode("cp1252"))
    with pytest.raises(ConfigError, match="Save the file as UTF-8"):
        load_config(tmp_path / "a.toml")


def test_a_run_folder_cannot_grant_trust(tmp_path):
    settings = {
        "model": "m",
        "Trust-Remote-Code": True,
        "policies": {"a": {"trust_remote_code": 1}},
    }
    (tmp_path / "config.json").write_text(json.dumps({"format": 2, "config": settings}))
    for source in (tmp_path, tmp_path / "config.json", {"init_from": tmp_path}):
        assert not any(p.trust_remote_code for p in load_config(source).all_policies().values())
    assert load_config(tmp_path, ["trust_remote_code=true"]).trust_remote_code


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"absent\.toml cannot be read: No such file"):
        load_config("absent.toml")


def test_the_config_of_a_run_folder_opens_after_a_move(tmp_path):
    from agentsdk.store import RunFolder

    config = load_config(BASE, [f"out={tmp_path}/a", "policies.p.lora.rank=2", "sampling.stop=x"])
    with RunFolder(config, "train", {}) as folder:
        folder.write_metrics({"step": 0})
        assert load_config(tmp_path / "a/config.json") == config
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert load_config(moved) == config.model_copy(update={"out": moved})
    (moved / "config.json").write_text('{"format": 99, "config": {}}')
    with pytest.raises(ConfigError, match=r"up to format \d only"):
        load_config(moved)


def test_rows_in_memory_are_kept_but_saved_as_a_placeholder():
    rows = [{"prompt": "a.py:b"}] * 3
    config = load_config({"model": "m", "data": {"train": iter(rows), "eval": Path("/a.csv")}})
    assert load_config(config, ["seed=1"]).data.train == rows
    saved = json.loads(config.model_dump_json(exclude_unset=True))
    assert saved["data"] == {"train": "<3 rows in memory>", "eval": "/a.csv"}
    with pytest.raises(DataError, match="Pass the same rows again"):
        load_rows(load_config(saved).data.train)


KEYS = [".".join(key) for key in keys_under((), Config)]
KEYS += [
    "agent_options.a",
    "agent_options.a.b",
    "policies.p",
    "policies.p.lora",
    "policies.p.model",
]
PIECES = [*"[]{}\"',=#.:/~ \n\0-", "1", "1e999", "a", "true", "null", "a.py", "x" * 300, "\udcff"]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(KEYS) | texts, texts), min_size=1, max_size=2))
def test_any_override_gives_a_config_that_can_be_saved_or_our_error(pairs):
    try:
        config = load_config(BASE, [f"{key}={text}" for key, text in pairs])
    except ConfigError as error:
        assert len(str(error)) < 800
    else:
        assert config.out.is_absolute()
        assert load_config(json.loads(config.model_dump_json(exclude_unset=True))) == config


@given(texts.filter(lambda text: text and text.isprintable()), st.integers(), st.floats(0, 1))
def test_a_valid_value_arrives_unchanged(text, number, rate):
    assert value_of("track.wandb", text) == text
    assert value_of("seed", number) == value_of("agent_options.n", number) == number
    assert value_of("optim.lr", rate) == rate


def test_a_default_out_can_be_told_from_one_that_was_given():
    assert "out" not in load_config(load_config(BASE)).model_fields_set
    assert "out" in load_config(BASE, ["out=runs/default"]).model_fields_set


def test_an_override_turns_evaluation_off():
    assert load_config(BASE, ["data.eval=test.jsonl", "data.eval=none"]).data.eval is None
