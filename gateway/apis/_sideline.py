"""A second process for work on large bodies. The parser holds the GIL, so a thread would stall the loop."""

import asyncio
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from gateway.errors import Refusal

P = ParamSpec("P")
T = TypeVar("T")

ALWAYS_QUICK_BYTES = 16 << 10
_USUALLY_QUICK_BYTES = 1 << 20
_LONGEST_STALL_SECONDS = 0.02
_DISTRUST_SECONDS = 60


class Sideline:
    """Runs a function of a body: here if that will be quick, since that is cheaper, and else over there.

    The process starts on first use, and ends when its pipe closes. It takes one job at a time, and
    tenants take turns.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._courier = ThreadPoolExecutor(1, "sideline")
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._distrusted_until: defaultdict[str, float] = defaultdict(float)

    async def run(
        self, tenant: str, size: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> tuple[T, float]:
        """Returns the CPU seconds that it took too. The function and its arguments must pickle."""
        if size <= ALWAYS_QUICK_BYTES:
            return function(*args, **kwargs), 0.0
        now = time.monotonic()
        if size <= _USUALLY_QUICK_BYTES and now >= self._distrusted_until[tenant]:
            began = time.thread_time()
            try:
                here = function(*args, **kwargs)
            finally:
                if (seconds := time.thread_time() - began) > _LONGEST_STALL_SECONDS:
                    self._distrusted_until[tenant] = now + _DISTRUST_SECONDS
            return here, seconds
        async with self._turns[tenant]:
            job = [function, args, kwargs]
            result, refusal, seconds = await asyncio.wrap_future(self._courier.submit(self._carry, job))
        if size <= _USUALLY_QUICK_BYTES and seconds > _LONGEST_STALL_SECONDS:
            self._distrusted_until[tenant] = time.monotonic() + _DISTRUST_SECONDS
        if refusal:
            raise Refusal(*refusal)
        return result, seconds

    def _carry(self, job: list[Any]) -> Any:
        """On a thread, where the pipe's reads and writes release the GIL and copy nothing."""
        try:
            if self._process is None or self._process.poll() is not None:
                self._process = _start()
            assert self._process.stdin and self._process.stdout
            pickle.dump(job, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.PickleError):
            if self._process:
                self._process.kill()
                self._process.wait()
            return None, (503, "overloaded", "The gateway could not read a body this large.", 1), 0.0
        finally:
            job.clear()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A traceback could quote a prompt.
        # NumPy would start a thread for each core, and a killed process seems alive until they have all gone.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
    )


def _do_one_job() -> None:
    function, args, kwargs = pickle.load(sys.stdin.buffer)
    began, result, refusal = time.process_time(), None, None
    try:
        result = function(*args, **kwargs)
    except Refusal as error:
        refusal = error.status, error.code, error.message, error.retry_after
    pickle.dump((result, refusal, time.process_time() - began), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    # Signals to the whole group are for the gateway, which still needs this process while it drains.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while True:
            _do_one_job()
