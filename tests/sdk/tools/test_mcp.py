"""Real server processes, on this machine."""

import shlex
import socket
import subprocess
import sys
import time

import pytest

from agentsdk import EngineError, RunError, mcp_tools
from agentsdk.testing import run_agent, run_group
from tests import ROOT
from tests.scripted import ROW
from tests.sdk.tools.test_running import call

SERVER = [sys.executable, str(ROOT / "examples/tools/mcp_server.py")]
DYING = """
import os
from mcp.server import MCPServer
server = MCPServer("dying")
@server.tool()
def die() -> str: os._exit(1)
server.run()
"""


@pytest.fixture
def closed_port():
    """Held, so that it is nobody else's, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def http_server():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
    with subprocess.Popen([*SERVER, "--port", str(port)]) as process:
        try:
            while not is_listening(port):
                assert process.poll() is None
                time.sleep(0.1)
            yield process, f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def assert_serves_a_rollout(server):
    turn = "".join(call("calculator", expression=e) for e in ("2 + 2", "9**9**9"))
    script = [turn + call("calculator"), "4"]
    rollout = run_agent("tool_agent", ROW, script, agent_options={"mcp_servers": [server]})
    good, huge, bare = (m["content"] for m in rollout.samples[0].messages if m["role"] == "tool")
    assert (good, rollout.rewards) == ("4", {"reward": 1.0})
    assert "too large" in huge
    assert "Field required" in bare


def assert_left_out(server, script):
    keys = {"agent_options": {"mcp_servers": [server]}, "rollout": {"n": 2, "failure_reward": -1}}
    first, second = run_group("tool_agent", ROW, script, **keys)
    for rollout in (first, second):
        assert (rollout.status, rollout.engine_failed, rollout.rewards) == ("failed", True, {})
        assert "The MCP server of" in rollout.error


def test_a_server_over_stdio_serves_a_rollout():
    assert_serves_a_rollout(shlex.join(SERVER))


def test_a_server_over_stdio_that_dies_is_not_the_policys_fault():
    assert_left_out(shlex.join([sys.executable, "-c", DYING]), call("die"))


def test_a_server_over_http_serves_despite_a_proxy_variable_until_it_dies(
    http_server, closed_port, monkeypatch
):
    process, url = http_server
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert_serves_a_rollout(url)

    def kill_then_call(prompt, request):
        process.kill()
        process.wait()
        return call("calculator", expression="1")

    assert_left_out(url, kill_then_call)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("no-such-program --flag", "`no-such-program --flag` cannot be used: FileNotFoundError"),
        ("false", "`false` cannot be used: .*Connection closed"),
        ("http://me:key@127.0.0.1:{port}/mcp?key=1", r"at 127.0.0.1:\d+/mcp cannot .*ConnectError"),
    ],
)
def test_a_server_that_cannot_start_stops_the_run(server, message, closed_port):
    options = {"mcp_servers": [server.format(port=closed_port)]}
    with pytest.raises(RunError, match=message):
        run_agent("tool_agent", ROW, "4", agent_options=options)


@pytest.mark.anyio
async def test_a_silent_server_has_a_deadline():
    silent = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with pytest.raises(EngineError, match=r"no answer within 0\.2 seconds"):
        async with mcp_tools(silent, start_timeout=0.2):
            pass
