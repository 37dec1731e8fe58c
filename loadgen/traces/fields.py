"""Values that several formats spell in the same ways."""

import json
import re
from datetime import UTC, datetime

import msgspec

from gateway.apis import splice
from loadgen.traces.limits import Moment

_UNIX_SECONDS = (1.2e9, 1e10)
"""The years 2008 to 2286. As milliseconds from the start, these would be 14 to 116 days."""
_LONG_TRACE_MILLISECONDS = 1e9


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def readable(text: str) -> str | bytes:
    """Real prompts hold lone surrogate escapes, which are valid JSON that msgspec refuses."""
    return splice.readable(text.encode()) if "\\" in text else text


def refuse_repeats(text: str, *names: str) -> None:
    """The fast parser keeps the last of two equal keys, which would be a guess."""
    for name in names:
        if text.count(f'"{name}"') > 1:
            members = json.loads(text, object_pairs_hook=list)
            if sum(key == name for key, _ in members) > 1:
                raise ValueError(f"`{name}` is given twice")


class Clock:
    """Reads one file's times as seconds, and refuses a mix of kinds that have no common zero."""

    def __init__(self) -> None:
        self.kind: str | None = None
        self._ran_long = False

    def date(self, text: str) -> float:
        spelled = re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", text.strip())
        spelled = re.sub(r" ?(UTC|GMT)$", "Z", spelled)
        try:
            if ":" not in spelled:
                raise ValueError
            moment = datetime.fromisoformat(spelled)
        except ValueError:
            raise ValueError(f"the time {quoted(text)} is not written as YYYY-MM-DD hh:mm:ss") from None
        self.expect("a date with a time zone" if moment.tzinfo else "a date with no time zone")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def timestamp(self, value: float | str) -> float:
        """Milliseconds, or a date."""
        if isinstance(value, str) and ":" in value:
            return self.date(value)
        try:
            number: float = msgspec.convert(value, Moment, strict=False)
        except msgspec.ValidationError:
            raise ValueError(
                f"`timestamp` is {quoted(value)}, not milliseconds from 0 up or a date"
            ) from None
        in_seconds = _UNIX_SECONDS[0] <= number < _UNIX_SECONDS[1] and not self._ran_long
        self._ran_long |= not in_seconds and number > _LONG_TRACE_MILLISECONDS
        self.expect("a Unix time in seconds" if in_seconds else "a time in milliseconds")
        return number if in_seconds else number / 1000

    def expect(self, kind: str) -> None:
        self.kind = self.kind or kind
        if kind != self.kind:
            raise ValueError(f"this row has {kind}, but the first has {self.kind}")
