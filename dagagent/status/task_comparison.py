"""Compares the DAGs and tasks that Airflow serves with those of a revision's trial, and selects the comparisons due.

Nothing here does I/O or reads a clock. The functions share these parameters: `revision` with its `progress`, Airflow's
configuration `config`, and the time `now` on the agent's monotonic clock.

The comparison is a condition for a revision's first `live` only, because task ids may legitimately change later, for
example with a Variable. Afterwards, it only detects a parse of older content that a second DAG processor ends late.
"""

from collections.abc import Collection

from dagagent.airflow.config import AirflowConfig
from dagagent.clock import NEVER
from dagagent.formatting import format_list
from dagagent.status.progress import ParseProgress, TaskMismatch, get_timestamp_spread
from dagagent.status.revision import FileRevision
from dagagent.status.snapshot import MAX_CLOCK_SKEW, ParseObservation

MIN_ASSUMED_UPDATE_INTERVAL = AirflowConfig.update_interval
"""The DAG processor may use Airflow's default, even if a checker or the API server reports a shorter interval."""


def describe_difference(noun: str, expected_ids: Collection[str], actual_ids: Collection[str]) -> str | None:
    """Return how `actual_ids` differ from `expected_ids`, such as `lacks the task a`, or None if they are equal.

    `noun` is what the ids identify, in the singular.
    """
    differences = {"lacks": {*expected_ids} - {*actual_ids}, "has": {*actual_ids} - {*expected_ids}}
    phrases = [
        f"{verb} the {'extra ' if verb == 'has' else ''}{noun}{'s' if len(ids) > 1 else ''} {format_list(sorted(ids))}"
        for verb, ids in differences.items()
        if ids
    ]
    return " and ".join(phrases) or None


def describe_dag_difference(revision: FileRevision, progress: ParseProgress, config: AirflowConfig) -> str | None:
    """Return how the DAG ids in `progress.results` differ from those of the trial, or None if they do not."""
    expected_ids = _select_expected_dag_ids(revision, config) - progress.imported_dag_ids
    actual_ids = {dag.result.key for dag in progress.results}
    # An imported DAG or a SubDAG of the trial is optional.
    actual_ids -= set(revision.trial_task_ids or ()) - expected_ids
    difference = describe_difference("DAG", expected_ids, actual_ids)
    return difference and f"Airflow {difference}"


def _select_expected_dag_ids(revision: FileRevision, config: AirflowConfig) -> set[str]:
    """Return the DAG ids of the trial, without the SubDAGs of Airflow 2, which its listing omits."""
    task_ids = revision.trial_task_ids or {}
    if not config.is_airflow_2:
        return set(task_ids)
    return task_ids.keys() - {f"{dag_id}.{task_id}" for dag_id, ids in task_ids.items() for task_id in ids}


def list_unmatched_dags(
    revision: FileRevision, progress: ParseProgress, config: AirflowConfig
) -> list[ParseObservation]:
    """Return the DAGs in `progress.results` whose tasks have not yet been seen to equal those of the trial."""
    unmatched_ids = _select_expected_dag_ids(revision, config) - progress.tasks_matched_at.keys()
    return [dag for dag in progress.results if dag.result.key in unmatched_ids]


def list_due_dags(
    revision: FileRevision, progress: ParseProgress, config: AirflowConfig, now: float
) -> list[ParseObservation]:
    """Return the DAGs in `progress.results` whose tasks are to be compared with those of the trial at `now`."""
    if progress.has_matched_trial:
        return [dag for dag in progress.results if _may_be_overwritten(dag, revision, progress, config, now)]
    if progress.is_partially_committed or not _is_serialized(progress, now):
        return []
    dags = list_unmatched_dags(revision, progress, config)
    mismatch = progress.task_mismatch
    # One mismatch determines the status, so the other DAGs are not compared until it is resolved.
    if mismatch and (mismatched_dags := [dag for dag in dags if dag.result.key == mismatch.dag_id]):
        return [dag for dag in mismatched_dags if not _is_current(mismatch, dag, config)]
    return dags


def _is_serialized(progress: ParseProgress, now: float) -> bool:
    """Return whether the configured intervals no longer delay the tasks of any DAG in `progress.results`."""
    serializations = (progress.serialization.get(dag.result.key) for dag in progress.results)
    return all(entry and entry.ready_at is not None and entry.ready_at <= now for entry in serializations)


def _may_be_overwritten(
    dag: ParseObservation, revision: FileRevision, progress: ParseProgress, config: AirflowConfig, now: float
) -> bool:
    """Return whether `dag` was parsed since its tasks matched, and only its tasks can show from which content.

    If Airflow reports the duration of the parse, `ParseObservation.overlaps_previous` shows that instead.
    """
    matched_at = progress.tasks_matched_at.get(dag.result.key)
    if matched_at is None or dag.result.duration is not None or dag.ended_after > get_overlap_end(revision, config):
        return False
    return matched_at < dag.first_seen_at <= now - config.task_cache_ttl


def get_overlap_end(revision: FileRevision, config: AirflowConfig) -> float:
    """Return the time by which every parse of the content before `revision` has ended, on any DAG processor."""
    return NEVER if revision.path_was_new else revision.written_at + config.parse_timeout + MAX_CLOCK_SKEW


def _is_current(mismatch: TaskMismatch, dag: ParseObservation, config: AirflowConfig) -> bool:
    """Return whether `mismatch` was observed after the parse of `dag`, and too late to come from the API's cache."""
    return mismatch.compared_at >= dag.first_seen_at + config.task_cache_ttl


def get_conclusive_timestamp(mismatch: TaskMismatch, progress: ParseProgress, config: AirflowConfig) -> float:
    """Return the earliest timestamp of a parse that the update interval cannot keep from resolving `mismatch`."""
    update_interval = max(config.update_interval, MIN_ASSUMED_UPDATE_INTERVAL)
    return mismatch.first_timestamp + update_interval + get_timestamp_spread(progress.dags)


def build_mismatch(
    dag: ParseObservation, difference: str | None, compared_at: float, progress: ParseProgress, config: AirflowConfig
) -> TaskMismatch:
    """Return the mismatch for `difference` in the tasks of `dag`, which were requested at `compared_at`.

    It continues `progress.task_mismatch` if that is for the same DAG.
    """
    dag_id, timestamp = dag.result.key, dag.result.timestamp
    previous = progress.task_mismatch
    if previous is None or previous.dag_id != dag_id:
        return TaskMismatch(dag_id, difference, compared_at, first_compared_at=compared_at, first_timestamp=timestamp)
    mismatch = previous._replace(difference=difference, compared_at=compared_at)
    is_unthrottled = timestamp >= get_conclusive_timestamp(mismatch, progress, config)
    is_conclusive = previous.is_conclusive or (is_unthrottled and _is_current(mismatch, dag, config))
    return mismatch._replace(is_conclusive=is_conclusive)
