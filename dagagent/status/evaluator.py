"""Determines the parse status of a revision. Nothing here does I/O, reads a clock or modifies its arguments.

The naive test for `live` is to write the file and wait until Airflow's `last_parsed_time` is later than the write. It
gives a false `live` in two cases.

First, Airflow sets the timestamp when a parse *ends*, and only then reads the source code for display. A slow parse of
the old content therefore produces a new timestamp and the new source code, but the old tasks:

    Airflow   ├── parse of the old content ──┤ timestamp 1     ├── parse of the new content ──┤ timestamp 2
    agent                  ▲ write                                                              ▲ live

Second, within `min_serialized_dag_update_interval`, Airflow parses the new content and updates the timestamp, but keeps
the old serialized DAG.

A revision is therefore `Live` only if four conditions are met. `evaluate_status` checks them in this order:

1. A parse that *started* after the write has ended without an error, and all of its results have been read.
   `AirflowSnapshot` computes a lower bound on the start of each parse, and `FileRevision.was_parsed_in` compares it
   with the time of the write. Likewise, an import error makes the revision `Failed` only if its parse started after
   the write.
2. Airflow's copy of the source code matches the file. This detects a dags directory that Airflow does not share.
3. The serialized DAG was updated: the DAG is new, or a parse ended at least one update interval after the last parse of
   older content, or the serialized DAG has visibly changed. On Airflow 2, the webserver's cache must also have expired.
4. If the revision had a trial, Airflow serves the DAGs and the task ids of that trial. This detects what the other
   conditions cannot: a module that the DAG processor keeps loaded, a misreported update interval, and a parse of the
   old content on a second DAG processor.

Until then, the status is `Pending`, and its `PendingReason` tells the poller what to request next. Airflow records
nothing for a parse that crashes or times out, so a revision that waits for a parse becomes `Unconfirmed` after a
timeout.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from dagagent.airflow.config import AirflowConfig, get_options
from dagagent.airflow.processor_status import ProcessorStatus
from dagagent.clock import NEVER
from dagagent.formatting import format_list
from dagagent.models import Dag, State
from dagagent.status import task_comparison
from dagagent.status.progress import ParseProgress, get_timestamp_spread, is_missing_from_latest_parse
from dagagent.status.revision import FileRevision
from dagagent.status.snapshot import MAX_CLOCK_SKEW

HELPER_ERROR_TIMEOUT = 4.5
"""The seconds to wait for an import error of a helper. Airflow records nothing for a successful parse of a helper."""
REPEATED_PARSE_TIMEOUT = HELPER_ERROR_TIMEOUT
"""The seconds to wait for a parse of source code that has already produced no result."""
ERROR_COMMIT_LAG = 0.25
"""The seconds to allow for Airflow 2, which commits the import errors of a parse shortly after its DAGs."""

REMOVED_REASON = "the file was deleted, and none of its DAGs is active"


class PendingReason(Enum):
    """What a pending revision is waiting for."""

    PARSE = auto()
    """The first result of a parse that started after the write."""
    REMOVAL = auto()
    """The deactivation of the DAGs of a deleted file."""
    STALE_ERROR = auto()
    """Another parse, because the import error may be from an earlier revision."""
    HELPER_PARSE = auto()
    """An import error of a helper, or the end of `HELPER_ERROR_TIMEOUT`."""
    REMAINING_RESULTS = auto()
    """A read of the import errors and of the file's other DAGs that is later than the first result."""
    UNKNOWN_DAG_SET = auto()
    """Another parse, because the results may be incomplete, or may be mixed with those of another parse."""
    MISSING_DAGS = auto()
    """A DAG that the source code defines unconditionally. Its absence can indicate a hidden import error."""
    SOURCE = auto()
    """The comparison of Airflow's copy of the source code with the file."""
    SOURCE_MISMATCH = auto()
    """Another parse, because Airflow's copy of the source code differs from the file."""
    UPDATE_INTERVAL = auto()
    """A parse after the end of the update interval."""
    FETCH_INTERVAL = auto()
    """The expiry of the serialized DAG in the cache of Airflow 2's webserver."""
    TASKS = auto()
    """The comparison of the serialized tasks with those of the trial, or else with the revision's new tasks."""
    TASK_MISMATCH = auto()
    """Another parse, because Airflow serves DAGs or tasks that differ from those of the trial."""


