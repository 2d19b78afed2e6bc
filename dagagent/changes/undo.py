"""Finalizes a waiting change: it is undone if it has failed and that is still safe, and confirmed otherwise."""

import contextlib
from collections.abc import Mapping

from msgspec import structs

from dagagent.changes import validation
from dagagent.filesystem.entries import get_sha256
from dagagent.filesystem.index import FileIndex
from dagagent.paths import DagPath
from dagagent.store.change_log import ChangeRecord
from dagagent.store.state_directory import StateDirectory


class ChangeFinalizer:
    """Confirms or undoes waiting changes under the state lock. Its method runs in the writer pool."""

    def __init__(self, state_directory: StateDirectory, index: FileIndex) -> None:
        self._state_directory = state_directory
        self._index = index

    def finalize_change(
        self,
        evaluated_record: ChangeRecord,
        replaced_hashes: Mapping[DagPath, str | None],
        *,
        can_defer: bool,
        newest_id: int | None,
    ) -> ChangeRecord | None:
        """Undo `evaluated_record` if it has an `undo_cause` and can be undone, or else confirm it.

        Returns the final record, or None if the decision is deferred. With `can_defer`, it is deferred while a later,
        overlapping change is waiting too. It is also deferred if an undo has just restored content in
        `replaced_hashes`, which was replaced before Airflow reported its status. `newest_id` was the newest change at
        the first deferral. A later one does not defer a confirmation, or continuous writes would prevent it.
        """
        change_log = self._state_directory.change_log
        with self._state_directory.begin_transaction() as transaction:
            stored_record = change_log.read_record(evaluated_record.id)
            if stored_record is None or stored_record.phase != "waiting":
                return stored_record or evaluated_record
            record = structs.replace(evaluated_record, holds=stored_record.holds, phase=stored_record.phase)
            is_restored = any(self._get_current_hash(path) == sha256 for path, sha256 in replaced_hashes.items())
            if can_defer and (is_restored or self._has_overlapping_change(record, newest_id)):
                return None
            aliases = {alias for path in record.paths for alias in self._index.list_aliases(path)}
            if record.undo_cause and self._is_unmodified(record):
                retained_paths = self._select_retained_paths(record)
                if self._can_undo(record, retained_paths):
                    record.retained_paths = sorted(retained_paths)
                    try:
                        transaction.undo_change(record)
                    finally:
                        self._index.refresh_paths(aliases)
                    return record
            if record != stored_record:
                with contextlib.suppress(OSError):  # A full disk must not prevent the confirmation, which is a rename.
                    change_log.write_record(record)
            transaction.confirm_change(record)
            return record

    def _get_current_hash(self, path: DagPath) -> str | None:
        return get_sha256(self._index.entries.get(path))

    def _has_overlapping_change(self, record: ChangeRecord, newest_id: int | None) -> bool:
        """Return whether a later waiting change involves a file of `record`, or holds one against its undo."""
        involved_paths = {*record.paths, *(problem.path for problem in record.problems)}
        holder_ids = {hold.change_id for hold in record.holds} if record.undo_cause else set()
        for change in self._state_directory.list_waiting_changes():
            is_relevant = record.id < change.id and (record.undo_cause or change.id <= (newest_id or change.id))
            if not is_relevant or change.undo_policy is None:
                continue
            if change.id in holder_ids or involved_paths & {*change.paths, *change.undo_policy.undo_trigger_paths}:
                return True
        return False

    def _is_unmodified(self, record: ChangeRecord) -> bool:
        """Return whether every file still has the content that `record` gave it."""
        self._index.refresh_paths(record.paths)
        return all(self._get_current_hash(operation.path) == operation.new_sha256 for operation in record.operations)

    def _select_retained_paths(self, record: ChangeRecord) -> set[DagPath]:
        """Return the files of `record` that an undo must retain, because a later write depends on them."""
        failed_paths = {problem.path for problem in record.problems}
        held_paths = {path for hold in record.holds if not self._has_failed(hold.change_id) for path in hold.paths}
        held_paths -= failed_paths
        # The previous version of a file may not work with a newer helper that is retained.
        updated_paths = {operation.path for operation in record.operations if operation.outcome == "updated"}
        updated_dependents = self._index.find_dependents(held_paths) & (updated_paths - failed_paths)
        required_paths = self._index.find_import_closure(held_paths | updated_dependents)
        return required_paths.intersection(record.paths) - failed_paths

    def _has_failed(self, change_id: int | None) -> bool:
        change = self._state_directory.change_log.read_record(change_id) if change_id else None
        return bool(change and (change.outcome == "undone" or change.undo_cause))

    def _can_undo(self, record: ChangeRecord, retained_paths: set[DagPath]) -> bool:
        """Return whether `record` has an operation outside `retained_paths`, and no path conflict blocks its undo."""
        undone_operations = [operation for operation in record.operations if operation.path not in retained_paths]
        restored_paths = {operation.path for operation in undone_operations if operation.old_sha256}
        removed_paths = {operation.path for operation in undone_operations if not operation.old_sha256}
        # An undo that fails midway is retried under the lock, and would block every write.
        conflicts = validation.find_path_conflicts(restored_paths, removed_paths, self._index)
        return bool(undone_operations) and not any(conflicts)
