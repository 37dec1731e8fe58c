"""The I/O around a pool of replicas: leases, probes, telemetry, DNS and refills."""

from gateway.fleet.fleet import Fleet, Lease, ReplicaStatus
from policies.fleet.replica import Replica

__all__ = ["Fleet", "Lease", "Replica", "ReplicaStatus"]
