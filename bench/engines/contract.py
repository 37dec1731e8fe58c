"""What every engine is held to: a plan file's limits and traffic, scaled alike, under each policy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from bench.engines.launch import THIN, Build
from gateway.commands.plan import Candidate, PlanFile, make_plan, read_plan_file
from policies.content import is_protected

PLAN = Path(__file__).with_name("plan.json")
BASELINE, PLANNED, LEARNED = POLICIES = ("demand-only", "planned", "learned")
CONTROL = "learned, budgets off"
MINUTE = 60.0
BLOCK_TOKENS = 32

# `long-ttl` holds no client's prompt, so on an engine it refills the `keep_warm` files and nothing else.
_GATEWAY_POLICY = {BASELINE: "demand-only", PLANNED: "long-ttl", LEARNED: "learned", CONTROL: "learned"}


class Contract(Struct, frozen=True):
    """Its seconds and minutes are the gateway's, of which `speed` pass in a real one."""

    plan: PlanFile
    chosen: list[str]
    """What `warmgate plan` keeps warm."""
    scale: float
    """Multiplies every count of tokens in the plan."""
    speed: float
    minutes: int

    @classmethod
    def read(cls, path: Path, *, scale: float, speed: float, minutes: int) -> "Contract":
        plan = read_plan_file(path)
        return cls(plan, make_plan(plan).warm, scale, speed, minutes)

    def scaled(self, tokens: float) -> int:
        return round(tokens * self.scale)

    @property
    def rpm(self) -> int:
        return round(self.plan.limits.rpm)

    @property
    def tpm(self) -> int:
        return self.scaled(self.plan.limits.tpm)

    @property
    def prefixes(self) -> list[Candidate]:
        """The valid candidates, protected or not, from the rarest to the most frequent."""
        valid = (each for each in self.plan.candidates if min(each.frequency, each.tokens, each.density) > 0)
        return sorted(valid, key=lambda each: (each.frequency, each.key))

    @property
    def protected(self) -> list[str]:
        return [each.key for each in self.prefixes if is_protected(each.label)]

    @property
    def build(self) -> Build:
        """Engines have no TTL, so each cache holds one TTL's traffic, which then evicts an unused prefix."""
        traffic, minutes = self.plan.traffic, self.plan.ttl_seconds / MINUTE
        return replace(
            THIN,
            cache_tokens=BLOCK_TOKENS * math.ceil(self.scaled(traffic.tpm * minutes) / BLOCK_TOKENS),
            slots=math.ceil(traffic.rpm * minutes),
            chunk_tokens=BLOCK_TOKENS,
            sglang_order="lpm",
        )

    def gateway_config(
        self, policy: str, url: str, kind: str, shared_tier_tokens: int, keep_warm: Sequence[Path]
    ) -> dict[str, object]:
        pool = {
            "shared_tier_tokens": shared_tier_tokens,
            # To a limiter each step of a refill is one more request, so refills go whole.
            "refill_step_seconds": 3_600,
            # The refill loop looks for work twice in this time, by the real clock.
            "refill_idle_seconds": 0.5 / self.speed,
        }
        upstream = {"urls": [url], "kind": kind, "pool": pool, "keep_warm": list(map(str, keep_warm))}
        return {
            "policy": _GATEWAY_POLICY[policy],
            "time_scale": self.speed,
            "warm_client_keys": True,  # No key is sent, so this only silences the reminder.
            "warming": {"margin": 0},
            "upstreams": [upstream | ({} if policy == CONTROL else {"rpm": self.rpm, "tpm": self.tpm})],
        }


def schedule(repeats: int) -> list[tuple[int, str]]:
    """Each policy goes first in one repeat of three. The control has the traffic of the first repeat."""
    runs = [
        (repeat, POLICIES[(repeat + turn) % len(POLICIES)])
        for repeat in range(repeats)
        for turn in range(len(POLICIES))
    ]
    runs.insert(len(POLICIES), (0, CONTROL))
    return runs
