"""Runs math-verify in processes of its own, because only a process can be stopped inside sympy.

This file is both the pool and, run as a script, the worker. A worker answers one JSON line with
another. The kernel ends it when a check has used up its processor time, so a busy machine never
turns a right answer into a 0; and it ends itself when its input closes, as it does if we die.
"""

import atexit
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import Any

logger = logging.getLogger("agentsdk")


class Checkers:
    """Up to `size` workers, started when they are needed and shared by all threads."""

    def __init__(self, size: int, seconds: float) -> None:
        self.size, self.seconds = size, seconds
        self._forget()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget)

    def can_read(self, reference: str) -> bool:
        return bool(self._ask(reference, None))

    def equal(self, reference: str, given: str) -> bool:
        verdict = self._ask(reference, given)
        if verdict is None:
            logger.warning(
                f"Checking {given[-80:]!r} against {reference[-80:]!r} was stopped after "
                f"{self.seconds:g} s, so it scores 0."
            )
        return bool(verdict)

    def close(self) -> None:
        for worker in list(self._workers):
            worker.kill()
            worker.wait()

    def _forget(self) -> None:
        self._workers: set[subprocess.Popen[str]] = set()
        # Last in, first out: a second worker starts only while the first is busy.
        self._idle: queue.LifoQueue[subprocess.Popen[str] | None] = queue.LifoQueue()
        for _ in range(self.size):
            self._idle.put(None)

    def _ask(self, reference: str, given: str | None) -> bool | None:
        """None if the check ran out of time."""
        worker, line = self._idle.get(), ""
        try:
            if worker is None or worker.poll() is not None:
                self._end(worker)
                worker = self._start()
            assert worker.stdin is not None and worker.stdout is not None
            print(json.dumps([reference, given, self.seconds]), file=worker.stdin, flush=True)
            if line := worker.stdout.readline():
                return bool(json.loads(line))
            if worker.wait() != -signal.SIGPROF:
                raise RuntimeError(f"The math checker ended with status {worker.returncode}.")
            return None
        finally:
            self._idle.put(worker if line else None)
            if not line:
                self._end(worker)

    def _start(self) -> subprocess.Popen[str]:
        worker = subprocess.Popen(
            [sys.executable, "-P", __file__],  # -P, or the math.py beside this file hides Python's
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the run to handle
        )
        self._workers.add(worker)
        return worker

    def _end(self, worker: subprocess.Popen[str] | None) -> None:
        if worker is not None:
            self._workers.discard(worker)
            worker.kill()
            worker.communicate()


def _serve() -> None:
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _check(r"\boxed{\frac{x}{2}}", r"\boxed{x + 1}")  # imports are not on a check's clock
    while True:
        reference, given, seconds = json.loads(requests.get())
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = _check(reference, given)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


def _check(reference: str, given: str | None) -> bool:
    """Whether the two are equal; or, with nothing given, whether the reference can be read."""
    from math_verify import parse, verify

    expected: list[Any] = parse(reference, parsing_timeout=None)
    if given is None:
        return any(not isinstance(reading, str) for reading in expected)
    return bool(verify(expected, parse(given, parsing_timeout=None), timeout_seconds=None))


if __name__ == "__main__":
    _serve()
else:
    CHECKERS = Checkers(size=min(8, max(2, (os.cpu_count() or 1) // 2)), seconds=5.0)
