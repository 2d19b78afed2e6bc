"""Measures the memory and the CPU demand of each worker, including its descendants, by sampling `/proc`."""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

SAMPLE_INTERVAL = 0.05
"""In seconds. Most parses are shorter, and cause no sample."""
BLOCKED_THRESHOLD = 0.2
"""A worker that has not needed a CPU for this many seconds is blocked."""
_MIN_BUSY_CPU_SHARE = 0.3
"""A worker that used this much of a CPU between two samples needs one, even if it is asleep during the sample."""


class ProcessSample(NamedTuple):
    """The state of one process."""

    pid: int
    parent_pid: int
    group_id: int
    runnable_thread_count: int
    cpu_time: float
    """In seconds, including the children that it has reaped."""
    memory: int
    """The resident bytes. `setrlimit` would also count reserved memory, of which numpy can need gigabytes."""


class WorkerUsage:
    """The measurements of a worker that started at the monotonic time `started_at`."""

    def __init__(self, started_at: float) -> None:
        self.memory = 0
        """In bytes."""
        self.pids: list[int] = []
        """The worker and its descendants in the latest sample."""
        self.is_busy = True
        """Whether it needs a CPU. Otherwise it is blocked."""
        self.blocked_time = 0.0
        self.starved_time = 0.0
        """The seconds that it has waited for a CPU while another worker was busy."""
        self.sampled_at = started_at
        self._last_busy_at = started_at
        self._cpu_time = 0.0

    def record_sample(
        self, processes: Sequence[ProcessSample], now: float, cpu_limit: float, *, has_busy_peer: bool
    ) -> None:
        """Update the measurements from the worker's `processes` at `now`, in a checker with `cpu_limit` CPUs.

        `has_busy_peer` is whether another worker is busy. Without `processes`, as on a system without `/proc`, the
        worker is assumed to be waiting for a CPU, which cannot cause a rejection.
        """
        interval = now - self.sampled_at
        cpu_time = sum(process.cpu_time for process in processes)
        used_cpu_time = max(cpu_time - self._cpu_time, 0)
        runnable_count = sum(process.runnable_thread_count for process in processes) if processes else 1
        if runnable_count and has_busy_peer:
            # A term can be negative, which cancels the rounding of CPU times to clock ticks.
            self.starved_time += max(interval - used_cpu_time / min(runnable_count, cpu_limit), -SAMPLE_INTERVAL / 2)
        if runnable_count or used_cpu_time > interval * _MIN_BUSY_CPU_SHARE:
            self._last_busy_at = now
        else:
            self.blocked_time += interval
        self.is_busy = now - self._last_busy_at < BLOCKED_THRESHOLD
        self.memory = sum(process.memory for process in processes)
        self.pids = [process.pid for process in processes]
        self.sampled_at, self._cpu_time = now, cpu_time


class UsageMonitor:
    """Samples the workers of a checker that has `cpu_limit` CPUs."""

    def __init__(self, cpu_limit: float) -> None:
        self._cpu_limit = cpu_limit
        self._worker_by_pid: dict[int, int | None] = {}
        """The pid of the worker that each process belongs to. A process with None is not read again."""

    def sample_workers(self, usage_by_pid: Mapping[int, WorkerUsage]) -> None:
        """Update the values of `usage_by_pid`, which has every worker, if one of them is due for a sample."""
        now = time.monotonic()
        if not usage_by_pid:
            self._worker_by_pid = {}  # A pid can be reused before the next sample.
        if all(now - usage.sampled_at < SAMPLE_INTERVAL for usage in usage_by_pid.values()):
            return
        processes_by_worker: dict[int, list[ProcessSample]] = {pid: [] for pid in usage_by_pid}
        with contextlib.suppress(OSError):
            self._assign_processes(processes_by_worker)
        busy_pids = {pid for pid, usage in usage_by_pid.items() if usage.is_busy}
        for pid, usage in usage_by_pid.items():
            usage.record_sample(processes_by_worker[pid], now, self._cpu_limit, has_busy_peer=bool(busy_pids - {pid}))

    def _assign_processes(self, processes_by_worker: dict[int, list[ProcessSample]]) -> None:
        """Append each process to the list of its worker: the leader of its process group, or else its ancestor."""
        pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())  # A parent precedes its children.
        worker_by_pid = {pid: self._worker_by_pid[pid] for pid in pids if pid in self._worker_by_pid}
        for pid in pids:
            if pid in worker_by_pid and worker_by_pid[pid] not in processes_by_worker:
                continue
            with contextlib.suppress(OSError, IndexError):  # The process has exited.
                process = _read_process(pid)
                candidates = (worker_by_pid.get(pid), pid, process.group_id, worker_by_pid.get(process.parent_pid))
                worker_pid = next((candidate for candidate in candidates if candidate in processes_by_worker), None)
                worker_by_pid[pid] = worker_pid
                if worker_pid:
                    processes_by_worker[worker_pid].append(process)
        self._worker_by_pid = worker_by_pid


def _read_process(pid: int) -> ProcessSample:
    fields = _read_stat_fields(f"/proc/{pid}")
    states = [fields[0]]
    if int(fields[17]) > 1:  # The state of a process is that of its main thread only.
        states = []
        for thread_id in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError, IndexError):
                states.append(_read_stat_fields(f"/proc/{pid}/task/{thread_id}")[0])
    return ProcessSample(
        pid=pid,
        parent_pid=int(fields[1]),
        group_id=int(fields[2]),
        runnable_thread_count=states.count(b"R"),
        cpu_time=sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"),
        memory=int(fields[21]) * resource.getpagesize(),
    )


def _read_stat_fields(directory: str) -> list[bytes]:
    """Return the fields of `stat` in `directory` that follow `comm`; see proc_pid_stat(5)."""
    with open(f"{directory}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()
