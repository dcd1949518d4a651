"""Crossings between blocking code and the event loop.

- `run_sync` runs async code from blocking code, and turns signals into a cancellation.
- `in_thread`, `in_model_thread` and `call_off_loop` run blocking code from async code.
- `gather` runs coroutines side by side.
"""

import asyncio
import atexit
import contextvars
import functools
import inspect
import os
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from types import FrameType
from typing import Any, TypeVar

import anyio

from agentsdk.common.daemons import Daemon
from agentsdk.common.log import logger
from agentsdk.errors import RunError

T = TypeVar("T")
Work = Callable[[], object]
_STOPPING = "Stopping. Press Ctrl-C again to quit at once."
_BLOCKED_SECONDS = 5.0
_PLUMBING = ("agentsdk", "anyio", "asyncio", "contextlib")


def run_sync(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """`anyio.run`, also where a loop is running already, as in a notebook.

    Ctrl-C, SIGTERM and SIGHUP cancel `function`, so that it can save and close; a second signal
    does not wait. The signal then comes out as `KeyboardInterrupt` or `SystemExit`.
    """
    if asyncio._get_running_loop() is not None:
        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(function, *args)
    if threading.current_thread() is not threading.main_thread():
        # In a fresh context, or anyio takes the loop of the thread that started this one as ours.
        return contextvars.Context().run(anyio.run, function, *args)
    try:
        results, signals = anyio.run(_until_signal, functools.partial(function, *args))
    except SystemExit as error:
        if error.code:
            raise
        raise RunError("The run was cut short by a call of sys.exit(0).") from error
    if signals:
        raise _signal_exception(signals[0])
    result: T = results[0]
    return result


async def _until_signal(function: Callable[[], Awaitable[Any]]) -> tuple[list[Any], list[int]]:
    results: list[Any] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with anyio.CancelScope() as scope:
        stop = _Stop(scope)
        before = {number: signal.signal(number, stop) for number in numbers}
        try:
            results.append(await function())
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
    return results, stop.signals


class _Stop:
    """The handler of the signals that stop a run."""

    def __init__(self, scope: anyio.CancelScope) -> None:
        self.signals: list[int] = []
        self.raised: BaseException | None = None
        self._scope = scope
        self._loop = asyncio.get_running_loop()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.signals.append(number)
        if len(self.signals) == 1:
            stack = (caller for caller, _ in traceback.walk_stack(frame))
            message = f"Blocking code {describe_frames(stack)} keeps the run from stopping."
            blocked = threading.Timer(_BLOCKED_SECONDS, logger.warning, [message])
            blocked.daemon = True
            blocked.start()
            self._loop.call_soon_threadsafe(blocked.cancel)
            self._loop.call_soon_threadsafe(self._scope.cancel)
            self._loop.call_soon_threadsafe(logger.warning, _STOPPING)
        elif number != signal.SIGHUP:  # a terminal that closes sends it twice
            self.raised = _signal_exception(number)
            raise self.raised


def _signal_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def is_signal(error: BaseException) -> bool:
    """Whether a signal's handler raised this, and not the code that it came through."""
    handler = signal.getsignal(signal.SIGINT)
    if isinstance(handler, _Stop):
        return error is handler.raised
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and isinstance(error, KeyboardInterrupt)


def describe_frames(innermost_first: Iterable[FrameType]) -> str:
    """Names the user's place in a stack, or else the innermost library's."""
    frames = [
        frame
        for frame in innermost_first
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
    ]
    if not frames:
        return "inside agentsdk"
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    of_user = [frame for frame in frames if not frame.f_code.co_filename.startswith(libraries)]
    frame = (of_user or frames)[0]
    return f"at {frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


async def gather(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Results in order. The first error cancels the rest and is raised as it is, in no group."""
    results: dict[int, T] = {}
    errors: list[Exception] = []

    async def run(place: int) -> None:
        try:
            results[place] = await coroutines[place]
        except Exception as error:
            errors.append(error)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for place in range(len(coroutines)):
            tasks.start_soon(run, place)
    if errors:
        raise errors[0]
    if len(results) < len(coroutines):  # one was cancelled from inside
        raise asyncio.CancelledError
    return [results[place] for place in range(len(coroutines))]


async def in_thread(function: Callable[..., T], *args: Any, interrupt: bool = False) -> T:
    """Run blocking code in a daemon thread of its own, which a cancellation abandons.

    A pool would fill up with calls that never return, and would keep the process from exiting.
    With `interrupt`, an abandoned thread gets `SystemExit` at its next line of Python.
    """
    future, work = _as_work(function, args)
    thread = Daemon(work)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        if interrupt and not future.done():
            thread.interrupt()


async def in_model_thread(function: Callable[..., T], *args: Any) -> T:
    """Run blocking code in the one thread that a trainer and the engine on its model take turns on.

    Every thread that runs torch gets an OpenMP team and a heap of its own. With a thread each, a
    step on a CPU takes about a sixth more time and a quarter more memory.
    """
    future, work = _as_work(function, args)
    _model_queue(os.getpid()).put(work)
    return await asyncio.wrap_future(future)


@functools.cache
def _model_queue(process: int) -> "SimpleQueue[Work]":
    """The model thread's queue: one for each process, since a fork inherits no threads."""
    queue: SimpleQueue[Work] = SimpleQueue()

    def serve() -> None:
        while True:
            work = queue.get()
            work()
            del work  # it holds the call's result

    Daemon(serve, "agentsdk-model").start()
    atexit.register(queue.put, sys.exit)  # wakes an idle thread, so that the exit need not wait
    return queue


def _as_work(function: Callable[..., T], args: tuple[Any, ...]) -> tuple["Future[T]", Work]:
    """The future of a call, and what makes that call in another thread, in this one's context."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()

    def work() -> None:
        try:
            result = context.run(function, *args)
        except StopIteration as error:  # an asyncio future cannot carry this one
            future.set_exception(RuntimeError(f"{function!r} raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    return future, work


async def call_off_loop(function: Callable[[], Any], *, is_async: bool) -> Any:
    """Call a user's sync or async function so that it blocks nothing and can be cancelled."""
    result = function() if is_async else await in_thread(function, interrupt=True)
    return await result if inspect.isawaitable(result) else result
