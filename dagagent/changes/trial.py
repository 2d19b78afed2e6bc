"""The trial of a change, as an optimistic transaction.

The checker parses the affected files without the state lock, so another change can be committed meanwhile. A result
from before that commit can pass a broken change or reject a valid one:

    change A   ├── trial: the loader lists specs/ ─────────┤ commit: the result is stale, so the parse is repeated
    change B              ▲ commit of specs/bad.yml

Each parse therefore reports its read set. Under the lock, the results whose read sets intersect the concurrent changes
are discarded, and those files are parsed again. After `MAX_ATTEMPT_COUNT` jobs, they are inconclusive instead.
"""

from collections import deque
from collections.abc import Collection, Set

from dagagent import paths
from dagagent.changes.failure_policy import FailurePolicy
from dagagent.changes.import_errors import summarize_traceback
from dagagent.changes.planner import ChangePlan
from dagagent.changes.trial_report import DagSummaries, TrialFindings, TrialInterpreter, TrialReport
from dagagent.checker.protocol import FileParseResult, JobResult
from dagagent.clock import Clock
from dagagent.filesystem.entries import IndexModification
from dagagent.filesystem.index import FileIndex
from dagagent.paths import DagPath
from dagagent.status.dag_inventory import DagInventory

MAX_ATTEMPT_COUNT = 3


class StaleTrialError(Exception):
    """The trial has no current result for `path`, and can be repeated."""

    def __init__(self, path: DagPath) -> None:
        super().__init__(path)
        self.path = path


