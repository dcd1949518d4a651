"""Chooses a server for each request, and leaves out those that are dead or out of date."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from agentsdk.common.log import logger
from agentsdk.engines.vllm.launch import StartedServer
from agentsdk.engines.vllm.server import Server
from agentsdk.errors import AgentSDKError, EngineError, RunError

_CHECK_SECONDS = 5.0
_RECHECK_SECONDS = 0.5
_WAIT_FOR_A_SERVER_SECONDS = 3.0
_REMEMBERED_GROUPS = 1 << 16


class Member(Server):
    """A server with what the pool knows of it."""

    def __init__(self, url: str, process: StartedServer | None = None) -> None:
        super().__init__(url)
        self.process = process
        self.in_flight = 0
        self.answers = False
        self.up = False
        """It answers, and holds the current weights."""
        self.problem = "it has not been asked yet"
        self.trusted = asyncio.Event()
        """Clear from a failed call until the server has been checked."""
        self.trusted.set()
        self.check_now = asyncio.Event()

    def suspect(self) -> None:
        self.trusted.clear()
        self.check_now.set()


class Pool:
    """`refresh(member)` sets `up` where the member holds the current weights, or can get them."""

    def __init__(
        self, members: Sequence[Member], refresh: Callable[[Member], Awaitable[None]]
    ) -> None:
        self.members = members
        self._refresh = refresh
        self._homes: OrderedDict[str, Member] = OrderedDict()
        self._lock = asyncio.Lock()
        self._open = asyncio.Event()
        self._open.set()
        self._any_up = asyncio.Event()
        self._fatal: str | None = None
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def up(self) -> list[Member]:
        return [member for member in self.members if member.up]

    @property
    def answering(self) -> list[Member]:
        return [member for member in self.members if member.answers]

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    def problems(self) -> str:
        return " ".join(f"{m.url}: {m.problem}" for m in self.members if not m.up)

    async def start(self) -> None:
        await _together([self._check(member) for member in self.members])
        if not self.up:
            raise RunError(f"No vLLM server can be used. {self.problems()}")
        if len(self.up) < len(self.members):
            logger.warning(f"Going on without some vLLM servers. {self.problems()}")
        self._watchers = [asyncio.create_task(self._watch(member)) for member in self.members]

    async def stop_watching(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)

    async def choose(self, group: str) -> Member:
        """The group's server, or else the least loaded. Waits while the pool is closed."""
        while True:
            if self._fatal:
                raise RunError(self._fatal)
            if not self.is_open:
                await self._open.wait()
            elif (member := self._home(group)) is None:
                await self._wait_for_a_server()
            elif not member.trusted.is_set():
                await member.trusted.wait()
            else:
                return member

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        """No request starts and no server comes back. After a failure none ever does."""
        async with self._lock:
            if self._fatal:
                raise RunError(self._fatal)
            self._open.clear()
            try:
                yield
            except BaseException as error:
                self._fatal = f"vLLM was left in an unknown state. {error}"
                raise
            finally:
                self._open.set()

    async def each(self, action: Callable[[Member], Awaitable[object]]) -> None:
        """Act on every server that answers. One that dies is left; any other failure is fatal."""

        async def attempt(member: Member) -> None:
            try:
                await action(member)
            except EngineError as error:
                if await self.alive(member):
                    raise RunError(str(error)) from error

        await _together([attempt(member) for member in self.answering])
        if not self.answering:
            raise RunError(f"No vLLM server is left. {self.problems()}")

    async def alive(self, member: Member) -> bool:
        try:
            await member.ping()
        except EngineError as error:
            await self._leave(member, error)
            return False
        return True

    def _home(self, group: str) -> Member | None:
        home = self._homes.get(group)
        if home is not None and home.up:
            self._homes.move_to_end(group)
            return home
        home = min(self.up, key=lambda member: member.in_flight, default=None)
        if home is not None and group:
            self._homes[group] = home
            if len(self._homes) > _REMEMBERED_GROUPS:
                self._homes.popitem(last=False)
        return home

    async def _wait_for_a_server(self) -> None:
        self._any_up.clear()
        if not await _set_within(self._any_up, _WAIT_FOR_A_SERVER_SECONDS):
            raise EngineError(f"No vLLM server is up. {self.problems()}")

    async def _watch(self, member: Member) -> None:
        while not self._fatal:
            await _set_within(member.check_now, _CHECK_SECONDS if member.up else _RECHECK_SECONDS)
            member.check_now.clear()
            try:
                await self._check(member)
            except Exception as error:  # nobody awaits this task, so the next request raises it
                self._fatal = str(error) if isinstance(error, AgentSDKError) else repr(error)
            member.trusted.set()
        for other in self.members:
            other.trusted.set()

    async def _check(self, member: Member) -> None:
        if not await self.alive(member):
            if all(m.process and not m.answers and not m.process.running() for m in self.members):
                raise RunError(f"Every vLLM server has exited. {self.problems()}")
            return
        async with self._lock:
            try:
                await self._refresh(member)
            except EngineError as error:
                await self._leave(member, error)
        if member.up:
            self._any_up.set()

    async def _leave(self, member: Member, error: EngineError) -> None:
        was_up, member.up, member.answers = member.up, False, False
        member.problem = str(error)
        await member.disconnect()
        if member.process and not member.process.running():
            member.problem = f"it has exited. {member.process.log_tail()}"
        if was_up:
            member.check_now.set()
            logger.warning(f"Leaving out the vLLM server {member.url}: {member.problem}")


async def _set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False


async def _together(calls: Sequence[Awaitable[None]]) -> None:
    """Let all end, then raise the first failure as it is, not in a group."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
