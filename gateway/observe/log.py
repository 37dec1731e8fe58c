"""One JSON object a line, on standard error. Callers pass counts and names, never prompts or keys."""

import asyncio
import json
import logging
import sys
import time
import traceback

import msgspec

from gateway.observe._spool import Spool

_FLUSH_SECONDS = 0.05
_REPEAT_SECONDS = 60
_STANDARD_ERROR = 2
_LEVELS = logging.getLevelNamesMapping()

_encoder = msgspec.json.Encoder()
_lines: list[dict[str, object]] = []
_threshold = logging.INFO
_spool: Spool | None = None
"""Only a serving process has one. A command can afford to wait for its terminal."""
_losses_reported = 0


class _LibraryRecords(logging.Handler):
    """Libraries quote requests in their messages, so only the source and the error's type are kept."""

    def emit(self, record: logging.LogRecord) -> None:
        failure = record.exc_info[1] if record.exc_info else None
        warning("library_error", logger=record.name, **(describe(failure) if failure else {}))


class Repeats:
    """Keeps a failure that goes on from filling the log."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def is_due(self, kind: str) -> bool:
        """True once a minute for each kind."""
        now = time.monotonic()
        if now < self._quiet_until.get(kind, now):
            return False
        self._quiet_until[kind] = now + _REPEAT_SECONDS
        return True


def configure(level: str) -> None:
    global _threshold  # noqa: PLW0603
    _threshold = _LEVELS[level.upper()]
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryRecords()], force=True)
    logging.captureWarnings(capture=True)


def write_in_background() -> None:
    """From now on no line waits for standard error. Call it after any fork."""
    global _spool  # noqa: PLW0603
    _spool = Spool(_STANDARD_ERROR)


def lost_lines() -> int:
    return _spool.lost_lines if _spool else 0


def describe(failure: BaseException) -> dict[str, object]:
    frames = traceback.extract_tb(failure.__traceback__)[-6:]
    return {"error": type(failure).__name__, "at": [f"{frame.filename}:{frame.lineno}" for frame in frames]}


def flush() -> None:
    """Waits, though not for ever, until every line so far has been written."""
    _send()
    if _spool:
        _spool.drain()


def _send() -> None:
    global _losses_reported  # noqa: PLW0603
    if not _lines:
        return
    if _spool and (lost := _spool.lost_lines) > _losses_reported and _spool.is_writing:
        _losses_reported = lost
        _lines.append(_line("warning", "log_lines_lost", {"total": lost, "cause": _spool.failure}))
    try:
        encoded = _encoder.encode_lines(_lines)
    except UnicodeEncodeError:  # A lone surrogate, from a header or a file's name.
        encoded = "".join(json.dumps(line, default=str) + "\n" for line in _lines).encode()
    finally:
        _lines.clear()
    if _spool:
        _spool.add(encoded)
    else:
        sys.stderr.buffer.write(encoded)
        sys.stderr.buffer.flush()


def request(line: dict[str, object]) -> None:
    """Request lines are written in batches, since a write costs as much as reading the request."""
    if _threshold <= logging.INFO:
        if not _lines:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, _send)
        _lines.append(line)


def _line(level: str, event: str, fields: dict[str, object]) -> dict[str, object]:
    return {"time": time.time(), "level": level, "event": event, **fields}


def _write(level: str, event: str, fields: dict[str, object]) -> None:
    if _threshold <= _LEVELS[level.upper()]:
        _lines.append(_line(level, event, fields))
        _send()


def debug(event: str, **fields: object) -> None:
    _write("debug", event, fields)


def info(event: str, **fields: object) -> None:
    _write("info", event, fields)


def warning(event: str, **fields: object) -> None:
    _write("warning", event, fields)


def error(event: str, **fields: object) -> None:
    _write("error", event, fields)
