"""The entry point of this package for the rest of the agent."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Mapping

from dagagent.airflow import dag_runs
from dagagent.airflow.client import AirflowClient
from dagagent.airflow.config import ReportedOptions
from dagagent.airflow.connection import AirflowConnection
from dagagent.airflow.session import AirflowApiError, AirflowSession
from dagagent.clock import Clock
from dagagent.filesystem.index import FileIndex
from dagagent.metrics import Metrics
from dagagent.models import Link
from dagagent.paths import DagPath
from dagagent.settings import Settings
from dagagent.status.poller import AirflowPoller
from dagagent.status.tracker import StatusTracker
from dagagent.status.view import StatusView
from dagagent.status.waiter import StatusWaiter

CONNECTION_POLL_INTERVAL = 0.1


class StatusService:
    """Provides parse statuses to the event loop, with or without a configured Airflow.

    Other packages read `tracker` on the event loop and `view` on worker threads. They change neither.
    """

    def __init__(
        self,
        index: FileIndex,
        settings: Settings,
        metrics: Metrics,
        clock: Clock,
        get_checker_options: Callable[[], list[ReportedOptions]],
    ) -> None:
        client = None
        if settings.airflow_url:
            client = AirflowClient(AirflowSession(settings, metrics.airflow_requests.inc), settings.bundle)
        self._connection = AirflowConnection(client, settings, clock, get_checker_options)
        self._clock = clock
        self._stop_event = asyncio.Event()
        self.tracker = StatusTracker(index, self._connection, clock, metrics.parse_latencies.observe)
        self.view = StatusView(self.tracker)
        self._poller = AirflowPoller(self._connection, self.tracker, index, clock) if client else None

    @property
    def is_airflow_configured(self) -> bool:
        """Whether DAGAGENT_AIRFLOW_URL is set."""
        return self._connection.is_configured

    @property
    def connection_status(self) -> Link:
        """The state of the connection to Airflow."""
        return self._connection.status

    @property
    def is_stopping(self) -> bool:
        """Whether the agent is shutting down, so that every wait must end."""
        return self._stop_event.is_set()

    @property
    def parse_timeout(self) -> float:
        """The seconds after which Airflow kills a parse."""
        return self._connection.config.parse_timeout

    async def sleep(self, duration: float) -> None:
        """Sleep for `duration` seconds, or until the agent is shutting down."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stop_event.wait(), duration)

    async def poll_airflow(self) -> None:
        """Poll Airflow until the task is cancelled. Requires `is_airflow_configured`."""
        assert self._poller
        await self._poller.run()

    def stop_waits(self) -> None:
        """Set `is_stopping`, and end the waits that are in progress."""
        self._stop_event.set()
        self.tracker.notify_waiters()

    async def close(self) -> None:
        """Close the HTTP session with Airflow."""
        await self._connection.close()

    def create_waiter(
        self, other_paths: Iterable[DagPath], expected_hashes: Mapping[DagPath, str | None] | None = None
    ) -> StatusWaiter:
        """Return a waiter for the content in `expected_hashes`, and for whatever content `other_paths` have."""
        return StatusWaiter(
            expected_hashes or {},
            other_paths,
            tracker=self.tracker,
            connection=self._connection,
            clock=self._clock,
            is_stopping=self._stop_event.is_set,
        )

    async def wait_for_connection(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the first attempt to connect to Airflow to end."""
        deadline = self._clock() + timeout
        while self._connection.is_connecting and self._clock() < deadline and not self.is_stopping:
            await self.tracker.wait_for_update(CONNECTION_POLL_INTERVAL)

    async def refresh_statuses(self, dag_paths: Iterable[DagPath], timeout: float) -> None:
        """Read the statuses of `dag_paths` from Airflow again, and wait up to `timeout` seconds for that."""
        if self._poller:
            await self._poller.refresh_statuses(dag_paths, timeout)

    def request_listing(self) -> None:
        """Schedule a listing of all DAGs earlier than the routine one."""
        if self._poller:
            self._poller.request_listing()

    async def fetch_active_runs(self, dag_ids: Collection[str]) -> dag_runs.DagRunPage:
        """Return the runs in progress of `dag_ids`. Raises `AirflowApiError`, without a request during an outage."""
        if not self._connection.is_up:
            raise AirflowApiError("the agent is not connected to Airflow")
        return await dag_runs.fetch_active_runs(self._connection.client.session, dag_ids)

    async def was_paused_manually(self, dag_id: str) -> bool | None:
        """Return whether Airflow's audit log shows a pause or an unpause of `dag_id`, or None if it is unreadable."""
        return await self._connection.client.was_paused_manually(dag_id)

    async def unpause_dags(self, dag_ids: AsyncIterable[str]) -> None:
        """Unpause `dag_ids` in Airflow, and update the statuses of their files. Raises `AirflowApiError`."""
        try:
            async for dag_id in dag_ids:
                await self._connection.client.unpause_dag(dag_id)
                self.tracker.record_unpause(dag_id)
        finally:
            self.tracker.update_statuses()
