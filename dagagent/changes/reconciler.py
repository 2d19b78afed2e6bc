"""Drives each waiting change to its final outcome, even if its client has disconnected or its agent has terminated."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from dagagent.changes.evaluation import ChangeEvaluator
from dagagent.changes.monitor import ChangeMonitor
from dagagent.changes.undo import ChangeFinalizer
from dagagent.changes.unpause import UnpauseReconciler
from dagagent.changes.writer_pool import WriterPool
from dagagent.clock import Clock
from dagagent.errors import ConfigurationError
from dagagent.filesystem.entries import get_sha256
from dagagent.filesystem.index import FileIndex
from dagagent.metrics import Metrics
from dagagent.paths import DagPath
from dagagent.status.service import StatusService
from dagagent.status.waiter import is_unresolved
from dagagent.store.change_log import ChangeRecord, UndoPolicy
from dagagent.store.state_directory import StateDirectory

logger = logging.getLogger(__name__)

FINALIZATION_TIMEOUT = 1.0
"""The additional seconds for which a request waits if its change is about to be finalized."""
POLL_INTERVAL = 0.2
RECOVERY_INTERVAL = 1.0
ERROR_RETRY_DELAY = 1.0
UNPAUSE_RECOVERY_COUNT = 200
"""At startup, this many of the newest changes are searched for an unfinished `unpause`."""


class _Reconciliation(NamedTuple):
    task: asyncio.Task[ChangeRecord]
    monitor: ChangeMonitor


@dataclass(kw_only=True)
class ChangeReconciler:
    """Runs one task for each waiting change. The task waits for Airflow's statuses, then finalizes the change."""

    state_directory: StateDirectory
    index: FileIndex
    status_service: StatusService
    evaluator: ChangeEvaluator
    finalizer: ChangeFinalizer
    unpause_reconciler: UnpauseReconciler
    writer_pool: WriterPool
    metrics: Metrics
    clock: Clock
    _reconciliations: dict[int, _Reconciliation] = field(default_factory=dict, init=False)

    def start_reconciliation(self, record: ChangeRecord) -> None:
        """Start the task for `record`, unless the change is final or already has one."""
        if record.outcome != "waiting" or record.id in self._reconciliations:
            return
        policy = record.undo_policy or UndoPolicy(deadline=0)
        expected_hashes = self._get_expected_hashes(record, policy)
        monitor = ChangeMonitor(policy, expected_hashes, record.time, self.status_service, self.clock)
        task = asyncio.create_task(self._reconcile_change(record, monitor))
        self._reconciliations[record.id] = _Reconciliation(task, monitor)
        task.add_done_callback(lambda _: self._reconciliations.pop(record.id))

    def has_passed(self, record: ChangeRecord) -> bool:
        """Return whether this agent has evaluated the waiting `record`, and has found no cause for an undo so far."""
        reconciliation = self._reconciliations.get(record.id)
        return reconciliation is not None and reconciliation.monitor.has_passed

    async def wait_for_outcome(
        self, record: ChangeRecord, deadline: float, *, awaits_late_results: bool = False
    ) -> ChangeRecord:
        """Return `record` once it is final, or as it is at `deadline`. Another agent may be the one to finalize it.

        Without `awaits_late_results`, the wait also ends when the `ChangeMonitor` of the change is idle.
        """
        while record.outcome == "waiting":
            if reconciliation := self._reconciliations.get(record.id):
                await self._wait_for_task(reconciliation, deadline, awaits_late_results)
                return reconciliation.task.result() if reconciliation.task.done() else record
            stored_record = await asyncio.to_thread(self.state_directory.change_log.read_record, record.id)
            record = stored_record or record
            if self.status_service.is_stopping or self.clock() > deadline:
                break
            if record.outcome == "waiting":
                await asyncio.sleep(POLL_INTERVAL)
        await asyncio.to_thread(self.state_directory.synchronize_changes)
        return record

    async def _wait_for_task(self, reconciliation: _Reconciliation, deadline: float, awaits_late_results: bool) -> None:
        task, monitor = reconciliation
        idle_task = asyncio.create_task((asyncio.Event() if awaits_late_results else monitor.is_idle).wait())
        try:
            if monitor.deadline <= deadline + FINALIZATION_TIMEOUT:
                deadline += FINALIZATION_TIMEOUT
            await asyncio.wait([task, idle_task], timeout=deadline - self.clock(), return_when=asyncio.FIRST_COMPLETED)
        finally:
            idle_task.cancel()

    async def wait_for_earlier_changes(self, record: ChangeRecord, deadline: float) -> None:
        """Wait until `deadline` for the earlier waiting changes whose content an undo of `record` can restore."""
        for change in reversed(await asyncio.to_thread(self.state_directory.list_waiting_changes)):
            if change.id < record.id and not set(change.paths).isdisjoint(record.paths):
                await self.wait_for_outcome(change, deadline)

    async def recover_orphaned_changes(self) -> None:
        """Follow the changes of other agents, and resume those of terminated agents. Runs until cancelled."""
        for record in await asyncio.to_thread(self._find_unfinished_unpauses):
            self.unpause_reconciler.resume_request(record)
        while True:
            with contextlib.suppress(OSError, ConfigurationError):  # /health reports both.
                for record in await asyncio.to_thread(self._claim_orphaned_changes):
                    self.start_reconciliation(record)
                    self.unpause_reconciler.resume_request(record)
            await asyncio.sleep(RECOVERY_INTERVAL)

    async def close(self) -> None:
        """Wait for the running tasks, which end promptly once the status service is stopping."""
        if self._reconciliations:
            await asyncio.wait([reconciliation.task for reconciliation in self._reconciliations.values()])

    def _is_orphaned(self, record: ChangeRecord) -> bool:
        return not self.state_directory.staging.is_owner_alive(record.owner)

    def _find_unfinished_unpauses(self) -> list[ChangeRecord]:
        newest_id = self.state_directory.last_known_id
        records = []
        for record in self.state_directory.change_log.iter_newest_first(newest_id, newest_id - UNPAUSE_RECOVERY_COUNT):
            has_unpause_paths = record.undo_policy and record.undo_policy.unpause_paths
            if record.outcome == "applied" and has_unpause_paths and self._is_orphaned(record):
                records.append(record)
        return records

    def _claim_orphaned_changes(self) -> list[ChangeRecord]:
        """Make this agent the owner of the waiting changes whose owner has terminated, and return them."""
        state_directory = self.state_directory
        state_directory.synchronize_changes()
        if not any(map(self._is_orphaned, state_directory.list_waiting_changes())):
            return []
        with state_directory.begin_transaction():
            records = list(filter(self._is_orphaned, state_directory.list_waiting_changes()))
            for record in records:
                record.owner = state_directory.staging.owner
                # On a full disk, several agents may then reconcile the change. Only one can finalize it.
                with contextlib.suppress(OSError):
                    state_directory.change_log.write_record(record)
            return records

    async def _reconcile_change(self, record: ChangeRecord, monitor: ChangeMonitor) -> ChangeRecord:
        """Return the final record, or the waiting one if the agent stops first."""
        # A change that is recovered after its deadline is finalized as it was stored.
        should_evaluate = self.clock() < monitor.deadline
        newest_id = None
        while True:
            if should_evaluate:
                await monitor.wait_for_statuses()
            statuses = monitor.get_statuses()
            try:
                if should_evaluate:
                    record = await self.writer_pool.run(
                        self.evaluator.evaluate_change, record, monitor.policy, statuses, monitor.get_file_statuses()
                    )
                    monitor.has_passed = not (record.undo_cause or any(map(is_unresolved, statuses.values())))
                    if not record.undo_cause and await monitor.wait_for_late_result(statuses):
                        continue
                if self.status_service.is_stopping and not record.undo_cause:
                    return record
                final_record = await self.writer_pool.run(
                    self.finalizer.finalize_change,
                    record,
                    monitor.get_replaced_hashes(statuses),
                    can_defer=self.clock() < monitor.deadline,
                    newest_id=newest_id,
                )
                newest_id = newest_id or self.state_directory.last_known_id
            except (OSError, ConfigurationError) as error:  # The record is still waiting, so the loop retries.
                logger.error("a change could not be finalized", extra={"change": record.id, "cause": str(error)})
                await asyncio.sleep(ERROR_RETRY_DELAY)
                final_record = None
            if final_record:
                if final_record.outcome == "undone":
                    self.metrics.changes.labels("undone").inc()
                return final_record
            if self.status_service.is_stopping:
                return record
            await asyncio.sleep(POLL_INTERVAL)

    def _get_expected_hashes(self, record: ChangeRecord, policy: UndoPolicy) -> dict[DagPath, str | None]:
        """Return the hash after `record` of each file that `policy` monitors, or None for a deleted file.

        The status of a file no longer affects the change once another write has replaced that content.
        """
        dag_paths = {*policy.undo_trigger_paths, *policy.dags_before}.difference(policy.old_failures)
        hashes = {path: get_sha256(self.index.entries.get(path)) for path in sorted(dag_paths)}
        for operation in record.operations:
            if operation.path in dag_paths:
                hashes[operation.path] = operation.new_sha256
        return hashes
