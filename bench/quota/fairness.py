"""One tenant floods a token bucket. Do a quiet tenant, and a very large request, still get through?"""

import math
import random
from dataclasses import dataclass

import numpy as np

from bench.quota.traffic import TPM, Call, mixed_sizes
from bench.tables import verdict
from loadgen.provider.server import Provider

HEADER = [
    "gateways",
    "large request from",
    "quiet requests",
    "their wait: p50, p99, longest",
    "large requests served in",
    "provider refused",
    "verdict",
]
TENANTS = FLOOD, QUIET, THIRD = "flood", "quiet", "third"
_SHARE_OF_TWO = TPM / 2
_QUIET_SECONDS, _LARGE_SECONDS = 1, 90
_FIRST_LARGE, _BETWEEN_LARGE = 60, 120
_LAST_SECONDS = 5
"""No quiet request is sent in them, so one that is never served has waited well past the target."""


def calls(large_from: str, seconds: float, seed: int) -> list[Call]:
    draw, quiet, due = random.Random(seed), [], 0.0
    while (due := due + draw.uniform(0.5, 1.5)) < seconds - _LAST_SECONDS:
        quiet.append(Call(due, QUIET, draw.randint(TPM // 1200, TPM // 120)).tagged())
    moments = range(_FIRST_LARGE, int(seconds) - _LARGE_SECONDS, _BETWEEN_LARGE)
    large = [Call(moment, large_from, TPM // 2) for moment in moments]
    return [*mixed_sizes(FLOOD, 10 * _SHARE_OF_TWO, seconds, seed), *quiet, *large]


def _shown(seconds: float, digits: int) -> str:
    return "never" if seconds == math.inf else f"{seconds:.{digits}f} s"


@dataclass
class Fairness:
    gateways: int
    large_from: str
    provider: Provider
    calls: list[Call]

    def row(self) -> list[str]:
        """A wait runs from sending a request until the provider admits it."""
        admitted = {row.tag: row.at for row in self.provider.log if row.usage}
        waits = [admitted.get(call.tag, math.inf) - call.sent for call in self.calls if call.tag is not None]
        p50, p99, longest = np.percentile(waits, [50, 99, 100], method="higher")
        large = [
            call.answered - call.sent if call.status == 200 else math.inf
            for call in self.calls
            if call.tokens == TPM // 2
        ]
        return [
            str(self.gateways),
            f"the {self.large_from} tenant",
            str(len(waits)),
            ", ".join(_shown(wait, 2) for wait in (p50, p99, longest)),
            ", ".join(_shown(wait, 0) for wait in large),
            str(self.provider.counters.rate_limited),
            verdict(p99 < _QUIET_SECONDS and max(large) <= _LARGE_SECONDS),
        ]
