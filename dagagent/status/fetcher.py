"""Reads DAGs and import errors from Airflow, and passes them to the tracker."""

import asyncio
import contextlib
import random

from dagagent.airflow.connection import AirflowConnection
from dagagent.airflow.session import AirflowRequestError
from dagagent.clock import Clock
from dagagent.status import poll_schedule
from dagagent.status.evaluator import PendingReason
from dagagent.status.file_status import TrackedFile
from dagagent.status.poll_history import PollHistory
from dagagent.status.poll_schedule import SAMPLE_SIZE, ReadMethod
from dagagent.status.snapshot import MAX_CLOCK_SKEW
from dagagent.status.tracker import StatusTracker
from dagagent.status.verifier import ResultVerifier

CLOCK_MEASUREMENT_COUNT = 2
"""The first measurement warms up Airflow's caches, so the second is usually more precise."""


class ResultFetcher:
    """Reads parse results with as few requests as possible. Its methods raise `AirflowApiError`."""

    def __init__(
        self,
        *,
        connection: AirflowConnection,
        tracker: StatusTracker,
        history: PollHistory,
        verifier: ResultVerifier,
        clock: Clock,
    ) -> None:
        self._connection = connection
        self._tracker = tracker
        self._history = history
        self._verifier = verifier
        self._clock = clock
        self._has_file_token = False

    @property
    def has_file_token(self) -> bool:
        """Whether a read of the import errors since the last listing found a file token in the snapshot."""
        return self._has_file_token

    async def fetch_results(self, tracked_files: list[TrackedFile], *, allow_sampling: bool) -> None:
        """Read and verify the results of `tracked_files`, and update their statuses after each stage.

        With `allow_sampling`, the DAGs of a large change stay unread until a sample of them has been parsed.
        """
        tracker = self._tracker
        # With several files, the latency would include the time in Airflow's queue.
        can_measure_latency = len(tracked_files) == 1 and tracked_files[0].progress.first_result_at is None
        await self._fetch_dags(tracked_files, allow_sampling=allow_sampling)
        tracker.update_statuses(tracked_files)
        config, now = self._connection.config, self._clock()
        if can_measure_latency:
            self._history.record_latency(tracked_files[0])

        # The import errors are read after the DAGs, so that they are never the older of the two.
        requests = []
        if any(poll_schedule.needs_error_read(tracked_file, config, now) for tracked_file in tracked_files):
            requests.append(self.fetch_errors())
        verifier = self._verifier
        await asyncio.gather(*requests, verifier.verify_sources(tracked_files), verifier.verify_tasks(tracked_files))
        tracker.update_statuses(tracked_files)

        # These comparisons depend on the results above, or have exceeded the size of the batch.
        candidates = [
            tracked_file
            for tracked_file in tracked_files
            if poll_schedule.is_pending_for(tracked_file, PendingReason.TASKS)
        ]
        if candidates:
            await verifier.verify_tasks(candidates)
            tracker.update_statuses(candidates)

    async def fetch_monitored_results(self) -> None:
        """Read the DAGs of the tracker's `monitored_files`, and compare the tasks of those that were parsed again."""
        tracker = self._tracker
        await self._fetch_dags(list(tracker.monitored_files), allow_sampling=False)
        tracker.update_statuses()
        monitored_files = list(tracker.monitored_files)
        await self._verifier.verify_tasks(monitored_files, limit=None)
        tracker.update_statuses(monitored_files)
        tracker.expire_monitored_files()

    async def fetch_all_results(self) -> None:
        """Read all DAGs, and then all import errors, into the snapshot."""
        await self._fetch_listing()
        await self.fetch_errors()

    async def fetch_errors(self) -> None:
        """Read all import errors into the snapshot."""
        self._tracker.record_errors(await self._connection.client.list_import_errors())
        if not self._has_file_token:
            self._has_file_token = bool(self._tracker.snapshot.get_any_file_token_source())
        self._connection.update_rescan_support(has_file_token=self._has_file_token)

    async def calibrate_clock(self) -> None:
        """Measure the offset of the API server's clock, which the Date header gives only to within a few seconds."""
        snapshot = self._tracker.snapshot
        results = (parse.result for parse in snapshot.dags.values() if parse.result.duration and parse.result.is_active)
        cheapest_dag = min(results, key=lambda result: result.duration or 0, default=None)
        if not cheapest_dag:
            return
        with contextlib.suppress(AirflowRequestError):
            measurements = [
                await self._connection.client.measure_clock_offset(cheapest_dag.key)
                for _ in range(CLOCK_MEASUREMENT_COUNT)
            ]
            min_plausible_offset = snapshot.api_clock_offset - MAX_CLOCK_SKEW
            plausible_measurements = [
                (offset, max_error) for offset, max_error in filter(None, measurements) if offset > min_plausible_offset
            ]
            if plausible_measurements:
                self._tracker.record_api_clock(*min(plausible_measurements))

    async def _fetch_dags(self, tracked_files: list[TrackedFile], *, allow_sampling: bool) -> None:
        plan = poll_schedule.plan_read(tracked_files, self._tracker.snapshot, allow_sampling=allow_sampling)
        # If Airflow fails to return one DAG, a listing still provides the others.
        with contextlib.suppress(AirflowRequestError):
            if plan.method is ReadMethod.BY_ID:
                await asyncio.gather(*map(self._fetch_dag, plan.dag_ids))
                return
            if plan.method is ReadMethod.SAMPLE and await self._has_unparsed_sample(tracked_files):
                return
        await self._fetch_listing()

    async def _has_unparsed_sample(self, tracked_files: list[TrackedFile]) -> bool:
        """Read a random sample of `tracked_files`, and return whether one of them has no result since its write.

        Repeated listings would compete with the DAG processor for resources, and delay the awaited parses.
        """
        snapshot = self._tracker.snapshot
        candidates = poll_schedule.list_sample_candidates(tracked_files, snapshot, self._clock())
        if not candidates:
            return False
        for revision in random.sample(candidates, SAMPLE_SIZE):
            dag_id = revision.dag_ids[0]
            await self._fetch_dag(dag_id)
            parse = snapshot.dags.get(dag_id)
            if not parse or parse.first_seen_at < revision.written_at:
                return True
        return False

    async def _fetch_dag(self, dag_id: str) -> None:
        self._tracker.record_dag(dag_id, await self._connection.client.get_dag(dag_id))

    async def _fetch_listing(self) -> None:
        self._tracker.record_listing(await self._connection.client.list_dags())
        self._has_file_token = False
