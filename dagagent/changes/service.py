"""The write path that every route shares: validate, run the trial, commit, wait for Airflow, and build the result."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, replace

from dagagent.access import Principal
from dagagent.changes import import_errors, responses, runtime_warnings
from dagagent.changes.commit_result import CommitResult
from dagagent.changes.committer import Committer
from dagagent.changes.planner import ChangePlan
from dagagent.changes.reconciler import ChangeReconciler
from dagagent.changes.removals import RemovalDetector
from dagagent.changes.request import ChangeRequest
from dagagent.changes.responses import ChangeResult
from dagagent.changes.trial import StaleTrialError, Trial
from dagagent.changes.trial_runner import TrialRunner
from dagagent.changes.unpause import UnpauseReconciler
from dagagent.changes.writer_pool import WriterPool
from dagagent.clock import Clock, convert_from_unix_time, convert_to_unix_time
from dagagent.errors import ApiError
from dagagent.filesystem.index import FileIndex
from dagagent.metrics import Metrics
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.queries.serializers import FileSerializer
from dagagent.status.dag_inventory import DagInventory
from dagagent.status.evaluator import HELPER_ERROR_TIMEOUT
from dagagent.status.service import StatusService
from dagagent.status.waiter import StatusesByPath, StatusWaiter, is_unresolved
from dagagent.store.change_log import ChangeRecord

REFRESH_TIMEOUT = 5.0
"""The longest wait for Airflow's current state before a write."""
BASELINE_TIMEOUT = 10.0
"""The longest wait for the parse of an earlier change. That parse may hang, and this change may be its fix."""
UNATTRIBUTED_REMOVALS_WARNING = (
    "removed_dags omits {} removed DAGs, because Airflow parsed this change together with another"
)


