"""Accumulates Airflow's results for one revision into a `ParseProgress`, the input of the evaluator.

A snapshot has only the latest result of each DAG, but some conditions for `live` depend on the first result after the
write. `compute_progress` therefore derives each progress from the previous one. Nothing here does I/O or reads a clock.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dagagent.airflow.config import AirflowConfig
from dagagent.clock import NEVER
from dagagent.paths import DagPath
from dagagent.status.revision import FileRevision
from dagagent.status.snapshot import MAX_CLOCK_SKEW, AirflowSnapshot, ParseObservation

BASE_TIMESTAMP_SPREAD = 1.0
"""The seconds by which the timestamps of one parse can differ, regardless of the number of DAGs."""
TIMESTAMP_SPREAD_PER_DAG = 0.05
"""Airflow timestamps and stores the DAGs of one parse sequentially. On SQLite, each took up to this many seconds."""


class SerializationProgress(NamedTuple):
    """Airflow's progress in serializing the new version of one DAG."""

    min_parse_timestamp: float
    """A parse with this timestamp or a later one has updated the serialized DAG."""
    ready_at: float | None = None
    """The time from which a triggered run has the new tasks, or None until such a parse is observed."""


class DuplicateDagId(NamedTuple):
    """A DAG id that another file also defines. `path` is that file, or None if it is outside the dags directory."""

    dag_id: str
    path: DagPath | None


class TaskMismatch(NamedTuple):
    """A comparison in which Airflow did not serve the tasks that the DAG `dag_id` had in the trial."""

    dag_id: str
    difference: str | None
    """The difference, for users, or None if the request for the tasks failed."""
    compared_at: float
    """When the latest comparison started."""
    first_compared_at: float
    first_timestamp: float
    """The DAG's timestamp at the first comparison. The tasks that Airflow served were serialized no later."""
    is_conclusive: bool = False
    """Whether the difference has persisted after a parse that the update interval cannot have throttled."""


@dataclass(frozen=True, slots=True)
class ParseProgress:
    """What Airflow has reported about one revision, and what the agent has requested and compared for it."""

    dags: tuple[ParseObservation, ...] = ()
    """The active DAGs that Airflow attributes to the file, from any revision."""
    results: tuple[ParseObservation, ...] = ()
    """The subset of `dags` from the latest parse of this revision, without those flagged with an import error."""
    errors: tuple[ParseObservation, ...] = ()
    """The unresolved import errors of the file, from any revision."""
    duplicates: tuple[DuplicateDagId, ...] = ()
    is_partially_committed: bool = False
    """Whether Airflow may still be storing the parse of `results`. Only the next parse shows that it has finished."""
    first_timestamps: Mapping[str, float] = field(default_factory=dict)
    """The timestamp of each DAG's first result. It is recorded only if FAB may have to store an `access_control`."""
    first_result_at: float | None = None
    """When the first completely stored, successful result of this revision was received."""
    errors_read_at: float = NEVER
    """When the import errors were last requested."""
    other_dags_read_at: float = NEVER
    """The earliest of the last read times of the DAGs that the file may define, but that have no successful result."""
    serialization: Mapping[str, SerializationProgress] = field(default_factory=dict)
    """The serialization progress by DAG id."""
    displaced_at: float | None = None
    """When one of the file's DAGs was last seen to move to another file, whose tasks Airflow may have serialized."""
    source_matches: bool = False
    """Whether Airflow's copy of the source code matches the file."""
    source_compared_at: float = NEVER
    """When the latest comparison of the source code started."""
    tasks_compared: bool = False
    """Whether the serialized DAG was checked for the revision's `new_task_ids`, without a mismatch."""
    tasks_matched_at: Mapping[str, float] = field(default_factory=dict)
    """When the tasks of each DAG were last seen to equal the trial's, or were found to be unreadable."""
    task_mismatch: TaskMismatch | None = None
    has_matched_trial: bool = False
    """Whether the revision has been `live`. Its tasks may then change, so they no longer have to equal the trial's."""
    imported_dag_ids: frozenset[str] = frozenset()
    """The DAGs of the trial that Airflow attributes to another file, if the file imports any DAG file."""
    requested_since: float | None = None
    """When the awaited parse was first requested. The timeout for `unconfirmed` does not start earlier."""
    is_verified: bool = False
    """Whether the revision has been `live`, and no other file has defined one of its DAGs since."""

    @property
    def newest_result(self) -> ParseObservation:
        """The element of `results` with the latest timestamp. `results` must not be empty."""
        return max(self.results, key=_get_timestamp)


def get_timestamp_spread(dags: tuple[ParseObservation, ...]) -> float:
    """Return the maximum difference, in seconds, between the timestamps that one parse gives to `dags`."""
    return BASE_TIMESTAMP_SPREAD + TIMESTAMP_SPREAD_PER_DAG * len(dags)


