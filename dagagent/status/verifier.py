"""Compares the source and the tasks that Airflow has stored with those of the current revision."""

import asyncio
import contextlib
import io
import itertools
import zipfile
from collections.abc import Collection, Iterable

from dagagent.airflow.config import AirflowConfig
from dagagent.airflow.connection import AirflowConnection
from dagagent.airflow.session import AirflowPermissionError, AirflowRequestError
from dagagent.clock import NEVER, Clock
from dagagent.filesystem.dags_directory import DagsDirectory
from dagagent.status import task_comparison
from dagagent.status.evaluator import Pending, PendingReason
from dagagent.status.file_status import TrackedFile
from dagagent.status.poll_history import PollHistory
from dagagent.status.poll_schedule import BATCH_SIZE, is_pending_for, select_by_priority
from dagagent.status.progress import TaskMismatch
from dagagent.status.revision import FileRevision
from dagagent.status.snapshot import ParseObservation
from dagagent.status.tracker import StatusTracker


class ResultVerifier:
    """Performs the comparisons that `live` requires after a successful parse, and records them in the tracker."""

    def __init__(
        self,
        *,
        connection: AirflowConnection,
        tracker: StatusTracker,
        history: PollHistory,
        dags_directory: DagsDirectory,
        clock: Clock,
    ) -> None:
        self._connection = connection
        self._tracker = tracker
        self._history = history
        self._dags_directory = dags_directory
        self._clock = clock
        self._verified_write_time = NEVER
        """The `written_at` of the latest change in which the source of a new file matched."""

    async def verify_sources(self, tracked_files: list[TrackedFile]) -> None:
        """Compare the sources of one batch of those `tracked_files` that have a result since their last comparison."""
        unverified_files = list(filter(_needs_source_comparison, tracked_files))
        # Airflow can have a new path only from this directory, so one match covers all new files of the same change.
        new_files = [tracked_file for tracked_file in unverified_files if tracked_file.revision.path_was_new]
        sample_file = new_files[0] if new_files else None
        if sample_file and sample_file.revision.written_at != self._verified_write_time:
            await self.verify_source(sample_file)
            matches = sample_file.progress.source_matches
            self._verified_write_time = sample_file.revision.written_at if matches else NEVER
        for tracked_file in new_files:
            if tracked_file.revision.written_at == self._verified_write_time:
                self._tracker.record_implied_source_match(tracked_file)
        remaining_files = [
            tracked_file
            for tracked_file in unverified_files
            if not tracked_file.progress.source_matches and tracked_file is not sample_file
        ]
        batch = select_by_priority(remaining_files, self._history, self._tracker.waiter_counts, BATCH_SIZE)
        await asyncio.gather(*map(self.verify_source, batch))

    async def verify_source(self, tracked_file: TrackedFile) -> None:
        """Compare the source that Airflow shows for `tracked_file` with the file, and then its DAG fingerprints.

        Airflow may be parsing another copy, if the directory is not shared or its NFS cache is stale.
        """
        result, path = tracked_file.progress.newest_result.result, tracked_file.revision.path
        started_at = self._clock()
        zip_member = str(result.location).removeprefix(f"{self._tracker.snapshot.mount}{path}").lstrip("/")
        airflow_source, local_source = await asyncio.gather(
            self._connection.client.get_source(result),
            asyncio.to_thread(_read_source, self._dags_directory / path, zip_member),
        )
        matches = airflow_source is not None and _normalize_source(airflow_source) == local_source
        self._tracker.record_source_comparison(tracked_file, started_at, matches=matches)
        await self._compare_fingerprints(tracked_file)

    async def _compare_fingerprints(self, tracked_file: TrackedFile) -> None:
        """Record each DAG of `tracked_file` as serialized if its fingerprint changed in exactly the latest parse."""
        for parse in tracked_file.progress.results:
            dag_id = parse.result.key
            old_fingerprint = self._history.get_state(tracked_file).dag_fingerprints.get(dag_id)
            # A duplicate DAG id or a concurrent comparison of tasks discards the serialization progress.
            serialization = tracked_file.progress.serialization.get(dag_id)
            is_serialized = serialization and serialization.ready_at is not None
            if old_fingerprint is None or is_serialized:
                continue
            is_next_parse = parse.previous_timestamp == old_fingerprint.parse_timestamp and parse.is_consecutive
            if not is_next_parse:
                continue
            new_value = await self._connection.client.get_dag_fingerprint(dag_id)
            if new_value not in (None, old_fingerprint.value):
                self._tracker.record_serialization(tracked_file, dag_id)

    async def verify_tasks(self, tracked_files: Iterable[TrackedFile], limit: int | None = BATCH_SIZE) -> None:
        """Perform the comparisons of tasks that are due for `tracked_files`, but at most `limit` of them."""
        config, now = self._connection.config, self._clock()
        comparisons: list[tuple[TrackedFile, ParseObservation]] = []
        for tracked_file in select_by_priority(tracked_files, self._history, self._tracker.waiter_counts, None):
            revision, progress = tracked_file.revision, tracked_file.progress
            if revision.trial_task_ids is not None:
                dags = task_comparison.list_due_dags(revision, progress, config, now)
                comparisons += ((tracked_file, dag) for dag in dags)
            elif is_pending_for(tracked_file, PendingReason.TASKS):
                comparisons.append((tracked_file, progress.newest_result))
            if limit and len(comparisons) >= limit:
                break
        for batch in itertools.batched(comparisons[:limit], BATCH_SIZE, strict=False):
            await asyncio.gather(*itertools.starmap(self._compare_tasks, batch))

    async def _compare_tasks(self, tracked_file: TrackedFile, dag: ParseObservation) -> None:
        """Compare the tasks that Airflow serves for `dag` with the trial of `tracked_file`, or else with its source."""
        revision, dag_id, compared_at = tracked_file.revision, dag.result.key, self._clock()
        task_ids: Collection[str] | None = None
        is_forbidden = False
        try:
            task_ids = await self._connection.client.get_tasks(dag_id)
        except AirflowRequestError as error:
            is_forbidden = isinstance(error, AirflowPermissionError)
        if revision.trial_task_ids is None:
            if task_ids and _lacks_new_task(revision, task_ids):
                self._correct_update_interval()
            else:
                self._tracker.record_task_comparison(tracked_file)
        elif is_forbidden:  # /health names the permission.
            self._tracker.record_task_match(tracked_file, dag_id, compared_at)
        elif task_ids is None:
            self._record_failed_request(tracked_file, dag, compared_at)
        elif difference := task_comparison.describe_difference("task", revision.trial_task_ids[dag_id], task_ids):
            difference = f"the DAG {dag_id} {difference}"
            mismatch = self._record_mismatch(tracked_file, dag, difference, compared_at)
            # A module that the DAG processor keeps loaded cannot hide a task whose id is in the DAG file itself.
            is_uncached = compared_at >= mismatch.first_compared_at + self._connection.config.task_cache_ttl
            if is_uncached and _lacks_new_task(revision, task_ids) and not tracked_file.progress.has_matched_trial:
                self._correct_update_interval()
        else:
            self._tracker.record_task_match(tracked_file, dag_id, compared_at)

    def _record_failed_request(self, tracked_file: TrackedFile, dag: ParseObservation, compared_at: float) -> None:
        """Record that Airflow failed to return the tasks of `dag`. An earlier difference remains in effect.

        Airflow's API cannot render the tasks of every valid DAG, so a failure after another parse ends the comparison.
        """
        progress = tracked_file.progress
        previous = progress.task_mismatch
        is_repeated = previous and not previous.difference and previous.first_timestamp < dag.result.timestamp
        if is_repeated or progress.has_matched_trial:
            self._tracker.record_task_match(tracked_file, dag.result.key, compared_at)
        elif not (previous and previous.difference and previous.dag_id == dag.result.key):
            self._record_mismatch(tracked_file, dag, None, compared_at)

    def _record_mismatch(
        self, tracked_file: TrackedFile, dag: ParseObservation, difference: str | None, compared_at: float
    ) -> TaskMismatch:
        """Record and return the mismatch for the `difference` in `dag` that a request at `compared_at` has shown."""
        progress, config = tracked_file.progress, self._connection.config
        mismatch = task_comparison.build_mismatch(dag, difference, compared_at, progress, config)
        self._tracker.record_task_mismatch(tracked_file, mismatch)
        return mismatch

    def _correct_update_interval(self) -> None:
        """Assume Airflow's default update interval, unless the configured one is at least as long."""
        if self._connection.config.update_interval < AirflowConfig.update_interval:
            self._connection.record_outdated_tasks()
            self._tracker.reset_serialization()


