"""Runs the checker jobs of each trial: the checker parses the affected files as they would be after the change."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from weakref import WeakKeyDictionary, WeakValueDictionary

from dagagent.changes.planner import ChangePlan
from dagagent.changes.request import ChangeRequest
from dagagent.changes.trial import Trial
from dagagent.changes.trial_report import DagSummaries
from dagagent.checker.client import RESULT_TIMEOUT, CheckerClient, CheckerUnavailableError
from dagagent.checker.protocol import JobResult
from dagagent.clock import Clock
from dagagent.filesystem.index import FileIndex
from dagagent.metrics import Metrics
from dagagent.paths import DagPath
from dagagent.status.file_status import TrackedFile
from dagagent.status.tracker import StatusTracker

SHORT_TRIAL_TIMEOUT = 5.0
"""The seconds that the trial of a write without `wait` can take."""


class TrialRunner:
    """Submits checker jobs, and caches the DAGs of each current revision so that its baseline is parsed only once."""

    def __init__(
        self, checker_client: CheckerClient, index: FileIndex, tracker: StatusTracker, metrics: Metrics, clock: Clock
    ) -> None:
        self._checker_client = checker_client
        self._index = index
        self._tracker = tracker
        self._metrics = metrics
        self._clock = clock
        self._baseline_cache: WeakKeyDictionary[TrackedFile, DagSummaries] = WeakKeyDictionary()
        self._repetition_locks: WeakValueDictionary[DagPath, asyncio.Lock] = WeakValueDictionary()

    async def needs_trial(self, request: ChangeRequest) -> bool:
        """Return whether `request` permits a trial, and a checker is known or, for a write without `wait`, is up."""
        options = request.options
        if options.keep or not options.check or request.principal.is_read_only:
            return False
        checker = self._checker_client
        if not options.wait:
            return checker.status == "up"
        return checker.status != "none" or await asyncio.to_thread(checker.refresh_status) != "none"

    @contextlib.contextmanager
    def start_trial(self, request: ChangeRequest, response_deadline: float) -> Iterator[Trial]:
        """Yield a trial for `request`, whose `wait` ends at `response_deadline`, and then update the metrics."""
        started_at = self._clock()
        deadline = final_deadline = started_at + SHORT_TRIAL_TIMEOUT - RESULT_TIMEOUT
        if request.options.wait:
            # If the first job times out, Airflow needs the other half of `wait` for its own parse.
            halfway = (started_at + response_deadline) / 2
            deadline = response_deadline if request.options.dry_run else max(halfway, min(deadline, response_deadline))
            final_deadline = response_deadline
        with self._index.record_modifications() as modifications:
            trial = Trial(modifications, deadline, final_deadline, self._clock)
            try:
                yield trial
            finally:
                if trial.report:
                    self._metrics.trials.labels(trial.report.result).inc()
                    self._metrics.trial_durations.observe(self._clock() - started_at)

    @contextlib.asynccontextmanager
    async def serialize_repetition(self, trial: Trial, stale_path: DagPath) -> AsyncIterator[None]:
        """Wait, until the deadline of `trial`, for the other trials that are repeated because of `stale_path`.

        If they all ran at once, the first commit would invalidate the others again. A trial that has seen an error does
        not wait, since it will probably commit nothing.
        """
        lock = self._repetition_locks.setdefault(stale_path, asyncio.Lock())
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(trial.deadline - self._clock()):
                    if not trial.has_stale_errors:
                        await stack.enter_async_context(lock)
            yield

    def cache_baselines(self, dags_by_file: Mapping[DagPath, DagSummaries]) -> None:
        """Store `dags_by_file`, the result of a committed change's trial, as the baselines of later trials."""
        for path, dags in dags_by_file.items():
            if tracked_file := self._tracker.files.get(path):
                self._baseline_cache[tracked_file] = dags

    async def run_attempt(self, trial: Trial, plan: ChangePlan, retried_paths: Collection[DagPath]) -> None:
        """Parse the files of `plan` for which `trial` has no current result, and add the results to it.

        `retried_paths` are parsed too. The change does not affect them, but their failure may be out of date.
        """
        trial.discard_stale_results(plan)
        findings, cache = trial.findings, self._baseline_cache
        dag_paths = sorted(
            {
                *trial.list_unsubmitted_paths(plan),
                *(retried_paths - findings.results.after.keys() - trial.timed_out_paths),
            }
        )
        current_files = self._get_parsed_files(plan)
        baselines = {path: cache[tracked_file] for path, tracked_file in current_files.items() if tracked_file in cache}
        baseline_paths = sorted(
            current_files.keys() - baselines.keys() - findings.baselines.keys() - trial.timed_out_paths
        )
        try:
            job_result = await self._run_job(plan, dag_paths, baseline_paths, trial.deadline - self._clock())
        except CheckerUnavailableError as error:
            trial.abort(str(error))
            return
        for path, result in job_result.before.items():
            if path in current_files and not (result.error or result.inconclusive_reason):
                baselines[path] = cache[current_files[path]] = result.dags
        trial.add_results(plan, dag_paths, job_result, baselines)

    def _get_parsed_files(self, plan: ChangePlan) -> dict[DagPath, TrackedFile]:
        """Return the affected files of `plan` that Airflow parses without the change."""
        tracked_files = filter(None, map(self._tracker.files.get, plan.affected_files))
        return {
            tracked_file.revision.path: tracked_file for tracked_file in tracked_files if tracked_file.status.is_parsed
        }

    async def _run_job(
        self, plan: ChangePlan, dag_paths: list[DagPath], baseline_paths: list[DagPath], timeout: float
    ) -> JobResult:
        checker = self._checker_client
        if checker.status != "up" and await asyncio.to_thread(checker.refresh_status) != "up":
            raise CheckerUnavailableError("the checker is down")
        if not (dag_paths or baseline_paths) or timeout <= 0:
            return JobResult()
        overlay = {change.path: change.content.file_path if change.content else None for change in plan.file_changes}
        overlay |= dict.fromkeys(plan.removed_directories)
        return await checker.run_job(overlay, dag_paths, baseline_paths, timeout)
