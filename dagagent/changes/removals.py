"""Determines which DAGs a change removes: as a prediction before the commit, and from Airflow's statuses after it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from dagagent import paths
from dagagent.changes.planner import ChangePlan
from dagagent.filesystem.index import FileIndex
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.status.dag_inventory import DagInventory, DagsByFile
from dagagent.status.waiter import StatusesByPath
from dagagent.store.change_log import ChangeRecord, FileOperation, UndoPolicy
from dagagent.store.state_directory import StateDirectory

type RemovedDags = dict[str, DagPath]
"""The file that defined each removed DAG, by DAG id."""


class RemovalPrediction(NamedTuple):
    """The DAGs that a plan is expected to remove."""

    dags_before: dict[DagPath, list[str]]
    """The current DAG ids of each affected file that has any."""
    removed_dags: RemovedDags
    unknown_baselines: set[DagPath]
    """The files for which `dags_before` may include DAGs that an earlier change has removed."""


class RemovalDetector:
    """Compares the DAGs of the affected files before and after a change. Worker threads may use it."""

    def __init__(self, index: FileIndex, inventory: DagInventory, state_directory: StateDirectory) -> None:
        self._index = index
        self._inventory = inventory
        self._state_directory = state_directory

    def predict_removals(
        self, plan: ChangePlan, trial_baselines: DagsByFile, trial_dags: DagsByFile
    ) -> RemovalPrediction:
        """Return the DAGs that `plan` removes. Its trial found `trial_baselines` before it, `trial_dags` after it."""
        dags_before = self._get_current_dags(plan, trial_baselines)
        unknown_baselines = self._inventory.find_unknown_baselines(dags_before).difference(trial_baselines)
        comparable_dags = {path: dag_ids for path, dag_ids in trial_dags.items() if path not in unknown_baselines}
        removed_dags = self._compare_dags(dags_before, self._predict_dags(plan, dags_before, comparable_dags))
        # A difference from the trial's baseline shows a change that Airflow has not reported yet.
        for path in dags_before.keys() & trial_baselines:
            if set(trial_baselines[path]) != set(dags_before[path]):
                unknown_baselines.add(path)
        return RemovalPrediction(dags_before, removed_dags, unknown_baselines)

    def _get_current_dags(self, plan: ChangePlan, trial_baselines: DagsByFile) -> dict[DagPath, list[str]]:
        """Return the DAG ids of the affected files. `trial_baselines` apply where Airflow's are unknown."""
        unreported_paths = self._inventory.find_unknown_baselines(trial_baselines)
        dags_by_file = {}
        for path in plan.affected_files:
            dag_ids = sorted(trial_baselines[path]) if path in unreported_paths else self._inventory.get_dag_ids(path)
            if dag_ids:
                dags_by_file[path] = dag_ids
        return dags_by_file

    def _predict_dags(self, plan: ChangePlan, dags_before: DagsByFile, trial_dags: DagsByFile) -> DagsByFile:
        """Return the DAG ids of each file after `plan`. Computed ids that no trial has shown are assumed to remain."""
        deleted_dags: dict[str | None, Collection[str]] = {}
        for path, dag_ids in dags_before.items():
            if path in plan.changed_entries and plan.changed_entries[path] is None:
                deleted_dags |= dict.fromkeys(self._get_rename_keys(path), dag_ids)
        dags_after: dict[DagPath, Collection[str]] = {}
        for path, (entry, skip_reason, classification) in plan.affected_files.items():
            if path in trial_dags:
                dags_after[path] = trial_dags[path]
            elif entry and not skip_reason:
                expected_ids = list(entry.analysis.summary.dag_ids)
                is_changed_helper = classification.role == "helper" and path in plan.changed_entries
                if classification.role != "static" and not is_changed_helper:
                    expected_ids += dags_before.get(path, ())
                    expected_ids += deleted_dags.get(entry.sha256, ())
                    expected_ids += deleted_dags.get(paths.get_basename(path), ())
                dags_after[path] = expected_ids
        return dags_after

    def _get_rename_keys(self, path: DagPath) -> tuple[str | None, str]:
        """Return the hash and the base name of `path`. A new file with either one counts as the same file, renamed."""
        return self._index.entries[path].sha256, paths.get_basename(path)

    def _compare_dags(self, dags_before: DagsByFile, dags_after: DagsByFile) -> RemovedDags:
        """Return the DAGs of `dags_before` that are neither in `dags_after` nor defined by an unaffected file."""
        remaining_ids = {dag_id for dag_ids in dags_after.values() for dag_id in dag_ids}
        candidates: RemovedDags = {}
        for path, dag_ids in dags_before.items():
            candidates |= {dag_id: path for dag_id in dag_ids if dag_id not in remaining_ids}
        return {
            dag_id: path
            for dag_id, path in sorted(candidates.items())
            if not self._inventory.find_files_defining(dag_id, excluded_paths=dags_before)
        }

    def find_unparsed_removals(self, plan: ChangePlan, dags_before: DagsByFile) -> list[DagPath]:
        """Return the DAG files that `plan` deletes or ignores, and whose computed ids are not in `dags_before` yet."""
        written_keys: set[str | None] = set()
        for path, entry in plan.changed_entries.items():
            if entry:
                written_keys.update((entry.sha256, paths.get_basename(path)))
        unparsed_paths = []
        for path, (entry, skip_reason, _) in plan.affected_files.items():
            is_removed = entry is None or skip_reason is not None
            if is_removed and path not in dags_before and self._inventory.is_awaiting_computed_ids(path):
                is_renamed = entry is None and not written_keys.isdisjoint(self._get_rename_keys(path))
                if not is_renamed:
                    unparsed_paths.append(path)
        return sorted(unparsed_paths)

    def observe_removals(
        self, dags_before: DagsByFile, statuses: StatusesByPath, expected_ids: Collection[str]
    ) -> RemovedDags:
        """Return the DAGs of `dags_before` that are missing from `statuses`.

        For a file without a conclusive status, the predicted removals in `expected_ids` are assumed to have happened.
        """
        dags_after: dict[DagPath, Collection[str]] = {}
        for path in {*dags_before, *statuses}:
            status = statuses.get(path)
            has_no_result = status and status.state is State.UNCONFIRMED and not self._inventory.get_dag_ids(path)
            if status and (status.state.good or has_no_result):
                dags_after[path] = [dag.dag_id for dag in status.dags]
            else:
                known_ids = {*dags_before.get(path, ()), *self._inventory.get_dag_ids(path)}
                dags_after[path] = known_ids.difference(expected_ids)
        return self._compare_dags(dags_before, dags_after)

    def select_own_removals(
        self,
        observed_removals: Mapping[str, DagPath],
        expected_ids: Collection[str],
        undo_policy: UndoPolicy,
        record: ChangeRecord | None,
    ) -> RemovedDags:
        """Return the `observed_removals` that the change `record` caused. This reads the change log.

        A parse shows the sum of all changes to a file. Where that includes another change, only the removals that this
        one's source or trial predicted, `expected_ids`, are attributed to it. `undo_policy` names the files on which an
        earlier change was still pending.
        """
        expected_ids = set(expected_ids)
        shared_paths = set(undo_policy.unknown_baselines)
        if record and observed_removals.keys() - expected_ids:
            shared_paths |= self._index.find_dependents(
                self._find_competing_paths(record, set(observed_removals.values()))
            )
        return {
            dag_id: path
            for dag_id, path in observed_removals.items()
            if dag_id in expected_ids or path not in shared_paths
        }

    def _find_competing_paths(self, record: ChangeRecord, loaders: set[DagPath]) -> set[DagPath]:
        """Return the files with which a change after `record` may have removed DAGs from `loaders`.

        A loader can count as a reader of every data file, and another team's write must not disable the mass-removal
        check. So a file counts if a loader imports or names it, or else if it was updated or deleted under the same
        top-level directories as `record` and `loaders`. A name refers to a file under those directories if one has it.
        """
        later_changes = self._state_directory.list_later_changes(record.id)
        later_operations = [
            operation for change in later_changes if change.outcome != "undone" for operation in change.operations
        ]
        if not later_operations:
            return set()
        top_levels = set(map(_get_top_level_directory, (*record.paths, *loaders)))
        all_paths = self._index.list_paths(paths.ROOT)
        local_names = {paths.get_basename(path) for path in all_paths if _get_top_level_directory(path) in top_levels}
        imported_paths = self._index.find_import_closure(loaders)
        read_keys = self._index.find_read_keys(loaders)

        def is_competing(operation: FileOperation) -> bool:
            name = paths.get_basename(operation.path)
            if operation.path in imported_paths:
                return True
            if _get_top_level_directory(operation.path) in top_levels:
                return bool(operation.old_sha256) or name in read_keys
            return name in read_keys and name not in local_names

        return {operation.path for operation in later_operations if is_competing(operation)}


def _get_top_level_directory(path: DagPath) -> DagPath:
    return next(paths.iter_parents(path), paths.ROOT)
