"""Finds the reward functions of a row, and gives each its `reward_options`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentsdk.agent import trl, verl
from agentsdk.common.log import warn_once
from agentsdk.common.registry import Registry
from agentsdk.config import Config
from agentsdk.config.run import reward_name, reward_specs
from agentsdk.errors import ConfigError, DataError, did_you_mean

REWARDS: Registry[Callable[..., Any]] = Registry("reward")

_made: dict[tuple[Callable[..., Any], str], Callable[..., Any]] = {}
"""What each factory gave for its options. It may have loaded a model, so it is called once."""


@dataclass(frozen=True, slots=True)
class RewardFunction:
    name: str
    function: Callable[..., Any]
    options: Mapping[str, Any]


def find_rewards(config: Config, data_source: object) -> list[RewardFunction]:
    """The configured rewards, or the one named like the row's `data_source`, or `math`."""
    rewards = []
    for spec in _specs(config, data_source):
        name, function = reward_name(spec), REWARDS.resolve(spec)
        options = _options(config, name, function)
        if _is_factory(function, frozenset(options)):
            function, options = _make(name, function, options), {}
        rewards.append(RewardFunction(name, function, options))
    return rewards


def optional_components(config: Config) -> set[str]:
    """Those of TRL's functions in a list, whose None means that the function does not apply."""
    if not isinstance(config.reward, list):
        return set()
    rewards = find_rewards(config, data_source=None)
    return {reward.name for reward in rewards if trl.is_reward_func(reward.function)}


def check_options(config: Config, data_sources: Iterable[object]) -> None:
    """Refuse an option that none of the rewards would get."""
    if not config.reward_options:
        return
    specs = dict.fromkeys(spec for source in data_sources for spec in _specs(config, source))
    named = {name for spec in specs for name in _parameters(REWARDS.resolve(spec))}
    names = [reward_name(spec) for spec in specs]
    for key, value in config.reward_options.items():
        if key not in named and not (key in names and isinstance(value, dict)):
            raise ConfigError(
                f"reward_options.{key} is not an argument of the reward {' or '.join(names)}."
                f"{did_you_mean(key, [*named, *names])} To pass it in **kwargs, write "
                f"reward_options.{names[0]}.{key}."
            )


def _specs(config: Config, data_source: object) -> list[str]:
    if config.reward:
        return reward_specs(config)
    if data_source in REWARDS.names():
        return [str(data_source)]
    if data_source is not None:
        others = set(REWARDS.names()) - {"math"}
        if hint := did_you_mean(str(data_source).lower(), others, cutoff=0.85):
            raise DataError(
                f"There is no reward with the name of the data_source {data_source!r}.{hint} "
                "To grade the rows as mathematics, set reward=math."
            )
        warn_once(
            f"There is no reward with the name of the data_source {data_source!r}, so 'math' "
            "grades it."
        )
    return ["math"]


@functools.lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that can be given by name."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _options(config: Config, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """A function takes the keys that it has parameters for, and the table under its own name."""
    given = config.reward_options
    if not given:
        return {}
    parameters = _parameters(function)
    own = given[name] if name not in parameters and isinstance(given.get(name), dict) else {}
    for key in own.keys() - parameters.keys():
        try:
            inspect.signature(function).bind_partial(**{key: None})
        except TypeError:
            raise ConfigError(
                f"reward_options.{name}.{key} is not an argument of the reward {name}."
                f"{did_you_mean(key, parameters)}"
            ) from None
    options = {key: value for key, value in given.items() if key in parameters} | own
    return {key: _typed(value, parameters.get(key)) for key, value in options.items()}


def _typed(value: Any, parameter: inspect.Parameter | None) -> Any:
    """On the command line, `1e-3` is text until a parameter's type or default says otherwise."""
    if parameter is None or not isinstance(value, str):
        return value
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    kinds = {*annotation.split(" | "), type(parameter.default).__name__}
    if kinds & {"int", "float"} and "str" not in kinds:
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
        raise ConfigError(f"reward_options.{parameter.name} must be a number, not {value!r:.40}.")
    return value


@functools.lru_cache(maxsize=256)
def _is_factory(function: Callable[..., Any], options: frozenset[str]) -> bool:
    """Whether it makes the reward function, as TRL's `get_soft_overlong_punishment` does."""
    if inspect.isclass(function):
        return True
    if trl.is_reward_func(function) or verl.is_compute_score(function):
        return False
    signature = inspect.signature(function)
    first = next(iter(signature.parameters), None)
    return first is None or first in options or "Callable" in str(signature.return_annotation)


def _make(name: str, factory: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    key = (factory, repr(options))
    if key not in _made:
        for parameter in _parameters(factory).values():
            if parameter.default is parameter.empty and parameter.name not in options:
                raise ConfigError(
                    f"The reward {name} needs the argument {parameter.name!r}. Set "
                    f"reward_options.{parameter.name}."
                )
        made = factory(**options)
        if not callable(made):
            raise ConfigError(
                f"The reward {name} takes no response, so it must return the reward function, "
                f"and not {made!r:.40}."
            )
        # Signatures are cached by the function, and a dataclass has no hash.
        _made[key] = made.__call__ if made.__hash__ is None else made
    return _made[key]
