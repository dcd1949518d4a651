"""The command line. It imports the rest only once a command runs, so that `--help` is instant."""

from agentsdk.cli.app import main

__all__ = ["main"]
