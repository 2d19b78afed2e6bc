"""Commits a change. The commit is one synchronous function, so no cancelled task can leave it partially applied."""

import contextlib
import os
import time
from dataclasses import replace

from dagagent import paths
from dagagent.analysis.analyzer import ReadFailure
from dagagent.changes.commit_result import CommitResult
from dagagent.changes.planner import ChangePlan, FileChange
from dagagent.changes.preparer import ChangePreparer
from dagagent.changes.request import ChangeRequest
from dagagent.changes.trial import Trial
from dagagent.changes.trial_report import TrialReport
from dagagent.changes.waiting import WaitingChanges
from dagagent.errors import DISK_FULL_ERRNOS, ApiError
from dagagent.filesystem import operations
from dagagent.filesystem.entries import IndexEntry, get_sha256
from dagagent.filesystem.index import FileIndex
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.status.view import StatusView
from dagagent.store.change_log import ChangeRecord, FileOperation
from dagagent.store.state_directory import StateDirectory
from dagagent.store.transaction import Transaction
from dagagent.store.versions import VersionSuffix

UNRECORDED_WARNING = "the disk is full, so this deletion is not in the change log, and may not be in the history"


class Committer:
    """Takes the state lock, and prepares or commits a request under it. Its methods run in the writer pool."""

    def __init__(
        self,
        state_directory: StateDirectory,
        index: FileIndex,
        status_view: StatusView,
        preparer: ChangePreparer,
        waiting_changes: WaitingChanges,
    ) -> None:
        self._state_directory = state_directory
        self._index = index
        self._status_view = status_view
        self._preparer = preparer
        self._waiting_changes = waiting_changes

    def plan_change(self, request: ChangeRequest) -> ChangePlan | None:
        """Return the plan of `request` after the checks that need no trial, or None if the request is a replay."""
        self._analyze_staged_files(request)
        with self._state_directory.begin_transaction():
            return self._preparer.plan_request(request)

    def prepare_change(self, request: ChangeRequest, trial: Trial | None) -> CommitResult:
        """Validate `request` with the results of `trial`, as `commit_change` would, and write nothing."""
        self._analyze_staged_files(request)
        with self._state_directory.begin_transaction():
            return self._preparer.validate_request(request, trial, unix_deadline=0)

    def commit_change(
        self, request: ChangeRequest, trial: Trial | None, unix_deadline: float, *, defers_removals: bool = False
    ) -> CommitResult:
        """Validate `request` with the results of `trial`, apply it atomically, and return the result.

        With `defers_removals`, a change that has `removed_dags` is only validated.

        An import error can undo the change until `unix_deadline`. Raises `ApiError`, `OSError` or
        `StaleTrialError` if it is not applied.
        """
        self._analyze_staged_files(request)
        synced_paths = self._sync_changed_files(request)  # fsync is slow, so it precedes the lock.
        with self._state_directory.begin_transaction() as transaction:
            result = self._preparer.validate_request(request, trial, unix_deadline)
            if result.is_replay or (defers_removals and result.removed_dags):
                return result
            if not result.plan.file_changes:
                return self._handle_no_op(request, result)
            for staged_path in set(result.plan.staged_paths.values()) - synced_paths:
                operations.sync_path(staged_path)
            record = self._build_record(request, result, transaction.next_id)
            is_recorded = self._apply_record(record, request, transaction)
            self._update_index(result.plan, result.trial)
            self._waiting_changes.hold_dependencies(result.plan, record.id)
        return replace(result, record=record) if is_recorded else result.copy_with_warning(UNRECORDED_WARNING)

    def _analyze_staged_files(self, request: ChangeRequest) -> None:
        """Set the mode of each staged file of `request`, and add its analysis to `request.analyses`, once."""
        contents = {
            path: content
            for path, content in request.contents.items()
            if content and content.file_path not in request.analyses
        }
        for content in contents.values():
            if content.is_executable:
                with contextlib.suppress(PermissionError):  # Some mounts have fixed modes.
                    os.chmod(content.file_path, operations.EXECUTABLE_MODE)
        for path, analysis in self._index.analyze_files(contents).items():
            if isinstance(analysis, ReadFailure):
                message = f"cannot read the staged upload: {analysis.reason}. Send the request again"
                raise ApiError.for_path("folder_unavailable", path, message)
            request.analyses[contents[path].file_path] = analysis

    def _sync_changed_files(self, request: ChangeRequest) -> set[str]:
        """Sync the staged files of `request` whose content differs from the index, and return their paths."""
        if request.validation_errors:
            return set()
        staged_paths = {
            content.file_path
            for path, content in request.contents.items()
            if content and content.sha256 != get_sha256(self._index.entries.get(path))
        }
        for staged_path in staged_paths:
            operations.sync_path(staged_path)
        return staged_paths

    def _handle_no_op(self, request: ChangeRequest, result: CommitResult) -> CommitResult:
        """Handle a request whose content is already in place.

        A waiting change may have written that content, and may still be undone. With `wait`, the request joins that
        change, so that both report its outcome. Otherwise it holds the files, so that an undo retains them.
        """
        waiting_changes = self._state_directory.list_waiting_changes()
        overlapping_changes = [
            record for record in waiting_changes if not result.plan.unchanged_paths.isdisjoint(record.paths)
        ]
        if overlapping_changes and request.options.wait and not request.options.keep:
            return replace(result, removed_dags=[], joined_change=overlapping_changes[-1])
        self._waiting_changes.hold_dependencies(result.plan, None)
        return result

    def _build_record(self, request: ChangeRequest, result: CommitResult, change_id: int) -> ChangeRecord:
        trial, dag_files = result.trial, result.get_dag_files()
        named_dag_ids = {*result.removed_dags, *(change.dag_id for change in trial.dag_changes)}
        return ChangeRecord(
            id=change_id,
            time=time.time(),
            principal_name=request.principal.name,
            action=request.action,
            owner=self._state_directory.staging.owner,
            operations=list(map(self._build_operation, result.plan.file_changes)),
            prefix=request.prefix if request.is_multi_file else request.principal.prefix,
            message=request.options.message or None,
            reverted_id=request.reverted_id,
            idempotency_key=request.idempotency_key,
            request_digest=request.digest,
            undo_policy=result.undo_policy if request.options.wait else None,
            created_directories=self._list_missing_directories(result.plan),
            removed_directories=result.plan.removed_directories,
            trial=trial.result,
            dag_changes=trial.dag_changes,
            removed_dags=result.removed_dags,
            dag_files={dag_id: dag_files[dag_id] for dag_id in named_dag_ids},
            file_reads=trial.file_reads,
        )

    def _list_missing_directories(self, plan: ChangePlan) -> list[DagPath]:
        """Return the directories that `plan` has to create, parents before children."""
        created_paths = (change.path for change in plan.file_changes if change.new_entry and not change.old_entry)
        directories = {directory for path in created_paths for directory in paths.iter_parents(path)}
        return sorted(
            directory for directory in directories if not os.path.isdir(self._index.dags_directory / directory)
        )

    def _build_operation(self, change: FileChange) -> FileOperation:
        path, old_entry, new_entry, content = change
        old_sha256, new_sha256 = get_sha256(old_entry), get_sha256(new_entry)
        version_name = None
        if old_entry and old_sha256 and old_sha256 != new_sha256:
            has_failed = self._status_view.get_state(path) is State.FAILED or old_entry.analysis.diagnostics
            suffix: VersionSuffix = "-failed" if has_failed else ""
            version_name = self._state_directory.versions.allocate_name(path, old_sha256, suffix)
        state_path = self._index.dags_directory.state_path
        return FileOperation(
            path=path,
            old_sha256=old_sha256,
            new_sha256=new_sha256,
            was_executable=bool(old_entry and old_entry.is_executable),
            staged_name=content.file_path.removeprefix(f"{state_path}/") if content else None,
            version_name=version_name,
            size=new_entry.size if new_entry else 0,
            is_executable=new_entry.is_executable if new_entry else None,
        )

    def _apply_record(self, record: ChangeRecord, request: ChangeRequest, transaction: Transaction) -> bool:
        """Apply the operations of `record`, and return whether the record could be stored in the change log."""
        try:
            transaction.apply_change(record)
        except OSError as error:
            if self._state_directory.has_partially_applied_change():
                # The next holder of the lock needs the staged files, so they must not be deleted with the request.
                request.staged_files.file_paths.clear()
                raise
            if record.problems and error.errno not in DISK_FULL_ERRNOS:
                [problem] = record.problems
                remedy = "Check that the agent's user may write to its directory"
                raise ApiError.for_path("folder_unavailable", problem.path, f"{problem.message}. {remedy}") from error
            transaction.delete_without_record(record, error)
            return False
        state_path = self._index.dags_directory.state_path
        request.staged_files.file_paths -= {f"{state_path}/{operation.staged_name}" for operation in record.operations}
        return True

    def _update_index(self, plan: ChangePlan, trial: TrialReport) -> None:
        """Apply `plan` to the index, with the `stat` results that the files have after their rename."""
        entries: dict[DagPath, IndexEntry | None] = dict.fromkeys(plan.changed_entries)
        for path, entry in plan.changed_entries.items():
            if entry is None:
                continue
            with contextlib.suppress(FileNotFoundError):  # Another process has already deleted it.
                stat_result = os.stat(self._index.dags_directory / path)
                entries[path] = IndexEntry.from_stat(entry.sha256, stat_result, entry.target, entry.analysis)
        self._index.record_file_reads(trial.file_reads)
        self._index.apply_changes(entries, is_own_write=True, trial_results=trial.file_results)
