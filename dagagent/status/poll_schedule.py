"""Decides when the poller sends which request, so that a parse status arrives early and costs few requests.

Every function is pure: it does no I/O, reads no clock and changes none of its arguments. The functions share these
parameters: `history` has the poller's earlier requests and reads, `snapshot` has Airflow's latest results and its clock
offset, `config` is Airflow's configuration, and `now` is the time on the agent's monotonic clock.
"""

import math
from collections.abc import Collection, Container, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from dagagent.airflow.config import AirflowConfig
from dagagent.clock import NEVER
from dagagent.paths import DagPath
from dagagent.status.evaluator import Pending, PendingReason
from dagagent.status.file_status import TrackedFile
from dagagent.status.poll_history import PollHistory, PollState
from dagagent.status.revision import FileRevision
from dagagent.status.snapshot import MAX_CLOCK_SKEW, MIN_PARSE_GAP, AirflowSnapshot
from dagagent.status.transitions import PROCESSOR_LOOP_DURATION

HEARTBEAT_INTERVAL = 15.0
"""The interval between routine reads of the DAG processor's health and of the import errors."""
MAX_DEFERRAL = 60.0
"""Routine work that has been deferred for this long runs before urgent work."""
ROUTINE_DELAY_AFTER_WRITE = 1.0
"""Routine work does not start this soon after the write of a pending file."""
ROUTINE_RECHECK_DELAY = 0.25
"""The shortest sleep before routine work, so that the loop does not spin while that work is deferred."""

BATCH_SIZE = 16
"""The maximum number of parse requests, or of comparisons, in one round. It limits the wait of a newer change."""
MAX_IMMEDIATE_RETRIES = 4
"""The number of inconclusive results after which the parse requests of a file back off."""
MAX_RETRY_DELAY = 15.0
MIN_RETRY_INTERVAL = 1.0
"""The minimum interval between two rounds of repeated parse requests, over all files."""
QUEUE_TIME_PER_FILE = 0.15
"""Approximately the time that Airflow takes for each queued file. A request slows it down by forcing a rescan."""

MIN_READ_INTERVAL = 0.03
MAX_AWAITED_READ_INTERVAL = 1.0
MAX_UNAWAITED_READ_INTERVAL = 5.0
ERROR_READ_INTERVAL = 0.4
"""The interval between reads of the import errors for a file whose failure would not appear in its DAGs."""
LOOKUPS_PER_PAGE = 5
"""Reading this many DAGs by id costs Airflow about as much as one page of a listing."""
MONITORING_INTERVAL_PER_PAGE = 3.0
"""The interval between reads of the monitored files, for each page of a listing that costs as much as those reads."""
SAMPLE_SIZE = 3
"""Among many pending files, this many random ones must have been parsed before a listing is worth its cost."""


# The poller's next action


class PollAction(Enum):
    """What the poller does next, in order of priority."""

    OVERDUE_ROUTINE = auto()
    """Run the routine work, without preemption."""
    URGENT = auto()
    ROUTINE = auto()
    BACKGROUND = auto()
    SLEEP = auto()


class Workload(NamedTuple):
    """The poller's work, and the times at which it is due."""

    urgent_files: Sequence[TrackedFile]
    urgent_due_at: float
    has_unscheduled_work: bool
    """Whether a refresh or a rescan is requested. Both are due immediately."""
    last_heartbeat_at: float
    """`NEVER` until the first heartbeat of a connection."""
    listing_due_at: float
    has_pending_files: bool
    background_due_at: float
    monitoring_due_at: float = math.inf


class PollDecision(NamedTuple):
    """An `action`. For `PollAction.SLEEP`, `wake_at` is the end of the sleep."""

    action: PollAction
    wake_at: float = NEVER


