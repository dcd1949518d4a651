"""Crossings between blocking code and the event loop."""

import asyncio
import contextvars
import ctypes
import functools
import inspect
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

from agentsdk.common.log import logger

T = TypeVar("T")
_STOPPING = "Stopping. A second Ctrl-C does not wait, and loses what is not saved."


def run_sync(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """`anyio.run`, also where a loop is running already, as in a notebook.

    Ctrl-C and SIGTERM cancel `function`, so that it can save and close; a second signal does not
    wait. The signal then comes out as `KeyboardInterrupt` or `SystemExit`.
    """
    if asyncio._get_running_loop() is not None:
        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(function, *args)
    if threading.current_thread() is not threading.main_thread():
        # In a fresh context, or anyio takes the loop of the thread that started this one as ours.
        return contextvars.Context().run(anyio.run, function, *args)
    results, signals = anyio.run(_until_signal, functools.partial(function, *args))
    if signals:
        raise _signal_exception(signals[0])
    result: T = results[0]
    return result


async def _until_signal(function: Callable[[], Awaitable[Any]]) -> tuple[list[Any], list[int]]:
    loop = asyncio.get_running_loop()
    results: list[Any] = []
    signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        signals.append(number)
        if len(signals) > 1:
            raise _signal_exception(number)
        loop.call_soon_threadsafe(logger.warning, _STOPPING)
        loop.call_soon_threadsafe(scope.cancel)

    with anyio.CancelScope() as scope:
        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            results.append(await function())
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
    return results, signals


def _signal_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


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
    return [results[place] for place in range(len(coroutines))]


async def in_thread(function: Callable[..., T], *args: Any, interrupt: bool = False) -> T:
    """Run blocking code in a daemon thread of its own, which a cancellation abandons.

    A pool would fill up with calls that never return, and would keep the process from exiting.
    With `interrupt`, an abandoned thread gets `SystemExit` at its next line of Python.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    work = (_resolve, future, function, args)
    thread = threading.Thread(target=contextvars.copy_context().run, args=work, daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        if interrupt and not future.done() and thread.ident is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
            )


async def in_model_thread(function: Callable[..., T], *args: Any) -> T:
    """Run blocking code in the one thread that a trainer and the engine on its model take turns on.

    Every thread that runs torch gets an OpenMP team and a heap of its own. With a thread each, a
    step on a CPU takes about a sixth more time and a quarter more memory.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _model_queue(os.getpid()).put((future, contextvars.copy_context().run, (function, *args)))
    return await asyncio.wrap_future(future)


@functools.cache
def _model_queue(process: int) -> "SimpleQueue[Any]":
    """By process, since a forked child has none of its parent's threads."""
    queue: SimpleQueue[Any] = SimpleQueue()

    def serve() -> None:
        while True:
            _resolve(*queue.get())

    threading.Thread(target=serve, name="agentsdk-model", daemon=True).start()
    return queue


def _resolve(future: "Future[T]", function: Callable[..., T], args: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*args))
    except StopIteration as error:  # an asyncio future cannot carry this one
        future.set_exception(RuntimeError(f"{function!r} raised {error!r}"))
    except BaseException as error:
        future.set_exception(error)


async def call_off_loop(function: Callable[[], Any], *, is_async: bool) -> Any:
    """Call a user's sync or async function so that it blocks nothing and can be cancelled."""
    result = function() if is_async else await in_thread(function, interrupt=True)
    return await result if inspect.isawaitable(result) else result
