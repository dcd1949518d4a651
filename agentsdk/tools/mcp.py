"""The tools of an MCP server."""

import functools
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from agentsdk.errors import EngineError
from agentsdk.tools.tool import Tool, ToolResult


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str], env: Mapping[str, str] | None = None
) -> AsyncIterator[list[Tool]]:
    """Connect to a URL, or start a command that speaks over stdio, and give its tools.

    Enter it in `Agent.lifespan` to share the server, or in `run` for one server a rollout.
    A started server sees only a few basic environment variables, and `env`.
    """
    import mcp

    target: Any = server
    if not (isinstance(server, str) and server.startswith(("http://", "https://"))):
        command, *args = shlex.split(server) if isinstance(server, str) else server
        target = mcp.StdioServerParameters(command=command, args=args, env=dict(env or {}))
    async with mcp.Client(target) as client:
        page = await client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        yield [
            Tool(
                t.name,
                t.description or "",
                t.input_schema,
                functools.partial(_call, client, t.name),
            )
            for t in listed
        ]


async def _call(client: Any, name: str, arguments: dict[str, Any]) -> ToolResult:
    import mcp

    try:
        result = await client.call_tool(name, arguments)
    except mcp.MCPError as error:
        if error.code != mcp.types.CONNECTION_CLOSED:
            raise
        # Told to the policy, this would be scored as its mistake in every rollout from here on.
        raise EngineError(
            f"The MCP server of {name!r} is gone: {error}", retryable=False
        ) from error
    parts = [part.text if part.type == "text" else f"[{part.type}]" for part in result.content]
    content = "\n".join(parts) if parts else result.structured_content or ""
    return ToolResult(content, failed=bool(result.is_error))