def is_missing_from_latest_parse(dag: ParseObservation, newest_result: ParseObservation, spread: float) -> bool:
    """Return whether the parse that produced `newest_result` did not define `dag`, given the timestamp `spread`.

    Airflow keeps such a DAG active for a minute or two, so only its old timestamp identifies it. That timestamp must
    have been read together with `newest_result`, or after it.
    """
    is_up_to_date = dag.last_read_at == newest_result.last_read_at or dag.last_read_at >= newest_result.first_seen_at
    return is_up_to_date and dag.result.timestamp < newest_result.result.timestamp - 2 * spread


def compute_progress(
    revision: FileRevision,
    previous: ParseProgress,
    dags: tuple[ParseObservation, ...],
    snapshot: AirflowSnapshot,
    config: AirflowConfig,
) -> ParseProgress:
    """Return the progress of `revision`: `previous`, updated from the `snapshot` of the Airflow with `config`.

    `dags` are the active DAGs that Airflow attributes to the file. The values in `previous` that a later snapshot
    cannot show are carried over.
    """
    previous = _reset_displaced_dags(revision, previous, dags, snapshot)
    successful_parses = [dag for dag in dags if revision.was_parsed_in(dag) and not dag.result.has_import_errors]
    spread = get_timestamp_spread(dags)
    results = _select_latest_parse(successful_parses, spread)
    file_errors = snapshot.errors.get(revision.path, {}).values()
    errors = tuple(error for error in file_errors if _is_unresolved(error, revision, successful_parses))

    may_commit_early = config.commits_early and not previous.is_verified and not revision.existed_at_startup
    first_timestamps = previous.first_timestamps
    if may_commit_early and revision.may_grant_access:
        first_timestamps = {dag.result.key: dag.result.timestamp for dag in results} | dict(first_timestamps)
    is_partially_committed = may_commit_early and _may_be_partially_committed(revision, results, first_timestamps)

    first_result_at = previous.first_result_at
    if is_partially_committed:
        first_result_at = None
    elif first_result_at is None and successful_parses:
        first_result_at = min(dag.first_seen_at for dag in successful_parses)

    return replace(
        previous,
        dags=dags,
        results=results,
        errors=errors,
        is_partially_committed=is_partially_committed,
        first_timestamps=first_timestamps,
        first_result_at=first_result_at,
        errors_read_at=snapshot.errors_read_at,
        other_dags_read_at=_get_other_dags_read_time(revision, dags, successful_parses, snapshot),
        serialization=_compute_serialization(revision, previous, results, config, spread),
        imported_dag_ids=_find_imported_dag_ids(revision, dags, snapshot),
    )


def _get_timestamp(observation: ParseObservation) -> float:
    return observation.result.timestamp


def _find_imported_dag_ids(
    revision: FileRevision, dags: tuple[ParseObservation, ...], snapshot: AirflowSnapshot
) -> frozenset[str]:
    """Return the value of `ParseProgress.imported_dag_ids`. The row of such a DAG alternates between the files."""
    if not revision.classification.imported_dag_files:
        return frozenset()
    other_ids = set(revision.trial_task_ids or ()) - {dag.result.key for dag in dags}
    other_dags = filter(None, map(snapshot.dags.get, other_ids))
    return frozenset(dag.result.key for dag in other_dags if dag.result.is_active)


def _reset_displaced_dags(
    revision: FileRevision, previous: ParseProgress, dags: tuple[ParseObservation, ...], snapshot: AirflowSnapshot
) -> ParseProgress:
    """Return `previous` without its verification, if Airflow now attributes one of its DAGs to another file.

    The parse of that file may have overwritten the serialized DAG.
    """
    lost_dag_ids = {dag.result.key for dag in previous.dags} - {dag.result.key for dag in dags}
    lost_dags = [snapshot.dags[dag_id] for dag_id in lost_dag_ids if dag_id in snapshot.dags]
    displacement_times = [dag.first_seen_at for dag in lost_dags if dag.path != revision.path]
    if not displacement_times:
        return previous
    serialization = {
        dag_id: progress for dag_id, progress in previous.serialization.items() if dag_id not in lost_dag_ids
    }
    return replace(previous, displaced_at=max(displacement_times), is_verified=False, serialization=serialization)


def _select_latest_parse(successful_parses: list[ParseObservation], spread: float) -> tuple[ParseObservation, ...]:
    """Return `successful_parses` without the DAGs that the latest parse of the file did not define."""
    if not successful_parses:
        return ()
    newest_result = max(successful_parses, key=_get_timestamp)
    return tuple(dag for dag in successful_parses if not is_missing_from_latest_parse(dag, newest_result, spread))


