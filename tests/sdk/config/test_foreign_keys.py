import re

import pytest

from agentsdk import ConfigError, load_config
from agentsdk.config.foreign_keys import TRL, VERL
from agentsdk.config.keys import look_up

YAML = """
defaults:
  - ppo_trainer
data:
  train_files: ${oc.env:HOME}/train.parquet
  shuffle: true
actor_rollout_ref:
  actor:
    optim: {lr: 1e-6}
"""
TOML = 'data.train_files = "a"\n[actor_rollout_ref.actor.optim]\nlr = 1e-6\n'


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("actor_rollout_ref.actor.optim.lr=1e-6", "verl's name. Here it is optim.lr."),
        ("+data.apply_chat_template_kwargs.enable_thinking=false", "is chat_template_kwargs."),
        ("data.train_batch_size=64", "is rollout.prompts."),
        ("reward.custom_reward_function.path=a.py", "is reward, as file.py:name."),
        ("critic.optim.lr=1e-5", "a key of verl for which no name is known"),
        ("reward_weights=[1,2]", "is algorithm.reward_weights, by name."),
        ("temperature=1", "TRL's name. Here it is sampling.temperature."),
        ("num_generations=8", "TRL's name. Here it is rollout.n."),
    ],
)
def test_a_foreign_key_gets_our_name(override, hint):
    with pytest.raises(ConfigError, match=re.escape(hint)):
        load_config({"model": "m"}, [override])


def test_a_pasted_command_gets_our_name_for_each_key():
    pasted = ["data.train_files=a", "steps=2", "critic.optim.lr=1", "+trainer.save_freq=5"]
    with pytest.raises(ConfigError) as error:
        load_config({"model": "m"}, pasted)
    assert str(error.value).splitlines()[1:] == [
        "  data.train_files -> data.train",
        "  +trainer.save_freq -> checkpoint.every",
        "No name is known for: critic.optim.lr",
    ]


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.YML", YAML), ("a.toml", TOML)])
def test_a_file_gets_our_name_for_each_key(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError) as error:
        load_config(tmp_path / name)
    assert ("not in YAML" in str(error.value)) == (text is YAML)
    assert str(error.value).splitlines()[1:] == [
        "  data.train_files -> data.train",
        "  actor_rollout_ref.actor.optim.lr -> optim.lr",
        *(["No name is known for: defaults"] if text is YAML else []),
    ]


@pytest.mark.parametrize(
    "text", ["model: m", "", "- a", "a: [", "a: &a [*a]", "a: !!python/name:x"]
)
def test_any_other_yaml_is_told_to_be_toml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"not in YAML\. Write each key"):
        load_config(tmp_path / "a.yaml")


def test_every_name_that_is_suggested_is_ours_and_no_foreign_one_is():
    for foreign, ours in (VERL | TRL).items():
        for key in re.split(" and | times ", ours.partition(",")[0]):
            assert look_up(tuple(key.split(".")))
        with pytest.raises(ConfigError):
            look_up(tuple(foreign.split(".")))
