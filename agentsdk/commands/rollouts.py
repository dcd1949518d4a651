"""`agentsdk rollout`, `eval` and `view` as Python calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from agentsdk.agent.agent import Agent
from agentsdk.common.log import logger
from agentsdk.common.threads import gather, run_sync
from agentsdk.config import Config
from agentsdk.config.loading import load_config
from agentsdk.data import Rows, draw_order, load_rows
from agentsdk.engines import open_engine
from agentsdk.engines.base import Engine
from agentsdk.records import Rollout
from agentsdk.runner.metrics import evaluation_metrics, summarize
from agentsdk.runner.runner import Draw, Runner, check_agents, check_failures, check_roles

if TYPE_CHECKING:
    from agentsdk.store import RunFolder

ConfigSource = Config | str | PathLike[str] | Mapping[str, Any]
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Result:
    """The run folder, which `read_rollouts` opens, and the metrics over all its rollouts."""

    out: Path
    metrics: dict[str, float]


def rollout(
    config: ConfigSource, *, agent: type[Agent] | None = None, on_progress: Progress | None = None
) -> Result:
    """Run a group on every row of `data.train`, with no training. It goes on where it stopped."""
    return run_sync(_run_once, load_config(config), "rollout", agent, on_progress)


def evaluate(
    config: ConfigSource, *, agent: type[Agent] | None = None, on_progress: Progress | None = None
) -> Result:
    """Evaluate on `data.eval`, or else on `data.train`. It goes on where it stopped."""
    return run_sync(_run_once, load_config(config), "eval", agent, on_progress)


def view(run_folder: str | PathLike[str], port: int = 0) -> None:
    """Serve the viewer on loopback until interrupted. Port 0 is any free one."""
    from agentsdk.viewer import serve

    serve(Path(run_folder), port)


async def run_rows(
    runner: Runner, rows: Rows, *, step: int, evaluation: bool, places: Sequence[int] | None = None
) -> list[Rollout]:
    """One group for each row, or for those at `places`, in their order."""
    places = range(len(rows)) if places is None else places
    draws = [Draw(row, 0, fields) for row, fields in zip(places, rows.take(places), strict=True)]
    groups = await gather(*(runner.run_group(d, step=step, evaluation=evaluation) for d in draws))
    return [rollout for group in groups for rollout in group]


def shuffle_seed(config: Config) -> int | None:
    """None where the rows of `data.train` keep their order."""
    seed = config.seed if config.data.seed is None else config.data.seed
    return seed if config.data.shuffle else None


async def _run_once(
    config: Config,
    kind: Literal["rollout", "eval"],
    agent: type[Agent] | None,
    on_progress: Progress | None,
) -> Result:
    from agentsdk.store import RunFolder

    key = "eval" if kind == "eval" and config.data.eval is not None else "train"
    rows = load_rows(getattr(config.data, key))
    check_agents(config, rows, agent)
    config = config.model_copy(update={"out": _own_folder(config, kind)})
    if config.rollout.workers:
        logger.warning("rollout.workers is for training: here the agents run in this process.")
    fingerprints = {f"data.{key}": rows.fingerprint}
    if agent:  # the config does not name it
        fingerprints["agent"] = agent.__qualname__
    with RunFolder(config, kind, fingerprints) as folder:
        stored = [_without_tokens(folder.read_step(step)) for step in folder.stored_steps()]
        if sum(len({r.row for r in chunk}) for chunk in stored) < len(rows):
            async with AsyncExitStack() as stack:
                runner = await _open_runner(stack, config, agent, folder)
                await _run_the_rest(runner, rows, folder, stored, kind == "eval", on_progress)
        else:
            logger.warning(
                "Nothing was run: these are the results stored in %s. After a change to the "
                "agent's or the reward's code, set out= to a new folder.",
                folder.path,
            )
        rollouts = [rollout for chunk in stored for rollout in chunk]
        check_roles(rollouts, config)
        measure = evaluation_metrics if kind == "eval" else summarize
        metrics = measure(rollouts, config.algorithm.reward_weights)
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
    frozen = {"frozen": True, "lora": None}
    loaded = [{k: p.model_copy(update=frozen) for k, p in base.items()} for base in config.bases()]
    bases = [(policies, open_engine(config, policies)) for policies in loaded]
    engines: dict[str, Engine] = {name: engine for base, engine in bases for name in base}
    runner = Runner(config, engines, agent=agent, started=folder.started)
    for name, policy in runner.policies.items():
        folder.save_tokenizer(name, policy.template.tokenizer)
    for _, engine in bases:
        await stack.enter_async_context(engine)
    return await stack.enter_async_context(runner)


async def _run_the_rest(
    runner: Runner,
    rows: Rows,
    folder: "RunFolder",
    stored: list[list[Rollout]],
    evaluation: bool,
    on_progress: Progress | None,
) -> None:
    """Rows are run and stored in chunks, numbered as steps, so an interruption loses one chunk."""
    config = runner.config
    done = sum(len({rollout.row for rollout in chunk}) for chunk in stored)
    seed = None if evaluation else shuffle_seed(config)
    size = max(
        1,
        min(config.rollout.concurrency, 256) // (config.eval.n if evaluation else config.rollout.n),
    )
    for start in range(done, len(rows), size):
        if on_progress:
            on_progress(start, len(rows))
        draws, step = range(start, min(start + size, len(rows))), len(stored) + 1
        places = [draw_order(draw, len(rows), seed)[1] for draw in draws]
        rollouts = await run_rows(runner, rows, step=step, evaluation=evaluation, places=places)
        # With the chunk before, so that a last chunk of one bad row cannot stop every try.
        check_failures([*(r for chunk in stored[-1:] for r in chunk), *rollouts], config)
        folder.write_rollouts(step, rollouts)
        stored.append(_without_tokens(rollouts))
    if on_progress:
        on_progress(len(rows), len(rows))


def _without_tokens(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """What the metrics need, so that memory does not grow with the text of the whole run."""
    bulk: dict[str, Any] = dict.fromkeys(
        ("token_ids", "loss_mask", "logprobs", "versions", "messages"), ()
    )
    return [replace(r, samples=[replace(s, **bulk) for s in r.samples]) for r in rollouts]
