"""The gateway's own totals, which no client can see."""

import msgspec

from loadgen.replay.processes import fetch
from loadgen.reports import Latency


class Status(msgspec.Struct):
    policy: str
    warms: int = 0
    warm_tokens: int = 0
    warm_cost: float = 0.0
    useful_warm_hits: int = 0
    captured_value: float = 0.0
    wasted_writes: int = 0
    quota_violations: int = 0
    planning_latency: Latency | None = None


async def read_status(url: str) -> Status | None:
    """None if the endpoint is not a warmgate, or keeps its status to itself."""
    try:
        return msgspec.json.decode(await fetch(f"{url}/warmgate/status") or b"", type=Status)
    except (OSError, msgspec.DecodeError):
        return None
