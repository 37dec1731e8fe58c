"""Results as Markdown, to read at a terminal or to paste into the manual."""

import sys
from collections.abc import Iterable, Sequence


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def verdict(met: bool | None) -> str:
    return "undecided" if met is None else "met" if met else "missed"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
