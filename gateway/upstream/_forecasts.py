"""A channel's forecasts, one for each shape of request, and the wait while one of them is unsure."""

import asyncio
from collections.abc import Callable

from gateway.apis.base import Reading, ReplyReading
from policies.limits._forecast import Forecast, Shape, Sizes
from policies.limits.estimates import TokenEstimator

_SAMPLE_BYTES = 1024
_ESCAPE_BYTES = len(rb"\u0000")
_ADD_TO_THE_PROMPT = {
    "web_search_options",
    "data_sources",
    "plugins",
    "search_parameters",
    "enable_search",
    "mcp_servers",
    "container",
    "thread",
}


def unseen_input(reading: Reading) -> str:
    """Empty if the body's text is the whole prompt."""
    if not reading.is_whole:
        return "stored"
    if reading.has_file:
        return "file"
    if reading.hosted_tool or reading.unsafe_field in _ADD_TO_THE_PROMPT:
        return "tool"
    return "image" if reading.media_size else ""


def _is_wide(body: bytes) -> bool:
    """Judged from the middle alone: a wrong guess only picks another average."""
    start = max(0, len(body) - _SAMPLE_BYTES) // 2
    sample = body[start : start + _SAMPLE_BYTES]
    narrow = len(sample.decode("ascii", "ignore")) - _ESCAPE_BYTES * sample.count(rb"\u")
    return 2 * narrow < len(sample)


class _Trickle:
    """A forecast, with the requests that went ahead while it was unsure."""

    __slots__ = ("forecast", "in_flight", "one_ended")

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self.in_flight: dict[Outlook, Callable[[], None]] = {}
        self.one_ended: asyncio.Event | None = None


class Outlook:
    """One attempt's forecast, from its admission until its reply has taught it."""

    __slots__ = ("_trickle", "cached_share", "forecast", "is_partial", "sizes")

    def __init__(self, trickle: _Trickle, reading: Reading) -> None:
        self._trickle = trickle
        self.forecast = trickle.forecast
        self.sizes = Sizes(max(0, reading.size - reading.media_size), reading.media_size, reading.choices)
        self.cached_share = 0.0
        """Of its prompt, by the prefix index."""
        self.is_partial = reading.background
        """Whether its reply stops short of all the output: it was cut, or it only starts a job."""

    def must_wait(self, doubts: list[tuple[int, int]]) -> bool:
        """`doubts` has each limit, with how much more of it the request could use than it reserves."""
        forecast, ahead = self.forecast, len(self._trickle.in_flight)
        return not forecast.is_sure and any(ahead >= forecast.at_a_time(*each) for each in doubts)

    async def another_ends(self) -> None:
        self._trickle.one_ended = self._trickle.one_ended or asyncio.Event()
        await self._trickle.one_ended.wait()

    def go_ahead(self, revise: Callable[[], None]) -> None:
        """On an unsure forecast. `revise` is called when an early reply has changed it."""
        self._trickle.in_flight[self] = revise
        self.forecast.text.sent()

    def close(self, reply: ReplyReading | None) -> None:
        """None if it was not answered."""
        forecast, trickle = self.forecast, self._trickle
        if trickle.in_flight.pop(self, None):
            forecast.text.ended()
            if trickle.one_ended:
                trickle.one_ended.set()  # The waiters run later, and find what is learned here.
                trickle.one_ended = None
        if reply:
            forecast.replies += not self.is_partial
            if reply.usage:
                forecast.learn(self.sizes, self.cached_share, reply.usage, reply.is_one_pass, self.is_partial)
            if not forecast.is_sure:
                for revise in trickle.in_flight.values():
                    revise()


class Forecasts:
    """One caller's own, so that nothing it sends or receives changes what another must reserve."""

    __slots__ = ("_by_shape", "_texts")

    def __init__(self) -> None:
        self._by_shape: dict[tuple[str, bool, bool, bool], _Trickle] = {}
        self._texts: dict[bool, TokenEstimator] = {}

    def of(self, reading: Reading, body: bytes) -> Outlook:
        key = unseen_input(reading), _is_wide(body), reading.stream, reading.max_output is not None
        trickle = self._by_shape.get(key)
        if trickle is None:
            shape = Shape(*key)
            text = self._texts.setdefault(shape.is_wide, TokenEstimator())
            trickle = self._by_shape[key] = _Trickle(Forecast(shape, text))
        return Outlook(trickle, reading)
