"""The errors that the SDK raises on purpose. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class AgentSDKError(Exception):
    """Base class. The message names the cause and, where there is one, the fix.

    Example:
        try:
            config = load_config("config.toml")
        except AgentSDKError as error:
            print(error)
    """


class ConfigError(AgentSDKError):
    """A setting, or an agent, reward or model that it names, cannot be used.

    Example:
        raise ConfigError("agent_options.corpus must name a file.")
    """


class DataError(AgentSDKError):
    """A data file or row cannot be read, or can be read in more than one way.

    Example:
        raise DataError("The row has no test cases.")
    """


class EngineError(AgentSDKError):
    """One call to a service failed. The policy is never penalised for it.

    Args:
        message: What failed.
        retryable: Whether another try may succeed.

    Example:
        raise EngineError("The search service answered 503.")
    """

    server = ""
    """Which of an engine's servers failed, where it has several."""
    retry_after: float | None = None
    """Seconds that the service asked us to wait before the next try."""

    def __init__(self, message: str, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable


class Stalled(EngineError):
    """A service gave no answer in time."""


class RunError(AgentSDKError):
    """The whole run must stop: stale weights, too many failures, a full disk, a dead rank.

    Example:
        raise RunError("The judge's budget is used up.")
    """


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error, or nothing if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_error(error: BaseException) -> BaseException:
    """The error itself, or the first one inside the groups that task groups wrap it in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe_error(error: BaseException) -> str:
    first = first_error(error)
    return f"{type(first).__name__}: {first}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that an optional extra provides, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or error.name.partition(".")[0] != module.partition(".")[0]:
            raise
        raise ConfigError(
            f"This needs {module}, which is not installed. In a checkout of agentsdk, "
            f"run: pip install '.[{extra}]'"
        ) from error