def choose_action(workload: Workload, now: float) -> PollDecision:
    """Return the action of the highest priority in `workload` that is due at `now`, or else how long to sleep."""
    routine_due_at = min(
        workload.last_heartbeat_at + HEARTBEAT_INTERVAL, workload.listing_due_at, workload.monitoring_due_at
    )
    if now > routine_due_at + MAX_DEFERRAL and workload.last_heartbeat_at > NEVER:
        return PollDecision(PollAction.OVERDUE_ROUTINE)
    if workload.has_unscheduled_work or workload.urgent_due_at <= now:
        return PollDecision(PollAction.URGENT)
    write_times = (tracked_file.revision.written_at for tracked_file in workload.urgent_files)
    if routine_due_at <= now and not any(now < written_at + ROUTINE_DELAY_AFTER_WRITE for written_at in write_times):
        return PollDecision(PollAction.ROUTINE)
    has_background_work = workload.has_pending_files and not workload.urgent_files
    background_due_at = workload.background_due_at if has_background_work else math.inf
    if background_due_at <= now:
        return PollDecision(PollAction.BACKGROUND)
    routine_check_at = max(routine_due_at, now + ROUTINE_RECHECK_DELAY)
    return PollDecision(PollAction.SLEEP, min(workload.urgent_due_at, routine_check_at, background_due_at))


def is_urgent(tracked_file: TrackedFile, awaited_paths: Container[DagPath]) -> bool:
    """Return whether `tracked_file` has changed since startup or is in `awaited_paths`. The rest is background work."""
    return not tracked_file.revision.existed_at_startup or tracked_file.revision.path in awaited_paths


def get_due_time(tracked_file: TrackedFile, history: PollHistory, snapshot: AirflowSnapshot) -> float:
    """Return the time of the next read or parse request of `tracked_file`, whichever is earlier.

    `history` has the earlier requests, and `snapshot` their results.
    """
    read_at = history.get_state(tracked_file).next_read_at
    request_at = get_next_request_time(tracked_file, history, snapshot)
    return read_at if request_at is None else min(read_at, request_at)


def is_pending_for(tracked_file: TrackedFile, *reasons: PendingReason) -> bool:
    """Return whether `tracked_file` is pending for one of `reasons`."""
    parse_status = tracked_file.parse_status
    return isinstance(parse_status, Pending) and parse_status.pending_reason in reasons


def select_by_priority(
    tracked_files: Iterable[TrackedFile], history: PollHistory, awaited_paths: Container[DagPath], limit: int | None
) -> list[TrackedFile]:
    """Return the first `limit` of `tracked_files`: those in `awaited_paths`, then by fewest requests, then newest.

    `history` has the request counts. A `limit` of None selects all files.
    """

    def get_sort_key(tracked_file: TrackedFile) -> tuple[bool, int, float]:
        revision = tracked_file.revision
        return revision.path not in awaited_paths, history.get_state(tracked_file).request_count, -revision.written_at

    return sorted(tracked_files, key=get_sort_key)[:limit]


# Parse requests


class RequestPlan(NamedTuple):
    """The parse requests of one round."""

    by_rescan: list[TrackedFile]
    """New and deleted files. One rescan of the dags directory finds all of them."""
    by_token: list[TrackedFile]
    """The files that get a request of their own, in order of priority."""
    to_touch: list[TrackedFile]
    """Those of both lists whose mtime must be updated first. Under a backlog, Airflow prefers a recent mtime."""


