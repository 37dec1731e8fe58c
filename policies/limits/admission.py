"""Whose turn it is when real requests wait for a budget.

The next ticket is the one whose tenant would have had the fewest tokens lately, its own included. A
quiet tenant therefore passes a flood. Both that usage and a waiting ticket's size fade with time, so
a large request rises to the front and stays there while the budget fills. A huge one would take too
long to rise, and would then block everyone, so it goes just ahead of whoever has a backlog.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass

PRIORITIES = ("high", "normal", "low")
_CLASS_WEIGHTS = (4.0, 1.0, 0.25)
_MEMORY_SECONDS = 60.0
_BACKLOG_SECONDS = 5.0
SMALL, LARGE, HUGE = range(3)

_Flow = tuple[str, int, int]


def size_class(tokens: int, limit: int) -> int:
    return HUGE if tokens > limit / 6 else LARGE if tokens > limit / 30 else SMALL


@dataclass(slots=True, eq=False)
class Ticket:
    """A real request's place in the queue."""

    tenant: str
    priority: int
    """An index into `PRIORITIES`."""
    tokens: int
    size: int
    """Each `size_class` queues apart, so that none waits behind another's backlog."""
    arrived: float
    weight: float = 1.0

    @property
    def flow(self) -> _Flow:
        return self.tenant, self.priority, self.size

    @property
    def pull(self) -> float:
        """Its tenant's weight and its class's together."""
        return self.weight * _CLASS_WEIGHTS[self.priority]


class _Fading:
    __slots__ = ("amount", "stamp")

    def __init__(self) -> None:
        self.amount = self.stamp = 0.0

    def add(self, amount: int, now: float) -> None:
        self.amount, self.stamp = self.at(now) + amount, now

    def at(self, now: float) -> float:
        return self.amount * _faded(now - self.stamp)


def _faded(seconds: float) -> float:
    return math.exp(-max(0.0, seconds) / _MEMORY_SECONDS)


class FairQueue:
    """The real requests that wait for one quota, with each tenant's recent use.

    A flow is one tenant's tickets of one priority and size, which keep their order of arrival. `next`
    picks each tenant's best flow, and then the tenant.
    """

    def __init__(self, capacity: int, ageing_seconds: float) -> None:
        self.capacity = capacity
        self.ageing_seconds = ageing_seconds
        self.waiting: dict[str, int] = {}
        """Tickets by tenant."""
        self.held_back: dict[_Flow, dict[Ticket, None]] = {}
        """Those that take up room, but have no turn yet."""
        self._flows: dict[_Flow, dict[Ticket, None]] = {}
        self._usage: defaultdict[str | _Flow, _Fading] = defaultdict(_Fading)
        self._huge_usage: defaultdict[str, _Fading] = defaultdict(_Fading)

    def __len__(self) -> int:
        return sum(self.waiting.values()) + sum(map(len, self.held_back.values()))

    def push(self, ticket: Ticket) -> Ticket | None:
        """When full, returns who must leave: the newest, lowest ticket of the longest tenant."""
        self._flows.setdefault(ticket.flow, {})[ticket] = None
        self.waiting[ticket.tenant] = self.waiting.get(ticket.tenant, 0) + 1
        return self._make_room(ticket.tenant)

    def hold_back(self, ticket: Ticket) -> Ticket | None:
        """As `push`, for a ticket that `next` passes over."""
        self.held_back.setdefault(ticket.flow, {})[ticket] = None
        return self._make_room(ticket.tenant)

    def _make_room(self, newcomer: str) -> Ticket | None:
        if len(self) <= self.capacity:
            return None
        flows = [*self._flows.items(), *self.held_back.items()]
        lengths: Counter[str] = Counter()
        for key, flow in flows:
            lengths[key[0]] += len(flow)
        longest = max(lengths, key=lambda tenant: (lengths[tenant], tenant == newcomer))
        newest = (next(reversed(flow)) for key, flow in flows if key[0] == longest)
        leaver = max(newest, key=lambda each: (each.priority, each.arrived))
        self.remove(leaver)
        return leaver

    def remove(self, ticket: Ticket) -> None:
        if ticket in (flow := self.held_back.get(ticket.flow, {})):
            del flow[ticket]
            if not flow:
                del self.held_back[ticket.flow]
        flow = self._flows.get(ticket.flow, {})
        if ticket not in flow:
            return
        del flow[ticket]
        if not flow:
            del self._flows[ticket.flow]
        self.waiting[ticket.tenant] -= 1
        if not self.waiting[ticket.tenant]:
            del self.waiting[ticket.tenant]

    def served(self, ticket: Ticket, now: float) -> None:
        """Count a ticket's tokens, whether or not it had to wait."""
        for key in (ticket.tenant, ticket.flow):
            self._usage[key].add(ticket.tokens, now)
        if ticket.size == HUGE:
            self._huge_usage[ticket.tenant].add(ticket.tokens, now)

    def rank(self, ticket: Ticket, now: float) -> float:
        """Lower goes first. Comparable between gateways, to decide who goes next on a shared budget."""
        share = self._share(ticket.tenant, ticket, now)
        if ticket.size == SMALL and (huge := self._huge_usage.get(ticket.tenant)):
            # One huge request should not stall its tenant's trickle of small ones.
            share -= huge.at(now)
        return share / ticket.pull

    def next(self, now: float, blocked: Container[str] = ()) -> Ticket | None:
        """The ticket to try now, passing over tenants that wait on a budget of their own."""
        heads = [next(iter(flow)) for key, flow in self._flows.items() if key[0] not in blocked]
        if not heads:
            return None
        # Waiting lifts a ticket level with the best class present, never above it.
        best_class = min(head.priority for head in heads)
        turns: dict[str, tuple[float, Ticket]] = {}
        for head in heads:
            if head.priority - max(0.0, now - head.arrived) // self.ageing_seconds <= best_class:
                share = self._share(head.flow, head, now) / _CLASS_WEIGHTS[head.priority]
                if head.tenant not in turns or share < turns[head.tenant][0]:
                    turns[head.tenant] = share, head
        return min((head for _, head in turns.values()), key=lambda head: self.rank(head, now))

    def _share(self, key: str | _Flow, ticket: Ticket, now: float) -> float:
        usage = self._usage[key].at(now)
        if ticket.size == HUGE and (rivals := self._backlog_usage(key, ticket, now)):
            return max(usage, min(usage + ticket.tokens, min(rivals) * ticket.pull))
        return usage + ticket.tokens * _faded(now - ticket.arrived)

    def _backlog_usage(self, key: str | _Flow, ticket: Ticket, now: float) -> list[float]:
        """Of each flow with a backlog: its tenant's, or its own where it vies for one tenant's turn."""
        usages = []
        for flow, tickets in self._flows.items():
            head = next(iter(tickets))
            if head.size != HUGE and now - head.arrived >= _BACKLOG_SECONDS:
                is_sibling = key == ticket.flow and head.tenant == ticket.tenant
                usages.append(self._usage[flow if is_sibling else head.tenant].at(now) / head.pull)
        return usages


class RetryBudget:
    """Retries may add a fifth to the traffic, so that they cannot turn an outage into a flood."""

    SHARE = 0.2
    SAVED = 20.0

    def __init__(self) -> None:
        self._balance = self.SAVED

    def earn(self) -> None:
        self._balance = min(self.SAVED, self._balance + self.SHARE)

    def spend(self) -> bool:
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
