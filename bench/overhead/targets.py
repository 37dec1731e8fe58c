"""One row of the table of targets."""

from typing import NamedTuple


class Target(NamedTuple):
    measure: str
    target: str
    result: str
    met: bool | None
    """None if it was not measured, or the measurement cannot tell."""

    def row(self) -> list[str]:
        return [
            self.measure,
            self.target,
            self.result,
            {True: "met", False: "missed", None: "open"}[self.met],
        ]
