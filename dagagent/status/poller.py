"""The task that polls Airflow on behalf of all files and all waiting callers.

It works in rounds: request the parses that are due, read the results, and update the statuses. There are three kinds
of work:

- Urgent: the files that changed since startup, and those that a caller waits for or refreshes.
- Routine: the periodic listing, the heartbeat, the read of Airflow's configuration, and the monitored files.
- Background: the other files that existed at startup.

Routine and background work run in the time between urgent rounds, and new urgent work preempts them.
"""

import asyncio
import contextlib
import math
from collections.abc import Coroutine, Iterable

from dagagent import paths
from dagagent.airflow.connection import AirflowConnection
from dagagent.airflow.session import DATE_HEADER_LAG
from dagagent.clock import NEVER, Clock
from dagagent.filesystem.entries import IndexEvent
from dagagent.filesystem.index import FileIndex
from dagagent.paths import DagPath
from dagagent.status import poll_schedule
from dagagent.status.evaluator import PendingReason
from dagagent.status.fetcher import ResultFetcher
from dagagent.status.file_status import TrackedFile
from dagagent.status.parse_requests import ParseRequester
from dagagent.status.poll_history import PollHistory
from dagagent.status.poll_schedule import BATCH_SIZE, HEARTBEAT_INTERVAL, PollAction, Workload
from dagagent.status.revision import FileRevision
from dagagent.status.tracker import StatusTracker
from dagagent.status.verifier import ResultVerifier

CONFIG_INTERVAL = 300.0
"""The interval between reads of Airflow's configuration, and between calibrations of its clock."""
LISTING_INTERVAL_PER_PAGE = 30.0
"""An idle agent lists the DAGs at two pages a minute, regardless of their number."""
REQUESTED_LISTING_DELAY_PER_PAGE = 3.0
"""The delay of a listing after a caller lists files or writes a file that Airflow may parse unexpectedly."""
BACKGROUND_LISTING_INTERVAL_PER_PAGE = 1.0
BACKGROUND_INTERVAL = 1.0
"""The interval between two rounds of background parse requests."""
BACKGROUND_REQUEST_LIMIT = 4
BACKGROUND_COMPARISON_LIMIT = 2
UNEXPECTED_PARSE_WINDOW = 5.0
"""A listing this long after the write of a skipped file shows whether Airflow parses that file nevertheless."""


