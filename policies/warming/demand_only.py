"""Never warms and holds no prompts: the baseline of every report, and the rollback."""

from policies.warming.base import Candidate, Policy


class DemandOnly(Policy):
    warms = False
    refusal = "the policy is demand-only"

    def value(self, candidate: Candidate, now: float) -> float:
        return 0.0
