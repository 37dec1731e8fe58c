"""Azure's CSV: a time and two lengths on each row. With no hashes, no request shares a prefix."""

import csv
import re

from loadgen.traces.fields import Clock, quoted
from loadgen.traces.limits import MAX_TOKENS
from loadgen.traces.reader import Reader
from loadgen.traces.request import TraceRequest

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
HEADER_WITHIN_LINES = 20
_LONGEST_HEADER = 10_000
_COUNT = re.compile(r"\+?(\d{1,12}|\d{1,3}(?:[,'\u2019\s]\d{3}){1,3})(?:[.,]0{1,2})?")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[eE]\+?\d\d?")


def _cells(text: str, separator: str) -> list[str]:
    try:
        row = next(csv.reader([text.rstrip("\n")], delimiter=separator, skipinitialspace=separator != "\t"))
    except csv.Error as error:
        raise ValueError(str(error)) from None
    return [cell.strip() for cell in row]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def separator_of(text: str) -> str | None:
    """None unless this line is a header, perhaps one that lacks a column."""
    if len(text) <= _LONGEST_HEADER:
        for separator in ",;\t|":
            if len(set(map(_plain, COLUMNS)) & set(map(_plain, _cells(text, separator)))) > 1:
                return separator
    return None


def _count(column: str, text: str) -> int:
    count = -1.0
    if match := _COUNT.fullmatch(text):
        count = int(re.sub(r"\D", "", match[1]))
    elif _SCIENTIFIC.fullmatch(text):
        count = float(text.replace(",", "."))
    if not 0 <= count <= MAX_TOKENS or count % 1:
        raise ValueError(
            f"{column} is {quoted(text)}; write a whole number up to {MAX_TOKENS}, in digits only"
        )
    return int(count)


class AzureReader(Reader):
    format = "azure"

    def __init__(self, block_size: int | None) -> None:
        super().__init__(block_size)
        self.notes.append("The trace has no hashes, so no request shares a prefix and no warm can pay.")
        self._clock = Clock()
        self._separator: str | None = None
        self._header: list[str] = []
        self._columns: list[int] = []

    def read(self, text: str) -> list[TraceRequest]:
        if self._separator is None:
            self._read_header(text)
            return []
        cells = _cells(text, self._separator)
        if not any(cells) or cells == self._header:
            return []
        if len(cells) <= max(self._columns) or any(cells[len(self._header) :]):
            raise ValueError(f"the header has {len(self._header)} columns, but this row has {len(cells)}")
        time, context, generated = (cells[column] for column in self._columns)
        at = self._clock.date(time)
        return [TraceRequest(at, _count(COLUMNS[1], context), _count(COLUMNS[2], generated), (), (), 0)]

    def _read_header(self, text: str) -> None:
        self._separator = separator_of(text)
        if self._separator is None:
            if text.strip(",;| \t\n"):
                self.notes.append(f"Skipped a line above the header: {quoted(text.strip())}")
            return
        self._header = _cells(text, self._separator)
        names = list(map(_plain, self._header))
        for column in COLUMNS:
            if (found := names.count(_plain(column))) != 1:
                raise ValueError(f"the header needs one column named {column}, and has {found}")
            self._columns.append(names.index(_plain(column)))
