"""The calculator as an MCP server: over stdio, or with `--port N` over HTTP on this machine."""

import argparse

from calculator import calculator
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("calculator", log_level="WARNING")


@server.tool(name="calculator")
def calculate(expression: str) -> str:
    """Evaluates arithmetic: numbers with + - * / // % ** and brackets."""
    try:
        return calculator(expression)
    except (ValueError, ArithmeticError) as error:
        raise ToolError(str(error)) from error  # the server hides the text of any other error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int)
    if port := parser.parse_args().port:
        server.run("streamable-http", host="127.0.0.1", port=port)
    else:
        server.run("stdio")
