"""`agentsdk rollout`, `eval` and `view` as Python calls."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from agentsdk.agent.agent import Agent
from agentsdk.common.log import logger, run_warnings
from agentsdk.common.threads import run_sync
from agentsdk.config import Config
from agentsdk.config.loading import ConfigSource, load_config
from agentsdk.data import Rows, draw_order, load_data, shuffle_seed
from agentsdk.engines import open_engine
from agentsdk.engines.base import Engine
from agentsdk.records import Rollout
from agentsdk.runner.health import Health, check_roles
from agentsdk.runner.metrics import evaluation_metrics, summarize
from agentsdk.runner.runner import Runner, check_agents
from agentsdk.runner.window import Window, background_tasks, read_draws
from agentsdk.runner.workers import open_runner

if TYPE_CHECKING:
    from agentsdk.store import RunFolder

Progress = Callable[[int, int], None]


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

    Args:
        config: A `Config`, the path of a TOML file, or a dict of keys.
        agent: The agent class, in place of the one that the config names.
        on_progress: Called with the number of stored rows and the total.

    Example:
        rollouts = list(read_rollouts(rollout("config.toml").out))
    """
    return _run(config, "rollout", agent, on_progress)


def evaluate(
    config: ConfigSource, *, agent: type[Agent] | None = None, on_progress: Progress | None = None
) -> Result:
    """Evaluate on `data.eval`, or else on `data.train`. A stopped evaluation resumes.

    Args:
        config: A `Config`, the path of a TOML file, or a dict of keys.
        agent: The agent class, in place of the one that the config names.
        on_progress: Called with the number of stored rows and the total.

    Example:
        print(evaluate("config.toml").metrics["eval/reward"])
    """
    return _run(config, "eval", agent, on_progress)


def view(run_folder: str | PathLike[str], port: int = 0) -> None:
    """Serve the viewer on loopback until interrupted.

    Args:
        run_folder: The folder that the config's `out` names.
        port: The port to listen on. 0 takes any free one.

    Example:
        view("runs/quickstart", port=8765)
    """
    from agentsdk.viewer import serve

    serve(Path(run_folder), port)


def _run(
    config: ConfigSource,
    kind: Literal["rollout", "eval"],
    agent: type[Agent] | None,
    on_progress: Progress | None,
) -> Result:
    async def run() -> Result:
        with run_warnings():
            return await _run_once(load_config(config), kind, agent, on_progress)

    return run_sync(run)


async def _run_once(
    config: Config,
    kind: Literal["rollout", "eval"],
    agent: type[Agent] | None,
    on_progress: Progress | None,
) -> Result:
    from agentsdk.store import RunFolder

    key = "eval" if kind == "eval" and config.data.eval is not None else "train"
    rows = load_data(config.data, getattr(config.data, key))
    check_agents(config, rows, agent)
    config = config.model_copy(update={"out": _own_folder(config, kind)})
    fingerprints = {f"data.{key}": rows.fingerprint}
    if agent:  # the config does not name it
        fingerprints["agent"] = agent.__qualname__
    with RunFolder(config, kind, fingerprints) as folder:
        stored = [_without_tokens(folder.read_step(step)) for step in folder.stored_steps()]
        if sum(len({r.row for r in chunk}) for chunk in stored) < len(rows):
            async with AsyncExitStack() as stack:
                runner = await _open_runner(stack, config, agent, folder)
                progress = on_progress or (lambda done, total: None)
                await _run_the_rest(runner, rows, folder, stored, kind == "eval", progress)
        else:
            logger.warning(
                "Nothing was run: these are the results stored in %s. After a change to the "
                "agent's or the reward's code, set out= to a new folder.",
                folder.path,
            )
        rollouts = [rollout for chunk in stored for rollout in chunk]
        check_roles(rollouts, config)
        weights = config.algorithm.reward_weights
        if kind == "eval":
            metrics = evaluation_metrics(rollouts, weights, config.eval)
        else:
            metrics = summarize(rollouts, weights)
        if not folder.metrics():
            folder.write_metrics({"step": len(stored), **metrics})
        return Result(folder.path, metrics)


def _own_folder(config: Config, kind: str) -> Path:
    """A config that has trained can be evaluated as it is: the results go beside its run."""
    from agentsdk.store.record import RECORD, read_record

    out = config.out
    if "out" not in config.model_fields_set:
        return out.with_name(kind)
    if not (out / RECORD).is_file() or read_record(out)["kind"] != "train":
        return out
    trained = out / "model"
    if trained.is_dir() and Path(config.model).resolve() != trained.resolve():
        logger.info("Running %s. The model that was trained is %s.", config.model, trained)
    return out.with_name(f"{out.name}-{kind}")


async def _open_runner(
    stack: AsyncExitStack, config: Config, agent: type[Agent] | None, folder: "RunFolder"
) -> Runner:
    # Nothing is trained here, and an adapter that has not been trained changes nothing.
    bases = [(base, open_engine(config, base.frozen())) for base in config.bases()]
    engines: dict[str, Engine] = {name: engine for base, engine in bases for name in base}
    # Before any weights load, so that a bad template is reported at once.
    policies = Runner(config, engines, agent=agent, started=folder.started).policies
    for name, policy in policies.items():
        folder.save_tokenizer(name, policy.template.tokenizer)
    for _, engine in bases:
        await stack.enter_async_context(engine)
    return await stack.enter_async_context(open_runner(config, engines, agent, folder.started))


async def _run_the_rest(
    runner: Runner,
    rows: Rows,
    folder: "RunFolder",
    stored: list[list[Rollout]],
    evaluation: bool,
    on_progress: Progress,
) -> None:
    """Groups are stored in chunks, numbered as steps. An interruption loses the unstored ones."""
    config = runner.config
    done = sum(len({rollout.row for rollout in chunk}) for chunk in stored)
    seed, n = (None, config.eval.n) if evaluation else (shuffle_seed(config), config.rollout.n)
    size, first = max(1, min(config.rollout.concurrency, 256) // n), len(stored) + 1
    draws = read_draws(rows, (draw_order(i, len(rows), seed) for i in range(done, len(rows))))
    chunk: list[Rollout] = []
    health = Health(config)
    on_progress(done, len(rows))
    async with background_tasks() as tasks:
        with_steps = ((draw, first + place // size) for place, draw in enumerate(draws))
        async for group in Window(runner, tasks, evaluation).slide(with_steps):
            chunk, done = chunk + group, done + 1
            if len(chunk) == size * n or done == len(rows):
                # With the chunk before, so that a last chunk of one bad row cannot stop every try.
                health.review(chunk, earlier=stored[-1] if stored else ())
                folder.write_rollouts(len(stored) + 1, chunk)
                stored.append(_without_tokens(chunk))
                chunk = []
                on_progress(done, len(rows))


def _without_tokens(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """What the metrics need, so that memory does not grow with the text of the whole run."""
    bulk: dict[str, Any] = dict.fromkeys(
        ("token_ids", "loss_mask", "logprobs", "versions", "messages"), ()
    )
    return [replace(r, samples=[replace(s, **bulk) for s in r.samples]) for r in rollouts]
