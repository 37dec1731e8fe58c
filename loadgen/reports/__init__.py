"""What a run measured, and the three ways to show it: a table, JSON and a page."""

from loadgen.reports.output import emit
from loadgen.reports.report import Arm, Calibration, Latency, Report, Resources, Setting
from loadgen.reports.tally import Tally, describe, latency

__all__ = [
    "Arm",
    "Calibration",
    "Latency",
    "Report",
    "Resources",
    "Setting",
    "Tally",
    "describe",
    "emit",
    "latency",
]
