"""Reads every trace format into one record."""

from loadgen.traces.one_offs import with_one_offs
from loadgen.traces.read import read_trace
from loadgen.traces.request import Trace, TraceRequest

__all__ = ["Trace", "TraceRequest", "read_trace", "with_one_offs"]
