"""The main loop of the checker. It schedules workers, and never executes uploaded code itself."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import sys
import time
from typing import NoReturn

from . import airflow_adapter
from .cpu_limit import read_cpu_limit
from .job import Job
from .job_queue import JobQueue
from .locations import ZIPAPP_PATH
from .parser import TrialParser
from .scheduler import Scheduler, list_workers
from .startup import log_message, prepare_for_fork, restart_checker, retry_until_success
from .worker_factory import WorkerFactory

POLL_INTERVAL = 0.05
"""The seconds between two listings of the job queue. Polling is necessary because NFS sends no file events."""
PRELOAD_POLL_INTERVAL = 0.5
"""The same during a preload. It is longer, so that an idle checker claims a job first."""
MAINTENANCE_INTERVAL = 3.0
PUBLISH_TIMEOUT = 5.0
"""The seconds after a job's deadline at which a result that cannot be written is discarded."""
COLD_START_TIMEOUT = 60.0
"""The seconds that are added to Airflow's timeout in cold mode, where each worker must import Airflow first."""


class Checker:
    """Runs the jobs of the queue with `parser`, for an Airflow with `settings`.

    `zipapp_mtime` identifies the zipapp that this process has loaded.
    """

    def __init__(self, parser: TrialParser, settings: dict[str, str], zipapp_mtime: int) -> None:
        self._parser = parser
        self._settings = settings
        self._parse_timeout = airflow_adapter.get_parse_timeout(settings)
        if not parser.is_warm:
            self._parse_timeout += COLD_START_TIMEOUT
        self._jobs: list[Job] = []
        self._unpublished_jobs: list[Job] = []
        """The finished jobs whose result is not written yet."""
        self._is_stopping = False
        self._modules_to_preload: set[str] = set()
        self._worker_factory = WorkerFactory(parser)
        self._scheduler = Scheduler(self._worker_factory, read_cpu_limit())
        self._initial_code_mtimes = self._read_code_mtimes() | {ZIPAPP_PATH: zipapp_mtime}
        self._queue = JobQueue(settings)

    def serve_forever(self) -> NoReturn:
        """Run jobs until the process exits or restarts. On exit, publish the partial results of unfinished jobs."""
        retry_until_success(self._queue.renew_registration, "register")
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        log_message("dagagent checker: ready")
        next_maintenance_at = time.monotonic() + MAINTENANCE_INTERVAL
        try:
            while not self._is_stopping:
                self._jobs += self._queue.claim_jobs()
                self._collect_results()
                self._publish_results()
                self._scheduler.start_workers(self._jobs, self._queue.descriptors)
                self._send_heartbeats()
                if time.monotonic() > next_maintenance_at:
                    self._run_maintenance()
                    next_maintenance_at = time.monotonic() + MAINTENANCE_INTERVAL
                has_queue_event = self._wait_for_event()
                if not has_queue_event and self._is_idle():
                    self._prepare_for_next_job()
        finally:
            self._publish_results()
            for job in self._jobs:
                job.kill_workers()
                self._queue.publish_result(job.id, job.build_partial_result())
        sys.exit()

    def _handle_sigterm(self, *_: object) -> None:
        # During a job, SystemExit could be raised in a hook of `os.fork`, where Python ignores exceptions.
        self._is_stopping = True
        if self._is_idle():
            sys.exit()

    def _is_idle(self) -> bool:
        return not (self._jobs or self._unpublished_jobs)

    def _collect_results(self) -> None:
        self._scheduler.update_workers(self._jobs)
        for job in list(self._jobs):
            job.collect_results(self._parse_timeout)
            if job.is_finished():
                self._remove_job(job)
                self._unpublished_jobs.append(job)

    def _remove_job(self, job: Job) -> None:
        job.kill_workers()
        self._jobs.remove(job)
        if self._parser.is_warm:
            self._modules_to_preload.update(name for name in job.get_imported_modules() if name not in sys.modules)

    def _publish_results(self) -> None:
        self._unpublished_jobs = [
            job
            for job in self._unpublished_jobs
            if not self._queue.publish_result(job.id, job.build_result())
            and time.monotonic() < job.deadline + PUBLISH_TIMEOUT
        ]

    def _send_heartbeats(self) -> None:
        for cancelled_job in self._queue.send_heartbeats(self._jobs):
            self._remove_job(cancelled_job)

    def _wait_for_event(self) -> bool:
        """Wait up to `POLL_INTERVAL` for a worker's output or a queue event, and return whether it was the latter."""
        descriptors = [worker.fileno() for worker in list_workers(self._jobs) if not worker.is_pipe_at_end]
        return self._queue.wait_for_event(descriptors, POLL_INTERVAL)

    def _prepare_for_next_job(self) -> None:
        if self._modules_to_preload:
            self._worker_factory.discard_spare()  # It lacks those modules.
            self._preload_modules()
        else:
            self._worker_factory.prepare_spare(self._queue.descriptors)

    def _preload_modules(self) -> None:
        """Import modules of Airflow that DAGs have imported, as the DAG processor does, for about `POLL_INTERVAL`."""
        # One provider can take many seconds to import, and the agent considers the checker down if a job remains
        # unclaimed. A timer therefore claims jobs during the import.
        signal.signal(signal.SIGALRM, lambda *_: self._claim_jobs_during_preload())
        signal.setitimer(signal.ITIMER_REAL, PRELOAD_POLL_INTERVAL, PRELOAD_POLL_INTERVAL)
        deadline = time.monotonic() + POLL_INTERVAL
        while self._modules_to_preload and time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                importlib.import_module(self._modules_to_preload.pop())
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        prepare_for_fork()

    def _claim_jobs_during_preload(self) -> None:
        self._jobs += self._queue.claim_jobs()
        self._send_heartbeats()

    def _run_maintenance(self) -> None:
        """Renew the registration, and restart if the loaded code is outdated and no job is running."""
        # Each overlay is a reference cycle, and the automatic collection does not run for thousands of jobs. This one
        # is fast, since Airflow's objects are frozen.
        gc.collect()
        if not os.path.exists(ZIPAPP_PATH):  # The volume is unavailable or was emptied. The agent will reinstall it.
            return
        try:
            self._queue.renew_registration()
            is_outdated = self._is_idle() and self._read_code_mtimes() != self._initial_code_mtimes
        except OSError as error:
            log_message(f"dagagent checker: cannot renew the registration, and will retry: {error}")
            return
        if is_outdated:
            restart_checker()

    def _read_code_mtimes(self) -> dict[str, int]:
        """Return the mtime of each file of code that this process loads: the zipapp and, in warm mode, the plugins."""
        file_paths = [ZIPAPP_PATH]
        if self._parser.is_warm:
            for directory, _, names in os.walk(airflow_adapter.get_plugins_directory(self._settings)):
                file_paths += [os.path.join(directory, name) for name in names if name.endswith(".py")]
        return {file_path: os.stat(file_path).st_mtime_ns for file_path in file_paths if os.path.exists(file_path)}
