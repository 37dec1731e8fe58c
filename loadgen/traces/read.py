"""Detects each file's format, runs its reader, and puts the requests on one clock."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

import msgspec

from gateway.errors import BadInput
from loadgen.flags import check_ranges
from loadgen.traces import azure, limits
from loadgen.traces.blocks import unshared
from loadgen.traces.bodies import BodyReader
from loadgen.traces.fields import readable
from loadgen.traces.files import Files, naming
from loadgen.traces.mooncake import MooncakeReader
from loadgen.traces.reader import Reader
from loadgen.traces.recordings import RecordingReader
from loadgen.traces.records import Record, bad_record, records
from loadgen.traces.request import Trace, TraceRequest
from loadgen.traces.sessions import SessionReader

_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_BODY_KEYS = {"body", "request", "messages", "prompt", "input"}
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
_UNKNOWN_FORMAT = (
    "not a known trace format: expected Mooncake JSONL, request bodies, an agent session, a recording, "
    f"or CSV with the columns {', '.join(azure.COLUMNS)}"
)


class _File(msgspec.Struct):
    name: str
    reader: Reader
    records: list[tuple[int, list[TraceRequest]]]
    """The line and the requests of each."""


def read_trace(path: Path | str, *, block_size: int | None = None, session_spacing: float = 60) -> Trace:
    """Reads a file, folder or archive. Agent sessions start `session_spacing` seconds apart."""
    check_ranges(
        ("--block-size", block_size, 1, limits.MAX_TOKENS),
        ("--session-spacing", session_spacing, 0, limits.MAX_SECONDS),
    )
    path = Path(path)
    source = Files(path)
    reading = _Reading(block_size)
    files = sorted((reading.read(name, stream) for name, stream in source), key=lambda file: file.name)
    if not files:
        raise BadInput(f"{path}: holds no .json, .jsonl or .csv file")
    reader = files[0].reader
    if complete := all(isinstance(file.reader, SessionReader) for file in files):
        _space_sessions(files, session_spacing)
    elif len(files) > 1:
        other = next(file for file in files if not isinstance(file.reader, SessionReader))
        raise BadInput(f"{other.name}:1: only agent sessions can be read from several files; name one file")
    name = os.fsencode(path.name or path).decode(errors="replace")
    trace = Trace(name, reader.format, _in_order(path, files), complete, reader.warms, reader.notes)
    _start_at_zero(trace)
    if source.skipped:
        names = ", ".join(map(ascii, source.skipped[:3])) + (", ..." if len(source.skipped) > 3 else "")
        trace.notes.append(f"Skipped what is not a trace file ({len(source.skipped):,}): {names}")
    return trace


class _Reading:
    """What the files of one trace share."""

    def __init__(self, block_size: int | None) -> None:
        self._block_size = block_size
        self._session_ids: Counter[str] = Counter()
        self._requests = 0

    def read(self, name: str, stream: IO[bytes]) -> _File:
        line, text = 1, ""
        try:
            with naming(name):
                rest = records(name, stream)
                line, text = next(rest, (line, text))
                reader, opening = self._detect((line, text), rest)
                file = _File(name, reader, [])
                for line, text in chain(opening, rest):
                    requests = reader.read(text)
                    file.records.append((line, requests))
                    self._count(len(requests))
                line = 1
                reader.finish()
        except _UNREADABLE as error:
            raise bad_record(name, line, text, error) from error
        return file

    def _detect(self, first: Record, rest: Iterator[Record]) -> tuple[Reader, list[Record]]:
        """The reader, and the records that were used up to find it."""
        if not first[1]:
            raise ValueError("holds no request")
        if first[1].lstrip().startswith("{"):
            return self._json_reader(set(_KEYS.decode(readable(first[1])))), [first]
        opening = []
        for record in islice(chain([first], rest), azure.HEADER_WITHIN_LINES):
            opening.append(record)
            if azure.separator_of(record[1]):
                return azure.AzureReader(self._block_size), opening
        raise ValueError(_UNKNOWN_FORMAT)

    def _json_reader(self, keys: set[str]) -> Reader:
        if "hash_ids" in keys or ("input_length" in keys and not keys & _BODY_KEYS):
            return MooncakeReader(self._block_size)
        if "requests" in keys:
            return SessionReader(self._block_size, self._session_ids)
        if keys >= {"chain", "terms"}:
            return RecordingReader(self._block_size)
        if keys & _BODY_KEYS:
            return BodyReader(self._block_size)
        if "format" in keys:
            return RecordingReader(self._block_size)
        raise ValueError(_UNKNOWN_FORMAT)

    def _count(self, requests: int) -> None:
        self._requests += requests
        if self._requests > limits.MAX_REQUESTS:
            raise ValueError(f"the trace has more than {limits.MAX_REQUESTS:,} requests")


def _space_sessions(files: list[_File], spacing: float) -> None:
    sessions = [requests for file in files for _, requests in file.records]
    for number, session in enumerate(sessions):
        for request in session:
            request.at += number * spacing


def _in_order(path: Path, files: list[_File]) -> list[TraceRequest]:
    """Ties are broken by content, so the order of a file's rows never changes a result."""
    requests = [request for file in files for _, requests in file.records for request in requests]
    if not requests:
        raise BadInput(f"{path}:1: holds no request")
    requests.sort(key=lambda r: (r.at, r.input_tokens, r.output_tokens, tuple(r.chain[-1:]), r.model, r.stop))
    first, last = requests[0], requests[-1]
    if last.at - first.at > limits.MAX_SECONDS:
        raise BadInput(
            f"{_place(last, files)}: over {limits.MAX_DAYS} days later than {_place(first, files)}"
        )
    for number, request in enumerate(requests):
        if not request.chain:
            request.chain = unshared(number)
            request.tokens = [request.input_tokens]
            request.opening = 1
    return requests


def _place(request: TraceRequest, files: list[_File]) -> str:
    return next(
        f"{file.name}:{line}"
        for file in files
        for line, requests in file.records
        if any(other is request for other in requests)
    )


def _start_at_zero(trace: Trace) -> None:
    start = trace.requests[0].at
    for request in trace.requests:
        request.at = round(request.at - start, 6)
        if request.recorded:
            request.recorded.at = request.at
    for warm in trace.recorded_warms:
        warm.at = max(0.0, round(warm.at - start, 6))
    trace.recorded_warms.sort(key=lambda warm: warm.at)
