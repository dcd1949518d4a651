"""Finds agents, rewards, estimators and losses by name, `file.py:Name` or `module:Name`."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from agentsdk.errors import ConfigError, did_you_mean

T = TypeVar("T")
Registered = TypeVar("Registered")


class Registry(Generic[T]):
    """Names given by decorator, or by an entry point in the group `agentsdk.<kind>s`."""

    def __init__(self, kind: str, group: str | None = None) -> None:
        self.kind = kind
        self._group = group or f"agentsdk.{kind}s"
        self._items: dict[str, Any] = {}
        self._builtins: dict[str, Any] = {}

    def register_builtin(self, name: str) -> Callable[[Registered], Registered]:
        """For a name of ours that users may have taken already: theirs wins."""

        def decorate(item: Registered) -> Registered:
            self._builtins[name] = item
            return item

        return decorate

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """A decorator that gives a class or function a name for use in a config.

        Args:
            name: The name.

        Example:
            @register_reward("exact")
            def exact(response, answer):
                return float(response.strip() == answer)
        """
        if not isinstance(name, str):
            raise ConfigError(f'Give the {self.kind} a name, as in @register("my_{self.kind}").')

        def decorate(item: Registered) -> Registered:
            # The same definition may run again, in a notebook or as a script and as a module.
            if name in self._items and _definition(self._items[name]) != _definition(item):
                raise self._taken(name, _label(self._items[name]), _label(item))
            for point in self._entry_points.get(name, []):
                if point.value != _label(item):
                    raise self._taken(name, point.value, _label(item))
            self._items[name] = item
            return item

        return decorate

    def names(self) -> list[str]:
        return sorted({*self._builtins, *self._builtin_points, *self._items, *self._entry_points})

    def name_of(self, item: T) -> str:
        """The registered name of `item`, or else its own."""
        names = (name for name, known in (self._builtins | self._items).items() if known is item)
        return next(names, getattr(item, "__name__", type(item).__name__))

    def resolve(self, spec: str) -> T:
        if spec not in self._items and spec in self._entry_points:
            first, *others = self._entry_points[spec]
            if others:
                raise self._taken(spec, first.value, others[0].value)
            self._items[spec] = first.load()
        if spec not in self._items and spec in self._builtin_points:
            self._builtins[spec] = self._builtin_points[spec].load()
        known = self._builtins | self._items
        if spec not in known and ":" not in spec:
            raise ConfigError(
                f"There is no {self.kind} named {spec!r}.{did_you_mean(spec, self.names())} "
                f"Use one of {', '.join(self.names())}, or point to your own as file.py:Name."
            )
        item: T = known[spec] if spec in known else load_object(spec)
        return item

    @functools.cached_property
    def _entry_points(self) -> dict[str, list[EntryPoint]]:
        found: dict[str, list[EntryPoint]] = {}
        for point in entry_points(group=self._group):
            found.setdefault(point.name, []).append(point)
        return found

    @functools.cached_property
    def _builtin_points(self) -> dict[str, EntryPoint]:
        """As `register_builtin`, for what the SDK may not import."""
        return {point.name: point for point in entry_points(group=f"{self._group}.builtin")}

    def _taken(self, name: str, first: str, second: str) -> ConfigError:
        return ConfigError(f"The {self.kind} name {name!r} is taken twice: {first} and {second}.")


def load_object(spec: str) -> Any:
    """Import `file.py:Name` or `module:Name`."""
    source, _, name = spec.rpartition(":")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, name):
        raise ConfigError(f"{source} defines no {name!r}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{name!r} is neither a .py file nor a module.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"There is no module {name!r}. Name a file as file.py:Name.") from error


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    # A name of its own, so that a user's agents.py or math.py shadows nothing.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # the file may import its neighbours
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _label(item: Any) -> str:
    return f"{item.__module__}:{getattr(item, '__qualname__', type(item).__qualname__)}"


def _definition(item: Any) -> tuple[str, str]:
    module, _, name = _label(item).partition(":")
    file = getattr(inspect.getmodule(item), "__file__", None)
    return (str(Path(file).resolve()) if file else module), name
