"""The result of preparing or committing a change."""

from dataclasses import dataclass, field, replace
from typing import Self

from dagagent.changes.failure_policy import FailurePolicy
from dagagent.changes.planner import ChangePlan
from dagagent.changes.trial_report import TrialReport
from dagagent.filesystem.entries import get_sha256
from dagagent.paths import DagPath
from dagagent.status.dag_inventory import group_files_by_dag
from dagagent.store.change_log import ChangeRecord, FileOperation, UndoPolicy


@dataclass(frozen=True)
class CommitResult:
    """A validated plan and, after the commit, its record in the change log."""

    plan: ChangePlan
    failure_policy: FailurePolicy
    undo_policy: UndoPolicy
    removed_dags: list[str]
    record: ChangeRecord | None = None
    is_replay: bool = False
    """Whether an earlier attempt with the same Idempotency-Key created `record`."""
    joined_change: ChangeRecord | None = None
    """A waiting change that wrote the same content as this request, and whose outcome it therefore reports."""
    trial: TrialReport = field(default_factory=TrialReport)
    has_passed: bool = False
    """For a change that is still waiting: whether its latest evaluation has found no cause for an undo."""

    @property
    def awaited_change(self) -> ChangeRecord | None:
        """The change whose outcome the request reports: its own, or else the one that it has joined."""
        return self.record or self.joined_change

    @property
    def is_waiting(self) -> bool:
        """Whether `awaited_change` can still be undone."""
        return self.awaited_change is not None and self.awaited_change.outcome == "waiting"

    @property
    def operations_by_path(self) -> dict[DagPath, FileOperation]:
        """The operations of `record`, by their resolved paths and by the paths in the request."""
        operations = {operation.path: operation for operation in self.record.operations} if self.record else {}
        aliases = {alias: operations[path] for alias, path in self.plan.entry_paths.items() if path in operations}
        return operations | aliases

    @property
    def written_hashes(self) -> dict[DagPath, str | None]:
        """The sha256 that the change gives each path, or None for a deletion."""
        if self.is_replay:
            return {path: operation.new_sha256 for path, operation in self.operations_by_path.items()}
        return {path: get_sha256(entry) for path, entry in self.plan.changed_entries.items()}

    def get_dag_files(self) -> dict[str, list[DagPath]]:
        """Return the files of each DAG that the change affects, from the trial or, in a replay, from the record."""
        if self.record and self.is_replay:
            return self.record.get_dag_files()
        return group_files_by_dag(self.undo_policy.dags_before, self.trial.baselines, self.trial.dags)

    def copy_with_warning(self, warning: str) -> Self:
        """Return a copy whose plan also has `warning`."""
        return replace(self, plan=replace(self.plan, warnings=[*self.plan.warnings, warning]))