def _is_unresolved(error: ParseObservation, revision: FileRevision, successful_parses: list[ParseObservation]) -> bool:
    """Return whether `error` still applies.

    An inactive error is one that a directory scan may have deleted. If it is from `revision`, it applies until a later
    parse of the same source succeeds.
    """
    if error.result.is_active:
        return True
    is_fixed = any(
        dag.result.location == error.result.location and dag.result.timestamp > error.result.timestamp
        for dag in successful_parses
    )
    return revision.was_parsed_in(error) and not is_fixed


def _may_be_partially_committed(
    revision: FileRevision, results: tuple[ParseObservation, ...], first_timestamps: Mapping[str, float]
) -> bool:
    """Return whether FAB may have committed `results` before Airflow stored the remainder of their parse.

    FAB commits after each permission that it grants, and granting the next one can still fail. It also commits after
    each new DAG, which is harmless if the file has only one. The next parse finds the permissions in place, and so
    commits only once.
    """
    if revision.entry is None:
        return False
    if any(dag.result.timestamp == first_timestamps.get(dag.result.key) for dag in results):
        return True
    may_have_unknown_dags = revision.classification.role != "static" and not revision.passed_trial
    may_have_several_dags = (
        may_have_unknown_dags or len(results) > 1 or len(revision.entry.analysis.summary.dag_ids) > 1
    )
    return may_have_several_dags and any(dag.previous_timestamp is None for dag in results)


def _get_other_dags_read_time(
    revision: FileRevision,
    dags: tuple[ParseObservation, ...],
    successful_parses: list[ParseObservation],
    snapshot: AirflowSnapshot,
) -> float:
    """Return the value of `ParseProgress.other_dags_read_at`, which is infinity if there is no other DAG to read."""
    possible_dag_ids = {*revision.dag_ids, *(dag.result.key for dag in dags)}
    other_dag_ids = possible_dag_ids - {dag.result.key for dag in successful_parses}
    read_times = [snapshot.get_last_read_time(dag_id) for dag_id in other_dag_ids]
    if revision.role == "computed" or (revision.role == "helper" and successful_parses):
        read_times.append(snapshot.listed_at)  # The file can define any DAG id, so only a listing covers all of them.
    return min(read_times, default=math.inf)


def _compute_serialization(
    revision: FileRevision,
    previous: ParseProgress,
    results: tuple[ParseObservation, ...],
    config: AirflowConfig,
    spread: float,
) -> dict[str, SerializationProgress]:
    """Return `previous.serialization`, updated from `results`."""
    serialization = dict(previous.serialization)
    if previous.is_verified:
        return serialization
    if previous.displaced_at is not None:  # For the update interval, a displacement is equivalent to a write.
        revision = replace(revision, written_at=previous.displaced_at, path_was_new=False, is_already_serialized=False)
    for dag in results:
        # The update interval starts at the last parse of the old content. Only the first result of the new content
        # identifies that parse, so `min_parse_timestamp` is computed once.
        progress = previous.serialization.get(dag.result.key)
        if progress is None:
            progress = _compute_initial_serialization(revision, dag, config, spread)
        if progress.ready_at is None and dag.result.timestamp >= progress.min_parse_timestamp:
            progress = progress._replace(ready_at=dag.first_seen_at + config.fetch_interval)
        serialization[dag.result.key] = progress
    return serialization


def _compute_initial_serialization(
    revision: FileRevision, dag: ParseObservation, config: AirflowConfig, spread: float
) -> SerializationProgress:
    """Return the serialization progress for `dag`, which is the first result of that DAG from `revision`."""
    is_new_dag = dag.previous_timestamp is None and (revision.path_was_new or dag.is_consecutive)
    # By this time, any parse of the old content has ended, and the update interval after it has elapsed.
    interval_elapsed_at = revision.written_at + config.parse_timeout + config.update_interval + MAX_CLOCK_SKEW
    if is_new_dag or revision.is_already_serialized or dag.started_after >= interval_elapsed_at:
        return SerializationProgress(min_parse_timestamp=NEVER, ready_at=NEVER)
    if not config.update_interval:
        return SerializationProgress(min_parse_timestamp=NEVER)
    has_no_missed_old_parse = dag.is_consecutive or dag.previous_ended_after >= revision.written_at
    if has_no_missed_old_parse and dag.previous_timestamp is not None:
        last_old_timestamp = dag.previous_timestamp
    else:  # An unobserved parse of the old content may have ended immediately before this one.
        last_old_timestamp = dag.result.timestamp
    return SerializationProgress(min_parse_timestamp=last_old_timestamp + config.update_interval + spread)
