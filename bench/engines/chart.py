"""The table's three costs as one SVG: a bar for each median, and a line over the range of the repeats."""

import statistics
from collections.abc import Iterator, Sequence
from html import escape

from bench.engines.contract import POLICIES
from bench.engines.table import COSTS, Column, Measure, evidence

_COLOURS = dict(zip(POLICIES, ("#8c8c8c", "#0072b2", "#e69f00"), strict=True))
_LEFT, _TOP, _PANEL, _LONGEST, _BAR, _GROUP = 170, 64, 240, 180, 13, 52


def chart(columns: Sequence[Column]) -> str:
    width, height = _LEFT + _PANEL * len(COSTS), _TOP + _GROUP * len(columns)
    marks = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for number, (policy, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 110 * number
        marks += [f'<rect x="{x}" y="12" width="11" height="11" fill="{colour}"/>', _text(x + 16, 22, policy)]
    marks.append(_text(_LEFT + 340, 22, f"{evidence(columns)} engines; median and range; shorter is better"))
    for row, column in enumerate(columns):
        y = _TOP + _GROUP * row + 23
        marks.append(_text(8, y, column.label))
        if not column.runs:
            marks.append(_text(_LEFT, y, "not measured"))
    for number, measure in enumerate(COSTS):
        marks += _panel(columns, measure, _LEFT + _PANEL * number)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, *marks, "</svg>\n"])


def _panel(columns: Sequence[Column], measure: Measure, left: int) -> Iterator[str]:
    yield _text(left, _TOP - 12, measure.title, ' font-weight="bold"')
    runs = [run for column in columns for policy in POLICIES for run in column.of(policy)]
    pixels = _LONGEST / (max(measure.values(runs), default=0) or 1)
    for row, column in enumerate(columns):
        for number, (policy, colour) in enumerate(_COLOURS.items()):
            if not (values := measure.values(column.of(policy))):
                continue
            y, middle = _TOP + _GROUP * row + _BAR * number, statistics.median(values)
            low, high = left + pixels * min(values), left + pixels * max(values)
            size = f'width="{pixels * middle:.1f}" height="{_BAR - 1}"'
            yield f'<rect x="{left}" y="{y}" {size} fill="{colour}"/>'
            yield f'<path d="M{low:.1f} {y + 6}H{high:.1f}" stroke="black"/>'
            yield _text(high + 4, y + 10, f"{middle:,.0f}", ' font-size="10"')


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(text)}</text>'
