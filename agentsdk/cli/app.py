"""The commands and their arguments."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentsdk.errors import AgentSDKError

if TYPE_CHECKING:
    from agentsdk.config import Config

app = typer.Typer(
    help="Train LLM agents, alone or in teams, with reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG.toml] [key=value ...]", help="A config, then keys to change."),
]
Shuffle = Annotated[bool, typer.Option("--rollout-shuffle", help="Set data.shuffle.")]
ShuffleSeed = Annotated[int | None, typer.Option("--rollout-seed", help="Set data.seed.")]


def main() -> None:
    if "" not in sys.path:
        sys.path.append("")  # `module:Name` finds modules in the current folder, as Python would
    try:
        app(prog_name="agentsdk")
    except AgentSDKError as error:
        from agentsdk.cli.display import printable

        sys.exit(f"error: {printable(str(error))}")


@app.command()
def init(folder: Path) -> None:
    """Write a working agent, config and data to edit."""
    from agentsdk.starter import init

    init(folder)
    print(f"Wrote {folder}. Train it with: agentsdk train {folder / 'config.toml'}")


@app.command()
def train(settings: Settings = None, shuffle: Shuffle = False, seed: ShuffleSeed = None) -> None:
    """Train, or resume where `out` holds a checkpoint."""
    from agentsdk.cli import display

    config = _config(settings, shuffle, seed)
    with display.progress("training", config.steps) as bar:
        import agentsdk_trainers

        result = agentsdk_trainers.train(config, on_metrics=bar.show_step)
    display.before_and_after(result.metrics)
    print(f"The model is in {result.model}. Look at the run with: agentsdk view {result.out}")


@app.command()
def rollout(settings: Settings = None, shuffle: Shuffle = False, seed: ShuffleSeed = None) -> None:
    """Run every row of data.train once, with no training."""
    from agentsdk import commands
    from agentsdk.cli import display

    config = _config(settings, shuffle, seed)
    with display.progress("rows") as bar:
        result = commands.rollout(config, on_progress=bar.show_count)
    display.metrics(result.metrics)
    print(f"The rollouts are in {result.out}. Look at them with: agentsdk view {result.out}")


@app.command("eval")
def evaluate(settings: Settings = None) -> None:
    """Evaluate on data.eval, or else on data.train."""
    from agentsdk import commands
    from agentsdk.cli import display

    config = _config(settings)
    with display.progress("rows") as bar:
        result = commands.evaluate(config, on_progress=bar.show_count)
    display.metrics(result.metrics)
    print(f"The rollouts are in {result.out}. Look at them with: agentsdk view {result.out}")


@app.command()
def data(files: list[str]) -> None:
    """Print the rows as an agent gets them, as JSON Lines."""
    from agentsdk.cli.display import printable
    from agentsdk.data import load_rows

    try:
        for row in load_rows(files):
            print(printable(json.dumps(row, ensure_ascii=False, default=str)))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@app.command()
def agents() -> None:
    """List the agents that can be named."""
    from agentsdk.agent import list_agents

    known = list_agents()
    width = max(map(len, known), default=0)
    for name, agent in known.items():
        summary = (agent.__doc__ or "").strip().partition("\n")[0]
        print(f"{name:{width}}  {summary}")
        for key, option in agent.Options.model_fields.items():
            default = "" if option.is_required() else f" = {option.default!r:.60}"
            print(f"{'':{width}}    agent_options.{key}{default}")


@app.command()
def doctor(settings: Settings = None) -> None:
    """Show versions and devices, and check that the parts of a config fit together."""
    from agentsdk.cli.display import printable
    from agentsdk.doctor import diagnose

    healthy = True
    for finding in diagnose(_config(settings) if settings else None):
        print(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.name}: {printable(finding.detail)}")
        healthy = healthy and finding.ok
    raise typer.Exit(0 if healthy else 1)


@app.command()
def view(run: Path, port: Annotated[int, typer.Option(min=0, max=65535)] = 8765) -> None:
    """Serve a page that shows a run, live, on this machine alone."""
    from agentsdk import commands

    commands.view(run, port)


def _config(settings: list[str] | None, shuffle: bool = False, seed: int | None = None) -> "Config":
    from agentsdk.config.loading import load_config

    overrides = list(settings or ())
    is_file = overrides and ("=" not in overrides[0] or os.path.exists(overrides[0]))  # noqa: PTH110
    file = overrides.pop(0) if is_file else None
    overrides += ["data.shuffle=true"] * shuffle + [f"data.seed={seed}"] * (seed is not None)
    return load_config(file, overrides)
