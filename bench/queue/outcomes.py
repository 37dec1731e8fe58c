"""What one run measured, kept on disk so that a benchmark that was cut short can go on."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from bench.engines.launch import ROOT

RESULTS = ROOT / "reports/queue"


class Outcome(msgspec.Struct):
    """Times are real seconds."""

    first_tokens: list[float]
    failures: int
    seconds: float
    prefilled: float
    """By the engines' own counters, so with the gateway's steps and refills."""
    input_tokens: int
    read_tokens: int
    """With `input_tokens`: by the replies."""
    load: float
    steps: int = 0

    @property
    def mean(self) -> float:
        return statistics.fmean(self.first_tokens)

    @property
    def p99(self) -> float:
        return sorted(self.first_tokens)[len(self.first_tokens) * 99 // 100]

    @property
    def longest(self) -> float:
        return max(self.first_tokens)

    @property
    def throughput(self) -> float:
        return len(self.first_tokens) / self.seconds

    @property
    def hit_rate(self) -> float:
        return self.read_tokens / self.input_tokens


class Outcomes:
    """A file for each run. Without `resume`, a run that has one is made again."""

    def __init__(self, folder: Path, *, resume: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._done = {path.stem for path in folder.glob("*.json")} if resume else set()

    def __contains__(self, name: str) -> bool:
        return name in self._done

    def __getitem__(self, name: str) -> Outcome:
        return msgspec.json.decode((self.folder / f"{name}.json").read_bytes(), type=Outcome)

    def __setitem__(self, name: str, outcome: Outcome) -> None:
        unfinished = self.folder / f"{name}.part"
        unfinished.write_bytes(msgspec.json.encode(outcome))
        unfinished.replace(self.folder / f"{name}.json")
        self._done.add(name)


def spread(values: Sequence[float], form: str) -> str:
    """The median, and the range if there is more than one."""
    median = f"{statistics.median(values):{form}}"
    return median if len(values) == 1 else f"{median} ({min(values):{form}} to {max(values):{form}})"
