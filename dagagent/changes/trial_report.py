"""Interprets the parse results of a trial.

A trial rejects a change only for an error that the DAG processor would certainly get too. Otherwise it is inconclusive,
the change is committed, and Airflow's own parse decides.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from dagagent import paths
from dagagent.changes import dag_factory, duplicates, import_errors, trial_warnings
from dagagent.changes.failure_policy import FailurePolicy
from dagagent.checker.protocol import DagSummary, FileParseResult, JobResult
from dagagent.errors import ApiError
from dagagent.filesystem.entries import TrialFileResult
from dagagent.filesystem.index import FileIndex
from dagagent.models import DagChange, Problem, ScheduleChange, State, TrialResult
from dagagent.paths import DagPath
from dagagent.status.dag_inventory import DagInventory

type DagSummaries = dict[str, DagSummary]


@dataclass
class TrialFindings:
    """The current results of all checker jobs of a trial."""

    results: JobResult = field(default_factory=JobResult)
    baselines: dict[DagPath, DagSummaries] = field(default_factory=dict)
    """The DAGs of each file before the change."""
    stale_paths: set[DagPath] = field(default_factory=set)
    """The files that have no result because of a concurrent change."""
    stale_baseline_paths: set[DagPath] = field(default_factory=set)
    """The files that are not in `baselines` because of a concurrent change."""
    abort_cause: str | None = None
    """Why the checker has returned no result for the last job."""


@dataclass(frozen=True)
class TrialReport:
    """What the trial of a change has shown. `result` is None if there was no trial."""

    result: TrialResult | None = None
    warnings: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """The import errors that reject the change."""
    conflicts: list[ApiError] = field(default_factory=list)
    """The duplicate DAG ids that reject the change."""
    tolerated_errors: dict[DagPath, str] = field(default_factory=dict)
    """The conclusive import errors that do not reject the change."""
    inconclusive_errors: dict[DagPath, str] = field(default_factory=dict)
    """The import errors that the DAG processor might not get."""
    baseline_signatures: dict[DagPath, list[str]] = field(default_factory=dict)
    """The signatures of the error of each unchanged file that fails or hangs without the change."""
    timed_out_paths: list[DagPath] = field(default_factory=list)
    """The files whose parse had not ended when the trial timed out."""
    dags: dict[DagPath, DagSummaries] = field(default_factory=dict)
    """The DAGs of each file that was parsed conclusively and without an error."""
    dag_changes: list[DagChange] = field(default_factory=list)
    file_reads: dict[DagPath, list[str]] = field(default_factory=dict)
    """What each parse has read, other than the modules that static analysis finds."""
    baselines: dict[DagPath, DagSummaries] = field(default_factory=dict)
    """The DAGs of each file before the change."""

    @property
    def file_results(self) -> dict[DagPath, TrialFileResult]:
        """The part of `dags` that the tracker uses."""
        return {
            path: TrialFileResult(
                {dag_id: tuple(dag.tasks) for dag_id, dag in dags.items()},
                any(dag.grants_access for dag in dags.values()),
            )
            for path, dags in self.dags.items()
        }


@dataclass(frozen=True)
class TrialInterpreter:
    """Interprets `findings` for the change in `policy`. It reads dag-factory specs, so it blocks."""

    findings: TrialFindings
    policy: FailurePolicy
    index: FileIndex
    inventory: DagInventory

    def build_report(self, dag_paths: Collection[DagPath]) -> TrialReport:
        """Return the report on `dag_paths`, which the checker was to parse."""
        findings, after, principal = self.findings, self.findings.results.after, self.policy.request.principal
        if findings.abort_cause and not after:
            return TrialReport("inconclusive", [f"the trial was inconclusive: {findings.abort_cause}"])
        reasons = {path: reason for path in dag_paths if (reason := self._find_inconclusive_reason(path))}
        results = {path: after[path] for path in dag_paths if path not in reasons}
        dags = {path: result.dags for path, result in results.items() if not result.error}
        dag_changes = self._list_dag_changes(dags)
        failures = self._list_attributed_failures(results)
        problems = [problem for problem in failures if self._is_rejected(problem, dag_changes)]
        conflicts = self._find_conflicts({path: after[path] for path in dag_paths if path in after}, dags)

        reasons = {path: reason for path, reason in reasons.items() if not self._is_unrelated(path)}
        inconclusive_errors = {path: error for path in reasons if path in after and (error := after[path].error)}
        warnings = trial_warnings.list_warnings(
            principal,
            accepted_failures=[] if problems else failures,
            inconclusive_reasons=reasons,
            inconclusive_errors=inconclusive_errors,
            parse_warnings={
                path: result.warnings for path, result in results.items() if self._is_own_or_reader(path, result)
            },
        )
        outcome: TrialResult = "inconclusive" if reasons else "passed"
        file_reads = {path: self._list_undetected_reads(path, result) for path, result in results.items()}
        return TrialReport(
            result="failed" if failures or conflicts else outcome,
            warnings=warnings,
            problems=problems,
            conflicts=conflicts,
            tolerated_errors={path: result.error for path, result in results.items() if result.error},
            inconclusive_errors=inconclusive_errors,
            baseline_signatures={
                path: signatures for path in dag_paths if (signatures := self._get_baseline_signatures(path))
            },
            timed_out_paths=[] if findings.abort_cause else sorted(set(reasons) - after.keys() - findings.stale_paths),
            dags=dags,
            dag_changes=dag_changes,
            file_reads={path: read_paths for path, read_paths in file_reads.items() if read_paths},
            baselines=dict(findings.baselines),
        )

    def _find_inconclusive_reason(self, path: DagPath) -> str | None:
        findings = self.findings
        result = findings.results.after.get(path)
        if path in findings.stale_paths:
            return findings.abort_cause or "other changes modified the files that it reads"
        # An unstorable DAG is always conclusive: it can end the DAG processor, and causes no import error to undo it.
        if (
            result
            and result.is_unstorable
            and (path in self.policy.plan.changed_entries or not self._lacks_baseline(path))
        ):
            return None
        if result is None or (result.error and self._lacks_baseline(path)):
            return "the checker timed out"
        if not result.error:
            return result.inconclusive_reason
        if self._fails_only_in_checker(path):
            return (
                "the current content fails in the checker too, although it is live in Airflow; "
                "check that the checker has the DAG processor's environment"
            )
        if self.policy.get_last_state(path) is None and self._has_baseline_error(path, like=result.error):
            return "the current content fails with the same error, and Airflow has not reported its status"
        if import_errors.matches_signatures(result.error, self._checker_only_signatures):
            return (
                "a file that is live in Airflow fails in the checker with the same error; "
                "check that the checker has the DAG processor's environment"
            )
        return result.inconclusive_reason

    def _lacks_baseline(self, path: DagPath) -> bool:
        """Return whether an error of `path` cannot be attributed, because it has no result without the change."""
        findings = self.findings
        if path in findings.results.before or path not in self.index.entries:
            return False
        if path in self.policy.plan.changed_entries:
            return path not in findings.baselines and path not in findings.stale_baseline_paths
        # A cached baseline may predate a failure of the file itself, but this parse has read the change.
        has_read_change = self._is_own_or_reader(path, findings.results.after[path])
        return not (path in findings.baselines and has_read_change)

    def _get_baseline_error(self, path: DagPath) -> str | None:
        baseline = self.findings.results.before.get(path)
        return baseline.error if baseline else None

    def _get_baseline_signatures(self, path: DagPath) -> list[str]:
        if path in self.policy.plan.changed_entries:
            return []
        if error := self._get_baseline_error(path):
            return import_errors.compute_signatures(error)
        results = self.findings.results
        # Only a few baselines run beside the slow parses. If they hang, so do the others, as in an outage of a server.
        may_hang = results.blocked_baselines and path not in results.after and path not in results.before
        return [import_errors.TIMEOUT_SIGNATURE] if may_hang else []

    def _has_baseline_error(self, path: DagPath, *, like: str) -> bool:
        """Return whether `path` fails without the change, with an error that has the same cause as `like`."""
        error = self._get_baseline_error(path)
        return bool(error and import_errors.matches_signatures(like, import_errors.compute_signatures(error)))

    def _fails_only_in_checker(self, path: DagPath) -> bool:
        """Return whether the current content of `path` is live in Airflow, and yet fails in the checker."""
        return self.policy.get_last_state(path) is State.LIVE and bool(self._get_baseline_error(path))

    @cached_property
    def _checker_only_signatures(self) -> set[str]:
        """The signatures of the errors that may be due to a difference between the two environments."""
        errors = map(self._get_baseline_error, filter(self._fails_only_in_checker, self.findings.results.before))
        return {signature for error in errors if error for signature in import_errors.compute_signatures(error)}

    def _is_unrelated(self, path: DagPath) -> bool:
        """Return whether the inconclusive result of the unchanged file `path` says nothing about the change."""
        plan, result = self.policy.plan, self.findings.results.after.get(path)
        if path in plan.changed_entries:
            return False
        if path in self.policy.old_failures:
            return True
        # A failure may precede the import of a changed module, which the checker has then not tried.
        dependencies = {*self.index.find_import_closure([path]), *(result.read_paths if result else ())}
        if not plan.file_changes or any(dependency in plan.changed_entries for dependency in dependencies):
            return False
        if result is None and path not in self.findings.results.blocked_baselines:
            return False
        if result and result.error:
            return self._has_baseline_error(path, like=result.error)
        # The reads of a subprocess or of an unfinished parse are unknown. Assume that they are limited to the top-level
        # directories of the known dependencies.
        own_directories = {dependency.partition("/")[0] for dependency in dependencies}
        changed_paths = plan.changed_entries.keys()
        return "/" in path and all(
            "/" in other and other.partition("/")[0] not in own_directories for other in changed_paths
        )

    def _is_own_or_reader(self, path: DagPath, result: FileParseResult) -> bool:
        """Return whether the request names `path`, or its parse with `result` has accessed a changed file."""
        plan = self.policy.plan
        read_set = (path, *result.read_paths, *(result.lookup_paths or ()))
        return path in plan.unchanged_paths or any(key in plan.changed_entries for key in read_set)

    def _list_attributed_failures(self, results: Mapping[DagPath, FileParseResult]) -> list[Problem]:
        """Return the errors in `results` that the change has caused, and those of its dag-factory specs."""
        problems = [
            import_errors.build_problem(path, result.error)
            for path, result in results.items()
            if result.error and self._is_attributed(path, result)
        ]
        return problems + dag_factory.find_spec_errors(
            self.policy.plan.staged_paths,
            self.index,
            logged_errors=[error for result in results.values() for error in result.logged_errors],
            old_failures=self.policy.old_failures,
        )

    def _is_attributed(self, path: DagPath, result: FileParseResult) -> bool:
        plan, baseline = self.policy.plan, self.findings.results.before.get(path)
        if result.is_unstorable and path in plan.affected_files:
            # Such a DAG can end the DAG processor, so it is worse than the import error that it may replace.
            return path in plan.changed_entries or not baseline or baseline.dags != result.dags
        return self.policy.is_trial_error_attributed(path, has_baseline_error=bool(baseline and baseline.error))

    def _is_rejected(self, problem: Problem, dag_changes: list[DagChange]) -> bool:
        """Return whether the attributed failure `problem` rejects the change, which has `dag_changes`.

        Without `wait`, a failure that breaks no working DAG is accepted, since the next request may send its helper.
        """
        path, results = DagPath(problem.path), self.findings.results
        if self.policy.request.options.wait:
            return True
        result, baseline = results.after.get(path), results.before.get(path)
        if result is None:  # A dag-factory spec.
            return path in self.index.entries and any(change.change == "removed" for change in dag_changes)
        if baseline is None:
            return result.is_unstorable or bool(self.inventory.get_dag_ids(path))
        return result.is_unstorable or bool(baseline.dags and not baseline.error)

    def _find_conflicts(
        self, results: Mapping[DagPath, FileParseResult], dags: dict[DagPath, DagSummaries]
    ) -> list[ApiError]:
        """Return an error for each DAG id that the change takes from another bundle or, in `dags`, another file."""
        request, plan = self.policy.request, self.policy.plan
        errors = [
            duplicates.build_foreign_dag_error(path, dag_id, bundle_name)
            for path, result in results.items()
            for dag_id, bundle_name in result.foreign_dags.items()
            if path in plan.changed_entries
            or (path in plan.affected_files and dag_id not in self.findings.baselines.get(path, ()))
        ]
        if not request.allows_duplicate_dag_ids:
            conflicts = self.inventory.find_trial_conflicts(dags, plan.affected_files, plan.discovery)
            errors += [duplicates.build_duplicate_error(conflict, request.principal) for conflict in conflicts]
        return errors

    def _list_dag_changes(self, dags: dict[DagPath, DagSummaries]) -> list[DagChange]:
        """Return the differences between the baselines and `dags`. A file without a conclusive result has none."""
        plan = self.policy.plan
        old_dags: DagSummaries = {}
        new_dags: DagSummaries = {}
        for path, affected_file in plan.affected_files.items():
            if (path in dags or not affected_file.is_parsed) and path not in self.findings.stale_baseline_paths:
                old_dags |= self.findings.baselines.get(path, {})
                new_dags |= dags.get(path, {})
        dag_changes = []
        for dag_id in sorted(old_dags.keys() | new_dags.keys()):
            old_dag, new_dag = old_dags.get(dag_id), new_dags.get(dag_id)
            if old_dag == new_dag:
                continue
            # A file that starts or stops importing a DAG file does not add or remove that file's DAGs.
            is_added_or_removed = old_dag is None or new_dag is None
            if is_added_or_removed and self.inventory.find_unaffected_owner(
                dag_id, plan.affected_files, plan.discovery
            ):
                continue
            dag_changes.append(_build_dag_change(dag_id, old_dag, new_dag))
        return dag_changes

    def _list_undetected_reads(self, path: DagPath, result: FileParseResult) -> list[str]:
        has_sources = any(map(paths.is_source, result.read_paths))
        imported_paths = self.index.find_import_closure([path]) if has_sources else ()
        return [
            location
            for location in result.read_paths
            if location not in imported_paths and "__pycache__" not in location
        ]


def _build_dag_change(dag_id: str, old_dag: DagSummary | None, new_dag: DagSummary | None) -> DagChange:
    old_tasks = set(old_dag.tasks if old_dag else ())
    new_tasks = set(new_dag.tasks if new_dag else ())
    added_tasks, removed_tasks = sorted(new_tasks - old_tasks), sorted(old_tasks - new_tasks)
    if old_dag is None or new_dag is None:
        return DagChange(dag_id, "added" if new_dag else "removed", added_tasks, removed_tasks)
    schedule = ScheduleChange(old_dag.schedule, new_dag.schedule) if old_dag.schedule != new_dag.schedule else None
    return DagChange(dag_id, "changed", added_tasks, removed_tasks, schedule)
