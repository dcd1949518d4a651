"""The viewer's HTTP side: the page's own files, and JSON drawn from one run folder."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio
from aiohttp import web
from pydantic import BaseModel, ValidationError

from agentsdk.common.threads import in_thread, run_sync
from agentsdk.errors import AgentSDKError, ConfigError
from agentsdk.store.files import strict_json
from agentsdk.viewer.queries import GroupQuery, SampleQuery, Search
from agentsdk.viewer.run import RunView

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_PAGE = Path(__file__).parent / "page"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Trusted types make the browser refuse to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def serve(run_folder: str | Path, port: int = 0) -> None:
    """Serve the page on loopback until interrupted. Port 0 is any free one."""
    run_sync(_serve, Path(run_folder), port)


async def _serve(run_folder: Path, port: int) -> None:
    runner = web.AppRunner(_make_app(run_folder), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {port}: {error}. Choose another, or 0 for any free one."
        ) from error
    else:
        print(f"{run_folder} is at http://127.0.0.1:{runner.addresses[0][1]}/", flush=True)
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


def _make_app(run_folder: Path) -> web.Application:
    run = RunView(run_folder)
    app = web.Application(middlewares=[_guard])
    app.router.add_get("/", _file(_PAGE / "index.html"))
    for path in _PAGE.iterdir():
        app.router.add_get(f"/{path.name}", _file(path))
    app.router.add_get("/api/run", _api(run.overview))
    app.router.add_get("/api/metrics", _api(run.metrics))
    app.router.add_get("/api/groups", _api(run.groups, Search))
    app.router.add_get("/api/group", _api(run.group, GroupQuery))
    app.router.add_get("/api/sample", _api(run.sample, SampleQuery))
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    # A site can point its own name at loopback. Any port passes, for the sake of ssh -L.
    if request.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
        raise web.HTTPForbidden(text="Open this page as 127.0.0.1 or localhost.")
    response = await handler(request)
    response.headers.update(_HEADERS)
    return response


def _file(path: Path) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix])

    return handle


def _api(answer: Callable[..., Any], *query: type[BaseModel]) -> Handler:
    def respond(parameters: dict[str, str]) -> tuple[int, str]:
        try:
            return 200, strict_json(answer(*(model(**parameters) for model in query)))
        except ValidationError as error:
            problems = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
            return 400, strict_json({"error": problems})
        except AgentSDKError as error:
            return 404, strict_json({"error": str(error)})

    async def handle(request: web.Request) -> web.Response:
        status, text = await in_thread(respond, dict(request.query))
        return web.json_response(text=text, status=status)

    return handle