def plan_requests(
    tracked_files: Iterable[TrackedFile],
    history: PollHistory,
    snapshot: AirflowSnapshot,
    *,
    awaited_paths: Container[DagPath],
    limit: int,
    now: float,
) -> RequestPlan:
    """Return the parse requests for `tracked_files` that are due at `now`, with at most `limit` individual ones.

    The files in `awaited_paths` have priority. `history` has the earlier requests, and `snapshot` their results.
    """
    by_rescan, candidates = [], []
    for tracked_file in tracked_files:
        request_at = get_next_request_time(tracked_file, history, snapshot)
        if request_at is None or request_at > now:
            continue
        revision = tracked_file.revision
        was_requested = history.get_state(tracked_file).request_count > 0
        if was_requested or (revision.entry and snapshot.get_file_token_source(revision.path)):
            candidates.append(tracked_file)
        else:
            by_rescan.append(tracked_file)
    by_token = select_by_priority(candidates, history, awaited_paths, limit)
    to_touch = [tracked_file for tracked_file in (*by_rescan, *by_token) if _needs_touch(tracked_file, history)]
    return RequestPlan(by_rescan, by_token, to_touch)


def _needs_touch(tracked_file: TrackedFile, history: PollHistory) -> bool:
    """Return whether the file exists, and is not on its first request after a write that gave it a new mtime."""
    revision = tracked_file.revision
    return bool(revision.entry) and (history.get_state(tracked_file).request_count > 0 or not revision.has_fresh_mtime)


def get_next_request_time(tracked_file: TrackedFile, history: PollHistory, snapshot: AirflowSnapshot) -> float | None:
    """Return when to request a parse of `tracked_file`: `NEVER` for immediately, or None if no parse would help.

    `history` has the earlier requests, and `snapshot` their results.
    """
    parse_status, state = tracked_file.parse_status, history.get_state(tracked_file)
    if not isinstance(parse_status, Pending) or parse_status.min_parse_timestamp is None:
        return None
    earliest_request_at = _get_earliest_request_time(tracked_file, parse_status.min_parse_timestamp, snapshot)
    if not state.request_count:
        return earliest_request_at
    if state.requested_at < earliest_request_at:
        request_at = earliest_request_at
    elif has_inconclusive_result(tracked_file, state, snapshot) and state.immediate_retry_count < MAX_IMMEDIATE_RETRIES:
        return NEVER
    else:
        # Airflow drops a request for a file that it is parsing at that moment, so the request must be repeated.
        backoff = min(PROCESSOR_LOOP_DURATION * 2.0 ** min(state.request_count - 1, 5), MAX_RETRY_DELAY)
        request_at = state.requested_at + backoff + state.sibling_count * QUEUE_TIME_PER_FILE
    return max(request_at, history.last_retry_at + MIN_RETRY_INTERVAL)


def _get_earliest_request_time(
    tracked_file: TrackedFile, min_parse_timestamp: float, snapshot: AirflowSnapshot
) -> float:
    """Return the time on the agent's clock from which a parse gets a timestamp of at least `min_parse_timestamp`."""
    if min_parse_timestamp == NEVER:
        return NEVER
    parse = tracked_file.progress.newest_result
    ended_before = min(parse.first_seen_at, parse.result.timestamp - snapshot.clock_offset + MAX_CLOCK_SKEW / 2)
    return ended_before + min_parse_timestamp - parse.result.timestamp


def has_inconclusive_result(tracked_file: TrackedFile, state: PollState, snapshot: AirflowSnapshot) -> bool:
    """Return whether the latest request in `state` has a result that does not yet prove a parse of `tracked_file`.

    The next result will prove it. A result that was first read after the request may come from a much earlier parse, so
    its timestamp must also be later than the request. `snapshot` has the offset of Airflow's clock for that comparison.
    """
    progress = tracked_file.progress
    min_timestamp = state.requested_at + snapshot.clock_offset - snapshot.api_clock_error
    for parse in (*progress.dags, *progress.errors):
        is_after_request = parse.first_seen_at > state.requested_at and parse.result.timestamp > min_timestamp
        if is_after_request and (progress.is_partially_committed or not tracked_file.revision.was_parsed_in(parse)):
            return True
    return False


