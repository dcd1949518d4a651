"""`config.json`: what run a folder holds, and whether a config may go on with it.

`describe_run` makes the record and `read_record` reads it. `check_same_run` compares two records.
`settings_history` and `settings_at` keep track of which settings held for which steps, and
`comparable_lines` of which scores were made under the same ones.
"""

import hashlib
import itertools
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic_core import to_jsonable_python

from agentsdk.common.registry import OWN_PACKAGES
from agentsdk.common.secrets import same_but_for_secrets, without_secrets
from agentsdk.config import AlgorithmConfig, Config, DataConfig, PolicyConfig
from agentsdk.config.policy import ModelKeys, policy_key
from agentsdk.config.run import reward_specs
from agentsdk.config.section import Section
from agentsdk.errors import ConfigError
from agentsdk.store.files import read_versioned

RECORD = "config.json"
Kind = Literal["train", "rollout", "eval"]
Line = TypeVar("Line", bound=Mapping[str, Any])

SFT_MARK = {"command (train or sft)": "sft"}
"""Among the fingerprints of a supervised run, whose kind is `train` too."""

_MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin")
# A key in neither list is fixed for the life of a run, so one that is added later starts out safe.
_FREE = (
    "out",
    "steps",
    "checkpoint.*",
    "track.*",
    "trainer.*",
    "engine",
    "policies.*.engine",
    "trust_remote_code",
    "policies.*.trust_remote_code",
    "images",
    "policies.*.images",
    "rollout.timeout",
    "rollout.grade_timeout",
    "rollout.setup_timeout",
    "rollout.concurrency",
    "rollout.retries",
    "rollout.max_failure_rate",
    "rollout.max_outage_steps",
    "rollout.workers",
    "rollout.optional_roles",
    # The fingerprints stand for these.
    "data.train",
    "data.eval",
    "sft.*",
)
_CODE = ("agent's file", "reward's file")
_API = ("api", "policies.*.api")
# What a score means. The rest of `_SCORING` only makes it higher or lower.
_REWARD = (
    "reward's file",
    "reward",
    "reward_options",
    "algorithm.reward_weights",
    "rollout.failure_reward",
)
# What the score of an evaluation depends on, of all that a training run may change.
_SCORING = (
    *_REWARD,
    "agent's file",
    "agent_options",
    "sampling.*",
    "eval.n",
    "eval.sampling",
    "eval.seed",
    "eval.success*",
    "tools.*",
    "algorithm.overlong_*",
    "context_length",
    "policies.*.context_length",
)
# What may differ from the last start. Training then goes on, and `eval` starts over.
_TUNABLE: dict[Kind, tuple[str, ...]] = {
    "train": (
        *_SCORING,
        "optim.*",
        "policies.*.lr",
        "algorithm.*",
        "eval.every",
        "rollout.n",
        "rollout.max_staleness",
        "rollout.refills",
    ),
    "rollout": (),
    "eval": _CODE,
}


