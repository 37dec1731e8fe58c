"""`serve --record`: a trace of live traffic that holds counts and keyed hashes, and no text."""

import os
import secrets
from hashlib import blake2b
from pathlib import Path
from typing import Literal

import msgspec

from policies.events import CacheTerms

FORMAT = "warmgate-trace"
VERSION = 1


class Header(msgspec.Struct):
    """Opens each run's rows. Every run has its own key, so hashes match only within a run."""

    format: str
    version: int
    policy: str = ""


class Row(msgspec.Struct, omit_defaults=True):
    """One answered request. Rows are written as replies end, so they are not in order of `at`."""

    at: float
    """Unix time at which it was sent upstream."""
    duration: float
    kind: str
    api: str
    model: str
    scope: str
    terms: CacheTerms
    chain: list[int]
    """63-bit keyed hashes."""
    tokens: list[int]
    """Tokens up to and including each link, scaled so that the last is `input_tokens`."""
    opening: int
    input_tokens: int
    output_tokens: int
    read_tokens: int | None = None
    write_tokens: int | None = None
    markers: list[int] | None = None
    stop: str = ""
    session: str | None = None
    hold: float | None = None
    warmable: bool = True
    warm: Literal["refresh", "refill"] | None = None
    usd_per_million_tokens: float | None = None


class Recorder:
    """Appends whole lines, so that forked workers can share one file and one key."""

    def __init__(self, path: Path, policy: str) -> None:
        self._key = secrets.token_bytes(32)
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self.write(Header(FORMAT, VERSION, policy))

    def hide_link(self, link: int) -> int:
        return int.from_bytes(blake2b(link.to_bytes(16), key=self._key, digest_size=8).digest()) >> 1

    def hide_name(self, name: str) -> str:
        return blake2b(name.encode(errors="replace"), key=self._key, digest_size=8).hexdigest()

    def write(self, line: Header | Row) -> None:
        os.write(self._file, msgspec.json.encode(line) + b"\n")
