"""Shares the checker's CPUs and forks between jobs.

Airflow's timeouts measure wall-clock time, so more busy workers than CPUs can make a valid file time out. A blocked
worker needs only memory. The rules are:

- A job without a busy worker gets one immediately, so that no job waits for another job's imports.
- Further workers start only while a CPU is free, and the job with the fewest workers is first.
- The busy and blocked workers of a job are limited to an equal share of the pool.
- At `MAX_WORKERS`, or if `fork` fails, a job without any worker preempts a slow worker of another job.
- Only one parse is repeated at a time, and meanwhile every other job is limited to one busy worker.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from .job import Job
from .process import ForkedWorker, reap_children
from .usage import UsageMonitor
from .worker_factory import WorkerFactory

MAX_BUSY_WORKERS = 8
"""The limit on a machine with more CPUs than this. It bounds the checker's memory."""
POOL_SIZE_RATIO = 4
"""The size of the pool that jobs share, as a multiple of the limit on busy workers."""
MAX_WORKERS = 40
"""The limit for any number of jobs."""
MIN_PREEMPTION_AGE = 1.0
"""In seconds. A younger worker is not preempted, so that a fast parse always ends."""
FORK_TIMEOUT = 2.0
"""If no worker can be started for this many seconds and none is running, the pending parses are inconclusive."""
MAX_START_DURATION = 0.05
"""The seconds after which `start_workers` returns, so that a burst of jobs delays no result or heartbeat."""


class Scheduler:
    """Starts workers from `factory`, on `cpu_limit` CPUs."""

    def __init__(self, factory: WorkerFactory, cpu_limit: float) -> None:
        self._factory = factory
        self._busy_limit = min(max(int(cpu_limit), 1), MAX_BUSY_WORKERS)
        self._monitor = UsageMonitor(cpu_limit)
        self._fork_failing_since: float | None = None

    def update_workers(self, jobs: Sequence[Job]) -> None:
        """Measure the workers of `jobs`, and reap every child that has exited."""
        workers = list_workers(jobs)
        self._monitor.sample_workers({worker.pid: worker.usage for worker in workers})
        reap_children(workers)

    def start_workers(self, jobs: Sequence[Job], descriptors_to_close: Sequence[int]) -> None:
        """Start the workers that `jobs` are entitled to. Each closes `descriptors_to_close`."""
        deadline = time.monotonic() + MAX_START_DURATION
        while time.monotonic() < deadline:
            job = self._select_job(jobs)
            if job is None:
                self._fork_failing_since = None
                return
            if len(list_workers(jobs)) >= MAX_WORKERS and not _preempt_for_job(job, jobs):
                return
            try:
                job.start_worker(self._factory, descriptors_to_close)
            except OSError as error:
                self._handle_fork_error(error, job, jobs)
                return
            self._fork_failing_since = None

    def _select_job(self, jobs: Sequence[Job]) -> Job | None:
        """Return the job that gets the next worker, or None if none is entitled to one."""
        if not jobs:
            return None
        has_free_cpu = sum(job.count_busy_workers() for job in jobs) < self._busy_limit
        is_retrying = any(job.is_retrying for job in jobs)
        is_cpu_reserved = is_retrying or any(job.is_retry_due for job in jobs)
        pool_share = max(self._busy_limit * POOL_SIZE_RATIO // len(jobs), self._busy_limit)

        def is_entitled(job: Job) -> bool:
            if job.is_retry_due:
                return has_free_cpu and not is_retrying
            if not job.has_pending_parse or len(job.workers) >= pool_share + job.early_baseline_count:
                return False
            return not job.count_busy_workers() or (has_free_cpu and not is_cpu_reserved)

        # Among equal jobs the newest is first, so that it does not wait for a whole burst of earlier ones.
        return min(
            filter(is_entitled, reversed(jobs)),
            key=lambda job: (len(job.workers), job.was_preempted, job.worker_time),
            default=None,
        )

    def _handle_fork_error(self, error: OSError, job: Job, jobs: Sequence[Job]) -> None:
        """Free a process for `job`, or give up on its parses if `error` persists. The next call tries again."""
        now = time.monotonic()
        if self._fork_failing_since is None:
            self._fork_failing_since = now
        if list_workers(jobs):
            if now - self._fork_failing_since > MIN_PREEMPTION_AGE and _preempt_for_job(job, jobs):
                self._fork_failing_since = None
        elif now - self._fork_failing_since > FORK_TIMEOUT:
            job.abandon_pending_parses(
                f"the checker cannot start a process: {error.strerror}; "
                "check its limits on processes, open files and memory"
            )


def list_workers(jobs: Sequence[Job]) -> list[ForkedWorker]:
    """Return the running workers of `jobs`."""
    return [worker for job in jobs for worker in job.workers]


def _preempt_for_job(waiting_job: Job, jobs: Sequence[Job]) -> bool:
    """Kill a slow worker of the largest of `jobs` if `waiting_job` is entitled to it, and return whether one was.

    A job that has been preempted is not entitled, or slow jobs would keep restarting each other's parses.
    """
    candidates = [(job, worker) for job in jobs for worker in job.workers if worker.age > MIN_PREEMPTION_AGE]
    if waiting_job.workers or waiting_job.was_preempted or not candidates:
        return False
    job, worker = max(candidates, key=lambda candidate: (len(candidate[0].workers), candidate[1].started_at))
    job.preempt_worker(worker)
    return True