def _lacks_new_task(revision: FileRevision, task_ids: Collection[str]) -> bool:
    """Return whether one of the tasks that the source of `revision` has added is not among `task_ids`."""
    return not set(map(_remove_group_prefix, task_ids)).issuperset(map(_remove_group_prefix, revision.new_task_ids))


def _needs_source_comparison(tracked_file: TrackedFile) -> bool:
    progress = tracked_file.progress
    if not isinstance(tracked_file.parse_status, Pending) or not progress.results or progress.source_matches:
        return False
    return progress.source_compared_at < progress.newest_result.first_seen_at


def _remove_group_prefix(task_id: str) -> str:
    """Return `task_id` without the prefix that a task group adds."""
    return task_id.rpartition(".")[2]


def _normalize_source(source: str) -> str:
    """Return `source` without a byte order mark, and with universal newlines."""
    return io.StringIO(source.removeprefix("\ufeff"), newline=None).read()


def _read_source(file_path: str, zip_member: str) -> str | None:
    """Return the normalized text of `file_path`, or of its `zip_member` if one is named, or None if unreadable."""
    with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile):
        if zip_member:
            with zipfile.ZipFile(file_path) as archive:
                return _normalize_source(archive.read(zip_member).decode())
        with open(file_path, "rb") as file:
            return _normalize_source(file.read().decode())
    return None