class Trial:
    """The parse results of one request. Its first job ends by `deadline` on `clock`, and any other by `final_deadline`.

    `modifications` receives each change to the index. The event loop and a writer thread use a trial in turn, never at
    the same time.
    """

    def __init__(
        self, modifications: deque[IndexModification], deadline: float, final_deadline: float, clock: Clock
    ) -> None:
        self.deadline = deadline
        """The time by which the next job must end."""
        self.findings = TrialFindings()
        self.report: TrialReport | None = None
        """The latest result of `build_report`."""
        self._modifications = modifications
        self._final_deadline = final_deadline
        self._clock = clock
        self._attempt_count = 0
        self._submitted_paths: set[DagPath] = set()
        """The files whose parse with the change is not stale, including those that have timed out."""
        self._overlaid_paths: dict[DagPath, Set[DagPath]] = {}
        """For each result with the change: the paths that its job read from the overlay, and not from the disk."""
        self._removed_directories: set[DagPath] = set()
        self._stale_errors: dict[DagPath, str] = {}
        """The summary of the error in the last discarded result of each file."""

    @property
    def has_stale_errors(self) -> bool:
        """Whether a discarded result had an error, so that the change will probably not be committed."""
        return bool(self._stale_errors)

    @property
    def timed_out_paths(self) -> set[DagPath]:
        """The files whose parse did not end. They are not repeated."""
        return self._submitted_paths - self.findings.results.after.keys()

    @property
    def _can_repeat(self) -> bool:
        has_attempts = self._attempt_count < MAX_ATTEMPT_COUNT and not self.findings.abort_cause
        return has_attempts and self._clock() < self._final_deadline

    @property
    def has_errors(self) -> bool:
        """Whether a file has failed with the change, so that the change is likely to be rejected."""
        return any(result.error for result in self.findings.results.after.values())

    def list_unsubmitted_paths(self, plan: ChangePlan) -> list[DagPath]:
        """Return the files that Airflow parses after `plan`, and that this trial has yet to parse."""
        return sorted(set(plan.parsed_paths) - self._submitted_paths)

    def add_results(
        self,
        plan: ChangePlan,
        dag_paths: Collection[DagPath],
        job_result: JobResult,
        baselines: dict[DagPath, DagSummaries],
    ) -> None:
        """Add `job_result`, for `dag_paths` with `plan` applied, and the `baselines` that are known after that job."""
        findings = self.findings
        findings.results.after |= job_result.after
        findings.results.before |= job_result.before
        findings.results.blocked_baselines = [*findings.results.blocked_baselines, *job_result.blocked_baselines]
        findings.baselines |= baselines
        findings.stale_paths.difference_update(job_result.after)
        findings.stale_baseline_paths.clear()
        self._submitted_paths.update(dag_paths)
        self._overlaid_paths |= dict.fromkeys(dag_paths, plan.changed_entries.keys())
        self._removed_directories = set(plan.removed_directories)
        self._attempt_count += 1
        self.deadline = self._final_deadline

    def abort(self, cause: str) -> None:
        """End the trial because of `cause`. The results that it already has remain valid."""
        self.findings.abort_cause = cause

    def discard_stale_results(self, plan: ChangePlan) -> None:
        """Discard the results that the changes since the last call have invalidated. `plan` is the current plan."""
        modified_keys, affected_paths = self._pop_modifications(plan)
        if not modified_keys:
            return

        def is_stale(path: DagPath, result: FileParseResult | None, overlaid_paths: Set[DagPath]) -> bool:
            if result is None or result.lookup_paths is None:  # A cached baseline or a crash has no read set.
                return path in affected_paths
            read_set = (path, *result.read_paths, *result.lookup_paths)
            return not modified_keys.intersection(read_set) <= overlaid_paths

        findings, results = self.findings, self.findings.results
        confirmed_paths = set(filter(self._has_recurring_error, self._stale_errors))
        for path in (
            {*findings.baselines, *results.before, *plan.affected_files} - confirmed_paths - self.timed_out_paths
        ):
            if is_stale(path, results.before.get(path), frozenset()):
                findings.baselines.pop(path, None)
                findings.stale_baseline_paths.add(path)
                results.before.pop(path, None)
        for path in results.after.keys() - confirmed_paths:
            result = results.after[path]
            # An error is attributed by comparison with the baseline. Without another attempt, the error of a written
            # file is still conclusive, so that contention for one file cannot publish broken content.
            needs_baseline = result.error and (self._can_repeat or path not in plan.changed_entries)
            has_stale_baseline = needs_baseline and path in findings.stale_baseline_paths
            if has_stale_baseline or is_stale(path, result, self._overlaid_paths[path]):
                del results.after[path]
                findings.stale_paths.add(path)
                self._submitted_paths.discard(path)
                self._stale_errors.pop(path, None)
                if result.error:
                    self._stale_errors[path] = summarize_traceback(result.error)

    def _pop_modifications(self, plan: ChangePlan) -> IndexModification:
        """Return the union of the queued modifications, and of the directories whose removal by `plan` has changed."""
        modified_keys: set[str] = set()
        affected_paths: set[DagPath] = set()
        while self._modifications:
            modification = self._modifications.popleft()
            modified_keys |= modification.read_set_keys
            affected_paths.update(modification.affected_paths)
        for directory in self._removed_directories.symmetric_difference(plan.removed_directories):
            modified_keys.update((directory, f"{directory}/", f"{paths.get_parent(directory)}/"))
        return IndexModification(modified_keys, affected_paths)

    def _has_recurring_error(self, path: DagPath) -> bool:
        """Return whether `path` has failed twice with the same error, and passes without the change.

        A race with another commit is then not the cause. If continuous commits made that result stale too, the broken
        change would be published as inconclusive.
        """
        result, baseline = self.findings.results.after.get(path), self.findings.results.before.get(path)
        if not (result and result.error) or (baseline and baseline.error):
            return False
        return summarize_traceback(result.error) == self._stale_errors[path]

    def build_report(self, policy: FailurePolicy, index: FileIndex, inventory: DagInventory) -> TrialReport:
        """Return the report on the change in `policy`, from current results only. Requires the state lock.

        Raises `StaleTrialError` if the trial must be repeated first.
        """
        plan = policy.plan
        self.discard_stale_results(plan)
        unsubmitted_paths = self.list_unsubmitted_paths(plan)
        outdated_paths = unsubmitted_paths or sorted(self.findings.stale_baseline_paths & plan.affected_files.keys())
        if outdated_paths and self._can_repeat:
            raise StaleTrialError(outdated_paths[0])
        self.findings.stale_paths.update(unsubmitted_paths)
        dag_paths = sorted({*plan.parsed_paths, *(self._submitted_paths & plan.unchanged_paths)})
        self.report = TrialInterpreter(self.findings, policy, index, inventory).build_report(dag_paths)
        return self.report