def should_restart_timeout(tracked_file: TrackedFile, state: PollState, *, is_immediate_retry: bool) -> bool:
    """Return whether the request just recorded in `state` restarts the `unconfirmed` timeout of `tracked_file`.

    That applies to a request for a further parse, and not to the repetition of a request that had no result.

    `is_immediate_retry` is whether the request follows an inconclusive result.
    """
    if tracked_file.progress.requested_since is None or is_pending_for(tracked_file, PendingReason.UPDATE_INTERVAL):
        return True
    return is_immediate_retry and state.immediate_retry_count <= MAX_IMMEDIATE_RETRIES


# Reads


def needs_baseline_read(tracked_file: TrackedFile, config: AirflowConfig) -> bool:
    """Return whether to read the old result of `tracked_file` right after the write, to bound the next one's time.

    That is unnecessary if, under `config`, the next result itself shows when its parse started.
    """
    revision = tracked_file.revision
    is_duration_sufficient = revision.passed_trial and config.reports_parse_duration and not config.update_interval
    return bool(revision.entry) and not revision.path_was_new and not is_duration_sufficient


def get_next_read_time(
    tracked_file: TrackedFile, history: PollHistory, config: AirflowConfig, *, is_awaited: bool, now: float
) -> float:
    """Return when to read the results of `tracked_file` after `now`.

    Reads are frequent around the typical latency of a parse, and then back off, less so if the file `is_awaited`.
    `history` has that latency. An update interval in `config` makes the first reads more frequent.
    """
    latency = history.typical_latency
    elapsed = now - max(history.get_state(tracked_file).requested_at, tracked_file.revision.written_at)
    interval = max(latency * 0.7 - elapsed, latency / 8, elapsed / 4 - latency / 4, MIN_READ_INTERVAL)
    has_result = tracked_file.progress.first_result_at is not None
    if config.update_interval and not has_result and elapsed < 2 * PROCESSOR_LOOP_DURATION:
        interval = min(interval, MIN_PARSE_GAP / 2)  # Only reads this close together prove that no parse was missed.
    read_at = now + min(interval, MAX_AWAITED_READ_INTERVAL if is_awaited else MAX_UNAWAITED_READ_INTERVAL)
    parse_status = tracked_file.parse_status
    if isinstance(parse_status, Pending) and parse_status.expires_at is not None:
        return min(read_at, max(parse_status.expires_at, now + MIN_READ_INTERVAL / 4))
    return read_at


def get_monitoring_interval(monitored_files: Iterable[TrackedFile], snapshot: AirflowSnapshot) -> float:
    """Return the seconds between two reads of `monitored_files`. The size of `snapshot` bounds the cost of one."""
    dag_count = sum(len(tracked_file.progress.dags) for tracked_file in monitored_files)
    return MONITORING_INTERVAL_PER_PAGE * max(1, min(dag_count / LOOKUPS_PER_PAGE, snapshot.page_count))


def select_files_to_read(tracked_files: Collection[TrackedFile], history: PollHistory, now: float) -> list[TrackedFile]:
    """Return those of `tracked_files` whose change has a read due at `now`.

    The files of one change are read together, so that a large change costs one sample or one listing. `history` has the
    time of each file's next read.
    """
    due_write_times = {
        tracked_file.revision.written_at
        for tracked_file in tracked_files
        if history.get_state(tracked_file).next_read_at <= now
    }
    return [tracked_file for tracked_file in tracked_files if tracked_file.revision.written_at in due_write_times]


class ReadMethod(Enum):
    """How to read the DAGs of a set of files."""

    BY_ID = auto()
    SAMPLE = auto()
    """Read a few DAGs by id, and list all DAGs only if those have been parsed."""
    LISTING = auto()


class ReadPlan(NamedTuple):
    """A `method`. For `ReadMethod.BY_ID`, `dag_ids` are the DAGs to read."""

    method: ReadMethod
    dag_ids: Collection[str] = ()