class UnconfirmedCause(Enum):
    """Why a revision is unconfirmed."""

    TIMEOUT = auto()
    """Airflow reported neither a DAG nor an import error for the revision within the timeout."""
    INCONCLUSIVE_RESULT = auto()
    """Airflow reported a DAG of the revision, but another condition for `Live` was not met within the timeout."""
    DUPLICATE_DAG_ID = auto()
    """Another file defines one of the revision's DAG ids."""
    TASK_MISMATCH = auto()
    """After a fresh parse, Airflow serves DAGs or tasks that differ from those of the trial."""


_UPDATE_INTERVAL_VARIABLE = get_options(AirflowConfig.version)["update_interval"].variable_name
_FETCH_INTERVAL_VARIABLE = get_options((2, 11))["fetch_interval"].variable_name  # Airflow 3 has no such cache.

PENDING_MESSAGES = {
    PendingReason.PARSE: "to parse the file",
    PendingReason.REMOVAL: "to detect that the file was deleted",
    PendingReason.STALE_ERROR: "to reparse the file, because its import error may be for the previous content",
    PendingReason.HELPER_PARSE: "to report an import error in this helper module, if there is one",
    PendingReason.REMAINING_RESULTS: "to report the remaining results of the parse",
    PendingReason.UNKNOWN_DAG_SET: "to reparse the file, to determine which DAGs it defines",
    PendingReason.MISSING_DAGS: "to load every DAG that the file defines",
    PendingReason.SOURCE: "to return its copy of the source code",
    PendingReason.SOURCE_MISMATCH: "to read the current content: its copy of the source code differs from the file",
    PendingReason.UPDATE_INTERVAL: (
        "to update the serialized DAG. Airflow has parsed the file, but keeps the old tasks for "
        "{config.update_interval:g} s after a DAG's last update; "
        f"set {_UPDATE_INTERVAL_VARIABLE}=0 to avoid this delay"
    ),
    PendingReason.FETCH_INTERVAL: (
        "to serve the new tasks. Its webserver caches the old tasks for {config.fetch_interval:g} s; "
        f"set {_FETCH_INTERVAL_VARIABLE}=0 to avoid this delay"
    ),
    PendingReason.TASKS: "to report the new tasks",
    PendingReason.TASK_MISMATCH: "to serve the tasks of the trial",
}
"""Format strings that continue "waiting for Airflow". `docs/why-pending.md` quotes them."""

TASK_MISMATCH_CAUSES = (
    "If a plugin or a cluster policy imports a changed module, the DAG processor keeps its old version: restart the "
    "DAG processor. If the ids depend on a Variable or on the time, they may have changed since the trial: send the "
    f"file again. Otherwise, give the checker the DAG processor's environment, including {_UPDATE_INTERVAL_VARIABLE}"
)


@dataclass(frozen=True, slots=True)
class ParseStatus:
    """The status of a revision in Airflow. There is one subclass for each `State`."""

    state: ClassVar[State]
    reason: str | None = None
    """The explanation for users."""
    dags: tuple[Dag, ...] = ()
    """The DAGs that Airflow has parsed from the revision, sorted by id."""
    error: str | None = None
    """The text of the import error."""


class Live(ParseStatus):
    """The next triggered DAG run uses the revision."""

    state = State.LIVE


class Failed(ParseStatus):
    """Airflow could not import the revision."""

    state = State.FAILED


@dataclass(frozen=True, slots=True)
class Skipped(ParseStatus):
    """The file is not a DAG file, or was deleted."""

    state = State.SKIPPED
    is_parsed: bool = False
    """Whether Airflow parses the file, although it defines no DAG."""


HELPER_STATUS = Skipped("a helper module, which defines no DAG", is_parsed=True)
NO_DAG_STATUS = Skipped("the trial showed that the file defines no DAG", is_parsed=True)


@dataclass(frozen=True, slots=True)
class Unconfirmed(ParseStatus):
    """Airflow reports no import error for the revision, but the conditions for `Live` are not met."""

    state = State.UNCONFIRMED
    cause: UnconfirmedCause = UnconfirmedCause.TIMEOUT


class Unknown(ParseStatus):
    """There is no connection to Airflow. `evaluate_status` never returns this status."""

    state = State.UNKNOWN


@dataclass(frozen=True, slots=True)
class Pending(ParseStatus):
    """The revision has no final status yet."""

    state = State.PENDING
    pending_reason: PendingReason = PendingReason.PARSE
    min_parse_timestamp: float | None = None
    """The earliest timestamp of a parse that is worth requesting: `NEVER` for any parse, None if none is needed."""
    expires_at: float | None = None
    """The time from which a read, without another parse, can resolve `pending_reason`."""


