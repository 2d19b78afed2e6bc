"""Unpauses the new DAGs of a change once they are live, even after its response, unless a user has paused them."""

import asyncio
import contextlib
from dataclasses import dataclass

from msgspec import structs

from dagagent.airflow.session import AirflowApiError, AirflowPermissionError
from dagagent.clock import Clock, convert_from_unix_time
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.status.service import StatusService
from dagagent.store.change_log import ChangeRecord, UndoPolicy
from dagagent.store.state_directory import StateDirectory

NEW_DAG_MAX_AGE = 3600.0
"""A DAG that Airflow created up to this long before a request counts as new, so that a repeated push unpauses it."""
UNPAUSE_TIMEOUT = 86_400.0
RETRY_INTERVAL = 0.5


@dataclass
class UnpauseRequest:
    """The remaining work for the `unpause` option of one request."""

    remaining_paths: set[DagPath]
    existing_dag_ids: set[str]
    """The DAGs that the affected files defined before the change."""
    requested_at: float
    change_id: int | None
    is_recovered: bool
    """Whether it comes from an agent that has terminated, so that the time at which a DAG first appeared is unknown."""


class UnpauseReconciler:
    """Retries each `UnpauseRequest` until all of its files have a parse status."""

    def __init__(self, state_directory: StateDirectory, status_service: StatusService, clock: Clock) -> None:
        self._state_directory = state_directory
        self._status_service = status_service
        self._clock = clock
        self._requests: list[UnpauseRequest] = []

    async def submit_request(
        self, policy: UndoPolicy, record: ChangeRecord | None, requested_at: float, *, has_passed: bool
    ) -> str | None:
        """Unpause the new DAGs of `policy.unpause_paths` that are live, and queue the rest.

        `record` is the change, if there is one, and `requested_at` the start of its request. A waiting change
        unpauses nothing yet, unless it `has_passed`. Returns a message if Airflow has rejected an unpause or could not
        be reached.
        """
        if not policy.unpause_paths:
            return None
        request = _build_request(policy, record, requested_at, is_recovered=False)
        error_message = await self._process_request(request, has_passed=has_passed)
        if request.remaining_paths:
            self._requests.append(request)
        return error_message

    def resume_request(self, record: ChangeRecord) -> None:
        """Queue the unfinished `unpause` of `record`, whose agent has terminated."""
        if record.undo_policy and record.undo_policy.unpause_paths:
            requested_at = convert_from_unix_time(record.time, self._clock)
            self._requests.append(_build_request(record.undo_policy, record, requested_at, is_recovered=True))

    async def retry_periodically(self) -> None:
        """Process the queued requests until the task is cancelled."""
        while True:
            await asyncio.sleep(RETRY_INTERVAL)
            for request in list(self._requests):
                await self._process_request(request)
                if not request.remaining_paths or self._clock() > request.requested_at + UNPAUSE_TIMEOUT:
                    self._requests.remove(request)

    async def _process_request(self, request: UnpauseRequest, *, has_passed: bool = False) -> str | None:
        record = None
        if request.change_id:
            record = await asyncio.to_thread(self._state_directory.change_log.read_record, request.change_id)
        outcome = record.outcome if record else None
        if not self._status_service.is_airflow_configured or outcome == "undone":
            request.remaining_paths.clear()
        is_undecided = outcome == "waiting" and not has_passed
        if not request.remaining_paths or self._status_service.connection_status.link != "up" or is_undecided:
            return None
        error_message = None
        try:
            for path in sorted(request.remaining_paths):
                await self._unpause_file(path, request)
        except AirflowApiError as error:
            error_message = f"DAGs are still paused: {error}"
            if isinstance(error, AirflowPermissionError):
                request.remaining_paths.clear()
        if record and not request.remaining_paths:
            await asyncio.to_thread(self._clear_stored_request, record.id)
        return error_message

    async def _unpause_file(self, path: DagPath, request: UnpauseRequest) -> None:
        if status := self._status_service.view.get_status(path):
            if status.parse_status.state in (State.PENDING, State.UNCONFIRMED):
                return
            paused_ids = [dag.dag_id for dag in status.parse_status.dags if dag.paused]
            # Each DAG is checked just before its unpause, since a user may pause one in the meantime.
            await self._status_service.unpause_dags(
                dag_id for dag_id in paused_ids if await self._is_new_dag(dag_id, request)
            )
        request.remaining_paths.remove(path)

    async def _is_new_dag(self, dag_id: str, request: UnpauseRequest) -> bool:
        """Return whether `dag_id` is paused only because Airflow pauses DAGs at creation."""
        snapshot = self._status_service.tracker.snapshot
        if dag_id in request.existing_dag_ids or dag_id in snapshot.unpaused_dag_ids:
            return False
        first_seen_at = snapshot.dag_first_seen_at.get(dag_id)
        if first_seen_at is None:
            is_recent = request.is_recovered
        elif first_seen_at >= request.requested_at:
            return True
        else:
            is_recent = first_seen_at >= request.requested_at - NEW_DAG_MAX_AGE
        return is_recent and not await self._status_service.was_paused_manually(dag_id)

    def _clear_stored_request(self, change_id: int) -> None:
        change_log = self._state_directory.change_log
        with contextlib.suppress(OSError), self._state_directory.begin_transaction():
            record = change_log.read_record(change_id)
            if record and record.undo_policy:
                record.undo_policy = structs.replace(record.undo_policy, unpause_paths=[])
                change_log.write_record(record)


def _build_request(
    policy: UndoPolicy, record: ChangeRecord | None, requested_at: float, *, is_recovered: bool
) -> UnpauseRequest:
    return UnpauseRequest(
        remaining_paths=set(policy.unpause_paths),
        existing_dag_ids=set[str]().union(*policy.dags_before.values()),
        requested_at=requested_at,
        change_id=record.id if record else None,
        is_recovered=is_recovered,
    )
