"""One tenant offers three times the limit."""

import math
from dataclasses import dataclass

import numpy as np

from bench.quota.limiters import Limiter
from bench.quota.traffic import TPM, Call, mixed_sizes
from bench.tables import verdict
from loadgen.provider.server import Provider

HEADER = [
    "limiter; what it counts",
    "gateway",
    "admitted",
    "provider refused",
    "quota used",
    "steady use",
    "verdict",
]
TENANT = "flood"
SETTLED_SECONDS = 120
"""From here on, the last minute holds nothing of the burst that an unused quota allows."""
_OVERLOAD = 3
_LEAST_USE = 0.95


def calls(seconds: float, seed: int) -> list[Call]:
    return list(mixed_sizes(TENANT, _OVERLOAD * TPM, seconds, seed))


@dataclass
class Saturation:
    gateway: str
    limiter: Limiter
    provider: Provider
    calls: list[Call]

    def row(self, began: float, seconds: float) -> list[str]:
        """From the provider's own log."""
        if not any(call.status == 200 for call in self.calls):
            return [self.limiter.title, self.gateway, "not measured: it served nothing", *"-" * 4]
        rows = [row for row in self.provider.log if row.at - began < seconds]
        admitted = [(row.at - began, self.limiter.counted(row.usage)) for row in rows if row.usage]
        times, amounts = np.array(admitted).reshape(-1, 2).T
        # A bucket starts full, and so can give a minute's worth more than a window.
        most = TPM * (seconds / 60 + 1 if self.limiter.is_bucket else math.ceil(seconds / 60))
        moments = np.arange(SETTLED_SECONDS, seconds, 0.1)
        steady = np.mean([amounts[(now - 60 < times) & (times <= now)].sum() for now in moments]) / TPM
        used, refused = amounts.sum() / most, self.provider.counters.rate_limited
        return [
            self.limiter.title,
            self.gateway,
            f"{len(admitted):,} of {len(self.calls):,}",
            f"{refused:,}",
            f"{used:.1%}",
            f"{steady:.1%}",
            verdict(not refused and min(used, float(steady)) >= _LEAST_USE),
        ]
