"""The interface of a budget store, and the one that lives in the process."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from policies.quota import Answer, Meters, Operation


class Store(Protocol):
    """Operations take effect in the order in which they are given."""

    @property
    def is_whole(self) -> bool:
        """Whether it sees every gateway's spend. Warms need that."""

    @property
    def gateways(self) -> int: ...

    def ask(self, operation: Operation) -> asyncio.Future[Answer]: ...

    def tell(self, operation: Operation) -> None:
        """As `ask`, when nothing waits for the answer."""


def monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000


class MemoryStore:
    is_whole = True
    gateways = 1

    def __init__(self, clock: Callable[[], int] = monotonic_ms) -> None:
        self._meters = Meters()
        self._clock = clock

    def ask(self, operation: Operation) -> asyncio.Future[Answer]:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        answer.set_result(self._meters.apply(operation, self._clock()))
        return answer

    def tell(self, operation: Operation) -> None:
        self._meters.apply(operation, self._clock())
