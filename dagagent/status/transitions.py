"""Derives the next revision of a file from an index event and the status of the previous revision.

Nothing here does I/O, reads a clock or modifies its arguments.
"""

from dataclasses import replace

from dagagent import paths
from dagagent.analysis.discovery import SkipReason
from dagagent.clock import NEVER
from dagagent.filesystem.entries import IndexEvent, TrialFileResult
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.status.evaluator import Pending, PendingReason
from dagagent.status.file_status import NO_DROPPED_DAGS, FileStatus
from dagagent.status.revision import FileRevision
from dagagent.status.snapshot import AirflowSnapshot

PROCESSOR_LOOP_DURATION = 1.5
"""The seconds that Airflow's DAG processor can take to store a result, or to pick up a parse request."""
SAME_PARSE_TOLERANCE = 0.25
"""A DAG and an import error whose timestamps differ by fewer seconds than this may be from the same parse."""


def create_next_revision(
    previous: FileStatus | None, path: DagPath, event: IndexEvent, snapshot: AirflowSnapshot, *, is_new: bool
) -> FileStatus:
    """Return the initial status of the revision of `path` that `event` starts, given Airflow's `snapshot`.

    `previous` is the status of the previous revision, or None if there is none. `is_new` must be true only if Airflow
    cannot have parsed earlier content at `path`, because every later result is then attributed to the new revision.
    """
    affected_file = event.affected_files[path]
    entry, skip_reason = affected_file.entry, affected_file.skip_reason
    if entry is None:
        return FileStatus(_create_removal(previous, path, event, snapshot))
    revision = FileRevision(
        path,
        entry,
        affected_file.classification,
        written_at=event.occurred_at,
        role=affected_file.classification.role,
        dag_ids=entry.analysis.summary.dag_ids,
    )
    if previous and skip_reason and skip_reason == previous.revision.overridden_skip_reason:
        revision = replace(revision, overridden_skip_reason=skip_reason)  # Airflow parses the file regardless.
    elif skip_reason:
        skipped_since = _get_skip_start_time(previous, skip_reason, event, is_new=is_new)
        return FileStatus(replace(revision, skip_reason=skip_reason, skipped_since=skipped_since))

    revision = replace(
        revision,
        path_was_new=is_new,
        has_fresh_mtime=path in event.written_paths,
        is_fallible_helper=_may_fail_as_helper(revision, previous, event),
    )
    uses_other_importer = not (paths.is_source(path) or entry.analysis.is_packaged)
    if uses_other_importer:  # The agent cannot analyze such a file, so Airflow's results determine its role.
        has_dags = bool(snapshot.list_active_dag_ids(path))
        revision = replace(revision, role="computed" if has_dags else "helper", is_fallible_helper=True)

    if previous and previous.revision.entry:
        status = _inherit_from_previous(revision, previous, event, snapshot)
    else:
        status = FileStatus(revision)
    if trial_result := event.trial_results.get(path):
        status = replace(status, revision=_apply_trial_result(status.revision, trial_result))
    return status


def _create_removal(
    previous: FileStatus | None, path: DagPath, event: IndexEvent, snapshot: AirflowSnapshot
) -> FileRevision:
    """Return the revision for the removal of `path`, with the ids of the DAGs that Airflow must deactivate."""
    removal = FileRevision(
        path, entry=None, classification=event.affected_files[path].classification, written_at=event.occurred_at
    )
    if previous is None or previous.revision.skip_reason:
        return removal
    dag_ids = (*previous.revision.dag_ids, *snapshot.list_active_dag_ids(path))
    parse_status = previous.parse_status
    if isinstance(parse_status, Pending) and parse_status.pending_reason is not PendingReason.HELPER_PARSE:
        # Airflow may be about to store the first result of the file, so only a later read shows that it has no DAG.
        written_at = event.occurred_at + PROCESSOR_LOOP_DURATION
        return replace(removal, written_at=written_at, role=previous.revision.role, dag_ids=dag_ids)
    return replace(removal, dag_ids=dag_ids)


def _get_skip_start_time(
    previous: FileStatus | None, skip_reason: SkipReason, event: IndexEvent, *, is_new: bool
) -> float:
    """Return the time since which `skip_reason` has applied to the file."""
    if previous and previous.revision.skip_reason == skip_reason:
        return previous.revision.skipped_since
    return NEVER if is_new else event.occurred_at


def _may_fail_as_helper(revision: FileRevision, previous: FileStatus | None, event: IndexEvent) -> bool:
    """Return whether Airflow's parse of `revision` can fail, if the file is a helper.

    It cannot if its top-level code only binds names, and each import either cannot fail or is known to work. An import
    is known to work if Airflow parsed it in the previous revision without an error, and `event` changes no other file.
    """
    fallible_imports = revision.entry.analysis.summary.fallible_imports if revision.entry else None
    if fallible_imports is None or (previous and previous.parse_status.dags):
        return True
    working_imports: set[str] = set()
    is_only_change = len(event.changed_paths) == 1 and revision.path in event.changed_paths
    if previous and previous.revision.entry and is_only_change:
        was_parsed_without_error = previous.parse_status.state is State.SKIPPED and not previous.revision.skip_reason
        if was_parsed_without_error:
            working_imports.update(previous.revision.entry.analysis.summary.fallible_imports or ())
    return not working_imports.issuperset(fallible_imports)


