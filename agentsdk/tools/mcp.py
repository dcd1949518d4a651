"""The tools of an MCP server."""

import functools
import math
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import anyio

from agentsdk.config.engine import is_loopback
from agentsdk.errors import EngineError, describe_error
from agentsdk.tools.tool import Tool, ToolResult


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str], env: Mapping[str, str] | None = None, start_timeout: float = 120.0
) -> AsyncIterator[list[Tool]]:
    """Connect to an MCP server, and give its tools.

    Enter it in `Agent.lifespan` to share the server, or in `run` for one server per rollout.

    Args:
        server: A URL, or a command that speaks over stdio.
        env: Environment variables for a started server, which sees only a few basic ones besides.
        start_timeout: Seconds to wait for the list of tools.

    Example:
        async with mcp_tools("python server.py") as tools:
            chat = self.chat("assistant", raw_prompt, tools=tools)
    """
    import mcp

    # The client's task groups outlive the start, so the deadline encloses them and is then lifted.
    with anyio.move_on_after(start_timeout) as start:
        async with AsyncExitStack() as stack:
            try:
                client = await stack.enter_async_context(mcp.Client(_transport(server, env)))
                tools = [tool async for tool in _listed(client)]
            except Exception as error:
                reason = describe_error(error)
            else:
                start.deadline = math.inf
                yield tools
                return
    if start.cancelled_caught:
        reason = f"it gave no answer within {start_timeout:g} seconds"
    raise EngineError(f"The MCP server {_label(server)} cannot be used: {reason}.", retryable=False)


@asynccontextmanager
async def _transport(
    server: str | Sequence[str], env: Mapping[str, str] | None
) -> AsyncIterator[Any]:
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    if not (isinstance(server, str) and _is_url(server)):
        command, *args = shlex.split(server) if isinstance(server, str) else server
        process = mcp.StdioServerParameters(command=command, args=args, env=dict(env or {}))
        async with mcp.stdio_client(process) as streams:
            yield streams
        return
    http = httpx2.AsyncClient(
        trust_env=not is_loopback(server),
        timeout=httpx2.Timeout(None, connect=30),  # a call's deadline is `tools.timeout`
        limits=httpx2.Limits(max_connections=None),
    )
    # Kept open, or one failed request would close the client that all rollouts share.
    transport = streamable_http_client(server, http_client=http, keep_open_on_network_error=True)
    async with http, transport as streams:
        yield streams


async def _listed(client: Any) -> AsyncIterator[Tool]:
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            call = functools.partial(_call, client, tool.name)
            yield Tool(tool.name, tool.description or "", tool.input_schema, call)
        if not (cursor := page.next_cursor):
            return


async def _call(client: Any, name: str, arguments: dict[str, Any]) -> ToolResult:
    import mcp

    try:
        result = await client.call_tool(name, arguments)
    except mcp.MCPError as error:
        if error.code == mcp.types.INVALID_PARAMS:
            raise
        # Told to the policy, a dead server or a gateway's 502 would be scored as its mistake.
        raise EngineError(f"The MCP server of {name!r} failed: {error}", retryable=False) from error
    # A part holds text, or a resource that does, or else what a language model cannot read.
    parts = [getattr(getattr(p, "resource", p), "text", f"[{p.type}]") for p in result.content]
    content = "\n".join(parts) if parts else result.structured_content or ""
    return ToolResult(content, failed=bool(result.is_error))


def _is_url(server: str) -> bool:
    return server.startswith(("http://", "https://"))


def _label(server: str | Sequence[str]) -> str:
    """A URL loses its user and its query, where a key may be."""
    if isinstance(server, str) and _is_url(server):
        url = urlsplit(server)
        return f"at {url.netloc.rpartition('@')[2]}{url.path}"
    return f"`{server if isinstance(server, str) else shlex.join(server)}`"
