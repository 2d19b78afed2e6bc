"""Reads the DAG runs that are in progress from Airflow's REST API."""

import asyncio
from collections.abc import Collection

from msgspec import Struct

from dagagent.airflow.client import PAGE_SIZE, Permission, format_permission_error
from dagagent.airflow.session import AirflowApiError, AirflowPermissionError, AirflowRequestError, AirflowSession

TIMEOUT = 1.0
"""The seconds for which a write may wait for the runs, including retries and a login."""
READ_RUNS = Permission("read DAG runs", "can_read on DAG Runs")


class DagRun(Struct):
    """An item of `/dags/~/dagRuns/list`."""

    dag_id: str
    dag_run_id: str
    state: str


class DagRunPage(Struct):
    """The response of `/dags/~/dagRuns/list`."""

    dag_runs: list[DagRun]
    total_entries: int


async def fetch_active_runs(session: AirflowSession, dag_ids: Collection[str]) -> DagRunPage:
    """Return the first page of the running and queued runs of `dag_ids`, in that order, with one request to `session`.

    `dag_ids` must not be empty, which Airflow would read as all DAGs. Raises `AirflowApiError`.
    """
    body = {"dag_ids": list(dag_ids), "states": ["running", "queued"], "order_by": "-state", "page_limit": PAGE_SIZE}
    try:
        async with asyncio.timeout(TIMEOUT):
            response = await session.send_request("POST", "/dags/~/dagRuns/list", json=body)
    except TimeoutError:
        raise AirflowApiError(f"Airflow did not respond within {TIMEOUT:g} s") from None
    if response.status == 403:
        raise AirflowPermissionError(format_permission_error(READ_RUNS))
    if response.status != 200:
        raise AirflowRequestError(f"a request to Airflow failed (HTTP {response.status})")
    return response.decode_json(DagRunPage)
