"""What a tree of processes uses while an arm runs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from loadgen.reports import Resources

SAMPLE_SECONDS = 1.0


class _Totals(NamedTuple):
    cpu_seconds: float = 0.0
    storage_bytes: int = 0
    copied_bytes: int = 0


class Meter:
    """Samples as it goes, so that a process that ends or is restarted still counts."""

    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self._pids = pids
        self._first: dict[psutil.Process, _Totals] = {}
        self._last: dict[psutil.Process, _Totals] = {}
        self._peak_rss = 0
        self._has_io = False
        self._namespaces: dict[Path, list[int]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await asyncio.to_thread(self._sample)
        self._first = dict(self._last)
        sampling = asyncio.create_task(self._keep_sampling())
        try:
            yield
        finally:
            sampling.cancel()
        await asyncio.to_thread(self._sample)

    def copied_bytes(self) -> int | None:
        """What went through `read` and `write` calls, to sockets and files alike."""
        return self._used().copied_bytes if self._has_io else None

    def resources(self) -> Resources | None:
        """Linux counts traffic by network namespace, so only processes set apart in one have that figure."""
        if not self._last:
            return None
        used = self._used()
        network = sum(last - first for first, last in self._namespaces.values()) if self._namespaces else None
        storage = used.storage_bytes if self._has_io else None
        return Resources(round(used.cpu_seconds, 2), self._peak_rss, network, storage)

    def _used(self) -> _Totals:
        pairs = [(self._first.get(process, _Totals()), last) for process, last in self._last.items()]
        return _Totals._make(
            sum(last[i] - first[i] for first, last in pairs) for i in range(len(_Totals._fields))
        )

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            await asyncio.to_thread(self._sample)

    def _sample(self) -> None:
        processes: set[psutil.Process] = set()
        for pid in self._pids():
            with suppress(psutil.Error, OSError):
                root = psutil.Process(pid)
                processes |= {root, *root.children(recursive=True)}
                self._sample_network(pid)
        rss = 0
        for process in processes:
            with suppress(psutil.Error):
                rss += process.memory_info().rss
                self._last[process] = self._totals(process)
        self._peak_rss = max(self._peak_rss, rss)

    def _totals(self, process: psutil.Process) -> _Totals:
        cpu = sum(process.cpu_times()[:2])
        if not psutil.LINUX or not Path(f"/proc/{process.pid}/io").exists():
            return _Totals(cpu)
        io, self._has_io = process.io_counters(), True
        return _Totals(cpu, io.read_bytes + io.write_bytes, io.read_chars + io.write_chars)

    def _sample_network(self, pid: int) -> None:
        namespace = Path(f"/proc/{pid}/ns/net").readlink()
        if namespace == Path("/proc/1/ns/net").readlink():
            return
        total = 0
        for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]:
            name, counts = line.split(":")
            received, sent = map(int, counts.split()[::8])
            total += sent if name.strip() == "lo" else received + sent
        self._namespaces.setdefault(namespace, [total, total])[1] = total