class AirflowPoller:
    """Keeps `connection` up, and performs the action that `poll_schedule.choose_action` selects."""

    def __init__(self, connection: AirflowConnection, tracker: StatusTracker, index: FileIndex, clock: Clock) -> None:
        self._connection = connection
        self._tracker = tracker
        self._index = index
        self._clock = clock
        self._history = history = PollHistory()
        self._verifier = ResultVerifier(
            connection=connection, tracker=tracker, history=history, dags_directory=index.dags_directory, clock=clock
        )
        self._fetcher = ResultFetcher(
            connection=connection, tracker=tracker, history=history, verifier=self._verifier, clock=clock
        )
        self._requester = ParseRequester(
            connection=connection,
            tracker=tracker,
            history=history,
            fetcher=self._fetcher,
            dags_directory=index.dags_directory,
            clock=clock,
        )
        self._wakeup = asyncio.Event()
        self._refresh_requests: dict[TrackedFile, float] = {}
        """The time of the latest refresh request for each file that has not been read since."""
        self._last_heartbeat_at = NEVER
        self._requested_listing_due_at = math.inf
        self._background_due_at = NEVER
        self._monitoring_due_at = math.inf
        tracker.set_work_listener(self._handle_new_work)

    # Requests from other tasks

    def request_listing(self) -> None:
        """Schedule a listing of all DAGs earlier than the routine one."""
        due_at = self._clock() + REQUESTED_LISTING_DELAY_PER_PAGE * self._tracker.snapshot.page_count
        self._requested_listing_due_at = min(self._requested_listing_due_at, due_at)
        self._wakeup.set()

    async def refresh_statuses(self, dag_paths: Iterable[DagPath], timeout: float) -> None:
        """Wait up to `timeout` seconds for a read of `dag_paths` that starts after this call.

        This omits the pending files, which are polled anyway, and the files that Airflow certainly skips.
        """
        tracker, requested_at = self._tracker, self._clock()
        tracked_files = [
            tracked_file
            for tracked_file in filter(None, map(tracker.files.get, dag_paths))
            if tracked_file not in tracker.pending_files and self._may_be_parsed(tracked_file.revision)
        ]
        if not tracked_files or not self._connection.is_up:
            return
        self._refresh_requests |= dict.fromkeys(tracked_files, requested_at)
        self._wakeup.set()
        while self._connection.is_up and not self._refresh_requests.keys().isdisjoint(tracked_files):
            remaining_time = requested_at + timeout - self._clock()
            if remaining_time <= 0:
                return
            await tracker.wait_for_update(remaining_time)

    def _may_be_parsed(self, revision: FileRevision) -> bool:
        """Return whether Airflow may have a result for `revision`.

        If Airflow has not reported its options, it may have safe mode off, or an importer for YAML files.
        """
        if not revision.skip_reason:
            return True
        config = self._connection.config
        may_have_importer = paths.is_yaml(revision.path) and config.version >= (3, 4)
        is_skipped_by_safe_mode = revision.skip_reason.cause == "safe_mode" and revision.role != "helper"
        needs_listing = self._tracker.snapshot.listed_at < revision.written_at + UNEXPECTED_PARSE_WINDOW
        return (may_have_importer or is_skipped_by_safe_mode) and needs_listing and not config.is_reported

    def _handle_new_work(self, event: IndexEvent | None) -> None:
        """Wake the loop, and schedule a rescan if `event` may change the set of files that Airflow parses."""
        self._wakeup.set()
        if event is None:
            return
        for path in event.changed_paths:
            if paths.is_ignore_file(path) or paths.get_suffix(path) in (".py", ".zip", *paths.YAML_SUFFIXES):
                self._requester.schedule_rescan()
                affected_file = event.affected_files[path]
                expects_no_dag = affected_file.skip_reason or affected_file.classification.role == "helper"
                if affected_file.entry and expects_no_dag:
                    self.request_listing()  # Airflow may report a DAG or an import error for it nevertheless.

    # The loop

    async def run(self) -> None:
        """Poll Airflow until the task is cancelled, and reconnect with a backoff after failures."""
        while True:
            try:
                if not self._connection.is_up:
                    await self._connect()
                while True:
                    await self._run_next_action()
                    self._connection.reset_backoff()
            except Exception as error:
                await self._handle_failure(error)

    async def _connect(self) -> None:
        """Log in, read Airflow's configuration and all results, and evaluate every file."""
        connection, tracker = self._connection, self._tracker
        is_new_version = await connection.connect()
        if is_new_version:
            tracker.reset_snapshot()
        tracker.record_api_clock(connection.client.session.clock_offset or NEVER, DATE_HEADER_LAG)
        await connection.fetch_options()
        await self._update_config()
        await self._fetcher.fetch_all_results()
        await self._fetcher.calibrate_clock()
        self._last_heartbeat_at = NEVER
        tracker.update_statuses(list(tracker.files.values()))
        self._record_success()

    def _record_success(self) -> None:
        self._connection.record_success(self._tracker.files, has_file_token=self._fetcher.has_file_token)
        self._tracker.notify_waiters()

    async def _handle_failure(self, error: Exception) -> None:
        """Report `error` to the connection, and sleep for its backoff. New work ends the second part of the sleep."""
        min_delay = self._connection.record_failure(error)
        if min_delay is None:
            return
        self._tracker.notify_waiters()
        await asyncio.sleep(min_delay)
        self._wakeup.clear()
        delay = self._connection.get_reconnect_delay(has_waiters=bool(self._tracker.waiter_counts))
        await self._sleep_until(self._clock() + delay)

    async def _update_config(self) -> None:
        """Recompute Airflow's configuration with the latest observations, and apply its discovery rules."""
        for revision in self._tracker.pop_unexpectedly_parsed():
            assert revision.skip_reason
            self._connection.record_unexpected_parse(revision.path, revision.skip_reason)
        self._connection.update_config()
        discovery_config = self._connection.config.discovery_config
        if discovery_config != self._index.discovery.config:
            await asyncio.to_thread(self._index.set_discovery_config, discovery_config)

    async def _run_next_action(self) -> None:
        """Perform the work of the highest priority that is due, or else sleep until some work is."""
        self._wakeup.clear()
        await self._update_config()
        now = self._clock()
        if self._tracker.monitored_files and self._monitoring_due_at == math.inf:
            interval = poll_schedule.get_monitoring_interval(self._tracker.monitored_files, self._tracker.snapshot)
            self._monitoring_due_at = now + interval
        urgent_files = self._select_urgent_files(self._tracker.pending_files)
        decision = poll_schedule.choose_action(self._build_workload(urgent_files), now)
        match decision.action:
            case PollAction.OVERDUE_ROUTINE:
                await self._run_routine_round()
            case PollAction.URGENT:
                await self._run_urgent_round(urgent_files)
            case PollAction.ROUTINE:
                await self._run_preemptible(self._run_routine_round())
            case PollAction.BACKGROUND:
                await self._run_preemptible(self._run_background_round(list(self._tracker.pending_files)))
            case PollAction.SLEEP:
                await self._sleep_until(decision.wake_at)
                return
        self._record_success()

    def _select_urgent_files(self, tracked_files: Iterable[TrackedFile]) -> list[TrackedFile]:
        awaited_paths = self._tracker.waiter_counts
        return [tracked_file for tracked_file in tracked_files if poll_schedule.is_urgent(tracked_file, awaited_paths)]

    def _build_workload(self, urgent_files: list[TrackedFile]) -> Workload:
        snapshot = self._tracker.snapshot
        due_times = (poll_schedule.get_due_time(tracked_file, self._history, snapshot) for tracked_file in urgent_files)
        return Workload(
            urgent_files=urgent_files,
            urgent_due_at=min(due_times, default=math.inf),
            has_unscheduled_work=bool(self._refresh_requests) or self._requester.needs_rescan,
            last_heartbeat_at=self._last_heartbeat_at,
            listing_due_at=self._get_listing_due_time(),
            has_pending_files=bool(self._tracker.pending_files),
            background_due_at=self._background_due_at,
            monitoring_due_at=self._monitoring_due_at,
        )

    def _get_listing_due_time(self) -> float:
        snapshot = self._tracker.snapshot
        return min(self._requested_listing_due_at, snapshot.listed_at + LISTING_INTERVAL_PER_PAGE * snapshot.page_count)

    async def _run_preemptible(self, work: Coroutine[None, None, None]) -> None:
        """Run `work`, and cancel it if a refresh is requested or another urgent file becomes pending.

        Cancellation is safe, because `work` changes the snapshot only after it has received a complete response.
        """
        initial_urgent_files = set(self._select_urgent_files(self._tracker.pending_files))
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._wakeup.set())
        try:
            while not task.done():
                await self._wakeup.wait()
                self._wakeup.clear()
                new_urgent_files = self._select_urgent_files(self._tracker.pending_files - initial_urgent_files)
                if not task.done() and (new_urgent_files or self._refresh_requests):
                    return
            task.result()
        finally:
            task.cancel()

    async def _sleep_until(self, deadline: float) -> None:
        """Sleep until `deadline`, or until there is new work."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - self._clock()):
                await self._wakeup.wait()

    # Rounds

    async def _run_urgent_round(self, urgent_files: list[TrackedFile]) -> None:
        """Send the parse requests and the reads that are due for `urgent_files`, and serve the refresh requests."""
        refresh_requests = dict(self._refresh_requests)
        requested_files = await self._requester.request_parses(urgent_files, BATCH_SIZE)
        if self._requester.needs_rescan:
            await self._requester.request_rescan()
        self._history.update_sibling_counts(urgent_files)
        for tracked_file in urgent_files:
            if self._history.get_state(tracked_file).next_read_at == NEVER:
                # An unscheduled read is due immediately, which is what a baseline read requires.
                if not poll_schedule.needs_baseline_read(tracked_file, self._connection.config):
                    self._schedule_read(tracked_file)
            elif tracked_file in requested_files:
                self._schedule_read(tracked_file)

        due_files = poll_schedule.select_files_to_read(urgent_files, self._history, self._clock())
        if due_files or refresh_requests:
            await self._fetcher.fetch_results([*due_files, *refresh_requests], allow_sampling=not refresh_requests)
            for tracked_file in due_files:
                self._schedule_read(tracked_file)

        await self._update_config()
        for tracked_file, requested_at in refresh_requests.items():
            # A request that arrived during this round needs a later read.
            if self._refresh_requests[tracked_file] == requested_at:
                del self._refresh_requests[tracked_file]

    def _schedule_read(self, tracked_file: TrackedFile) -> None:
        is_awaited = tracked_file.revision.path in self._tracker.waiter_counts
        read_at = poll_schedule.get_next_read_time(
            tracked_file, self._history, self._connection.config, is_awaited=is_awaited, now=self._clock()
        )
        self._history.schedule_read(tracked_file, read_at)

    async def _run_routine_round(self) -> None:
        """Perform those of the listing, the heartbeat, the read of the options and the monitoring that are due."""
        connection, tracker, now = self._connection, self._tracker, self._clock()
        if now >= self._get_listing_due_time():
            await self._fetcher.fetch_all_results()
            self._requested_listing_due_at = math.inf
        if now >= self._last_heartbeat_at + HEARTBEAT_INTERVAL:
            await connection.fetch_processor_health(now)
            await self._fetcher.fetch_errors()
            tracker.expire_replaced_paths()
            self._last_heartbeat_at = now
        if now >= connection.options_read_at + CONFIG_INTERVAL:
            await self._fetcher.calibrate_clock()
            await connection.fetch_options()
            await self._update_config()
        if now >= self._monitoring_due_at:
            await self._fetcher.fetch_monitored_results()
            self._monitoring_due_at = math.inf
        tracker.update_statuses(list(tracker.pending_files))

    async def _run_background_round(self, pending_files: list[TrackedFile]) -> None:
        """Verify a few of `pending_files`, which existed at startup. Airflow parses most of them without a request."""
        tracker, started_at = self._tracker, self._clock()
        unverified_files = [
            tracked_file
            for tracked_file in pending_files
            if poll_schedule.is_pending_for(tracked_file, PendingReason.SOURCE)
        ]
        if batch := unverified_files[:BACKGROUND_COMPARISON_LIMIT]:
            await asyncio.gather(*map(self._verifier.verify_source, batch))
            tracker.update_statuses(batch)
            # Sleep for as long as the requests took, so that they occupy Airflow for at most half of the time.
            self._background_due_at = 2 * self._clock() - started_at
            return
        snapshot = tracker.snapshot
        if started_at > snapshot.listed_at + BACKGROUND_LISTING_INTERVAL_PER_PAGE * snapshot.page_count:
            await self._fetcher.fetch_all_results()
        tracker.update_statuses(pending_files)
        await self._verifier.verify_tasks(pending_files)
        tracker.update_statuses(pending_files)
        await self._requester.request_parses(pending_files, BACKGROUND_REQUEST_LIMIT)
        self._background_due_at = self._clock() + BACKGROUND_INTERVAL