@dataclass(frozen=True, kw_only=True)
class ChangeService:
    """Runs the steps of a write in order. It runs on the event loop, and has no state of its own."""

    index: FileIndex
    status_service: StatusService
    inventory: DagInventory
    removal_detector: RemovalDetector
    committer: Committer
    trial_runner: TrialRunner
    reconciler: ChangeReconciler
    unpause_reconciler: UnpauseReconciler
    writer_pool: WriterPool
    serializer: FileSerializer
    metrics: Metrics
    clock: Clock
    max_wait: float
    """The seconds from the start of a request with `wait` for which its change can be undone."""

    async def apply_change(self, request: ChangeRequest, on_committed: Callable[[], Awaitable[None]]) -> ChangeResult:
        """Apply `request` and return its result. Raises `ApiError` if the change is rejected or undone.

        `on_committed` is awaited as soon as the staged files are no longer needed.
        """
        started_at = self.clock()
        deadline = started_at + request.options.wait
        await self._refresh_initial_statuses(request)
        try:
            commit = await self._try_and_commit(request, deadline, started_at + self.max_wait)
        except ApiError, OSError:
            self.metrics.changes.labels("refused").inc()
            raise
        if request.options.dry_run:
            return responses.build_dry_run_result(request, commit, self.status_service.tracker, self.serializer)
        self._register_commit(commit)
        await on_committed()
        waiter = await self._create_waiter(request, commit, deadline)
        if request.options.wait or (commit.record and commit.record.outcome == "undone"):
            commit = await self._wait_for_outcome(request, commit, deadline)
            await self._wait_for_statuses(waiter, _list_persistent_failures(request, commit), deadline)
            if commit.is_waiting:  # An outage may have ended meanwhile.
                commit = await self._wait_for_outcome(request, commit, deadline)
            _reject_resent_failures(request, commit, waiter.get_statuses())
            commit = await self._update_removed_dags(commit, waiter)
        unpause_error = await self.unpause_reconciler.submit_request(
            commit.undo_policy, commit.record, started_at, has_passed=commit.has_passed
        )
        return responses.build_commit_result(request, commit, waiter, self.serializer, self.inventory, unpause_error)

    async def reparse_file(self, path: DagPath, principal: Principal, wait: float) -> ChangeResult:
        """Invalidate the parse status of `path` and its dependents, then wait up to `wait` seconds for a new parse.

        The result contains only the records that `principal` may access.
        """

        def invalidate_dependents() -> set[DagPath]:
            dependents = self.index.find_dependents([path])
            self.index.invalidate_files(dependents)
            return dependents

        waiter = self.status_service.create_waiter(await asyncio.to_thread(invalidate_dependents))
        await waiter.wait(self.clock() + wait)
        return responses.build_reparse_result(path, principal, waiter, self.serializer)

    async def _refresh_initial_statuses(self, request: ChangeRequest) -> None:
        """Read Airflow's state from before the write, on which the failure policy and `unpause` depend."""
        timeout = min(request.options.wait / 2, REFRESH_TIMEOUT)
        if not timeout:
            return
        await self.status_service.wait_for_connection(timeout)
        # Airflow may parse a file that the agent considers skipped.
        statuses = self.status_service.view.get_statuses(request.contents)
        skipped_paths = [path for path, status in statuses.items() if status.revision.skip_reason]
        await self.status_service.refresh_statuses(skipped_paths, timeout)

    async def _try_and_commit(self, request: ChangeRequest, deadline: float, undo_deadline: float) -> CommitResult:
        """Run the trial of `request`, if it has one, and commit it. A trial that is stale at the commit is repeated."""
        runner = self.trial_runner
        if not await runner.needs_trial(request):
            return await self._commit_change(request, None, deadline, undo_deadline)
        with runner.start_trial(request, deadline) as trial:
            serialization: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
            while True:
                async with serialization:
                    plan = await self.writer_pool.run(self.committer.plan_change, request)
                    if plan is None or not (plan.file_changes or request.options.wait):
                        return await self._commit_change(request, None, deadline, undo_deadline)
                    failing_paths = self._list_unaffected_paths(plan, State.FAILED, State.UNCONFIRMED)
                    await runner.run_attempt(trial, plan, failing_paths if request.options.wait else ())
                    try:
                        return await self._commit_change(request, trial, deadline, undo_deadline)
                    except StaleTrialError as error:
                        serialization = runner.serialize_repetition(trial, error.path)

    async def _commit_change(
        self, request: ChangeRequest, trial: Trial | None, deadline: float, undo_deadline: float
    ) -> CommitResult:
        """Commit `request`, or only validate it if it is a dry run. Raises `ApiError` or `StaleTrialError`."""
        if trial and trial.has_errors:  # A rejection needs neither the baselines nor the fsync of a commit.
            await self.writer_pool.run(self.committer.prepare_change, request, trial)
        await self._wait_for_baselines(request, trial.findings.baselines if trial else (), deadline)
        unix_deadline = convert_to_unix_time(undo_deadline, self.clock)
        return await self._commit_with_run_warnings(request, trial, unix_deadline)

    async def _commit_with_run_warnings(
        self, request: ChangeRequest, trial: Trial | None, unix_deadline: float
    ) -> CommitResult:
        """Commit `request`, or validate a dry run, and add the warnings about the runs of the DAGs that it removes.

        The runs are read before the removal and without the state lock, so such a change is validated twice.
        """
        run, has_airflow = self.writer_pool.run, self.status_service.is_airflow_configured
        if request.options.dry_run:
            result = await run(self.committer.prepare_change, request, trial)
        else:
            result = await run(self.committer.commit_change, request, trial, unix_deadline, defers_removals=has_airflow)
        if result.is_replay or not (has_airflow and result.removed_dags):
            return result
        warnings = await runtime_warnings.list_run_warnings(
            result.removed_dags,
            result.undo_policy.dags_before,
            request.principal,
            self.status_service.fetch_active_runs,
        )
        if not request.options.dry_run:
            result = await run(self.committer.commit_change, request, trial, unix_deadline)
        result.plan.warnings.extend(warnings)
        return result

    async def _wait_for_baselines(
        self, request: ChangeRequest, known_paths: Collection[DagPath], deadline: float
    ) -> None:
        """Wait until Airflow has parsed earlier changes to the affected files, so that their removals are known.

        The trial has already shown the baselines of `known_paths`.
        """

        def find_unknown_paths(dag_paths: Iterable[DagPath]) -> set[DagPath]:
            return self.inventory.find_unknown_baselines(dag_paths).difference(known_paths)

        pending_paths = (tracked_file.revision.path for tracked_file in self.status_service.tracker.pending_files)
        if request.options.wait and find_unknown_paths(pending_paths):
            plan = await self.writer_pool.run(self.committer.plan_change, request)
            waiter = self.status_service.create_waiter(find_unknown_paths(plan.affected_files if plan else ()))
            timeout = min(BASELINE_TIMEOUT, (deadline - self.clock()) / 2)
            await waiter.wait(self.clock() + timeout, lambda _: not find_unknown_paths(waiter.paths))

    def _list_unaffected_paths(self, plan: ChangePlan, *states: State) -> list[DagPath]:
        """Return the files in one of `states` that the request names, and that `plan` does not affect."""
        unaffected_paths = sorted(plan.unchanged_paths - plan.affected_files.keys())
        return [path for path in unaffected_paths if self.status_service.view.get_state(path) in states]

    def _register_commit(self, commit: CommitResult) -> None:
        """Count `commit`, cache the results of its trial, and start the reconciliation."""
        if commit.is_replay or not commit.plan.file_changes:
            self.metrics.changes.labels("unchanged").inc()
            return
        self.metrics.changes.labels("applied").inc()
        affected_files, trial = commit.plan.affected_files, commit.trial
        self.trial_runner.cache_baselines({path: dags for path, dags in trial.dags.items() if path in affected_files})
        if commit.record:
            self.reconciler.start_reconciliation(commit.record)

    async def _create_waiter(self, request: ChangeRequest, commit: CommitResult, deadline: float) -> StatusWaiter:
        """Return a waiter for the files that the response covers. With `wait`, refresh the unaffected ones first."""
        plan, trial = commit.plan, commit.trial
        other_paths = {*plan.dependent_paths, *plan.unchanged_paths}
        if commit.record:
            other_paths.update(commit.undo_policy.undo_trigger_paths)
        expected_hashes = commit.written_hashes
        if commit.is_replay:  # Since the first attempt, its unchanged files may have been replaced too.
            expected_hashes = request.deployed_hashes | expected_hashes
        waiter = self.status_service.create_waiter(other_paths, expected_hashes)
        if self.status_service.is_airflow_configured and request.options.wait:
            # A missing Variable may have been set since a file failed, and a live DAG may have been deleted in Airflow.
            failed_paths = self._list_unaffected_paths(plan, State.FAILED)
            stale_paths = [path for path in failed_paths if path not in trial.tolerated_errors]
            stale_paths += self._list_unaffected_paths(plan, State.UNCONFIRMED)
            if stale_paths:
                await asyncio.to_thread(self.index.invalidate_files, stale_paths, trial.file_results)
            live_paths = self._list_unaffected_paths(plan, State.LIVE)
            await self.status_service.refresh_statuses(live_paths, deadline - self.clock())
        return waiter

    async def _wait_for_outcome(self, request: ChangeRequest, commit: CommitResult, deadline: float) -> CommitResult:
        """Return `commit` with its latest record. If it is undone, wait for the restored files and raise `ApiError`."""
        if commit.awaited_change is None:
            return commit
        record = await self.reconciler.wait_for_outcome(commit.awaited_change, deadline)
        undone_paths = set(record.paths) - set(record.retained_paths) if record.outcome == "undone" else set()
        if undone_paths and (commit.record or undone_paths & commit.plan.unchanged_paths):
            restored_state = await self._wait_for_restored_files(record, deadline)
            created_dags = self._find_dags_of_created_files(record)
            raise responses.build_undo_error(request, commit.plan, record, commit.trial, restored_state, created_dags)
        commit = replace(commit, has_passed=self.reconciler.has_passed(record))
        return replace(commit, record=record) if commit.record else replace(commit, joined_change=record)

    async def _wait_for_restored_files(self, record: ChangeRecord, deadline: float) -> State:
        """Return the worst state of the files that the undo of `record` has restored."""
        await self.reconciler.wait_for_earlier_changes(record, deadline)
        trigger_paths = record.undo_policy.undo_trigger_paths if record.undo_policy else []
        waiter = self.status_service.create_waiter({*record.paths, *trigger_paths})
        await waiter.wait(deadline)
        return State.worst(status.state for status in waiter.get_statuses().values())

    def _find_dags_of_created_files(self, record: ChangeRecord) -> dict[DagPath, list[str]]:
        """Return the DAGs that Airflow has stored, since `record` was applied, from the files that it created."""
        applied_at = convert_from_unix_time(record.time, self.clock)
        dags_by_file = {}
        for operation in record.operations:
            if not operation.old_sha256:
                parses = self.status_service.tracker.snapshot.get_observed_dags(operation.path)
                dags_by_file[operation.path] = [
                    dag_id for dag_id, parse in parses.items() if parse.first_seen_at >= applied_at
                ]
        return dags_by_file

    async def _wait_for_statuses(
        self, waiter: StatusWaiter, old_failures: Collection[DagPath], deadline: float
    ) -> None:
        """Wait until `deadline` for the statuses of `waiter`, but only briefly for those of `old_failures`.

        An old failure that was `unconfirmed` would take Airflow's whole parse timeout again.
        """
        required_paths = set(waiter.paths).difference(old_failures)
        await waiter.wait(deadline, lambda statuses: not any(is_unresolved(statuses[path]) for path in required_paths))
        if old_failures:
            await waiter.wait(min(deadline, self.clock() + HELPER_ERROR_TIMEOUT))

    async def _update_removed_dags(self, commit: CommitResult, waiter: StatusWaiter) -> CommitResult:
        """Return `commit` with the DAGs that it has removed according to Airflow, in place of the prediction."""
        record, expected_ids = commit.record, commit.removed_dags
        if record and commit.is_replay:
            return replace(commit, removed_dags=record.removed_dags)
        if record and record.outcome == "applied":  # Its reconciliation may have attributed more.
            expected_ids = [*expected_ids, *record.removed_dags]
        detector, policy = self.removal_detector, commit.undo_policy
        observed_removals = detector.observe_removals(policy.dags_before, waiter.get_statuses(), expected_ids)
        if not observed_removals:
            return replace(commit, removed_dags=[])
        removed_dags = await asyncio.to_thread(
            detector.select_own_removals, observed_removals, expected_ids, policy, record
        )
        if unattributed_count := len(observed_removals) - len(removed_dags):
            commit = commit.copy_with_warning(UNATTRIBUTED_REMOVALS_WARNING.format(unattributed_count))
        return replace(commit, removed_dags=list(removed_dags))


def _list_persistent_failures(request: ChangeRequest, commit: CommitResult) -> set[DagPath]:
    """Return the old failures that `commit`, the result of `request`, is not expected to repair."""
    if not (request.options.new_failures_only or commit.trial.result):
        return set()
    return set(commit.undo_policy.old_failures) - commit.trial.dags.keys()


def _reject_resent_failures(request: ChangeRequest, commit: CommitResult, statuses: StatusesByPath) -> None:
    """Raise `ApiError` if `request` has changed nothing, and the content that it sent has an import error."""
    if commit.record:
        return
    if problems := import_errors.list_problems(commit.failure_policy.list_resent_paths(), statuses):
        raise import_errors.build_import_error(
            problems, "This content was already deployed.", request, commit.plan, trial=commit.trial.result
        )