def evaluate_status(
    revision: FileRevision,
    progress: ParseProgress,
    config: AirflowConfig,
    processor_status: ProcessorStatus,
    now: float,
) -> ParseStatus:
    """Return the status of `revision` with `progress` at the monotonic time `now`, on the Airflow with `config`.

    `processor_status` affects only the timeout for `Unconfirmed` and the text of `reason`.
    """
    return _StatusEvaluator(revision, progress, config, processor_status, now).compute_status()


class _StatusEvaluator(NamedTuple):
    """The arguments and the steps of `evaluate_status`.

    Each `_check` method returns the status that prevents `Live`, or None if its check passes. It relies on the earlier
    checks: after `_check_result_exists`, `progress.results` is not empty.
    """

    revision: FileRevision
    progress: ParseProgress
    config: AirflowConfig
    processor_status: ProcessorStatus
    now: float

    def compute_status(self) -> ParseStatus:
        """Return the status from the first check that fails, or `Live` if all pass."""
        if self.revision.entry is None:
            return self._evaluate_removal()
        if self.revision.skip_reason:
            return Skipped(self.revision.skip_reason.message)
        status = self._check_import_errors() or self._check_duplicate_dag_ids() or self._check_result_exists()
        # The remaining checks pass once for each revision. Only another file's definition of a DAG invalidates them.
        is_verified_by_cache = self.revision.was_live_before_restart and self.progress.displaced_at is None
        if not (self.progress.is_verified or is_verified_by_cache):
            status = status or self._check_results_complete() or self._check_source() or self._check_serialization()
            status = status or self._check_trial_tasks()
        return status or Live(dags=self._list_dags())

    def _evaluate_removal(self) -> ParseStatus:
        """Return `Skipped` if a read after the removal has shown no active DAG of the file, or else keep waiting."""
        if self.progress.dags or self.progress.other_dags_read_at < self.revision.written_at:
            return self._build_pending_or_unconfirmed(PendingReason.REMOVAL)
        return Skipped(REMOVED_REASON)

    def _check_import_errors(self) -> ParseStatus | None:
        """Check that the file has no import error. An error that may be from an earlier revision proves no failure."""
        for error in self.progress.errors:
            if self.revision.was_parsed_in(error):
                return Failed("Airflow could not import the file", error=error.result.traceback)
        if self.progress.errors:
            return self._build_pending_or_unconfirmed(PendingReason.STALE_ERROR)
        return None

    def _check_duplicate_dag_ids(self) -> ParseStatus | None:
        """Check that no other file defines one of the file's DAG ids."""
        if not self.progress.duplicates:
            return None
        dag_ids = format_list(sorted({duplicate.dag_id for duplicate in self.progress.duplicates}))
        reason = f"another file also defines {dag_ids}, so Airflow alternates between the definitions; rename one DAG"
        return Unconfirmed(reason, self._list_dags(), cause=UnconfirmedCause.DUPLICATE_DAG_ID)

    def _check_result_exists(self) -> ParseStatus | None:
        """Check that a parse of the revision has produced a DAG. Without one, a helper is `Skipped`."""
        revision, progress = self.revision, self.progress
        if progress.results:
            return None
        if revision.has_no_dag:
            return NO_DAG_STATUS
        if revision.role != "helper":
            return self._build_pending_or_unconfirmed(PendingReason.PARSE)
        deadline = revision.written_at + HELPER_ERROR_TIMEOUT
        if revision.is_fallible_helper and (self.now < deadline or progress.errors_read_at < deadline):
            return self._build_pending(PendingReason.HELPER_PARSE, min_parse_timestamp=NEVER, expires_at=deadline)
        return HELPER_STATUS

    def _check_results_complete(self) -> ParseStatus | None:
        """Check the remainder of condition 1.

        One successful DAG shows neither that the file has no import error, nor which other DAGs it defines.
        """
        progress, config, path = self.progress, self.config, self.revision.path
        if progress.is_partially_committed:
            return self._build_pending_or_unconfirmed(PendingReason.UNKNOWN_DAG_SET)

        first_result_at = progress.first_result_at or NEVER
        errors_stored_at = first_result_at + (ERROR_COMMIT_LAG if config.is_airflow_2 else 0)
        # If Airflow flags all DAGs of a file as it stores an error, an unflagged DAG and a passed trial exclude one.
        is_error_excluded = self.revision.passed_trial and config.flags_dags_on_error(path)
        needs_error_read = progress.errors_read_at < errors_stored_at and not is_error_excluded
        if needs_error_read or progress.other_dags_read_at < first_result_at:
            return self._build_pending(PendingReason.REMAINING_RESULTS, expires_at=errors_stored_at)

        if self._has_ambiguous_dag():
            return self._build_pending_or_unconfirmed(PendingReason.UNKNOWN_DAG_SET)
        if self._has_missing_dag() and config.may_hide_errors(path):
            return self._build_pending_or_unconfirmed(PendingReason.MISSING_DAGS)
        return None

    def _has_ambiguous_dag(self) -> bool:
        """Return whether an active DAG that is not in `progress.results` may nevertheless be from the same parse."""
        progress = self.progress
        started_after = max(dag.started_after for dag in progress.results)
        spread = get_timestamp_spread(progress.dags)
        return any(
            dag.first_seen_at >= started_after and not is_missing_from_latest_parse(dag, progress.newest_result, spread)
            for dag in set(progress.dags) - set(progress.results)
        )

    def _has_missing_dag(self) -> bool:
        """Return whether a DAG that the source code defines unconditionally is not in `progress.results`."""
        entry = self.revision.entry
        definitions = entry.analysis.summary.unconditional_dag_ids if entry else ()
        parsed_dag_ids = {dag.result.key for dag in self.progress.results}
        return any(dag_id not in parsed_dag_ids for dag_id, _ in definitions)

    def _check_source(self) -> ParseStatus | None:
        """Check condition 2. After a mismatch, each new result requires a new comparison."""
        if self.progress.source_matches:
            return None
        if self.progress.source_compared_at < self.progress.newest_result.first_seen_at:
            return self._build_pending(PendingReason.SOURCE, expires_at=self.now)
        return self._build_pending_or_unconfirmed(PendingReason.SOURCE_MISMATCH)

    def _check_serialization(self) -> ParseStatus | None:
        """Check condition 3 for every DAG in `progress.results`."""
        progress, config = self.progress, self.config
        serializations = [progress.serialization[dag.result.key] for dag in progress.results]
        awaited_timestamps = [
            serialization.min_parse_timestamp for serialization in serializations if serialization.ready_at is None
        ]
        if awaited_timestamps:
            return self._build_pending(PendingReason.UPDATE_INTERVAL, min_parse_timestamp=max(awaited_timestamps))
        ready_at = max(serialization.ready_at or NEVER for serialization in serializations)
        if self.now < ready_at:
            return self._build_pending(PendingReason.FETCH_INTERVAL, expires_at=ready_at)
        # If Airflow has not confirmed an update interval that is below its default, the agent's setting may be wrong.
        # In that case, verify that `revision.new_task_ids` were serialized.
        is_unverified_interval = not config.is_reported and config.update_interval < AirflowConfig.update_interval
        has_only_new_task_ids = self.revision.new_task_ids and self.revision.trial_task_ids is None
        if is_unverified_interval and has_only_new_task_ids and not progress.tasks_compared:
            return self._build_pending(PendingReason.TASKS, expires_at=self.now)
        return None

    def _check_trial_tasks(self) -> ParseStatus | None:
        """Check condition 4."""
        revision, progress, config = self.revision, self.progress, self.config
        if revision.trial_task_ids is None or progress.has_matched_trial:
            return None
        if difference := task_comparison.describe_dag_difference(revision, progress, config):
            # The update interval does not delay the row of a DAG, so one more parse is conclusive.
            is_reparsed = progress.newest_result.started_after >= (progress.first_result_at or NEVER)
            return self._build_mismatch_status(difference, is_conclusive=is_reparsed)
        dags = {dag.result.key: dag for dag in task_comparison.list_unmatched_dags(revision, progress, config)}
        if not dags:
            return None
        mismatch = progress.task_mismatch
        if mismatch is None or mismatch.dag_id not in dags:
            return self._build_pending(PendingReason.TASKS, expires_at=self.now)
        if mismatch.difference is None:
            return self._build_pending(PendingReason.TASK_MISMATCH, ": its API failed", min_parse_timestamp=NEVER)
        if mismatch.is_conclusive:
            return self._build_mismatch_status(mismatch.difference, is_conclusive=True)
        # Early parses resolve most mismatches. After those, only a parse that is certainly not throttled is useful.
        min_timestamp = task_comparison.get_conclusive_timestamp(mismatch, progress, config)
        is_early = self.now < mismatch.first_compared_at + (min_timestamp - mismatch.first_timestamp) / 2
        return self._build_mismatch_status(
            mismatch.difference, is_conclusive=False, min_parse_timestamp=NEVER if is_early else min_timestamp
        )

    def _build_mismatch_status(
        self, difference: str, *, is_conclusive: bool, min_parse_timestamp: float = NEVER
    ) -> ParseStatus:
        """Return `Unconfirmed` for `difference` if it `is_conclusive`, or else wait for `min_parse_timestamp`."""
        if is_conclusive or self.revision.had_task_mismatch:
            reason = f"Airflow's parse differs from the trial: {difference}. {TASK_MISMATCH_CAUSES}"
            return Unconfirmed(reason, self._list_dags(), cause=UnconfirmedCause.TASK_MISMATCH)
        detail = f": {difference}. Its update interval may be the cause. {TASK_MISMATCH_CAUSES}"
        return self._build_pending(PendingReason.TASK_MISMATCH, detail, min_parse_timestamp=min_parse_timestamp)

    def _list_dags(self) -> tuple[Dag, ...]:
        results = sorted(dag.result for dag in self.progress.results)
        return tuple(Dag(result.key, result.is_paused) for result in results)

    def _build_pending(
        self,
        pending_reason: PendingReason,
        detail: str = "",
        *,
        min_parse_timestamp: float | None = None,
        expires_at: float | None = None,
    ) -> Pending:
        """Return the status for `pending_reason`, with `detail` appended to its message."""
        message = PENDING_MESSAGES[pending_reason].format(config=self.config)
        reports_dags = pending_reason in (
            PendingReason.UPDATE_INTERVAL,
            PendingReason.FETCH_INTERVAL,
            PendingReason.TASK_MISMATCH,
        )
        return Pending(
            reason=f"waiting for Airflow {message}{detail}",
            dags=self._list_dags() if reports_dags else (),
            pending_reason=pending_reason,
            min_parse_timestamp=min_parse_timestamp,
            expires_at=expires_at,
        )

    def _build_pending_or_unconfirmed(self, pending_reason: PendingReason) -> ParseStatus:
        """Return a `Pending` status that requests a parse, or `Unconfirmed` if that parse has timed out.

        The timeout starts at the parse request, or at the time when the DAG processor was last busy if that is later.
        It does not expire while the DAG processor is down.
        """
        timeout, detail = self._compute_timeout(pending_reason)
        if self.processor_status.is_down:
            detail += " (its DAG processor is not healthy)"
            return self._build_pending(pending_reason, detail, min_parse_timestamp=NEVER)
        requested_since = self.progress.requested_since
        if requested_since is None or self.now < max(requested_since, self.processor_status.busy_at) + timeout:
            return self._build_pending(pending_reason, detail, min_parse_timestamp=NEVER)
        return Unconfirmed(
            f"timed out after {timeout:g} s waiting for Airflow {PENDING_MESSAGES[pending_reason]}. Likely causes: the "
            "parse times out or crashes, the file defines no DAG, Airflow does not share this dags directory, or the "
            "agent's Airflow user lacks permission to read the import error. See the DAG processor's log",
            cause=UnconfirmedCause.INCONCLUSIVE_RESULT if self.progress.results else UnconfirmedCause.TIMEOUT,
        )

    def _compute_timeout(self, pending_reason: PendingReason) -> tuple[float, str]:
        """Return the seconds to wait for a parse for `pending_reason`, and a text that explains any extra delay."""
        config, processor_status = self.config, self.processor_status
        timeout = config.parse_timeout + 2 * MAX_CLOCK_SKEW
        detail = ""
        is_first_parse = pending_reason is PendingReason.PARSE
        needs_scan = pending_reason is PendingReason.REMOVAL or (is_first_parse and not self.progress.dags)
        can_trigger_scan = processor_status.can_rescan and processor_status.can_request_parse
        if needs_scan and not can_trigger_scan:
            timeout += config.scan_interval
            variable_name = get_options(config.version)["scan_interval"].variable_name
            detail = (
                ", after its next scan of the dags directory, which runs "
                f"every {config.scan_interval:g} s; {variable_name} sets that interval"
            )
        if not processor_status.can_request_parse:
            timeout += config.parse_timeout
            detail += " (the agent's Airflow user lacks permission to request a parse)"
        if self.revision.was_unconfirmed and is_first_parse:
            timeout = REPEATED_PARSE_TIMEOUT
        return timeout, detail
