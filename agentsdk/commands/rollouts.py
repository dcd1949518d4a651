"""`agentsdk rollout`, `eval` and `view` as Python calls."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

from agentsdk.agent.agent import Agent
from agentsdk.commands.chunks import Chunks, Progress
from agentsdk.commands.sampling import open_sampling
from agentsdk.commands.weights import (
    check_mixed_policies,
    evaluation_folder,
    kept_step,
    warn_of_other_scoring,
)
from agentsdk.common.log import logger, run_warnings
from agentsdk.common.threads import run_sync
from agentsdk.config import Config
from agentsdk.config.kept_steps import parse_kept_step
from agentsdk.config.keys import parse_override
from agentsdk.config.loading import ConfigSource, load_config
from agentsdk.data import Rows, load_data
from agentsdk.errors import RunError
from agentsdk.records import Rollout
from agentsdk.runner.agents import Agents
from agentsdk.runner.group_scores import scores_groups
from agentsdk.runner.metrics import Metrics, evaluation_metrics, summarize
from agentsdk.runner.retries import describe_missing
from agentsdk.runner.roles import RoleCheck
from agentsdk.runner.runner import check_agents
from agentsdk.runtime.start import step_fingerprints
from agentsdk.store import RunFolder
from agentsdk.store.old_defaults import with_old_defaults
from agentsdk.store.steps import SavedStep, Step, check_agent_is_named, is_training_run


@dataclass(frozen=True)
class Result:
    """What `rollout` and `evaluate` return.

    Attributes:
        out: The run folder, which `read_rollouts` opens.
        metrics: The metrics over all its rollouts.

    Example:
        print(evaluate("config.toml").metrics["eval/reward"])
    """

    out: Path
    metrics: dict[str, float]


def rollout(
    config: ConfigSource, *, agent: type[Agent] | None = None, on_progress: Progress | None = None
) -> Result:
    """Run a group on every row of `data.train`, with no training. A stopped run resumes.

    If a service failure leaves rows without a result, this raises, and the next call runs them.

    Args:
        config: A `Config`, the path of a TOML file, or a dict of keys.
        agent: The agent class, in place of the one that the config names.
        on_progress: Called with the number of stored rows and the total.

    Example:
        rollouts = list(read_rollouts(rollout("config.toml").out))
    """
    return _run(config, "rollout", agent, on_progress)


def evaluate(
    config: ConfigSource,
    *,
    agent: type[Agent] | None = None,
    on_progress: Progress | None = None,
    step: Step = None,
    overrides: Sequence[str] = (),
) -> Result:
    """Evaluate on `data.eval`, or else on `data.train`.

    A stopped evaluation resumes, and a finished one runs again. If a service failure leaves rows
    without a result, this raises, and the next call runs them. Scores on the rows that a run
    trained on are reported under `eval/train_rows/`.

    Args:
        config: A `Config`, the path of a TOML file, a dict of keys, or the folder of a training
            run, whose policies are then loaded from its checkpoint.
        agent: The agent class, in place of the one that the config names.
        on_progress: Called with the number of stored rows and the total.
        step: For a training run, the step's number or "best". By default, the latest checkpoint.
        overrides: Keys of the config to change, as in "data.eval=other.jsonl".

    Example:
        print(evaluate("runs/x", step=40).metrics["eval/reward"])
    """
    return _run(config, "eval", agent, on_progress, step, overrides)


def view(run_folder: str | PathLike[str] | Sequence[str | PathLike[str]], port: int = 0) -> None:
    """Serve the viewer on loopback until interrupted.

    Args:
        run_folder: The folder that the config's `out` names, or a list of such folders to compare.
        port: The port to listen on. 0 takes any free one.

    Example:
        view("runs/quickstart", port=8765)
    """
    from agentsdk.viewer import serve

    serve(run_folder, port)


def _run(
    config: ConfigSource,
    kind: Literal["rollout", "eval"],
    agent: type[Agent] | None,
    on_progress: Progress | None,
    step: Step = None,
    overrides: Sequence[str] = (),
) -> Result:
    async def run() -> Result:
        with run_warnings():
            if kind == "eval":
                _warn_of_idle_seed(overrides)
            saved = kept_step(config, step, overrides) if kind == "eval" else None
            if saved is None:
                loaded = load_config(config, overrides)
                check_mixed_policies(loaded)
                return await _run_once(loaded, kind, agent, on_progress, None)
            with closing(saved):
                if agent is None:
                    check_agent_is_named(saved.run, saved.config)
                warn_of_other_scoring(saved)
                return await _run_once(saved.config, kind, agent, on_progress, saved)

    return run_sync(run)


async def _run_once(
    config: Config,
    kind: Literal["rollout", "eval"],
    agent: type[Agent] | None,
    on_progress: Progress | None,
    saved: SavedStep | None,
) -> Result:
    key = "eval" if kind == "eval" and config.data.eval is not None else "train"
    rows = load_data(config.data, getattr(config.data, key))
    check_agents(config, rows, agent, must_run=saved is None)
    fingerprints = {f"data.{key}": rows.fingerprint} | step_fingerprints(config)
    if saved:
        fingerprints["step"] = saved.fingerprint
    if agent:  # the config does not name it
        fingerprints["agent"] = agent.__qualname__
    training_rows = key == "train" and (saved is not None or is_training_run(config.out))
    out = evaluation_folder(saved, fingerprints) if saved else _own_folder(config, kind)
    config = with_old_defaults(config.model_copy(update={"out": out}))

    with RunFolder(config, kind, fingerprints, started=saved.started if saved else None) as folder:
        chunks = Chunks(config, rows, folder, kind == "eval", on_progress or (lambda *_: None))
        # A kept step's roles were checked in training, which also plays those of `score_group`.
        roles = RoleCheck(config, folder.stored_rollouts, policies=() if saved else None)
        nothing_to_do = not chunks.missing_rows and folder.has_final_metrics()
        if nothing_to_do:
            folder.refuse_changes("Set out= to a new folder.")
            logger.warning(
                "Nothing was run: these are the rollouts stored in %s. To sample new ones, set "
                "out= to a new folder.",
                folder.path,
            )
        elif chunks.missing_rows:
            sampling = open_sampling(
                config, agent, folder.started, saved, has_images=rows.has_images
            )
            async with sampling as runner:
                for name, policy in runner.policies.items():
                    folder.save_tokenizer(name, policy.template.tokenizer)
                # The agent of a kept step sees that step, as it did in training.
                await chunks.run_missing(runner, saved.step if saved else None, roles)

        rollouts = chunks.rollouts
        # `score_group` may leave its judge idle in an evaluation, as `rank_group` does.
        may_skip_roles = kind == "eval" and _any_scores_groups(config, rows, agent)
        if not chunks.missing_rows and not may_skip_roles:
            roles.finish()
        _warn_of_idle_weights(rollouts, config.algorithm.reward_weights)
        metrics = _measure(rollouts, config, kind, training_rows)
        if not nothing_to_do:
            folder.replace_metrics({"step": len(folder.stored_steps()), **metrics})
        if chunks.missing_rows:
            raise RunError(
                f"The result in {folder.path} is incomplete: {describe_missing(rollouts)}\n"
                "The same command runs only what is missing."
            )
        return Result(folder.path, metrics)


def _warn_of_idle_seed(overrides: Sequence[str]) -> None:
    keys = [parse_override(override)[0] for override in overrides]
    if ("seed",) in keys and ("eval", "seed") not in keys:
        logger.warning("An evaluation does not use `seed`. For other samples, set eval.seed.")


def _any_scores_groups(config: Config, rows: Rows, agent: type[Agent] | None) -> bool:
    agents = Agents(config, agent)
    return any(scores_groups(agents.find(name)) for name in rows.fields_by_agent())


def _warn_of_idle_weights(rollouts: Sequence[Rollout], weights: Mapping[str, float]) -> None:
    """No error, since a weight may name a component that only training gives."""
    given = {name for rollout in rollouts for name in rollout.rewards}
    given |= {name for rollout in rollouts for sample in rollout.samples for name in sample.rewards}
    idle, left_out = sorted(weights.keys() - given), sorted(given - weights.keys())
    if idle and left_out:
        logger.warning(
            f"algorithm.reward_weights names {', '.join(idle)}, which no rollout has, and the "
            f"total leaves out {', '.join(left_out)}. If a name is misspelt, the total is wrong."
        )


def _measure(rollouts: list[Rollout], config: Config, kind: str, training_rows: bool) -> Metrics:
    weights = config.algorithm.reward_weights
    if kind == "eval":
        return evaluation_metrics(rollouts, weights, config.eval, training_rows)
    incomplete = any(rollout.engine_failed for rollout in rollouts)
    return summarize(rollouts, weights) | {"rollout/incomplete": int(incomplete)}


def _own_folder(config: Config, kind: str) -> Path:
    """A config that has trained can be evaluated as it is: the results go beside its run."""
    out = config.out
    if "out" not in config.model_fields_set:
        return out.with_name(kind)
    if not is_training_run(out):
        return out
    is_exported = out.resolve() in Path(config.adapter or config.model).resolve().parents
    if not is_exported and parse_kept_step(config.model) is None:
        logger.warning(
            f"Running {config.model}, which is not trained. To evaluate the trained policies, "
            f"use: agentsdk eval {out}"
        )
    return out.with_name(f"{out.name}-{kind}")
