"""Watch a server-sent event stream for usage as it passes, however it is cut into chunks."""

import re
from collections.abc import Callable

from gateway.apis._escapes import utf8_size
from gateway.apis.base import DONE, Api, ReplyReading
from gateway.apis.chain import BYTES_PER_TOKEN
from gateway.errors import Refusal

LONGEST_EVENT_BYTES = 64 << 20
_UNCOUNTED_BYTES = 16 << 10
_ALWAYS_HELD_BYTES = 1 << 20
"""A Responses stream repeats its whole reply at the end, and by then it has been paid for."""

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_COMMENTS_AND_BLANKS = re.compile(rb"(?:(?::[^\r\n]*+)?(?:\r?\n|\r(?=[^\n])))*+")
_MOST_LINES_READ = 10_000
_SAMPLE_EVERY_BYTES = 2048


class EventTooLong(Exception):
    pass


class NoRoomForEvent(EventTooLong):
    pass


class EventStream:
    """Hands back the bytes to forward. Only when it hides usage does it wait for an event's end."""

    __slots__ = (
        "_api",
        "_hide_usage",
        "_is_notable",
        "_last",
        "_longest",
        "_partial",
        "_tokens",
        "_unsampled",
        "count_held",
        "reply",
    )

    def __init__(self, api: Api, reply: ReplyReading, hide_usage: bool) -> None:
        self._api = api
        self._is_notable = api.notable_events.search
        self._hide_usage = hide_usage
        self._partial = bytearray()
        self._last: bytes | bytearray = b""
        self._unsampled = 0
        self._tokens = 0.0
        self._longest = _UNCOUNTED_BYTES
        self.count_held: Callable[[int], bool] | None = None
        """Told by how much its longest event has grown, and says whether there is room for that."""
        self.reply = reply

    @property
    def between_events(self) -> bool:
        """Whether the client has been sent only whole events."""
        return self._hide_usage or not self._partial

    @property
    def streamed_tokens(self) -> int:
        """An estimate of the output so far. It cannot include reasoning that is not streamed."""
        return round(self._tokens + self._unsampled_tokens())

    def feed(self, chunk: bytes) -> bytes:
        if not self._partial and chunk.endswith(b"}\n\n") and not self._is_notable(chunk):
            self._sample(chunk)
            return chunk
        shown = self._take_events(chunk)
        return shown if self._hide_usage else chunk

    def close(self) -> bytes:
        """A last event may lack its blank line."""
        rest = bytes(self._partial)
        usage_only = self._read(rest)
        return rest if self._hide_usage and not usage_only and self.reply.ended else b""

    def _take_events(self, chunk: bytes) -> bytes:
        buffer = self._partial
        searched = max(0, len(buffer) - 2)
        buffer += chunk
        shown, position = [], 0
        # A line that goes on is not looked at again until it ends.
        ends_a_line = b"\n" in chunk or b"\r" in chunk
        while ends_a_line:
            idle = _COMMENTS_AND_BLANKS.match(buffer, position)
            assert idle
            shown.append(buffer[position : idle.end()])
            position = idle.end()
            end = _EVENT_END.search(buffer, max(position, searched))
            if end is None:
                break
            event = buffer[position : end.end()]
            position = end.end()
            if not self._read(event):
                shown.append(event)
        del buffer[:position]
        if len(buffer) > self._longest:
            self._hold(len(buffer))
        return b"".join(shown) if self._hide_usage else b""

    def _hold(self, size: int) -> None:
        """It stays counted, since a client that does not keep up leaves it in the socket's buffer."""
        if size > LONGEST_EVENT_BYTES:
            raise EventTooLong
        more, self._longest = size - self._longest, size
        if self.count_held and not self.count_held(more) and size > _ALWAYS_HELD_BYTES:
            raise NoRoomForEvent

    def _sample(self, events: bytes | bytearray) -> None:
        """Reading every event would slow the relay, so one in each few kilobytes stands for the others."""
        self._last = events
        self._unsampled += len(events)
        if self._unsampled > _SAMPLE_EVERY_BYTES:
            self._tokens += self._unsampled_tokens()
            self._last, self._unsampled = b"", 0

    def _unsampled_tokens(self) -> float:
        if not self._last:
            return 0.0
        pieces = (found[1] for found in self._api.generated_text.finditer(self._last))
        tokens = sum(max(1, utf8_size(piece) / BYTES_PER_TOKEN) for piece in pieces)
        return tokens * self._unsampled / len(self._last)

    def _read(self, event: bytes | bytearray) -> bool:
        if not self._is_notable(event) and DONE not in event:
            self._sample(event)
            return False
        if event.count(b"\n") + event.count(b"\r") > _MOST_LINES_READ:
            return False
        data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        try:
            is_only_usage = self._api.read_event(data.strip(), self.reply)
        except Refusal:
            # An event that the gateway cannot read is still the client's to see.
            return False
        if self.reply.failed and not self.reply.error:
            self.reply.error = data
        return is_only_usage
