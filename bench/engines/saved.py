"""Results on disk, a file a run, so that a command that is cut off loses one run at most."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from bench.engines.contract import Contract, schedule
from bench.engines.run import Run

T = TypeVar("T")


def write(path: Path, result: msgspec.Struct) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_bytes(msgspec.json.encode(result))
    partial.replace(path)


def read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


class SavedRuns:
    """One engine's. A run under another contract counts as missing."""

    def __init__(self, folder: Path, contract: Contract, repeats: int) -> None:
        self.folder = folder
        self._contract = contract
        self._schedule = schedule(repeats)

    def runs(self) -> list[Run]:
        return [run for _, run in self._entries() if run]

    def missing(self) -> list[tuple[int, str]]:
        return [turn for turn, run in self._entries() if not run]

    def add(self, run: Run) -> None:
        write(self._path(run.repeat, run.arm.policy), run)

    def clear(self) -> None:
        for path in self.folder.glob("run-*.json"):
            path.unlink()

    def _entries(self) -> Iterator[tuple[tuple[int, str], Run | None]]:
        for turn in self._schedule:
            run = read(self._path(*turn), Run)
            yield turn, run if run and run.contract == self._contract else None

    def _path(self, repeat: int, policy: str) -> Path:
        return self.folder / f"run-{repeat + 1}-{'-'.join(policy.replace(',', '').split())}.json"