def _inherit_from_previous(
    revision: FileRevision, previous: FileStatus, event: IndexEvent, snapshot: AirflowSnapshot
) -> FileStatus:
    """Return the initial status of `revision`, with the fields that depend on `previous`. Neither is a removal."""
    old_revision = previous.revision
    assert old_revision.entry
    assert revision.entry
    is_same_source = old_revision.entry.sha256 == revision.entry.sha256

    role = revision.role
    was_classified_alike = is_same_source or old_revision.classification.role == "helper"
    if role == "helper" and previous.parse_status.dags and was_classified_alike:
        role = "computed"  # Airflow has shown that the file defines DAGs, although it is classified as a helper.
    had_timeout = previous.last_state is State.UNCONFIRMED and not previous.has_task_mismatch
    had_no_result = had_timeout or (old_revision.has_no_dag and role != "helper")

    old_fingerprint, new_fingerprint = event.fingerprints or (None, None)
    if previous.parse_status.state is State.LIVE:
        serialized_fingerprint = old_fingerprint
    else:
        serialized_fingerprint = _get_retained_fingerprint(previous, snapshot)

    new_task_ids: frozenset[str] = frozenset()
    if len(revision.dag_ids) == 1:  # With several DAGs, the summary does not show which one has a task.
        old_task_ids = old_revision.entry.analysis.summary.task_ids.split()
        new_task_ids = frozenset(revision.entry.analysis.summary.task_ids.split()).difference(old_task_ids)

    revision = replace(
        revision,
        role=role,
        is_already_serialized=new_fingerprint is not None and serialized_fingerprint == new_fingerprint,
        was_unconfirmed=is_same_source and had_no_result,
        new_task_ids=new_task_ids,
    )
    # A reparse must meet the same condition as the write did. A change without a trial does not resolve a difference
    # either, although one that is still provisional may be due to a module that this change restores.
    has_mismatch = previous.has_task_mismatch or (
        previous.progress.task_mismatch and not any(map(paths.is_source, event.changed_paths))
    )
    if is_same_source and (has_mismatch or not event.changed_paths):
        revision = replace(
            revision, trial_task_ids=previous.unmatched_task_ids, had_task_mismatch=previous.has_task_mismatch
        )
    return FileStatus(
        revision,
        serialized_fingerprint=serialized_fingerprint,
        previous_state=_infer_last_state(previous),
        dropped_dags=_find_dropped_dags(previous),
    )


def _get_retained_fingerprint(previous: FileStatus, snapshot: AirflowSnapshot) -> int | None:
    """Return `previous.serialized_fingerprint` if that revision failed without storing any DAG, or else None.

    After such a failure, Airflow still has the serialized DAGs of the revision before it.
    """
    if previous.parse_status.state is not State.FAILED:
        return None
    written_at = previous.revision.written_at
    for dag in snapshot.list_current_dags(previous.revision.path):
        if dag.first_seen_at < written_at:
            continue
        for error in previous.progress.errors:
            may_be_same_parse = abs(dag.result.timestamp - error.result.timestamp) < SAME_PARSE_TOLERANCE
            if may_be_same_parse or dag.started_after >= written_at:
                return None
    return previous.serialized_fingerprint


def _infer_last_state(status: FileStatus) -> State | None:
    """Return `status.last_state`, or `live` for an unverified file from before startup that has no import error."""
    appears_live = status.revision.existed_at_startup and status.progress.dags and not status.progress.errors
    return status.last_state or (State.LIVE if appears_live else None)


def _find_dropped_dags(status: FileStatus) -> frozenset[tuple[str, float]]:
    """Return the id and timestamp of each active DAG of the file that the revision of `status` does not define."""
    defined_dag_ids = status.dag_ids
    results = (dag.result for dag in status.progress.dags)
    dropped_dags = [(result.key, result.timestamp) for result in results if result.key not in defined_dag_ids]
    return frozenset(dropped_dags) if dropped_dags else NO_DROPPED_DAGS


def _apply_trial_result(revision: FileRevision, trial_result: TrialFileResult) -> FileRevision:
    """Return `revision` with the role and the DAG ids from `trial_result`, which override static analysis."""
    return replace(
        revision,
        role="static" if trial_result.dag_ids else "helper",
        dag_ids=trial_result.dag_ids,
        has_no_dag=not trial_result.dag_ids,
        passed_trial=True,
        trial_task_ids=trial_result.task_ids,
        had_task_mismatch=revision.had_task_mismatch and revision.trial_task_ids == trial_result.task_ids,
        granted_access_in_trial=trial_result.grants_access,
    )
