"""Runs math-verify in worker processes, because a thread cannot be stopped inside sympy."""

import faulthandler
import functools
import logging
import os
import signal
import threading
import time
from types import FrameType

from loky import BrokenProcessPool, ProcessPoolExecutor

SECONDS = 5.0
"""Processor time for one check, so that a busy machine never turns a right answer into a 0."""

_starting = threading.Lock()


class _OutOfTime(BaseException):
    """Not an Exception, which math-verify would swallow."""


def check(reference: str, given: str | None = None) -> bool:
    """Whether the two are equal; or, with nothing given, whether the reference can be read."""
    with _starting:
        workers = _workers(os.getpid())
    try:
        return bool(workers.submit(_check, reference, given, SECONDS).result())
    except BrokenProcessPool as error:
        _workers.cache_clear()
        raise RuntimeError("A process of the math checker was killed.") from error
    except _OutOfTime:
        logging.getLogger("agentsdk").warning(
            f"A check against {reference[-80:]!r} was stopped after {SECONDS:g} s, so it scores 0."
        )
        return False


@functools.cache
def _workers(owner: int) -> ProcessPoolExecutor:
    """loky, unlike multiprocessing, does not run the user's script again in each worker."""
    size = min(8, max(2, (os.cpu_count() or 1) // 2))
    return ProcessPoolExecutor(size, initializer=_prepare, initargs=(owner,))


def _prepare(owner: int) -> None:
    def end_with_the_run() -> None:
        while os.getppid() == owner:
            time.sleep(0.5)
        os._exit(0)

    def stop(number: int, frame: FrameType | None) -> None:
        raise _OutOfTime

    os.setsid()  # Ctrl-C is for the run to handle
    threading.Thread(target=end_with_the_run, daemon=True).start()
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off
    signal.signal(signal.SIGPROF, stop)
    _check(r"\boxed{\frac{x}{2}}", r"\boxed{x + 1}", 600)  # imports are not on a check's clock


def _check(reference: str, given: str | None, seconds: float) -> bool:
    from math_verify import parse, verify

    faulthandler.dump_traceback_later(120 + seconds, exit=True)  # C code may ignore the signal
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        expected = parse(reference, parsing_timeout=None)
        if given is None:
            return any(not isinstance(reading, str) for reading in expected)
        return bool(verify(expected, parse(given, parsing_timeout=None), timeout_seconds=None))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
