"""Tools named in a config, and those that hold state for one rollout."""

import inspect
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from typing import Any

from agentsdk.common.log import warn_once
from agentsdk.errors import DataError
from agentsdk.tools.tool import Tool, ToolSource, as_tools


@asynccontextmanager
async def open_tools(
    sources: Iterable[str | ToolSource], tools_kwargs: Mapping[str, Any] | None = None
) -> AsyncIterator[list[Tool]]:
    """Open the tools of one rollout.

    A class is a tool with state: its `__call__` is the tool, and its `name` attribute names it.
    Its instance is entered and left if it is a context manager.

    Args:
        sources: Functions, classes, `file.py:Name` or `module:Name`.
        tools_kwargs: A class is made from `tools_kwargs[name]["create_kwargs"]`, as in verl's rows.

    Example:
        async with open_tools([Guess], {"guess": {"create_kwargs": {"secret": 7}}}) as tools:
            chat = self.chat("assistant", raw_prompt, tools=tools)
    """
    async with AsyncExitStack() as stack:
        tools = []
        for source in sources:
            tool = Tool.find(source) if isinstance(source, str) else source
            if inspect.isclass(tool):
                tool = _create(tool, tools_kwargs or {})
                if isinstance(tool, AbstractAsyncContextManager):
                    await stack.enter_async_context(tool)
                elif isinstance(tool, AbstractContextManager):
                    stack.enter_context(tool)
            tools.append(tool)
        named = as_tools(tools)
        for name, settings in (tools_kwargs or {}).items():
            if settings and name not in named:
                warn_once(f"Rows have tools_kwargs for {name!r}, but the agent has no such tool.")
        yield list(named.values())


def _create(kind: type[Any], tools_kwargs: Mapping[str, Any]) -> Any:
    name = getattr(kind, "name", kind.__name__)
    arguments = (tools_kwargs.get(name) or {}).get("create_kwargs") or {}
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise DataError(
            f"The row's tools_kwargs.{name}.create_kwargs do not fit {kind.__name__}: {error}."
        ) from None
    return kind(**arguments)
