"""Where real requests wait for their budgets, in the order that `policies.limits.admission` gives."""

import asyncio
import contextlib
import itertools
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, Protocol

from gateway import config
from gateway._clock import Clock
from gateway.budgets.reservation import Budget, Costs, Reservation
from gateway.errors import Refusal
from gateway.upstream.replicas import Fleet
from policies.limits.admission import FairQueue, Ticket

# Waiters poll: other gateways' refunds are not announced, and the store keeps a place in line for a second.
_POLL_SECONDS = 0.25


class Applicant(Protocol):
    """What the queue needs of a request."""

    ticket: Ticket

    def reservation(self) -> Reservation:
        """Priced afresh for each try, since replies keep correcting the estimate."""

    def admitted(self, reservation: Reservation) -> None: ...


class Spill(NamedTuple):
    """When a request may leave the line for another upstream."""

    after_seconds: float
    has_a_taker: Callable[[], bool]


class SpiltOver(Exception):
    pass


class _Waiter:
    __slots__ = ("applicant", "deadline", "name", "outcome")

    def __init__(self, applicant: Applicant, name: str, deadline: float) -> None:
        self.applicant = applicant
        self.name = name
        self.deadline = deadline
        self.outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class AdmissionQueue:
    """The line for one quota. A request passes at once while nobody waits and its budgets have room.

    Otherwise one task tries the waiters in turn, until each is admitted or its time is up.
    """

    def __init__(self, clock: Clock, fleet: Fleet, busy_queues: set["AdmissionQueue"]) -> None:
        """It keeps itself in `busy_queues` while anyone waits."""
        self.order = FairQueue(0, 1)
        self._held_back: dict[Ticket, asyncio.Timeout] = {}
        self._clock = clock
        self._has_room = fleet.has_room
        self._busy_queues = busy_queues
        self._one_at_a_time = fleet.pool.capped
        self._reserving = 0
        self._waiters: dict[Ticket, _Waiter] = {}
        self._own_budget_until: dict[str, float] = {}
        self._last_refusal: dict[str | None, tuple[Budget, float]] = {}
        self._changed = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None
        self._names = map(f"{secrets.token_hex(4)}{{}}".format, itertools.count())

    def configure(self, settings: config.Queue) -> None:
        self.order.capacity = settings.requests
        self.order.ageing_seconds = settings.ageing_seconds

    def wake(self) -> None:
        """A budget or a replica may have room now."""
        self._own_budget_until.clear()
        self._changed.set()

    @property
    def held_back(self) -> Counter[str]:
        """By tenant, the requests that wait to join the line."""
        return Counter(ticket.tenant for ticket in self._held_back)

    @contextlib.asynccontextmanager
    async def holding_back(self, ticket: Ticket, deadline: float, why: str) -> AsyncIterator[None]:
        """A request that may not join the line yet takes up room too, and no warm starts meanwhile."""
        try:
            async with asyncio.timeout(self._clock.real_seconds_until(deadline)) as self._held_back[ticket]:
                self._busy_queues.add(self)
                self._push_out(self.order.hold_back(ticket))
                yield
        except TimeoutError:
            cause = "The wait timed out" if ticket in self._held_back else "The queue is full"
            raise Refusal(429, "rate_limit_exceeded", f"{cause}: {why}.", retry_after=1) from None
        finally:
            self._held_back.pop(ticket, None)
            self._remove(ticket)

    def _push_out(self, leaver: Ticket | None) -> None:
        if leaver is None:
            return
        if (patience := self._held_back.pop(leaver, None)) is None:
            self._turn_away(self._waiters[leaver], "The queue is full")
        elif not patience.expired():
            patience.reschedule(0)

    async def admit(self, applicant: Applicant, deadline: float, spill: Spill | None = None) -> None:
        name = next(self._names)
        # A request that is still reserving has not taken its replica's slot yet, and may want the last one.
        may_pass = not self._waiters and not (self._one_at_a_time and self._reserving) and self._has_room()
        if may_pass and await self._try(applicant, name, None) is None:
            return
        await self._wait(_Waiter(applicant, name, deadline), spill)

    async def _try(self, applicant: Applicant, name: str, waiter: _Waiter | None) -> float | None:
        """None once admitted; otherwise real seconds until its budgets should have room."""
        ticket = applicant.ticket
        reservation = applicant.reservation()
        self._reserving += 1
        try:
            answer = await reservation.for_request(name, self.order.rank(ticket, self._clock()))
        finally:
            self._reserving -= 1
            if self._waiters and waiter is None:
                self._changed.set()
        now = self._clock()
        if not answer.granted:
            return self._refused(ticket, reservation.budgets[answer.blocker], answer.wait / 1000, now)
        if waiter is not None and waiter.outcome.done():
            reservation.settle(Costs(), now)
        else:
            self.order.served(ticket, now)
            applicant.admitted(reservation)
        return None

    def _refused(self, ticket: Ticket, budget: Budget, wait: float, now: float) -> float:
        is_own = budget.name.startswith("tenant:")
        self._last_refusal[ticket.tenant if is_own else None] = budget, now + self._clock.policy_seconds(wait)
        if not is_own:
            self._last_refusal.pop(ticket.tenant, None)
            return wait
        if budget.unit == "spend" and wait > 60:
            raise Refusal(429, "insufficient_quota", f"This request would pass {budget.describe()}.", wait)
        self._own_budget_until[ticket.tenant] = now + self._clock.policy_seconds(min(wait, _POLL_SECONDS))
        return 0.0

    async def _wait(self, waiter: _Waiter, spill: Spill | None) -> None:
        ticket = waiter.applicant.ticket
        self._waiters[ticket] = waiter
        self._busy_queues.add(self)
        self._push_out(self.order.push(ticket))
        self._changed.set()
        if self._pump is None:
            self._pump = asyncio.create_task(self._serve_waiters())
        patience = self._clock.real_seconds_until(waiter.deadline)
        timer = asyncio.get_running_loop().call_later(patience, self._turn_away, waiter, "The wait timed out")
        try:
            if spill:
                await self._offer_spill(waiter, spill)
            await waiter.outcome
        finally:
            waiter.outcome.cancel()
            timer.cancel()
            self._remove(ticket)
            self._changed.set()

    async def _offer_spill(self, waiter: _Waiter, spill: Spill) -> None:
        """Not while it waits for its tenant's own budget, which is the same everywhere."""
        await asyncio.wait([waiter.outcome], timeout=self._clock.real_seconds(spill.after_seconds))
        while not waiter.outcome.done():
            own = self._last_refusal.get(waiter.applicant.ticket.tenant)
            if (own is None or own[1] + _POLL_SECONDS < self._clock()) and spill.has_a_taker():
                self._finish(waiter, SpiltOver())
            else:
                await asyncio.wait([waiter.outcome], timeout=_POLL_SECONDS)

    def _remove(self, ticket: Ticket) -> None:
        self.order.remove(ticket)
        self._waiters.pop(ticket, None)
        if not self._waiters and not self._held_back:
            self._busy_queues.discard(self)

    def _finish(self, waiter: _Waiter, failure: Exception | None) -> None:
        self._remove(waiter.applicant.ticket)
        if waiter.outcome.done():
            return
        if failure is None:
            waiter.outcome.set_result(None)
        else:
            waiter.outcome.set_exception(failure)

    def _turn_away(self, waiter: _Waiter, cause: str) -> None:
        refusal = self._last_refusal.get(waiter.applicant.ticket.tenant) or self._last_refusal.get(None)
        if refusal is None or not self._has_room():
            message, wait = f"{cause}: every replica is busy.", 1.0
        else:
            message = f"{cause}: traffic is at {refusal[0].describe()}."
            wait = self._clock.real_seconds_until(refusal[1])
        self._finish(waiter, Refusal(429, "rate_limit_exceeded", message, wait))

    async def _serve_waiters(self) -> None:
        try:
            while self._waiters:
                self._changed.clear()
                pause = await self._serve_next()
                if pause:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(min(pause, _POLL_SECONDS)):
                            await self._changed.wait()
                else:
                    await asyncio.sleep(0)
        finally:
            self._pump = None

    async def _serve_next(self) -> float | None:
        """Tries the request whose turn it is. Returns real seconds to pause if none can go now."""
        now = self._clock()
        blocked = {tenant: until for tenant, until in self._own_budget_until.items() if until > now}
        self._own_budget_until = blocked
        ticket = self.order.next(now, blocked)
        if ticket is None:
            return self._clock.real_seconds(min(blocked.values()) - now)
        if not self._has_room() or (self._one_at_a_time and self._reserving):
            return _POLL_SECONDS
        waiter = self._waiters[ticket]
        try:
            pause = await self._try(waiter.applicant, waiter.name, waiter)
        except Exception as failure:  # It belongs to that request, and must not end the others' wait.
            self._finish(waiter, failure)
            return None
        if pause is None:
            self._finish(waiter, None)
        return pause
