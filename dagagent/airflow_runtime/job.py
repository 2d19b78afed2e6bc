"""The state of one trial in the checker: its pending parses, its workers and its results."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable

from .locations import DAGS_DIRECTORY
from .overlay import Overlay
from .process import ForkedWorker
from .protocol import (
    AFTER,
    BEFORE,
    FileResult,
    JobRequest,
    JobResult,
    Side,
    build_error_result,
    build_inconclusive_result,
)
from .worker_factory import WorkerFactory

MAX_STARVED_SHARE = 0.05
"""A timeout is conclusive only if other workers have delayed the parse by at most this share of its duration."""
SLOW_PARSE_BLOCKED_TIME = 1.0
"""In seconds. A parse that is blocked for longer and then ends may have used a resource that others wait for."""
EARLY_BASELINE_DELAY = 1.0
"""In seconds. If the parse of an unchanged file takes longer, its baseline starts before the result is known."""
MAX_EARLY_BASELINES = 2
AIRFLOW_PARSING_PROCESSES = 2
"""Airflow's default for the number of concurrent parses."""
_TIMEOUT_ERROR = re.compile(r"Timeout|timed out|DagBag import timeout")
"""Matches both of Airflow's timeouts, and those of the file's own code, such as `subprocess.TimeoutExpired`."""
_CONTENTION_REASON = "the parse timed out while it competed with the checker's other parses; retry when it is less busy"

Parse = tuple[Side, str]
"""The side and the path of one parse."""


