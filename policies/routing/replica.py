"""One replica as the gateway sees it: its health, its load and its cache."""

import math
from collections import deque

from msgspec import Struct, structs

from policies.events import Usage
from policies.routing.cache import CacheModel
from policies.routing.settings import PoolSettings

FAILURES_TO_EJECT = 3
PROBES_TO_EJECT = 2
READINGS_TO_GO_STALE = 60
"""A busy engine moves some counter, so this many equal readings mean that its gauges are stuck."""
REQUEST_TOKENS = 128
"""The prefill work that a request in flight is worth, since its decoding slows every batch."""
_READINGS_TO_BE_ALONE = 60
_READINGS_TO_BE_ONE_ENGINE = 300
"""A rolling update behind one URL alternates start times too, but only for a while."""
_FIRST_EJECTION_SECONDS = 2.0
_LONGEST_EJECTION_SECONDS = 60.0
_TIMED_PREFILL_TOKENS = 64


class Telemetry(Struct, frozen=True):
    """One reading from an engine. What it did not give, or gave as nonsense, is None."""

    requests: int | None = None
    """Running and waiting."""
    cache_tokens: int | None = None
    slot_tokens: int | None = None
    host_tokens: int | None = None
    block_tokens: int | None = None
    started: float | None = None
    """Changes only with a restart."""
    prompt_tokens: float | None = None
    """A counter, which falls only with a restart."""
    decoded: float | None = None
    """A counter that rises while the engine generates."""
    has_several_engines: bool = False
    """It is data-parallel."""


