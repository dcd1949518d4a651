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

from agentsdk.registry import load_object
from agentsdk.tools.tool import Tool, ToolSource, as_tools


@asynccontextmanager
async def open_tools(
    sources: Iterable[str | ToolSource], tools_kwargs: Mapping[str, Any] | None = None
) -> AsyncIterator[list[Tool]]:
    """The tools of one rollout, from functions, classes, `file.py:Name` or `module:Name`.

    A class is a tool with state: its `__call__` is the tool, and its `name` attribute names it.
    It is made from `tools_kwargs[name]["create_kwargs"]`, as verl's rows hold them, and is
    entered and left if it is a context manager.
    """
    async with AsyncExitStack() as stack:
        tools = []
        for source in sources:
            tool = load_object(source) if isinstance(source, str) else source
            if inspect.isclass(tool):
                own = (tools_kwargs or {}).get(getattr(tool, "name", tool.__name__)) or {}
                tool = tool(**own.get("create_kwargs") or {})
                if isinstance(tool, AbstractAsyncContextManager):
                    await stack.enter_async_context(tool)
                elif isinstance(tool, AbstractContextManager):
                    stack.enter_context(tool)
            tools.append(tool)
        yield list(as_tools(tools).values())
