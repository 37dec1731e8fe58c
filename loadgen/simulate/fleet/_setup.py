"""What a simulated fleet is made of."""

from msgspec import Struct

from loadgen.flags import check_ranges
from policies.routing.settings import PoolSettings


class FleetSetup(Struct, frozen=True):
    replicas: int
    cache_tokens: int = 1_000_000
    prefill_rate: float = 6_000.0
    host_tokens: int = 0
    shared_tokens: int = 0
    routing: str = "cache-aware"
    """One or more, with commas between."""
    restarts: tuple[float, ...] = ()
    """Seconds into the trace. The replicas take turns."""
    queue: str = "cache-aware"
    """One or more, with commas between."""
    decode_rate: float = 50.0
    """Tokens a second, for each request."""
    streams: bool = True
    """Whether the gateway sees each reply's first token, or only its end."""
    step_seconds: float = PoolSettings().queue_step_seconds
    tenants: int = 1
    """Sessions are dealt out to this many, in turn."""


def check_setup(setup: FleetSetup) -> None:
    check_ranges(
        ("--replicas", setup.replicas, 1, 1_024),
        ("--cache-tokens", setup.cache_tokens, 1, 10**12),
        ("--prefill-rate", setup.prefill_rate, 1, 10**12),
        ("--decode-rate", setup.decode_rate, 0.01, 10**12),
        ("--step-seconds", setup.step_seconds, 0, 86_400),
        ("--host-tokens", setup.host_tokens, 0, 10**12),
        ("--shared-tokens", setup.shared_tokens, 0, 10**12),
        *(("--restart", moment, 0, 10**9) for moment in setup.restarts),
    )
