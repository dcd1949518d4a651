"""Threads that may be abandoned, and that keep no process from exiting.

While Python shuts down, it ends a daemon thread at the moment when that asks for the GIL. If the
thread is inside torch then, the process aborts, and its exit status is lost. So these threads are
interrupted before the shutdown, and get a moment to end. One that takes longer is waiting for
something, and most likely never runs again.
"""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_EXIT_SECONDS = 2.0


class Daemon(threading.Thread):
    def __init__(self, work: Callable[[], object], name: str | None = None) -> None:
        super().__init__(target=work, name=name, daemon=True)

    def interrupt(self) -> None:
        """The thread gets `SystemExit` at its next line of Python."""
        if self.ident is not None and self.is_alive():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self.ident), ctypes.py_object(SystemExit)
            )


@atexit.register
def _end_all() -> None:
    daemons = [thread for thread in threading.enumerate() if isinstance(thread, Daemon)]
    for thread in daemons:
        thread.interrupt()
    deadline = time.monotonic() + _EXIT_SECONDS
    with suppress(KeyboardInterrupt):  # the user was told to press Ctrl-C again to quit at once
        for thread in daemons:
            thread.join(deadline - time.monotonic())
