"""The status of every file, updated when the index changes or Airflow reports a result."""

import asyncio
import contextlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from dagagent import paths
from dagagent.airflow.client import TimedResults
from dagagent.airflow.connection import AirflowConnection
from dagagent.clock import NEVER, Clock
from dagagent.filesystem.entries import AffectedFile, IndexEvent
from dagagent.filesystem.index import FileIndex
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.status import task_comparison, transitions
from dagagent.status.dag_attribution import DagAttributor
from dagagent.status.evaluator import (
    HELPER_STATUS,
    REMOVED_REASON,
    ParseStatus,
    Pending,
    PendingReason,
    Skipped,
    Unknown,
    evaluate_status,
)
from dagagent.status.file_status import INITIAL_STATUS, NO_PROGRESS, FileStatus, TrackedFile
from dagagent.status.progress import ParseProgress, SerializationProgress, TaskMismatch, compute_progress
from dagagent.status.revision import FileRevision, TaskIdsByDag
from dagagent.status.snapshot import MAX_CLOCK_SKEW, AirflowSnapshot

NOT_CONFIGURED_REASON = "the agent has no connection to Airflow; set DAGAGENT_AIRFLOW_URL"
EVENT_TIMEOUT = 2.0
"""Limits a worker thread's wait for the event loop, which may have stopped."""

type WorkListener = Callable[[IndexEvent | None], None]
"""Called when there may be new work for the poller, with the index event that caused it, if any."""


