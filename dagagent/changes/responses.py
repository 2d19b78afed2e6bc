"""Builds the response or the error of a write.

A `ChangeResult` has the fields that all routes share. The `build_*_response` functions add those of one route.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from msgspec import structs

from dagagent.access import OUTSIDE_PREFIX, Principal
from dagagent.changes import duplicates, import_errors, mass_removal
from dagagent.changes.commit_result import CommitResult
from dagagent.changes.failure_policy import find_preexisting_failures
from dagagent.changes.planner import ChangePlan
from dagagent.changes.request import ChangeRequest, WriteOptions
from dagagent.changes.trial_report import TrialReport
from dagagent.errors import ApiError, DagFiles
from dagagent.formatting import format_list
from dagagent.models import Deleted, Deployed, Failure, Outcome, Record, State, Uploaded, WriteResponse, Written
from dagagent.paths import DagPath
from dagagent.queries.serializers import FileSerializer, serialize_replaced_file
from dagagent.status.dag_inventory import DagInventory, DagsByFile, group_files_by_dag
from dagagent.status.evaluator import HELPER_STATUS, NO_DAG_STATUS, Failed, ParseStatus, Skipped, Unknown
from dagagent.status.file_status import FileStatus
from dagagent.status.revision import FileRevision
from dagagent.status.tracker import StatusTracker
from dagagent.status.waiter import StatusesByPath, StatusWaiter
from dagagent.store.change_log import ChangeRecord

NOT_UNDONE_REASON = "not undone, because a later write has replaced one of its files or depends on them"
UNDECIDED_REASON = "the agent has not yet decided whether to keep the change"
DRY_RUN_REASON = "a dry run: nothing was written"
NO_TRIAL_WARNING = "there was no trial: it would run code, which a read-only token may not"


@dataclass(frozen=True)
class ChangeResult:
    """The result of a write, from which each route builds its response."""

    response: WriteResponse
    outcomes: Mapping[DagPath, Outcome]
    """The outcome for each file that the request names."""
    records: Mapping[DagPath, Record]
    """The records of those files, as far as they exist and the caller may access them."""
    affected_paths: Collection[DagPath] = ()
    """The files whose parse result the write can change."""
    dag_files: DagFiles = field(default_factory=dict)


def build_commit_result(
    request: ChangeRequest,
    commit: CommitResult,
    waiter: StatusWaiter,
    serializer: FileSerializer,
    inventory: DagInventory,
    unpause_error: str | None,
) -> ChangeResult:
    """Return the result of `request`, whose `commit` was not undone, with the current statuses of `waiter`.

    `serializer` builds the file records, and `inventory` finds the DAGs of deleted files that another file still
    defines. `unpause_error` is appended to the reason.
    """
    plan, change, trial, principal = commit.plan, commit.record, commit.trial, request.principal
    statuses = waiter.get_statuses()
    records = serializer.serialize_files(waiter.get_file_statuses(), statuses, principal)
    if change:
        for path, operation in commit.operations_by_path.items():
            if operation.new_sha256 and path in plan.outcomes and path not in records:
                records[path] = serialize_replaced_file(path, operation, change)
    summary = _summarize_statuses(request, commit, statuses, records)
    if commit.is_waiting and not commit.has_passed and summary.new_state.good:
        state = State.worst((summary.state, State.PENDING))
        summary = structs.replace(summary, state=state, new_state=State.PENDING, reason=UNDECIDED_REASON)
    remaining_dag_warnings = _list_remaining_dag_warnings(commit, principal, inventory)
    reason = summary.reason
    if remaining_dag_warnings and summary.state is State.SKIPPED:
        reason = f"removed, but {remaining_dag_warnings[0]}"
    additional_reason = NOT_UNDONE_REASON if change and change.undo_cause and not commit.is_waiting else unpause_error
    response = structs.replace(
        summary,
        reason="; ".join(filter(None, (reason, additional_reason))) or None,
        change=change.id if change else None,
        waiting=commit.is_waiting,
        # A replay has no trial of its own.
        trial=change.trial if change else trial.result,
        dag_changes=change.dag_changes if change else trial.dag_changes,
        warnings=[*plan.warnings, *trial.warnings, *remaining_dag_warnings],
    )
    return _build_result(response, commit, records)


def build_dry_run_result(
    request: ChangeRequest, prepared: CommitResult, tracker: StatusTracker, serializer: FileSerializer
) -> ChangeResult:
    """Return the result of the dry run `request`, as the trial of `prepared` predicts it.

    The unchanged files have their statuses in `tracker`. `serializer` builds the file records.
    """
    plan, trial = prepared.plan, prepared.trial
    file_statuses: dict[DagPath, FileStatus] = {}
    statuses: StatusesByPath = {}
    for tracked_file in filter(None, map(tracker.files.get, plan.unchanged_paths)):
        file_statuses[tracked_file.revision.path] = tracked_file.status
        statuses[tracked_file.revision.path] = tracker.get_reported_status(tracked_file)
    for path in (*plan.changed_entries, *plan.dependent_paths):
        revision = _predict_revision(path, plan, trial)
        file_statuses[path] = FileStatus(revision)
        statuses[path] = _predict_status(revision, trial)
    records = serializer.serialize_files(file_statuses, statuses, request.principal)
    response = structs.replace(
        _summarize_statuses(request, prepared, statuses, records),
        dry_run=True,
        reason=DRY_RUN_REASON,
        trial=trial.result,
        dag_changes=trial.dag_changes,
        warnings=[*plan.warnings, *trial.warnings, *([NO_TRIAL_WARNING] if request.principal.is_read_only else [])],
    )
    return _build_result(response, prepared, records)


def build_reparse_result(
    path: DagPath, principal: Principal, waiter: StatusWaiter, serializer: FileSerializer
) -> ChangeResult:
    """Return the result of the reparse of `path` by `principal`, with the current statuses of `waiter`.

    `serializer` builds the file records.
    """
    statuses = waiter.get_statuses()
    records = serializer.serialize_files(waiter.get_file_statuses(), statuses, principal)
    response = _build_base_response(statuses, records, [path], principal)
    return ChangeResult(response, {path: "unchanged"}, {path: records[path]} if path in records else {})


def _build_result(response: WriteResponse, commit: CommitResult, records: Mapping[DagPath, Record]) -> ChangeResult:
    outcomes = commit.plan.outcomes
    named_records = {path: record for path, record in records.items() if path in outcomes}
    return ChangeResult(response, outcomes, named_records, commit.plan.affected_files, commit.get_dag_files())


def _summarize_statuses(
    request: ChangeRequest, commit: CommitResult, statuses: StatusesByPath, records: Mapping[DagPath, Record]
) -> WriteResponse:
    response = _build_base_response(
        statuses,
        records,
        commit.plan.outcomes,
        request.principal,
        old_failures={*commit.undo_policy.old_failures, *find_preexisting_failures(commit.undo_policy, statuses)},
        is_multi_file=request.is_multi_file,
    )
    return structs.replace(response, removed_dags=commit.removed_dags)


def _build_base_response(
    statuses: StatusesByPath,
    records: Mapping[DagPath, Record],
    named_paths: Collection[DagPath],
    principal: Principal,
    *,
    old_failures: Collection[DagPath] = (),
    is_multi_file: bool = False,
) -> WriteResponse:
    """Return a response with the worst state in `statuses`, and with the `records` outside `named_paths`."""
    state = State.worst(status.state for status in statuses.values())
    remaining_failures = {path for path in old_failures if path in statuses and not statuses[path].state.good}
    return WriteResponse(
        state=state,
        reason=_get_reason(statuses, state, principal, includes_path=is_multi_file or len(statuses) > 1),
        change=None,
        dry_run=False,
        trial=None,
        dag_changes=[],
        removed_dags=[],
        affected=[record for path, record in records.items() if path not in named_paths],
        warnings=[],
        old_failures=sorted(remaining_failures),
        new_state=State.worst(status.state for path, status in statuses.items() if path not in remaining_failures),
        waiting=False,
    )


def _get_reason(statuses: StatusesByPath, state: State, principal: Principal, *, includes_path: bool) -> str | None:
    """Return the reason of the first file in `state`. With `includes_path`, it starts with the path of that file."""
    path = next((path for path, status in statuses.items() if status.state is state), None)
    reason = statuses[path].reason if path else None
    if not (path and reason and includes_path):
        return reason
    if state.good:
        return None
    # A reason can name the file's DAGs.
    return f"{path}: {reason}" if principal.can_access(path) else f"{OUTSIDE_PREFIX} is {state}"


def _list_remaining_dag_warnings(commit: CommitResult, principal: Principal, inventory: DagInventory) -> list[str]:
    """Return a warning for each DAG of a deleted file that another file still defines."""
    plan, dags_before = commit.plan, commit.undo_policy.dags_before
    deleted_paths = (path for path, entry in plan.changed_entries.items() if entry is None)
    dag_ids = [dag_id for path in deleted_paths for dag_id in dags_before.get(path, ())]
    return [
        f"Airflow still loads {dag_id} from {principal.describe_path(path)}"
        for dag_id in dag_ids
        for path in inventory.find_files_defining(dag_id, excluded_paths=plan.affected_files)
    ]


def _predict_revision(path: DagPath, plan: ChangePlan, trial: TrialReport) -> FileRevision:
    entry, skip_reason, classification = plan.affected_files[path]
    static_dag_ids = entry.analysis.summary.dag_ids if entry else ()
    return FileRevision(
        path=path,
        entry=entry,
        classification=classification,
        written_at=0,
        role=classification.role,
        dag_ids=tuple(trial.dags.get(path, static_dag_ids)),
        skip_reason=skip_reason,
    )


def _predict_status(revision: FileRevision, trial: TrialReport) -> ParseStatus:
    if revision.entry is None or revision.skip_reason:
        return Skipped(revision.skip_reason.message if revision.skip_reason else None)
    if error := trial.tolerated_errors.get(revision.path):
        return Failed("the file fails in the trial, but that does not reject this change", error=error)
    if error := trial.inconclusive_errors.get(revision.path):
        return Unknown("the file fails in the trial, but may not fail in Airflow", error=error)
    if revision.path in trial.dags:
        return Unknown("it has passed its trial") if trial.dags[revision.path] else NO_DAG_STATUS
    return HELPER_STATUS if revision.role == "helper" else Unknown("a dry run does not query Airflow")


def build_undo_error(
    request: ChangeRequest,
    plan: ChangePlan,
    record: ChangeRecord,
    trial: TrialReport,
    restored_state: State,
    created_dags: DagsByFile,
) -> ApiError:
    """Return the error for `request`, whose change `record` was undone, with the warnings of `trial`.

    `restored_state` is the state after the undo, and `created_dags` are the DAGs that Airflow had stored from its new
    files by then.

    For an import error, `plan` determines the hint in the detail.
    """
    code = record.undo_cause or "import_failed"
    created_dag_files = group_files_by_dag(created_dags)

    def format_detail(failure: Failure) -> str:
        outcome = _describe_undo(failure, list(filter(request.principal.can_access, record.retained_paths)))
        if code == "import_failed":
            return import_errors.format_import_detail(outcome, len(record.problems), request, plan, failure)
        if code == "mass_removal":
            return f"{mass_removal.format_mass_removal('most DAGs', failure)} {outcome}"
        return f"{duplicates.format_duplicate_detail(failure)}. {outcome}"

    return ApiError(
        code,
        format_detail,
        record.problems,
        dag_files=record.get_dag_files() | created_dag_files,
        state=State.FAILED if code == "import_failed" else None,
        error=record.problems[0].message if code == "import_failed" and record.problems else None,
        removed_dags=record.removed_dags if code == "mass_removal" else [],
        exposed_dags=sorted({*record.exposed_dags, *created_dag_files}),
        change=record.id,
        trial=record.trial,
        warnings=trial.warnings,
        restored=restored_state,
    )


def _describe_undo(failure: Failure, retained_paths: list[DagPath]) -> str:
    description = "The change is undone."
    if retained_paths:
        description = f"The change is undone, except for files that a later change uses: {format_list(retained_paths)}."
    if failure.exposed_dags:
        description += f" Airflow had already loaded {format_list(failure.exposed_dags)}, and may have started runs."
    return description


def get_http_status(result: ChangeResult, options: WriteOptions, success_status: int = HTTPStatus.OK) -> int:
    """Return the HTTP status for `result`.

    That is 200 for a dry run, 202 if `options.wait` has ended without a successful state, and otherwise
    `success_status`.
    """
    if options.dry_run:
        return HTTPStatus.OK
    return HTTPStatus.ACCEPTED if options.wait and not result.response.new_state.good else success_status


def build_written_response(result: ChangeResult, path: DagPath) -> Written:
    """Return the record of `path` with the state of all files in `result`. Raises `not_found` if it does not exist."""
    response, record = result.response, result.records.get(path)
    if record is None:
        raise ApiError.for_missing_file(path)
    is_skipped = response.state is State.SKIPPED and not response.dry_run
    combined_fields: dict[str, Any] = {
        "reason": (response.reason or record.reason) if is_skipped else response.reason,
        "warnings": record.warnings + response.warnings,
        "error": next((file_record.error for file_record in (record, *response.affected) if file_record.error), None),
    }
    return Written(**structs.asdict(record) | structs.asdict(response) | combined_fields, outcome=result.outcomes[path])


def build_deleted_response(result: ChangeResult, path: DagPath) -> Deleted:
    """Return the response for `result`, the deletion of `path`. Raises `not_found` if the file did not exist."""
    if result.outcomes[path] == "unchanged":
        raise ApiError.for_missing_file(path)
    return Deleted(**structs.asdict(result.response), path=path)


def build_deployed_response(result: ChangeResult, request: ChangeRequest) -> Deployed:
    """Return the response for the `result` of `request`, which is a deploy or a revert."""

    def list_paths(outcome: Outcome) -> list[str]:
        return sorted(path for path, path_outcome in result.outcomes.items() if path_outcome == outcome)

    def is_relevant(record: Record) -> bool:
        if record.path in result.affected_paths or record.state not in (State.LIVE, State.SKIPPED, State.UNKNOWN):
            return True
        return record.state is not State.SKIPPED and record.path in request.contents and not request.options.dry_run

    deployed_hashes = request.deployed_hashes
    unchanged_paths = [path for path in list_paths("unchanged") if path in result.records or path in deployed_hashes]
    unchanged_records = filter(None, (result.records.get(DagPath(path)) for path in unchanged_paths))
    affected_records = [*result.response.affected, *filter(is_relevant, unchanged_records)]
    return Deployed(
        **structs.asdict(structs.replace(result.response, affected=affected_records)),
        created=list_paths("created"),
        updated=list_paths("updated"),
        unchanged=unchanged_paths,
        deleted=list_paths("deleted"),
        left_out=request.excluded_paths,
        files=[record for path, record in sorted(result.records.items()) if result.outcomes[path] != "unchanged"],
    )


def build_uploaded_response(result: ChangeResult, path: DagPath, absolute_path: str) -> Uploaded:
    """Return the response for `result`, the upload of `path`, which is stored at `absolute_path`.

    All values are strings, because clients of the Go program decode the response as a flat object of strings.
    """
    written = build_written_response(result, path)
    return Uploaded(
        fileloc=absolute_path,
        path=path,
        sha256=written.sha256 or "",
        state=written.state,
        reason=written.reason or "",
        warning="; ".join(written.warnings),
        change=str(written.change or ""),
        trial=written.trial or "",
        removed_dags=", ".join(written.removed_dags),
    )
