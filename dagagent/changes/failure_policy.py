"""Decides which failures are attributed to a change.

A change is responsible for the files that it writes, and for the dependent files that worked before it. A dependent
file that was already failing, in Airflow or in the trial, does not reject or undo it. With `new_failures_only`, neither
does a written file that was already failing. The same policy applies at three stages:

- before the commit, to the errors of the trial (`is_trial_error_attributed`);
- after the commit, to Airflow's import errors (`list_undo_trigger_paths` and `find_attributed_errors`);
- without a commit, to resent content that fails in Airflow (`list_resent_paths`).
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from dagagent.changes import dag_factory, import_errors
from dagagent.changes.planner import ChangePlan
from dagagent.changes.request import ChangeRequest
from dagagent.filesystem.index import FileIndex
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.status.evaluator import ParseStatus, Unconfirmed, UnconfirmedCause
from dagagent.status.file_status import FileStatus
from dagagent.store.change_log import UndoPolicy

FAILING_STATES = (State.FAILED, State.UNCONFIRMED)
HANG_MESSAGE = "The parse did not end in the trial, and the DAG processor reported no result within its timeout"


@dataclass(frozen=True)
class FailurePolicy:
    """The attribution of failures to `plan`, the result of `request`. Its methods do no I/O."""

    request: ChangeRequest
    plan: ChangePlan
    statuses: Mapping[DagPath, FileStatus]
    """The status of each tracked file in `plan.covered_paths`, without the change."""
    old_failures: Collection[DagPath] = ()
    """The files that were already failing. Those that the request names count only with `new_failures_only`."""

    @classmethod
    def from_plan(
        cls, request: ChangeRequest, plan: ChangePlan, statuses: Mapping[DagPath, FileStatus], index: FileIndex
    ) -> Self:
        """Return the policy for `plan`, the result of `request`, given the `statuses` from before the change.

        With `new_failures_only`, this reads the dag-factory specs in `index`.
        """
        old_failures = {path for path, status in statuses.items() if status.last_state in FAILING_STATES}
        if not request.options.new_failures_only:
            old_failures -= {*plan.changed_entries, *plan.unchanged_paths}
            # If the DAG processor ignores edits of a module, it also ignores this change to that module.
            stale_importers = {
                path
                for path in old_failures
                if statuses[path].has_task_mismatch and index.find_import_closure([path]) & plan.changed_entries.keys()
            }
            return cls(request, plan, statuses, old_failures - stale_importers)
        spec_errors = dag_factory.find_spec_errors(
            {path: index.dags_directory / path for path in statuses},
            index,
            statuses={path: status.parse_status for path, status in statuses.items()},
        )
        old_failures.update(DagPath(problem.path) for problem in spec_errors)
        return cls(request, plan, statuses, old_failures)

    def get_last_state(self, path: DagPath) -> State | None:
        """Return the latest state of `path` other than `pending`, or None if it has had none.

        A file whose tasks differ from those of its trial counts as `live`, since it has DAGs that a change can break.
        """
        status = self.statuses.get(path)
        if status and status.has_task_mismatch:
            return State.LIVE
        return status.last_state if status else None

    def is_trial_error_attributed(self, path: DagPath, *, has_baseline_error: bool) -> bool:
        """Return whether the error of `path` in the trial rejects the change.

        `has_baseline_error` is whether the trial also failed to parse `path` without the change.
        """
        is_affected = path in self.plan.affected_files
        status = self.statuses.get(path)
        if is_affected and not (status and status.is_parsed):
            return True  # The change creates the file, or makes Airflow start to parse it.
        was_failing = has_baseline_error or self.get_last_state(path) in FAILING_STATES
        if was_failing and self.request.options.new_failures_only:
            return False
        is_resent = not self.plan.file_changes and path in self.request.contents
        return path in self.plan.changed_entries or is_resent or (is_affected and not was_failing)

    def list_undo_trigger_paths(self) -> list[DagPath]:
        """Return the files whose import error undoes the change. There are none without `wait`, or with `keep`."""
        if not self.request.options.wait or self.request.options.keep:
            return []
        last_states = {path: self.get_last_state(path) for path in self.plan.dependent_paths}
        working_paths = [path for path, state in last_states.items() if state and state.good]
        return sorted({*self.plan.changed_entries, *working_paths}.difference(self.old_failures))

    def list_resent_paths(self) -> list[DagPath]:
        """Return the files whose import error fails a request that changes nothing, and so has nothing to undo."""
        if self.plan.file_changes or self.request.options.keep:
            return []
        return sorted(set(self.request.contents).difference(self.old_failures))


def has_timed_out(status: ParseStatus) -> bool:
    """Return whether `status` shows that Airflow has reported neither a DAG nor an import error within the timeout."""
    return isinstance(status, Unconfirmed) and status.cause is UnconfirmedCause.TIMEOUT


def find_attributed_errors(policy: UndoPolicy, statuses: Mapping[DagPath, ParseStatus]) -> dict[DagPath, str]:
    """Return the errors in Airflow's `statuses` that undo the change with `policy`."""
    preexisting_paths = find_preexisting_failures(policy, statuses)
    errors = {path: statuses[path].error for path in policy.undo_trigger_paths if path in statuses}
    for path in errors.keys() & policy.timed_out_paths:
        if has_timed_out(statuses[path]):  # Airflow records nothing when it kills a parse.
            errors[path] = HANG_MESSAGE
    return {path: error for path, error in errors.items() if error and path not in preexisting_paths}


def find_preexisting_failures(policy: UndoPolicy, statuses: Mapping[DagPath, ParseStatus]) -> set[DagPath]:
    """Return the files whose error in `statuses` is one that the trial for `policy` also got without the change.

    A different error is attributed to the change, since the trial's may be due to the checker's environment.
    """

    def is_preexisting(status: ParseStatus, signatures: list[str]) -> bool:
        if status.error:
            return import_errors.matches_signatures(status.error, signatures)
        return has_timed_out(status) and import_errors.TIMEOUT_SIGNATURE in signatures

    baseline_errors = policy.baseline_errors
    return {path for path in baseline_errors.keys() & statuses if is_preexisting(statuses[path], baseline_errors[path])}