class StatusTracker:
    """The only writer of the file statuses and of `snapshot`. Other classes only read its attributes.

    It runs on the event loop, except for `post_event` and `wait_for_pending_events`. The `record_` methods store an
    observation, which affects parse statuses at the next `update_statuses`. `record_parse_latency` receives the
    seconds from each write to its `live` or `failed` state.
    """

    def __init__(
        self,
        index: FileIndex,
        connection: AirflowConnection,
        clock: Clock,
        record_parse_latency: Callable[[float], None],
    ) -> None:
        self.files: dict[DagPath, TrackedFile] = {}
        """A deleted file remains here until Airflow has deactivated its DAGs."""
        self.snapshot = AirflowSnapshot(self.files, "")
        self.pending_files: set[TrackedFile] = set()
        self.monitored_files: set[TrackedFile] = set()
        """The files that are not pending, but whose next parse can change whether Airflow serves the trial's tasks."""
        self.waiter_counts: Counter[DagPath] = Counter()
        """The number of callers that wait for each path."""
        self._index = index
        self._connection = connection
        self._clock = clock
        self._record_parse_latency = record_parse_latency
        self._work_listener: WorkListener = lambda event: None
        self._state_counts: Counter[State] = Counter()
        self._replaced_at: dict[DagPath, float] = {}
        """When the previous revision of each path was replaced, while Airflow may still be parsing it."""
        self._unexpectedly_parsed: list[FileRevision] = []
        self._updated = asyncio.Event()
        self._event_queue: deque[tuple[IndexEvent, threading.Event]] = deque()
        """Each index event that is not applied yet, with a flag that is set once it is."""

    def set_work_listener(self, listener: WorkListener) -> None:
        """Call `listener` whenever a file gets a new revision, or a caller starts to wait."""
        self._work_listener = listener

    # Index events

    def add_initial_files(
        self,
        event: IndexEvent,
        written_at: Mapping[DagPath, float],
        live_paths: Collection[DagPath],
        paths_without_dags: Collection[DagPath],
        unmatched_task_ids: Mapping[DagPath, TaskIdsByDag],
        mismatched_paths: Collection[DagPath],
    ) -> None:
        """Track the files in `event`, the initial scan, with the latest possible write times in `written_at`.

        `live_paths`, `paths_without_dags`, `unmatched_task_ids` and `mismatched_paths` are from the `StatusCache`.
        """
        for path in event.affected_files:
            status = transitions.create_next_revision(None, path, event, self.snapshot, is_new=False)
            revision = replace(
                status.revision,
                written_at=written_at[path],
                skipped_since=written_at[path],
                existed_at_startup=True,
                was_live_before_restart=path in live_paths,
                has_no_dag=path in paths_without_dags,
                trial_task_ids=unmatched_task_ids.get(path),
                had_task_mismatch=path in mismatched_paths,
                is_fallible_helper=False,
            )
            self._add_file(replace(status, revision=revision))
        self.update_statuses(list(self.files.values()))

    def post_event(self, loop: asyncio.AbstractEventLoop, event: IndexEvent) -> None:
        """Queue `event` from a worker thread, to be applied on `loop`."""
        self._event_queue.append((event, threading.Event()))
        loop.call_soon_threadsafe(self.process_pending_events)

    def wait_for_pending_events(self, dag_paths: Collection[DagPath]) -> None:
        """Block a worker thread until the queued events of `dag_paths` are applied, so that it reads no old status."""
        for event, applied in self._event_queue.copy():
            if not event.affected_files.keys().isdisjoint(dag_paths):
                applied.wait(EVENT_TIMEOUT)

    def process_pending_events(self) -> None:
        """Apply the queued index events.

        Call it after a thread has changed the index. If the thread finished quickly, awaiting it did not yield to the
        event loop, and the callback of `post_event` has not run yet.
        """
        while self._event_queue:
            event, applied = self._event_queue[0]
            try:
                self._apply_event(event)
            finally:
                self._event_queue.popleft()
                applied.set()

    def _apply_event(self, event: IndexEvent) -> None:
        duplicate_paths = self._find_unaffected_duplicates(event)
        new_files = []
        for path in event.affected_files:
            old_file = self.files.get(path)
            old_status = old_file.status if old_file else None
            is_new = path in event.created_paths and self._is_unknown_to_airflow(path)
            status = transitions.create_next_revision(old_status, path, event, self.snapshot, is_new=is_new)
            new_files.append(self._add_file(status))
            if old_file and self._connection.is_configured:
                self._replaced_at[path] = event.occurred_at
        # Airflow may have stored an affected file's tasks under the DAG ids of these files, so verify them again.
        for path in duplicate_paths:
            other_file = self.files.get(path)
            if other_file and other_file.revision.entry:
                new_files.append(self._reset_revision(other_file))
        self.update_statuses(new_files)
        self._work_listener(event)

    def _find_unaffected_duplicates(self, event: IndexEvent) -> set[DagPath]:
        """Return the files outside `event` that have a duplicate DAG id in common with a file in it."""
        duplicate_paths = set()
        for tracked_file in filter(None, map(self.files.get, event.affected_files)):
            for duplicate in tracked_file.progress.duplicates:
                if duplicate.path and duplicate.path not in event.affected_files:
                    duplicate_paths.add(duplicate.path)
        return duplicate_paths

    def _is_unknown_to_airflow(self, path: DagPath) -> bool:
        """Return whether Airflow has no result for `path`, and cannot still be parsing earlier content of it."""
        parse_deadline = self._replaced_at.get(path, NEVER) + self._connection.config.parse_timeout + MAX_CLOCK_SKEW
        has_result = path in self.snapshot.errors or self.snapshot.list_active_dag_ids(path)
        return self.snapshot.listed_at > NEVER and self._clock() > parse_deadline and not has_result

    def expire_replaced_paths(self) -> None:
        """Discard the replacement times that are older than Airflow's parse timeout."""
        cutoff = self._clock() - self._connection.config.parse_timeout - MAX_CLOCK_SKEW
        self._replaced_at = {
            path: replaced_at for path, replaced_at in self._replaced_at.items() if replaced_at > cutoff
        }

    def expire_monitored_files(self) -> None:
        """Remove from `monitored_files` the files that no parse of older content can overwrite any more."""
        self.monitored_files = set(filter(self._needs_monitoring, self.monitored_files))

    def _needs_monitoring(self, tracked_file: TrackedFile) -> bool:
        revision, config = tracked_file.revision, self._connection.config
        if revision.trial_task_ids and tracked_file.parse_status.state is State.LIVE:
            return self._clock() < task_comparison.get_overlap_end(revision, config) + config.task_cache_ttl
        return tracked_file not in self.pending_files and tracked_file.status.has_task_mismatch

    def _reset_revision(self, old_file: TrackedFile, *, is_already_serialized: bool = False) -> TrackedFile:
        """Replace `old_file` with a new revision of the same content, so that it is verified again."""
        old_revision = old_file.revision
        affected_file = AffectedFile(old_revision.entry, old_revision.skip_reason, old_revision.classification)
        event = IndexEvent({old_revision.path: affected_file}, occurred_at=self._clock())
        status = transitions.create_next_revision(
            old_file.status, old_revision.path, event, self.snapshot, is_new=False
        )
        revision = replace(status.revision, was_unconfirmed=False, is_already_serialized=is_already_serialized)
        return self._add_file(replace(status, revision=revision))

    def _add_file(self, status: FileStatus) -> TrackedFile:
        """Track `status` in place of any earlier revision of its path."""
        path = status.revision.path
        tracked_file = TrackedFile(status)
        if old_file := self.files.get(path):
            self._remove_file(old_file)
        self.files[path] = tracked_file
        if status.revision.entry is not None:
            self._state_counts[status.parse_status.state] += 1
        return tracked_file

    def _remove_file(self, tracked_file: TrackedFile) -> None:
        del self.files[tracked_file.revision.path]
        if tracked_file.revision.entry is not None:
            self._state_counts[tracked_file.parse_status.state] -= 1
        self.pending_files.discard(tracked_file)
        self.monitored_files.discard(tracked_file)

    # Airflow's responses

    def reset_snapshot(self) -> None:
        """Discard the snapshot and all progress, because they came from another version of Airflow."""
        self.snapshot = AirflowSnapshot(self.files, self._connection.configured_mount)
        for tracked_file in self.files.values():
            has_matched_trial = tracked_file.progress.has_matched_trial
            _set_progress(tracked_file, ParseProgress(has_matched_trial=True) if has_matched_trial else NO_PROGRESS)

    def record_api_clock(self, offset: float, max_error: float) -> None:
        """Record `offset`, an upper bound on the API server's clock offset that is at most `max_error` too large."""
        self.snapshot.api_clock_offset = offset
        self.snapshot.api_clock_error = max_error

    def record_dag(self, dag_id: str, response: TimedResults) -> None:
        """Record `response` to a request for `dag_id`. It has no result if Airflow does not know that DAG."""
        self._update_mount([response])
        self.snapshot.record_dags(response, self._connection.config)
        if not response.results:
            self.snapshot.record_missing_dag(dag_id, response.sent_at)

    def record_listing(self, pages: list[TimedResults]) -> None:
        """Record `pages`, a complete listing of Airflow's DAGs."""
        self._update_mount(pages, force=True)
        self.snapshot.record_listing(pages, self._connection.config)

    def record_errors(self, response: TimedResults) -> None:
        """Record `response`, a complete listing of Airflow's import errors."""
        self._update_mount([response])
        self.snapshot.record_errors(response, self._connection.config)

    def record_unpause(self, dag_id: str) -> None:
        """Record that Airflow has just confirmed the unpause of `dag_id`."""
        self.snapshot.record_unpause(dag_id, self._clock())

    def _update_mount(self, responses: list[TimedResults], *, force: bool = False) -> None:
        """Infer the mount of Airflow 2 again if `force` is set, or a location in `responses` is outside of it."""
        if not self._connection.needs_mount_inference:
            return
        mount = self.snapshot.mount
        results = [result for response in responses for result in response.results]
        if force or not all(mount and str(result.location).startswith(mount) for result in results):
            self.snapshot.infer_mount(results)

    # Progress of one file

    def record_parse_request(self, tracked_file: TrackedFile, requested_at: float) -> None:
        """Record that the timeout for `tracked_file` to become `unconfirmed` starts at `requested_at`."""
        _set_progress(tracked_file, replace(tracked_file.progress, requested_since=requested_at))

    def record_source_comparison(self, tracked_file: TrackedFile, compared_at: float, *, matches: bool) -> None:
        """Record whether Airflow's source of `tracked_file`, requested at `compared_at`, `matches` the file."""
        progress = replace(tracked_file.progress, source_matches=matches, source_compared_at=compared_at)
        _set_progress(tracked_file, progress)

    def record_implied_source_match(self, tracked_file: TrackedFile) -> None:
        """Record that the source of `tracked_file` matches, because that of another file of its change does."""
        _set_progress(tracked_file, replace(tracked_file.progress, source_matches=True))

    def record_serialization(self, tracked_file: TrackedFile, dag_id: str) -> None:
        """Record that Airflow has serialized `dag_id` of `tracked_file`, regardless of the update interval."""
        serialization = {**tracked_file.progress.serialization, dag_id: SerializationProgress(NEVER)}
        _set_progress(tracked_file, replace(tracked_file.progress, serialization=serialization))

    def record_task_comparison(self, tracked_file: TrackedFile) -> None:
        """Record that a comparison found none of the new tasks of `tracked_file` missing in Airflow."""
        _set_progress(tracked_file, replace(tracked_file.progress, tasks_compared=True))

    def record_task_match(self, tracked_file: TrackedFile, dag_id: str, compared_at: float) -> None:
        """Record that the tasks of `dag_id`, requested at `compared_at`, do not keep `tracked_file` from `live`."""
        progress = tracked_file.progress
        mismatch = progress.task_mismatch
        progress = replace(
            progress,
            tasks_matched_at={**progress.tasks_matched_at, dag_id: compared_at},
            task_mismatch=None if mismatch and mismatch.dag_id == dag_id else mismatch,
        )
        _set_progress(tracked_file, progress)

    def record_task_mismatch(self, tracked_file: TrackedFile, mismatch: TaskMismatch) -> None:
        """Record `mismatch` for `tracked_file`. If its tasks matched earlier, have Airflow parse it again instead."""
        if not tracked_file.progress.has_matched_trial:
            _set_progress(tracked_file, replace(tracked_file.progress, task_mismatch=mismatch))
        elif self.files.get(tracked_file.revision.path) is tracked_file:
            self.update_statuses([self._reset_revision(tracked_file)])

    def reset_serialization(self) -> None:
        """Discard the serialization progress of all pending files, because it assumed a wrong update interval."""
        for tracked_file in self.pending_files:
            _set_progress(tracked_file, replace(tracked_file.progress, serialization={}))

    # Evaluation

    def update_statuses(self, tracked_files: Iterable[TrackedFile] = ()) -> None:
        """Evaluate `tracked_files` and every file whose results in the snapshot changed, then wake the waiters."""
        changed_files = filter(None, map(self.files.get, self.snapshot.pop_changed_paths()))
        for tracked_file in {*tracked_files, *changed_files}:
            is_current_revision = self.files.get(tracked_file.revision.path) is tracked_file
            if is_current_revision:
                self._update_status(tracked_file)
        self.notify_waiters()

    def pop_unexpectedly_parsed(self) -> list[FileRevision]:
        """Return the revisions that Airflow has parsed despite their `skip_reason` since the last call."""
        revisions, self._unexpectedly_parsed = self._unexpectedly_parsed, []
        return revisions

    def _update_status(self, tracked_file: TrackedFile) -> None:
        if self._is_parsed_despite_skip_reason(tracked_file.revision):
            self._override_skip_reason(tracked_file)
        if self._has_deleted_dag(tracked_file.parse_status):
            # Airflow will recreate the DAG from the same content, so the update interval does not matter.
            tracked_file = self._reset_revision(tracked_file, is_already_serialized=True)
            self._work_listener(None)
        elif self._is_overwritten_by_old_parse(tracked_file):
            tracked_file = self._reset_revision(tracked_file)
            self._work_listener(None)
        revision = tracked_file.revision
        if revision.skip_reason:
            self._set_status(tracked_file, Skipped(revision.skip_reason.message), tracked_file.progress)
        elif self.snapshot.listed_at == NEVER:
            self._set_status(tracked_file, self._get_status_before_listing(revision), tracked_file.progress)
        else:
            self._evaluate_file(tracked_file)

    def _is_parsed_despite_skip_reason(self, revision: FileRevision) -> bool:
        """Return whether Airflow has a DAG or an import error from a parse that began while `revision` was skipped."""
        skip_reason = revision.skip_reason
        if not skip_reason or skip_reason.cause == "unreadable":
            return False
        # Such a file is skipped for its name, so it was skipped whatever its earlier content was.
        was_always_skipped = skip_reason.cause == "data" and not paths.is_zip(revision.path)
        skipped_since = NEVER if was_always_skipped else revision.skipped_since
        errors = self.snapshot.errors.get(revision.path, {}).values()
        parses = (*self.snapshot.list_current_dags(revision.path), *errors)
        return any(parse.result.is_active and parse.started_after >= skipped_since for parse in parses)

    def _override_skip_reason(self, tracked_file: TrackedFile) -> None:
        """Treat `tracked_file` as a DAG file. Airflow's results take precedence over the agent's discovery rules."""
        revision = tracked_file.revision
        self._unexpectedly_parsed.append(revision)
        revision = replace(revision, skip_reason=None, overridden_skip_reason=revision.skip_reason, role="computed")
        tracked_file.status = replace(tracked_file.status, revision=revision)

    def _has_deleted_dag(self, parse_status: ParseStatus) -> bool:
        """Return whether `parse_status` is `live`, and one of its DAGs has since been deleted in Airflow."""
        if parse_status.state is not State.LIVE:
            return False
        return any(dag.dag_id not in self.snapshot.dags for dag in parse_status.dags)

    def _is_overwritten_by_old_parse(self, tracked_file: TrackedFile) -> bool:
        """Return whether a second DAG processor has stored a parse of older content over a result of `tracked_file`."""
        revision = tracked_file.revision
        latest_parses = self.snapshot.get_observed_dags(revision.path)
        parses = filter(None, (latest_parses.get(dag.result.key) for dag in tracked_file.progress.results))
        return any(parse.overlaps_previous and not revision.was_parsed_in(parse) for parse in parses)

    def _get_status_before_listing(self, revision: FileRevision) -> ParseStatus:
        """Return the parse status of `revision` while the agent has not listed Airflow's DAGs."""
        if revision.entry is None:
            return INITIAL_STATUS if revision.dag_ids and self._connection.is_configured else Skipped(REMOVED_REASON)
        may_fail = revision.is_fallible_helper and self._connection.is_connecting
        return HELPER_STATUS if revision.role == "helper" and not may_fail else INITIAL_STATUS

    def _evaluate_file(self, tracked_file: TrackedFile) -> None:
        """Compute the progress and the parse status of `tracked_file` from the snapshot."""
        revision, config, now = tracked_file.revision, self._connection.config, self._clock()
        attributor = DagAttributor(
            snapshot=self.snapshot, files=self.files, replaced_paths=self._replaced_at, index=self._index, now=now
        )
        dags, duplicates = attributor.attribute_dags(revision)
        progress = compute_progress(revision, tracked_file.progress, dags, self.snapshot, config)
        if duplicates or progress.duplicates:
            # The other file may have overwritten the tasks that Airflow stored for this one.
            serialization = {} if duplicates else progress.serialization
            progress = replace(progress, duplicates=duplicates, is_verified=False, serialization=serialization)
        parse_status = evaluate_status(revision, progress, config, self._connection.processor_status, now)
        if parse_status.state is State.LIVE:
            progress = replace(progress, is_verified=True, has_matched_trial=True)
        self._set_status(tracked_file, parse_status, progress)

    def _set_status(self, tracked_file: TrackedFile, parse_status: ParseStatus, progress: ParseProgress) -> None:
        revision, old_state = tracked_file.revision, tracked_file.parse_status.state
        if revision.entry:
            self._state_counts[old_state] -= 1
            self._state_counts[parse_status.state] += 1
        tracked_file.status = replace(tracked_file.status, parse_status=parse_status, progress=progress)
        if isinstance(parse_status, Pending) and self._connection.is_configured:
            self.pending_files.add(tracked_file)
            self.monitored_files.discard(tracked_file)
            return
        self.pending_files.discard(tracked_file)
        if self._needs_monitoring(tracked_file):
            self.monitored_files.add(tracked_file)
        is_resolved = old_state is State.PENDING and parse_status.state in (State.LIVE, State.FAILED)
        if revision.entry is None:
            self._remove_file(tracked_file)
        elif is_resolved and not revision.existed_at_startup:
            now = self._clock()
            self._record_parse_latency(now - revision.written_at)
            if now > revision.written_at + MAX_CLOCK_SKEW:  # A late result indicates a backlog.
                self._connection.record_processor_busy(now)

    # Reporting

    def get_reported_status(self, tracked_file: TrackedFile) -> ParseStatus:
        """Return the parse status of `tracked_file` for a response. Without a connection, it is usually `unknown`."""
        parse_status = tracked_file.parse_status
        if self._is_reportable(parse_status.state):
            return parse_status
        if isinstance(parse_status, Pending) and parse_status.pending_reason is PendingReason.HELPER_PARSE:
            return HELPER_STATUS
        return Unknown(self._connection.status.problem or NOT_CONFIGURED_REASON)

    def count_files_by_state(self) -> dict[str, int]:
        """Return the number of existing files in each parse state. Without a connection, most are `unknown`."""
        counts = dict.fromkeys(State, 0)
        for state, count in self._state_counts.items():
            counts[state if self._is_reportable(state) else State.UNKNOWN] += count
        return {state.value: count for state, count in counts.items()}

    def _is_reportable(self, state: State) -> bool:
        """Return whether `state` is reliable. Only `skipped` remains so without a connection."""
        return self._connection.is_up or self._connection.is_connecting or state is State.SKIPPED

    def get_oldest_pending_age(self) -> float:
        """Return the seconds since the write of the oldest `pending` or `unconfirmed` file, or 0 if disconnected."""
        states = (State.PENDING, State.UNCONFIRMED)
        if not self._connection.is_up or not any(self._state_counts[state] for state in states):
            return 0
        written_at = min(
            tracked_file.revision.written_at
            for tracked_file in self.files.values()
            if tracked_file.parse_status.state in states
        )
        return max(0, self._clock() - written_at)

    # Waiting

    @contextlib.contextmanager
    def register_waiter(self, dag_paths: Iterable[DagPath]) -> Iterator[None]:
        """Give `dag_paths` priority over background work for the duration of the context."""
        counts = Counter(dag_paths)
        self.waiter_counts += counts
        self._work_listener(None)
        try:
            yield
        finally:
            self.waiter_counts -= counts

    def notify_waiters(self) -> None:
        """End every `wait_for_update` that is in progress."""
        self._updated.set()
        self._updated = asyncio.Event()

    async def wait_for_update(self, timeout: float) -> None:
        """Wait up to `timeout` seconds, until a parse status or the connection's status may have changed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._updated.wait()


def _set_progress(tracked_file: TrackedFile, progress: ParseProgress) -> None:
    tracked_file.status = replace(tracked_file.status, progress=progress)
