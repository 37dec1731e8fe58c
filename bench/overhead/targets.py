"""One row of the table of targets."""

from typing import NamedTuple

from bench.tables import verdict


class Target(NamedTuple):
    measure: str
    target: str
    result: str
    met: bool | None
    """None if it was not measured, or the measurement cannot tell."""

    def row(self) -> list[str]:
        return [self.measure, self.target, self.result, verdict(self.met)]