class Replica:
    """Health and sizes come from probes and replies. The pool and its queue keep the counts of load."""

    def __init__(self, url: str, settings: PoolSettings) -> None:
        self.url = url
        self.cache = CacheModel()
        self.in_flight = 0
        self.queued_tokens = 0
        """Expected prefill work of the requests that have no first byte yet."""
        self.waiting = self.waiting_tokens = 0
        """Requests that are routed here and not yet sent, and their expected prefill work."""
        self.foreign_requests = 0
        """Those that the engine reports beyond our own."""
        self.conversations = 0
        """Started here, which breaks ties between equally good replicas."""
        self.restarts = 0
        self.prefill_rate: float | None = None
        self.idle_since = -math.inf
        self.refilling = False
        self.refills_tried: dict[int, int] = {}
        """By last link, since the last real request or restart."""
        self.refills_cancelled = 0
        """Lately. Each doubles the quiet that the next refill waits for."""
        self.unfinished_refill: int | None = None
        self.refilled_tokens = 0
        """What the cache held of that prefix after its last step."""
        self.nothing_to_refill_at = -math.inf
        self._told = Telemetry()
        self._reading = Telemetry()
        self._equal_readings = 0
        self._readings_alone = math.inf
        self._readings_of_one_engine = math.inf
        self._apis_with_counts: set[str] = set()
        self._start_times: deque[float] = deque(maxlen=64)
        self._counter_at_restart = math.inf
        self._queue_moved = 0.0
        self._busiest = 0
        self._failures = 0
        self._failed_probes = 0
        self._ejected_until = -math.inf
        self._was_down = False
        self.configure(settings)

    def configure(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._describe_cache()

    @property
    def passes_probes(self) -> bool:
        return self._failed_probes < PROBES_TO_EJECT

    @property
    def load(self) -> int:
        return self.in_flight + self.waiting

    @property
    def is_shared(self) -> bool:
        """Whether it has lately had requests that were not this gateway's."""
        return self._readings_alone < _READINGS_TO_BE_ALONE

    @property
    def has_several_engines(self) -> bool:
        return self._readings_of_one_engine < _READINGS_TO_BE_ONE_ENGINE or self._told.has_several_engines

    def healthy(self, now: float) -> bool:
        return self.passes_probes and now >= self._ejected_until

    def idle(self, now: float) -> bool:
        return (
            not (self.load or self.foreign_requests or self._failed_probes)
            and now - self.idle_since >= self._settings.refill_idle_seconds * 2**self.refills_cancelled
            and self.healthy(now)
        )

    def queue(self, tokens: int, now: float) -> None:
        """Adds prefill work, or takes away what is done."""
        if tokens < 0 or not self.queued_tokens:
            self._queue_moved = now
        self.queued_tokens += tokens

    def backlog(self, now: float) -> float:
        """The tokens of work that a new request would wait for."""
        done = (self.prefill_rate or 0) * (now - self._queue_moved)
        # Work that is overdue never counts as all done, or a stalled replica would draw traffic.
        left = max(self.queued_tokens - done, self.queued_tokens / 4)
        return left + self.waiting_tokens + (self.load + self.foreign_requests) * REQUEST_TOKENS

    def note_work(self) -> None:
        self._busiest = max(self._busiest, self.in_flight + self.refilling)

    def reconsider_refills(self) -> None:
        self.refills_tried.clear()
        self.nothing_to_refill_at = -math.inf

    def answered(self) -> None:
        self._failures = 0
        self._ejected_until = -math.inf

    def failed(self, now: float) -> None:
        """After an ejection runs out, one more failure starts one twice as long."""
        if now < self._ejected_until:
            return
        self._failures += 1
        if (ejections := self._failures - FAILURES_TO_EJECT) >= 0:
            seconds = _FIRST_EJECTION_SECONDS * 2 ** min(ejections, 10)
            self._ejected_until = now + min(seconds, _LONGEST_EJECTION_SECONDS)

    def probe_failed(self, down: bool) -> None:
        """`down` is a refused connection or a server that is loading, as opposed to a slow one."""
        self._failed_probes += PROBES_TO_EJECT if down else 1
        self._was_down |= down

    def probe_passed(self) -> None:
        self._failed_probes = 0
        if self._was_down:
            self._was_down = False
            self.answered()
            # A start time will tell a restart from a break in the network.
            if self._told.started is None:
                self.restarted()

    def observe(self, reading: Telemetry) -> None:
        """Sizes outlast a reading that lacks them. A load does not."""
        old = self._told
        self._equal_readings = self._equal_readings + 1 if reading == self._reading else 0
        self._reading = reading
        reported = (reading.requests or 0) if self._equal_readings < READINGS_TO_GO_STALE else 0
        self.foreign_requests = max(0, reported - self._busiest)
        self._readings_alone = 0 if self.foreign_requests else self._readings_alone + 1
        self._busiest = self.in_flight + self.refilling
        has_alternated = reading.started in self._start_times and old.started not in (None, reading.started)
        self._readings_of_one_engine = 0 if has_alternated else self._readings_of_one_engine + 1
        if self._is_new_process(reading):
            self.restarted()
        self._told = Telemetry(
            cache_tokens=reading.cache_tokens or old.cache_tokens,
            slot_tokens=reading.slot_tokens or old.slot_tokens,
            host_tokens=reading.host_tokens or old.host_tokens,
            block_tokens=reading.block_tokens or old.block_tokens,
            started=old.started if reading.started is None else reading.started,
            prompt_tokens=old.prompt_tokens if reading.prompt_tokens is None else reading.prompt_tokens,
            has_several_engines=(old if reading.requests is None else reading).has_several_engines,
        )
        self._describe_cache()

    def restarted(self) -> None:
        self.restarts += 1
        self.cache.stack.clear()
        self._apis_with_counts.clear()
        self.unfinished_refill = None
        self.reconsider_refills()
        self._was_down = False
        self._told = structs.replace(self._told, started=None, prompt_tokens=None)

    def with_count(self, usage: Usage, api: str) -> Usage:
        """Older vLLM and SGLang leave out a cached count of 0, so a whole miss would pass for unknown."""
        if usage.read_tokens is not None:
            self._apis_with_counts.add(api)
        elif api in self._apis_with_counts:
            return structs.replace(usage, read_tokens=0)
        return usage

    def timed_prefill(self, tokens: int, seconds: float) -> None:
        """Queueing and decoding only ever slow a sample, so the estimate rises at once and falls slowly."""
        if tokens >= _TIMED_PREFILL_TOKENS and seconds > 0:
            rate = tokens / seconds
            self.prefill_rate = max(rate, 0.8 * (self.prefill_rate or rate) + 0.2 * rate)

    def _is_new_process(self, reading: Telemetry) -> bool:
        """Behind a load balancer, readings alternate between old processes. That is no restart."""
        if reading.started is not None and reading.started not in self._start_times:
            self._start_times.append(reading.started)
            if self._told.started is not None:
                return True
        counter = reading.prompt_tokens
        if counter is None or counter >= (self._told.prompt_tokens or 0):
            return False
        lowest, self._counter_at_restart = self._counter_at_restart, min(self._counter_at_restart, counter)
        return counter < lowest or counter == 0

    def _describe_cache(self) -> None:
        settings, told = self._settings, self._told
        self.cache.block_tokens = max(32, told.block_tokens or 0)
        self.cache.describe(
            settings.cache_tokens or told.cache_tokens,
            slot_tokens=0 if settings.cache_tokens else told.slot_tokens or 0,
            host_tokens=settings.host_tier_tokens or told.host_tokens or 0,
        )