class Job:
    """Parses the files of `request`, each in its own worker, with or without the change.

    `job_id` names its files, and `queue_time` is the seconds of its timeout that have passed before the claim.
    """

    def __init__(self, job_id: str, request: JobRequest, queue_time: float) -> None:
        self.id = job_id
        self.workers: dict[ForkedWorker, Parse] = {}
        self.deadline = time.monotonic() + request["seconds"] - queue_time
        self.was_preempted = False
        self.worker_time = 0.0
        """The total duration of the workers that have ended, in seconds."""

        self._bundle_name = request["bundle"]
        self._memory_limit = request["memory"]
        self._overlays = {AFTER: Overlay(request["edits"]), BEFORE: Overlay({})}
        """A worker modifies only its own copy, which it gets from the fork."""
        self._pending_parses = [(AFTER, path) for path in request["files"]]
        self._pending_parses += [(BEFORE, path) for path in request["baselines"]]
        self._requested_baselines = frozenset(request["baselines"])
        self._early_baseline_paths: set[str] = set()
        """The files that are being parsed both with and without the change, because the first parse is slow."""
        self._pending_retries: list[Parse] = []
        """The parses that timed out under contention. They are repeated last, one at a time."""
        self._contended_workers: set[ForkedWorker] = set()
        """The workers that may have waited for a lock or a server that another worker used."""
        self._results: dict[Parse, FileResult] = {}
        self._inconclusive_reasons: dict[Parse, str] = {}
        """Why the checker could not complete a parse. An entry of `_results` takes precedence."""

    @property
    def has_pending_parse(self) -> bool:
        """Whether a parse is pending that can run concurrently with others."""
        return bool(self._pending_parses)

    @property
    def early_baseline_count(self) -> int:
        """The workers that the job may have in addition to its share, which its slow parses may be occupying."""
        return len(self._early_baseline_paths)

    @property
    def is_retry_due(self) -> bool:
        """Whether nothing remains but to repeat parses without contention."""
        return bool(self._pending_retries) and not (self._pending_parses or self.workers)

    @property
    def is_retrying(self) -> bool:
        """Whether a worker is repeating a parse."""
        return any(parse in self._inconclusive_reasons for parse in self.workers.values())

    def count_busy_workers(self) -> int:
        """Return the number of workers that need a CPU."""
        return sum(worker.usage.is_busy for worker in self.workers)

    def start_worker(self, factory: WorkerFactory, descriptors_to_close: Iterable[int]) -> None:
        """Start a worker from `factory` that closes `descriptors_to_close` and runs the next parse.

        Raises OSError if the fork fails. The parse then remains pending.
        """
        parses = self._pending_parses or self._pending_retries
        side, path = parses[0]
        worker = factory.start_worker(
            path, self._overlays[side], self._bundle_name, descriptors_to_close, is_baseline=side == BEFORE
        )
        self.workers[worker] = parses.pop(0)

    def preempt_worker(self, worker: ForkedWorker) -> None:
        """Kill `worker`, and queue its parse again."""
        worker.kill_processes()
        parse = self._remove_worker(worker)
        (self._pending_retries if parse in self._inconclusive_reasons else self._pending_parses).append(parse)
        self.was_preempted = True

    def abandon_pending_parses(self, reason: str) -> None:
        """Make every pending parse inconclusive for `reason`."""
        self._inconclusive_reasons.update(dict.fromkeys(self._pending_parses, reason))
        self._pending_parses, self._pending_retries = [], []

    def collect_results(self, parse_timeout: float) -> None:
        """Store the results of finished workers, and kill those that exceed `parse_timeout` or the memory limit."""
        for worker in list(self.workers):
            file_result: FileResult | None = worker.poll_result()
            if file_result is None:
                file_result = self._enforce_limits(worker, parse_timeout)
            if file_result is not None:
                self._store_result(worker, file_result)
        self._update_early_baselines()

    def _update_early_baselines(self) -> None:
        """Start the baselines of slow parses, and cancel those that a successful parse has made unnecessary.

        If such a parse hangs or fails just before the deadline, only its baseline shows whether the change caused that.
        """
        for path in list(self._early_baseline_paths):
            baseline, file_result = (BEFORE, path), self._results.get((AFTER, path))
            if file_result is not None and not file_result.get("error") and path not in self._requested_baselines:
                self._cancel_parse(baseline)
            if baseline not in self._pending_parses and baseline not in self.workers.values():
                self._early_baseline_paths.remove(path)
        for worker, (side, path) in self.workers.items():
            is_slow = side == AFTER and worker.age > EARLY_BASELINE_DELAY and path not in self._overlays[AFTER].edits
            if is_slow and self.early_baseline_count < MAX_EARLY_BASELINES and self._prioritize_baseline(path):
                self._early_baseline_paths.add(path)

    def _cancel_parse(self, parse: Parse) -> None:
        if parse in self._pending_parses:
            self._pending_parses.remove(parse)
        for worker in [worker for worker, running_parse in self.workers.items() if running_parse == parse]:
            worker.kill_processes()
            self._remove_worker(worker)

    def _enforce_limits(self, worker: ForkedWorker, parse_timeout: float) -> FileResult | None:
        """Kill `worker` and return its result if it exceeds a limit, or else return None."""
        if worker.age > parse_timeout:
            worker.kill_processes()
            return build_error_result(
                f"The parse timed out: its process was killed after {parse_timeout:g} s, "
                "when Airflow's dag_file_processor_timeout had expired"
            )
        if worker.usage.memory > self._memory_limit:
            worker.kill_processes()
            return build_inconclusive_result(
                f"the parse exceeded the memory limit of {self._memory_limit} bytes (DAGAGENT_MAX_CHECK_MEMORY)"
            )
        return None

    def _store_result(self, worker: ForkedWorker, file_result: FileResult) -> None:
        """Store `file_result` of `worker`, unless it is a timeout that other workers may have caused."""
        is_contended = worker in self._contended_workers or worker.usage.starved_time > worker.age * MAX_STARVED_SHARE
        side, path = parse = self._remove_worker(worker)
        error = file_result.get("error") or ""
        has_timed_out = _TIMEOUT_ERROR.search(error)
        if has_timed_out and is_contended:
            if parse not in self._inconclusive_reasons:
                self._pending_retries.append(parse)
            self._inconclusive_reasons[parse] = _CONTENTION_REASON
            return
        self._results[parse] = file_result
        if side == AFTER and error:
            self._prioritize_baseline(path)
        # Parses that take turns at one lock or server end one after the other, whereas parses that hang never end.
        may_have_delayed_others = not has_timed_out and worker.usage.blocked_time > SLOW_PARSE_BLOCKED_TIME
        if may_have_delayed_others and len(self.workers) >= AIRFLOW_PARSING_PROCESSES:
            self._contended_workers.update(self.workers)

    def _remove_worker(self, worker: ForkedWorker) -> Parse:
        self.worker_time += worker.age
        self._contended_workers.discard(worker)
        return self.workers.pop(worker)

    def _prioritize_baseline(self, path: str) -> bool:
        """Parse the current content of `path` next, and return whether that parse exists and has yet to start.

        It shows whether the change caused the file's import error.
        """
        baseline = (BEFORE, path)
        has_started = baseline in {*self._results, *self._inconclusive_reasons, *self.workers.values()}
        if baseline in self._pending_parses:
            self._pending_parses.remove(baseline)
        elif has_started or not os.path.isfile(f"{DAGS_DIRECTORY}/{path}"):
            return False
        self._pending_parses.insert(0, baseline)
        return True

    def is_finished(self) -> bool:
        """Return whether every parse has ended, or the job has timed out."""
        return not (self._pending_parses or self._pending_retries or self.workers) or time.monotonic() > self.deadline

    def kill_workers(self) -> None:
        """Kill the workers that are still running. Their files get no result."""
        for worker in self.workers:
            worker.kill_processes()

    def build_result(self) -> JobResult:
        """Return the result of a finished job."""
        results = dict(self._results)
        for (side, path), reason in self._inconclusive_reasons.items():
            if (side, path) in self._results:
                continue
            results[side, path] = build_inconclusive_result(reason)
            if side == BEFORE and results.get((AFTER, path), {}).get("error"):  # The change may not have caused it.
                results[AFTER, path] = results[AFTER, path] | build_inconclusive_result(reason)
        job_result = _group_by_side(results)
        job_result["blocked_baselines"] = [
            path
            for worker, (side, path) in self.workers.items()
            if side == BEFORE and worker.age > EARLY_BASELINE_DELAY
        ]
        return job_result

    def build_partial_result(self) -> JobResult:
        """Return the result of an interrupted job, without the files that another checker must parse."""
        unfinished_parses = {*self._pending_parses, *self._pending_retries, *self.workers.values()}
        return _group_by_side(
            {
                (side, path): file_result
                for (side, path), file_result in self._results.items()
                if not (file_result.get("error") and (BEFORE, path) in unfinished_parses)
            }
        )

    def get_imported_modules(self) -> set[str]:
        """Return the modules of Airflow that the parses with the change had to import."""
        file_results = _group_by_side(self._results)[AFTER].values()
        return {name for file_result in file_results for name in file_result.get("modules", ())}


def _group_by_side(results: dict[Parse, FileResult]) -> JobResult:
    job_result = JobResult(after={}, before={}, blocked_baselines=[])
    for (side, path), file_result in results.items():
        job_result[side][path] = file_result
    return job_result
