"""List what programs may rely on, one fact per line, for the code that is installed.

At a release: python -m tests.released.surface > tests/released/surface.txt
"""

import ast
import dataclasses
import importlib
import inspect
import textwrap

import typer
from pydantic import BaseModel

import agentsdk
from agentsdk.cli.app import app

PACKAGES = ("agentsdk", "agentsdk.testing", "agentsdk_agents", "agentsdk_trainers")
# Users call their methods, but never their constructors.
OPENED_BY_THE_SDK = ("agentsdk.Chat", "agentsdk.Team", "agentsdk_trainers.Run")
REQUIRED = " is required"


def facts():
    """Every fact. A change that only adds to the product only adds to these."""
    found = [*_config_keys(agentsdk.Config.model_json_schema()), *_commands(), *_agents()]
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            found += _object(f"{package}.{name}", getattr(module, name))
    return set(found)


def _object(name, value):
    yield name
    if inspect.isclass(value):
        yield from _class(name, value)
    elif callable(value):
        yield from _arguments(name, value)


def _class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("agentsdk")]
    if agentsdk.Agent in ours[1:]:
        ours = ours[: ours.index(agentsdk.Agent)]
        yield f"{name} is an Agent"
    if issubclass(cls, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-2])
    elif not issubclass(cls, BaseModel | dict) and name not in OPENED_BY_THE_SDK:
        yield from _arguments(name, cls)
    for member in {member for base in ours for member in _members(base)}:
        if not member.startswith(("_", "model_config")):
            yield f"{name}.{member}"
            method = getattr(cls, member, None)
            if inspect.isfunction(method) or inspect.ismethod(method):
                yield from _arguments(f"{name}.{member}", method)


def _members(cls):
    """Methods, properties and fields, with those that only `self.name = …` defines."""
    yield from (*vars(cls), *inspect.get_annotations(cls))
    if inspect.isfunction(vars(cls).get("__init__")) and not dataclasses.is_dataclass(cls):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls.__init__)))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and getattr(node.value, "id", None) == "self":
                yield node.attr


def _arguments(name, function):
    yield f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'callable'}"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters, start=1):
        kind, default = parameter.kind, parameter.default
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({'*' if kind is parameter.VAR_POSITIONAL else '**'})"
            continue
        argument = f"{name}({parameter.name})"
        yield argument
        if kind is not parameter.KEYWORD_ONLY:
            yield f"{argument} is argument {place}"
        if default is parameter.empty:
            yield argument + REQUIRED
        elif default is None or isinstance(default, str | int | float | tuple):
            yield f"{argument} defaults to {default!r}"
        else:
            yield f"{argument} is optional"


def _config_keys(schema, prefix="", definitions=None):
    definitions = schema.get("$defs", {}) if definitions is None else definitions
    for name, field in schema.get("properties", {}).items():
        key = prefix + name
        yield f"key {key}"
        if name in schema.get("required", ()):
            yield f"key {key}{REQUIRED}"
        if not isinstance(field.get("default", {}), dict):
            yield f"key {key} defaults to {field['default']!r}"
        for option in field.get("anyOf", [field]):
            yield from (f"key {key} takes {value!r}" for value in option.get("enum", ()))
            named = option.get("additionalProperties")
            inner, infix = (named, ".NAME.") if isinstance(named, dict) else (option, ".")
            if "$ref" in inner:
                section = definitions[inner["$ref"].rpartition("/")[2]]
                yield from _config_keys(section, key + infix, definitions)


def _commands():
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        line = f"$ agentsdk {name}".rstrip()
        yield line
        for parameter in command.params:
            if parameter.param_type_name == "option":
                yield from (f"{line} {flag}" for flag in parameter.opts)
            else:
                yield f"{line} ARGUMENT"


def _agents():
    for name, agent in agentsdk.list_agents().items():
        if agent.__module__.startswith("agentsdk_agents"):
            yield f"agent {name}"
            yield from (f"agent {name} takes {option}" for option in agent.Options.model_fields)


if __name__ == "__main__":
    print(*sorted(facts()), sep="\n")