def describe_run(config: Config, kind: Kind, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """The content of `config.json`, but for its version and start time."""
    config = _without_rows(config)
    return {
        "kind": kind,
        # Only what was set: a policy inherits the keys that it leaves out.
        "config": _jsonable(config.model_dump(exclude_unset=True)),
        "resolved": resolved_values(config),
        "fingerprints": {**_file_fingerprints(config), **fingerprints},
    }


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise ConfigError(
            f"{folder} is not a run folder: it has no {RECORD}. Name the folder that `out` names."
        )
    record = read_versioned(
        folder / RECORD, "kind", "config", "resolved", "fingerprints", "started"
    )
    # Format 1 stored secrets, and only the settings of the latest start.
    record |= {key: without_secrets(record[key]) for key in ("config", "resolved")}
    record = {"history": [_history_entry(record, 1)], "first_format": record["format"]} | record
    if is_supervised(record):
        _drop_loss_name(record)
    for entry in (record, *record["history"]):  # keys that came later, so that a change shows
        values = entry["resolved"]
        values.setdefault("eval.seed", values.get("seed"))
        values.setdefault("reward_options", {})
    return record


def is_supervised(record: Mapping[str, Any]) -> bool:
    return bool(SFT_MARK.items() <= record["fingerprints"].items())


def _drop_loss_name(record: dict[str, Any]) -> None:
    """Format 2 named the supervised loss in `algorithm.loss`, which `sft` no longer reads."""
    record["config"].get("algorithm", {}).pop("loss", None)
    for entry in (record, *record["history"]):
        entry["resolved"]["algorithm.loss"] = AlgorithmConfig().loss


def resolved_values(config: Config) -> dict[str, Any]:
    """Every value in force, by dotted key."""
    values: dict[str, Any] = {}
    for key, value in _without_rows(config):
        if isinstance(value, Section) and key not in ModelKeys.model_fields:
            values |= {f"{key}.{name}": item for name, item in value}
        elif key not in ModelKeys.model_fields:
            values[key] = value
    values["policies"] = sorted(config.policies)
    for prefix, policy in _prefixed_policies(config).items():
        values |= {prefix + name: item for name, item in policy}
    return dict(_jsonable(values))


def check_same_run(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Refuse to add the results of one run to those of another. Gives the allowed changes."""
    advice = "Set out= to a new folder, or delete this one."
    if stored["kind"] != wanted["kind"]:
        raise ConfigError(
            f"{folder} holds the results of `agentsdk {stored['kind']}`, "
            f"not of `agentsdk {wanted['kind']}`. {advice}"
        )
    changes = changed_settings(stored, wanted)
    refused = [text for key, text in changes.items() if not _matches(key, _TUNABLE[wanted["kind"]])]
    if refused:
        lines = "".join(f"\n  {text}" for text in refused)
        raise ConfigError(f"{folder} holds a run with other settings:{lines}\n{advice}")
    moved = [] if wanted["kind"] == "train" else _endpoint_changes(stored, wanted)
    return [*changes.values(), *moved]


def settings_history(
    stored: dict[str, Any] | None,
    wanted: dict[str, Any],
    first_step: int,
    evaluates_earlier_step: bool = False,
) -> list[dict[str, Any]]:
    """The history, now that `wanted` holds from `first_step` on.

    With `evaluates_earlier_step`, it also holds for the evaluation of the step before that.
    """
    entry = _history_entry(wanted, first_step)
    if evaluates_earlier_step:
        entry["from_evaluation"] = first_step - 1
    earlier = stored["history"] if stored else []
    history = [
        old
        for old in earlier
        if _first_evaluation(old) < _first_evaluation(entry) or old["from_step"] < first_step
    ]
    same = history and all(history[-1][key] == entry[key] for key in ("resolved", "fingerprints"))
    return history if same else [*history, entry]


def settings_at(record: dict[str, Any], step: int) -> dict[str, Any]:
    """The values that were in force for a step, by dotted key."""
    earlier = [entry for entry in record["history"] if entry["from_step"] <= max(step, 1)]
    return dict(earlier[-1]["resolved"])


def evaluation_settings(record: Mapping[str, Any], step: int) -> dict[str, Any]:
    """The entry of the history under which a step was evaluated."""
    earlier = [entry for entry in record["history"] if _first_evaluation(entry) <= max(step, 1)]
    if step == 0:  # the entry after it may start with the evaluation of step 1
        earlier = [entry for entry in earlier if entry["from_step"] == 1]
    return dict(earlier[-1])


def scoring_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The config keys in which two records, or entries of a history, score differently."""
    return [
        key for key in changed_settings(old, new) if _matches(key, _SCORING) and key not in _CODE
    ]


def scoring_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A line for each change that keeps the evaluations of two records from being compared."""
    overridden = {f"sampling.{name}" for name in new["resolved"]["eval.sampling"]}
    changes = changed_settings(old, new)
    return [changes[key] for key in changes if _matches(key, _SCORING) and key not in overridden]


def is_reward_key(key: str) -> bool:
    return _matches(key, _REWARD)


def comparable_lines(record: Mapping[str, Any], lines: Sequence[Line]) -> list[list[Line]]:
    """The lines of metrics, split wherever the run changed how it scores."""
    pairs = itertools.pairwise(record["history"])
    splits = [_first_evaluation(new) for old, new in pairs if scoring_changes(old, new)]
    parts = itertools.groupby(lines, key=lambda line: sum(line["step"] >= at for at in splits))
    return [list(part) for _, part in parts]


def _first_evaluation(entry: Mapping[str, Any]) -> int:
    return int(entry.get("from_evaluation", entry["from_step"]))


def _endpoint_changes(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """In training an endpoint may move. Elsewhere, what it answers is the result."""
    moved = []
    for key, new in wanted["resolved"].items():
        old = stored["resolved"].get(key)
        if _matches(key, _API) and old and new:
            moved += [
                f"{key}.{name}: was {old[name]!r}, now {new[name]!r}"
                for name in ("base_url", "drop_fields", "extra_fields")
                if name in old and not same_but_for_secrets(old[name], new[name])
            ]
    return moved


def _history_entry(record: dict[str, Any], step: int) -> dict[str, Any]:
    return {"from_step": step, **{key: record[key] for key in ("resolved", "fingerprints")}}


def changed_settings(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """A line for each key that is not free and differs in meaning."""
    old, new = stored["resolved"], wanted["resolved"]
    old_prints, new_prints = stored["fingerprints"], wanted["fingerprints"]
    changes = {}
    for key in sorted(old_prints.keys() | new_prints.keys()):
        if key in _CODE and not (key in old_prints and key in new_prints):
            continue  # earlier releases knew only the code of a file.py:Name
        if old_prints.get(key) != new_prints.get(key):
            changes[key] = f"{key}: the content differs"
            if old.get(key) != new.get(key):
                changes[key] += f" (was {old.get(key)!r}, now {new.get(key)!r})"
    # A key that only one side has comes from another release, or from a policy that is new.
    for key in sorted(old.keys() & new.keys() - new_prints.keys()):
        before, now = old[key], new[key]
        if key == "data.columns":  # the same holds for the keys of this table
            shared = before.keys() & now.keys()
            before, now = ({name: side[name] for name in shared} for side in (before, now))
        if not same_but_for_secrets(_meaning(key, before), _meaning(key, now)):
            changes[key] = f"{key}: was {old[key]!r}, now {new[key]!r}"
    return changes


def _meaning(key: str, value: Any) -> Any:
    """The part of a value that results depend on."""
    if _matches(key, _API):
        return value is not None
    if _matches(key, ("agent", "reward", "algorithm.name", "algorithm.loss")) and value:
        # A file.py:Name may move.
        return Path(value).name if isinstance(value, str) else sorted(Path(v).name for v in value)
    return None if _matches(key, _FREE) else value


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _prefixed_policies(config: Config) -> dict[str, PolicyConfig]:
    return {policy_key(name, ""): policy for name, policy in config.all_policies().items()}


def _file_fingerprints(config: Config) -> dict[str, str]:
    """Local models, templates and code are known by content, so they may move."""
    fingerprints = {}
    for key, specs in (("agent", [config.agent]), ("reward", reward_specs(config))):
        sources = dict.fromkeys(_code_file(spec.rpartition(":")[0]) for spec in specs)
        code = [file for file in sources if file and file.is_file()]
        if code:
            fingerprints[f"{key}'s file"] = _sampled_digest(code)
    for prefix, policy in _prefixed_policies(config).items():
        model = Path(policy.model)
        if policy.api is None and model.is_dir():
            files = [file for pattern in _MODEL_FILES for file in model.glob(pattern)]
            fingerprints[f"{prefix}model"] = _sampled_digest(sorted(files))
        for key in ("chat_template", "response_template"):
            template = getattr(policy, key)
            if template and Path(template).is_file():
                fingerprints[f"{prefix}{key}"] = _sampled_digest([Path(template)])
    return fingerprints


def _code_file(source: str) -> Path | None:
    """The file of `file.py` or of a user's module. No module is imported for this."""
    if source.endswith(".py"):
        return Path(source)
    if source.partition(".")[0] in OWN_PACKAGES:  # an upgrade is no change of the user's
        return None
    file = getattr(sys.modules.get(source), "__file__", None)
    return Path(file) if file else None


def _sampled_digest(paths: list[Path], blocks: int = 64, block_size: int = 16384) -> str:
    """Covers all of a file up to 1 MiB, and evenly spaced blocks of a larger one."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(block_size, size // blocks)):
                file.seek(offset)
                digest.update(file.read(block_size))
    return digest.hexdigest()


def _without_rows(config: Config) -> Config:
    """Rows that were passed from Python are not copied into the record."""
    data = DataConfig(**config.data.model_dump(mode="json", exclude_unset=True))
    return config.model_copy(update={"data": data})


def _jsonable(value: Any) -> Any:
    plain = to_jsonable_python(value, fallback=lambda item: f"<{type(item).__name__}>")
    return without_secrets(plain)
