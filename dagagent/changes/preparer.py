"""Plans and validates a request. The trial, a dry run and the commit all start with this step."""

from dagagent.changes import (
    dag_factory,
    idempotency,
    import_errors,
    mass_removal,
    planner,
    runtime_warnings,
    validation,
)
from dagagent.changes.commit_result import CommitResult
from dagagent.changes.failure_policy import FAILING_STATES, FailurePolicy
from dagagent.changes.planner import ChangePlan
from dagagent.changes.removals import RemovalDetector, RemovalPrediction
from dagagent.changes.request import ChangeRequest
from dagagent.changes.trial import Trial
from dagagent.changes.trial_report import TrialReport
from dagagent.changes.waiting import WaitingChanges
from dagagent.errors import ApiError
from dagagent.filesystem.index import FileIndex
from dagagent.paths import DagPath
from dagagent.settings import Settings
from dagagent.status.dag_inventory import DagInventory
from dagagent.status.view import StatusView
from dagagent.store.change_log import ChangeRecord, UndoPolicy
from dagagent.store.state_directory import StateDirectory


class ChangePreparer:
    """Computes everything that a commit needs, without writing to the dags directory."""

    def __init__(
        self,
        state_directory: StateDirectory,
        index: FileIndex,
        status_view: StatusView,
        inventory: DagInventory,
        removal_detector: RemovalDetector,
        waiting_changes: WaitingChanges,
        settings: Settings,
    ) -> None:
        self._state_directory = state_directory
        self._index = index
        self._status_view = status_view
        self._inventory = inventory
        self._removal_detector = removal_detector
        self._waiting_changes = waiting_changes
        self._settings = settings

    def plan_request(self, request: ChangeRequest) -> ChangePlan | None:
        """Return the plan of `request`, or None for a replay. Requires the state lock, and can raise `ApiError`."""
        return None if idempotency.find_replayed_change(request, self._state_directory) else self._build_plan(request)

    def validate_request(self, request: ChangeRequest, trial: Trial | None, unix_deadline: float) -> CommitResult:
        """Return the plan of `request` with its policies, or raise `ApiError`. Requires the state lock.

        Raises `StaleTrialError` if `trial` must be repeated first. The change can be undone until `unix_deadline`.
        """
        if earlier_change := idempotency.find_replayed_change(request, self._state_directory):
            return self._build_replay_result(request, earlier_change)
        plan = self._build_plan(request)
        statuses = self._status_view.get_statuses(plan.covered_paths)
        failure_policy = FailurePolicy.from_plan(request, plan, statuses, self._index)
        report = trial.build_report(failure_policy, self._index, self._inventory) if trial else TrialReport()
        _check_trial(request, plan, report)
        removals = self._removal_detector.predict_removals(plan, report.baselines, report.dags)
        self._check_removals(request, plan, removals)
        undo_policy = self._build_undo_policy(failure_policy, removals, report, unix_deadline)
        result = CommitResult(plan, failure_policy, undo_policy, list(removals.removed_dags), trial=report)
        with self._index.preview_graph(plan.changed_entries) as graph:
            plan.warnings.extend(runtime_warnings.list_module_warnings(plan, request.principal, self._index, graph))
        if plan.replaced_size > self._settings.history_size:
            limit = self._settings.format_limit("history_size")
            warning = f"the history cannot store all the content that this change replaces: it exceeds {limit}"
            return result.copy_with_warning(warning)
        return result

    def _build_plan(self, request: ChangeRequest) -> ChangePlan:
        plan = planner.plan_change(request, self._index)
        errors = validation.validate_plan(plan, request, self._index, self._inventory, self._settings)
        errors = errors or self._waiting_changes.find_undo_conflicts(plan)
        if errors:
            raise ApiError.merge(errors)
        self._status_view.wait_for_pending_events(plan.affected_files)
        return plan

    def _build_replay_result(self, request: ChangeRequest, record: ChangeRecord) -> CommitResult:
        plan = idempotency.build_replay_plan(request, record, self._index)
        undo_policy = record.undo_policy or UndoPolicy(deadline=0)
        failure_policy = FailurePolicy(request, plan, {}, undo_policy.old_failures)
        return CommitResult(plan, failure_policy, undo_policy, record.removed_dags, record, is_replay=True)

    def _check_removals(self, request: ChangeRequest, plan: ChangePlan, removals: RemovalPrediction) -> None:
        """Reject a mass removal, and the removal of a DAG that its dag-factory spec still names."""
        if not request.allows_mass_removal:
            error = mass_removal.check_mass_removal(
                self._index,
                self._inventory,
                prefix=request.prefix,
                dags_before=removals.dags_before,
                removed_dags=removals.removed_dags,
                unparsed_paths=self._removal_detector.find_unparsed_removals(plan, removals.dags_before),
            )
            if error:
                raise error
        if request.options.check and not request.options.keep:
            problems = dag_factory.find_spec_errors(plan.staged_paths, self._index, removed_dags=removals.removed_dags)
            if problems:
                raise import_errors.build_import_error(problems, "Nothing was written.", request, plan, trial="failed")

    def _build_undo_policy(
        self, failure_policy: FailurePolicy, removals: RemovalPrediction, trial: TrialReport, unix_deadline: float
    ) -> UndoPolicy:
        request = failure_policy.request
        return UndoPolicy(
            deadline=unix_deadline,
            # Without Airflow, no import error can arrive.
            undo_trigger_paths=failure_policy.list_undo_trigger_paths() if self._settings.airflow_url else [],
            dags_before=removals.dags_before,
            unknown_baselines=sorted(removals.unknown_baselines),
            old_failures=sorted(failure_policy.old_failures),
            baseline_errors={
                path: signatures
                for path, signatures in trial.baseline_signatures.items()
                if path in failure_policy.plan.affected_files
                and failure_policy.get_last_state(path) not in FAILING_STATES
            },
            timed_out_paths=[path for path in trial.timed_out_paths if path in removals.dags_before],
            principal_prefix=request.principal.prefix,
            allows_duplicate_dag_ids=request.allows_duplicate_dag_ids,
            allows_mass_removal=request.allows_mass_removal,
            unpause_paths=self._list_unpause_paths(request, failure_policy.plan) if request.options.unpause else [],
        )

    def _list_unpause_paths(self, request: ChangeRequest, plan: ChangePlan) -> list[DagPath]:
        """Return the covered files that exist after `plan`, and that the caller of `request` may access."""
        unpause_paths = []
        for path in sorted(plan.covered_paths):
            entry = plan.affected_files[path].entry if path in plan.affected_files else self._index.entries.get(path)
            if entry and request.principal.can_access(path, entry.target):
                unpause_paths.append(path)
        return unpause_paths


def _check_trial(request: ChangeRequest, plan: ChangePlan, report: TrialReport) -> None:
    """Raise `ApiError` if `report`, from the trial of `plan`, rejects `request`."""
    if report.problems:
        raise import_errors.build_import_error(
            report.problems, "Nothing was written.", request, plan, trial="failed", warnings=report.warnings
        )
    if report.conflicts:
        error = ApiError.merge(report.conflicts)
        error.failure.trial = "failed"
        raise error