def plan_read(tracked_files: Iterable[TrackedFile], snapshot: AirflowSnapshot, *, allow_sampling: bool) -> ReadPlan:
    """Return the cheapest way to read the DAGs of `tracked_files`.

    With `allow_sampling`, that can be a sample, which may leave some DAGs unread. The size of `snapshot` determines the
    cost of a listing.
    """
    dag_ids: set[str] = set()
    for tracked_file in tracked_files:
        if tracked_file.revision.skip_reason:
            return ReadPlan(ReadMethod.LISTING)
        if is_pending_for(tracked_file, PendingReason.SOURCE, PendingReason.TASKS):
            continue
        if _may_have_unknown_dags(tracked_file, snapshot):
            return ReadPlan(ReadMethod.LISTING)
        dag_ids.update(tracked_file.revision.dag_ids, (parse.result.key for parse in tracked_file.progress.dags))
    if len(dag_ids) <= LOOKUPS_PER_PAGE * snapshot.page_count:
        return ReadPlan(ReadMethod.BY_ID, dag_ids)
    return ReadPlan(ReadMethod.SAMPLE if allow_sampling else ReadMethod.LISTING)


def _may_have_unknown_dags(tracked_file: TrackedFile, snapshot: AirflowSnapshot) -> bool:
    """Return whether `tracked_file` is pending, and only a listing can show which DAGs it defines."""
    revision, progress = tracked_file.revision, tracked_file.progress
    if not isinstance(tracked_file.parse_status, Pending) or revision.role == "static":
        return False
    if progress.first_result_at is not None and snapshot.listed_at < progress.first_result_at:
        return True
    return revision.role == "computed" and not (revision.entry and progress.dags)


def list_sample_candidates(
    tracked_files: Iterable[TrackedFile], snapshot: AirflowSnapshot, now: float
) -> list[FileRevision]:
    """Return the unparsed revisions among `tracked_files` to draw a sample from, or none if a listing is due anyway.

    A listing is due if few files are left, or if neither the last listing nor the write is recent. `snapshot` has the
    time of the last listing, which is compared with `now`.
    """
    revisions = [
        tracked_file.revision
        for tracked_file in tracked_files
        if is_pending_for(tracked_file, PendingReason.PARSE) and tracked_file.revision.dag_ids
    ]
    if len(revisions) <= SAMPLE_SIZE:
        return []
    is_listing_old = now > snapshot.listed_at + MAX_CLOCK_SKEW * snapshot.page_count
    is_write_old = now > revisions[0].written_at + MAX_CLOCK_SKEW
    return [] if is_listing_old and is_write_old else revisions


def needs_error_read(tracked_file: TrackedFile, config: AirflowConfig, now: float) -> bool:
    """Return whether `tracked_file` requires a read of the import errors at `now`.

    A new import error usually sets a flag on the file's DAGs, so a file with unflagged DAGs needs fewer reads. `config`
    says which errors set no flag.
    """
    revision, progress, parse_status = tracked_file.revision, tracked_file.progress, tracked_file.parse_status
    if not isinstance(parse_status, Pending):
        return True
    if revision.entry is None or parse_status.pending_reason in (PendingReason.SOURCE, PendingReason.TASKS):
        return False
    if parse_status.pending_reason not in (PendingReason.PARSE, PendingReason.HELPER_PARSE):
        return True
    last_change_at = max([revision.written_at, *(parse.first_seen_at for parse in progress.dags)])
    if progress.errors_read_at < last_change_at and needs_baseline_read(tracked_file, config):
        return True
    if any(parse.result.has_import_errors for parse in progress.dags):
        return True
    would_flag_dags = (
        progress.dags and not config.may_hide_errors(revision.path) and not revision.entry.analysis.is_packaged
    )
    interval = PROCESSOR_LOOP_DURATION if would_flag_dags or revision.passed_trial else ERROR_READ_INTERVAL
    is_overdue = now > max(progress.errors_read_at, revision.written_at) + interval
    return is_overdue or (parse_status.expires_at is not None and now >= parse_status.expires_at)
