"""Decides from Airflow's statuses whether a committed change must be undone."""

from collections.abc import Mapping

from msgspec import structs

from dagagent.access import Principal
from dagagent.changes import dag_factory, duplicates, import_errors, mass_removal
from dagagent.changes.failure_policy import find_attributed_errors
from dagagent.changes.removals import RemovalDetector, RemovedDags
from dagagent.filesystem.index import FileIndex
from dagagent.models import Problem
from dagagent.paths import DagPath
from dagagent.status.dag_inventory import DagInventory, group_files_by_dag
from dagagent.status.file_status import FileStatus
from dagagent.status.waiter import StatusesByPath
from dagagent.store.change_log import ChangeRecord, UndoPolicy


class ChangeEvaluator:
    """Applies a change's `UndoPolicy` to what Airflow has reported. It reads files, so it runs in the writer pool."""

    def __init__(self, index: FileIndex, inventory: DagInventory, removal_detector: RemovalDetector) -> None:
        self._index = index
        self._inventory = inventory
        self._removal_detector = removal_detector

    def evaluate_change(
        self,
        record: ChangeRecord,
        policy: UndoPolicy,
        statuses: StatusesByPath,
        file_statuses: Mapping[DagPath, FileStatus],
    ) -> ChangeRecord:
        """Return a copy of `record` with its removed DAGs and, if it must be undone, the cause and the problems.

        `statuses` are the parse statuses of the files that `policy` names, and `file_statuses` their full statuses.
        """
        observed_removals = self._removal_detector.observe_removals(policy.dags_before, statuses, record.removed_dags)
        removed_dags = self._removal_detector.select_own_removals(
            observed_removals, record.removed_dags, policy, record
        )
        cause = None
        if problems := self._find_import_errors(record, policy, statuses, observed_removals):
            cause = "import_failed"
        elif problems := self._find_duplicate_dag_ids(record, policy, file_statuses):
            cause = "duplicate_dag_id"
        elif problems := self._find_mass_removal(record, policy, removed_dags):
            cause = "mass_removal"
        exposed_dags = _find_parsed_dags(file_statuses) if cause else {}
        return structs.replace(
            record,
            undo_cause=cause,
            problems=problems,
            removed_dags=list(removed_dags),
            exposed_dags=sorted(exposed_dags),
            dag_files={dag_id: [path] for dag_id, path in removed_dags.items()} | exposed_dags | record.dag_files,
        )

    def _find_import_errors(
        self, record: ChangeRecord, policy: UndoPolicy, statuses: StatusesByPath, removed_dags: RemovedDags
    ) -> list[Problem]:
        if errors := find_attributed_errors(policy, statuses):
            return [import_errors.build_problem(path, error) for path, error in errors.items()]
        written_paths = (operation.path for operation in record.operations if operation.new_sha256)
        return dag_factory.find_spec_errors(
            {path: self._index.dags_directory / path for path in written_paths},
            self._index,
            removed_dags=removed_dags,
            statuses=statuses,
            old_failures=set(policy.old_failures),
        )

    def _find_duplicate_dag_ids(
        self, record: ChangeRecord, policy: UndoPolicy, file_statuses: Mapping[DagPath, FileStatus]
    ) -> list[Problem]:
        if policy.allows_duplicate_dag_ids:
            return []
        trigger_statuses = {path: file_statuses[path] for path in policy.undo_trigger_paths if path in file_statuses}
        conflicts = self._inventory.find_reported_conflicts(trigger_statuses, policy.dags_before)
        author = Principal(record.principal_name, policy.principal_prefix)
        return [duplicates.build_stored_problem(conflict, author) for conflict in conflicts]

    def _find_mass_removal(self, record: ChangeRecord, policy: UndoPolicy, removed_dags: RemovedDags) -> list[Problem]:
        if policy.allows_mass_removal:
            return []
        error = mass_removal.check_mass_removal(
            self._index,
            self._inventory,
            prefix=record.prefix,
            dags_before=policy.dags_before,
            removed_dags=removed_dags,
        )
        return error.failure.problems if error else []


def _find_parsed_dags(file_statuses: Mapping[DagPath, FileStatus]) -> dict[str, list[DagPath]]:
    """Return the files of each DAG that Airflow has stored from the revisions in `file_statuses`."""
    return group_files_by_dag(
        {path: [parse.result.key for parse in status.progress.results] for path, status in file_statuses.items()}
    )
