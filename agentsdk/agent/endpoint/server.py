"""One loopback server for all the rollouts of a runner. A request's key picks its recorder."""

import asyncio
import secrets
import socket

from aiohttp import web

from agentsdk.agent.endpoint import protocol
from agentsdk.agent.endpoint.protocol import ApiError
from agentsdk.agent.endpoint.recorder import Recorder
from agentsdk.agent.scope import Endpoint, Scope
from agentsdk.common.limits import ROW
from agentsdk.config import Sampling
from agentsdk.errors import AgentSDKError, ConfigError


class EndpointServer:
    def __init__(self) -> None:
        self._recorders: dict[str, Recorder] = {}
        # Listening at once lets `Agent.endpoint` be a plain call; early clients just wait.
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        app = web.Application(client_max_size=ROW.size)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._server = web.AppRunner(app, handler_cancellation=True, access_log=None)
        self._starting = asyncio.create_task(self._start())

    def open(self, scope: Scope, role: str, train: bool, sampling: Sampling) -> Endpoint:
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._recorders[key] = Recorder(scope, role, train, sampling.model_dump())
        scope.rollout.cleanup.callback(lambda: self._recorders.pop(key).close())
        return Endpoint(self._url, key)

    async def close(self) -> None:
        await self._starting
        await self._server.cleanup()

    async def _start(self) -> None:
        await self._server.setup()
        await web.SockSite(self._server, self._socket, backlog=4096).start()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._complete(request)
        except ApiError as error:
            failure = error
        except web.HTTPRequestEntityTooLarge as error:
            failure = ApiError(413, str(error.text), "request_too_large")
        except ConfigError as error:
            failure = ApiError(400, str(error), "invalid_value")
        except AgentSDKError as error:
            failure = ApiError(502, str(error), "engine_error")
        # The engine has had its retries, and nothing else gets better by asking again.
        headers = {"x-should-retry": "false"}
        return web.json_response(failure.body, status=failure.status, headers=headers)

    async def _complete(self, request: web.Request) -> web.Response:
        self._recorder(request)
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            reason = "Only POST /v1/chat/completions is served. Use the client's chat completions."
            raise ApiError(404, reason, "unknown_url")
        completion = protocol.read_request(await request.read())
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        answer = await self._recorder(request).answer(completion, is_retry)
        if not completion.stream:
            return web.json_response(protocol.response(answer))
        events = protocol.events(answer, bool(completion.stream_options.get("include_usage")))
        return web.Response(body=b"".join(events), content_type="text/event-stream")

    def _recorder(self, request: web.Request) -> Recorder:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._recorders:
            raise ApiError(401, "The key is unknown, or its rollout has ended.", "invalid_api_key")
        return self._recorders[key]
