"""The client for Airflow's REST API. It hides the differences between the routes and fields of Airflow 2 and 3."""

import contextlib
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec import Struct

from dagagent.airflow.config import ReportedOptions
from dagagent.airflow.session import (
    AirflowApiError,
    AirflowPermissionError,
    AirflowRequestError,
    AirflowSession,
    TimedResponse,
)
from dagagent.airflow_runtime.protocol import truncate_error

PAGE_SIZE = 100
"""Airflow's default for the maximum page size. It applies even if `limit` is larger."""


class Permission(NamedTuple):
    """An action that the agent's Airflow user must be permitted, and the FAB permission that it requires."""

    action: str
    fab_permission: str


READ_DAGS = Permission("read DAGs", "can_read on DAGs")
READ_ERRORS = Permission("read import errors", "can_read on ImportError")
READ_CODE = Permission("read DAG code", "can_read on DAG Code")
READ_TASKS = Permission("read tasks", "can_read on Task Instances and DAG Runs")
REQUEST_PARSE = Permission("request a parse", "can_edit on DAGs")
REQUEST_ANY_PARSE = Permission("request a parse of a file that has no DAG", "can_read on All Reparses")
UNPAUSE = Permission("unpause DAGs", "can_edit on DAGs")


class ParseResult(NamedTuple):
    """A row that a parse has stored in Airflow's database: a DAG or an import error."""

    key: str
    """The DAG id, or the file name of the import error."""
    location: str | None
    """The path of the source: absolute on Airflow 2, relative to the bundle on Airflow 3, None in another bundle."""
    timestamp: float
    """The end of the parse, on Airflow's clock."""
    file_token: str | None
    """The token that identifies the file in a parse request."""
    traceback: str | None = None
    """The text of an import error, or None for a DAG."""
    duration: float | None = None
    """The seconds that the parse took, if Airflow reports that."""
    is_active: bool = True
    has_import_errors: bool = False
    is_paused: bool = False


class TimedResults(NamedTuple):
    """Results that were current at some time between `sent_at` and `received_at`, on the agent's monotonic clock."""

    results: list[ParseResult]
    sent_at: float
    received_at: float


class _DagResponse(Struct):
    """The response of `/dags/{dag_id}`, and an item of `/dags`."""

    dag_id: str
    is_paused: bool | None = None
    is_stale: bool = False
    is_active: bool | None = True
    has_import_errors: bool | None = None
    last_parsed_time: datetime | None = None
    last_parse_duration: float | None = None
    bundle_name: str | None = None
    relative_fileloc: str | None = None
    fileloc: str | None = None
    file_token: str | None = None


class _ImportErrorResponse(Struct):
    """An item of `/importErrors`."""

    filename: str
    timestamp: datetime
    stack_trace: str
    bundle_name: str | None = None
    file_token: str | None = None

    def __post_init__(self) -> None:
        self.stack_trace = truncate_error(self.stack_trace)


class _PageResponse(Struct):
    """One page of `/dags` or `/importErrors`."""

    total_entries: int
    dags: list[_DagResponse] = []
    import_errors: list[_ImportErrorResponse] = []


class _DagDetailsResponse(Struct):
    """The response of `/dags/{dag_id}/details`."""

    last_parsed: datetime | None = None
    """Despite its name, the time at which the API server loaded the DAG."""
    latest_dag_version: dict[str, Any] | None = None


class _TaskResponse(Struct):
    """An item of `/dags/{dag_id}/tasks`."""

    task_id: str
    downstream_task_ids: list[str] | None = None


class _TaskListResponse(Struct):
    """The response of `/dags/{dag_id}/tasks`."""

    tasks: list[_TaskResponse] = []


class _DagSourceResponse(Struct):
    """The response of `/dagSources/{key}`."""

    content: str | None = None


class _HealthResponse(Struct):
    """The response of `/health` on Airflow 2, and of `/monitor/health` on Airflow 3."""

    dag_processor: dict[str, Any] | None = None
    scheduler: dict[str, Any] | None = None


class _ConfigResponse(Struct):
    """The response of `/config/section/{section}/option/{option}`."""

    sections: list[dict[str, Any]] = []


class _EventLogListResponse(Struct):
    """The response of `/eventLogs`."""

    event_logs: list[dict[str, Any]] = []


class AirflowClient:
    """The requests that the agent sends over `session`, for the DAG bundle named `bundle`.

    A method raises `AirflowApiError` if a request fails, unless it documents another result.
    """

    def __init__(self, session: AirflowSession, bundle: str) -> None:
        self.session = session
        self.missing_permissions: set[Permission] = set()
        """The permissions that Airflow denied in the latest request that needed them."""
        self.other_bundles: dict[str, str] = {}
        """The bundle name, by path, of each file that the last listing showed in a bundle other than `bundle`."""
        self._bundle = bundle
        self._bundle_prefix = ""
        """The absolute path of the bundle in Airflow 3, with a trailing slash. It is empty until a DAG reveals it."""
        self._min_page_size = 0
        """A lower bound on Airflow's page size, which can be configured to less than `PAGE_SIZE`."""

    async def list_dags(self) -> list[TimedResults]:
        """Return all DAGs, including the inactive ones, as one `TimedResults` for each page."""
        active_only_parameter = "only_active" if self.session.is_airflow_2 else "exclude_stale"
        pages = await self._fetch_pages(READ_DAGS, "/dags", {active_only_parameter: "false"})
        first_page, _ = pages[0]
        self._min_page_size = len(first_page.dags)
        self.other_bundles = {}
        listing = []
        for page, response in pages:
            for dag in page.dags:
                if dag.relative_fileloc and dag.bundle_name and dag.bundle_name != self._bundle and not dag.is_stale:
                    self.other_bundles[dag.relative_fileloc] = dag.bundle_name
            results = [self._convert_dag(dag) for dag in page.dags]
            listing.append(TimedResults(results, response.sent_at, response.received_at))
        return listing

    async def get_dag(self, dag_id: str) -> TimedResults:
        """Return the DAG `dag_id` as the only result, or no result if it does not exist."""
        response = await self._send_request(READ_DAGS, "GET", _build_dag_route(dag_id))
        results = [self._convert_dag(response.decode_json(_DagResponse))] if response.status == 200 else []
        return TimedResults(results, response.sent_at, response.received_at)

    async def list_import_errors(self) -> TimedResults:
        """Return the import errors of the bundle, one for each file name."""
        # Airflow 3.1 and 3.2 count an error once for each DAG of its file, so their pages are short and overlap.
        pages = await self._fetch_pages(READ_ERRORS, "/importErrors", {}, min_step=self._min_page_size)
        errors_by_filename: dict[str, _ImportErrorResponse] = {}
        for page, _ in pages:
            for error in page.import_errors:
                if self.session.is_airflow_2 or error.bundle_name == self._bundle:
                    errors_by_filename[error.filename] = error
        results = [self._convert_import_error(error) for error in errors_by_filename.values()]
        _, first_response = pages[0]
        _, last_response = pages[-1]
        return TimedResults(results, first_response.sent_at, last_response.received_at)

    async def get_source(self, dag: ParseResult) -> str | None:
        """Return Airflow's copy of the source code of `dag`, or None if it is missing or the request is rejected."""
        key = str(dag.file_token) if self.session.is_airflow_2 else dag.key
        with contextlib.suppress(AirflowRequestError):
            source = await self._fetch_or_default(READ_CODE, f"/dagSources/{quote(key, safe='')}", _DagSourceResponse)
            return source.content
        return None

    async def measure_clock_offset(self, dag_id: str) -> tuple[float, float] | None:
        """Return an upper bound on the API server's clock minus the agent's clock, and its maximum error.

        The bound comes from the time at which the API server loads the DAG `dag_id`, so the error is the duration of
        the request. Return None if Airflow does not report that time.
        """
        response = await self._send_request(READ_DAGS, "GET", _build_dag_route(dag_id) + "/details")
        loaded_at = response.decode_json(_DagDetailsResponse).last_parsed if response.status == 200 else None
        if loaded_at is None:
            return None
        return loaded_at.timestamp() - response.sent_at, response.received_at - response.sent_at

    async def get_tasks(self, dag_id: str) -> dict[str, list[str]]:
        """Return the downstream task ids of each serialized task of `dag_id`, or no task if it is not serialized.

        The route has no pagination in any version of Airflow.
        """
        task_list = await self._fetch_or_default(READ_TASKS, _build_dag_route(dag_id) + "/tasks", _TaskListResponse)
        return {task.task_id: sorted(task.downstream_task_ids or ()) for task in task_list.tasks}

    async def get_dag_fingerprint(self, dag_id: str) -> str | None:
        """Return a string that changes only if the serialized DAG `dag_id` does.

        Return None if Airflow reports no DAG version (as on Airflow 2) or no task, or rejects a request.
        """
        with contextlib.suppress(AirflowRequestError):
            route = _build_dag_route(dag_id) + "/details"
            details = await self._fetch_or_default(READ_DAGS, route, _DagDetailsResponse)
            dag_version = details.latest_dag_version
            if dag_version and (tasks := await self.get_tasks(dag_id)):
                return f"{dag_version['id']} {sorted(tasks.items())}"
        return None

    async def get_processor_status(self) -> str | None:
        """Return the health status of the DAG processor, such as `healthy`, or None if Airflow reports none.

        Airflow 2 parses in its scheduler, unless it has a standalone DAG processor.
        """
        is_airflow_2 = self.session.is_airflow_2
        route = "/health" if is_airflow_2 else "/monitor/health"
        health = await self._fetch_or_default(READ_DAGS, route, _HealthResponse)
        components = [health.dag_processor, health.scheduler] if is_airflow_2 else [health.dag_processor]
        for component in components:
            if component and component.get("status"):
                return str(component["status"])
        return None

    async def get_config(self, options: Iterable[str]) -> ReportedOptions:
        """Return the values of `options`, which are given as `section.option`.

        The result omits an option that Airflow does not have, and is empty unless Airflow exposes its configuration.
        """
        reported_options: dict[str, str] = {}
        for name in options:
            section, _, option = name.partition(".")
            response = await self.session.send_request("GET", f"/config/section/{section}/option/{option}")
            if response.status == 403:
                break
            if response.status == 200:
                sections = response.decode_json(_ConfigResponse).sections
                reported_options[name] = str(sections[0]["options"][0]["value"])
        return reported_options

    async def was_paused_manually(self, dag_id: str) -> bool | None:
        """Return whether the audit log shows that `dag_id` was paused or unpaused, or None if the log is unreadable."""
        response = await self.session.send_request(
            "GET", "/eventLogs", params={"dag_id": dag_id, "limit": str(PAGE_SIZE)}
        )
        if response.status != 200:
            return None
        event_logs = response.decode_json(_EventLogListResponse).event_logs
        event_names = [str(event_log.get("event")) for event_log in event_logs]
        return any("pause" in name or "patch_dag" in name for name in event_names)

    async def request_parse(self, result: ParseResult) -> None:
        """Send a parse request for the file of `result`. Raise `AirflowRequestError` if Airflow has no such file.

        A 409 response is a success: the file is already queued.
        """
        permission = REQUEST_ANY_PARSE if result.traceback else REQUEST_PARSE
        route = f"/parseDagFile/{quote(str(result.file_token), safe='')}"
        response = await self._send_request(permission, "PUT", route)
        if response.status == 404:
            raise AirflowRequestError("Airflow did not find the file of a parse request (HTTP 404)")

    async def unpause_dag(self, dag_id: str) -> None:
        """Unpause the DAG `dag_id`. Do nothing if it does not exist."""
        await self._send_request(
            UNPAUSE, "PATCH", _build_dag_route(dag_id), json={"is_paused": False}, params={"update_mask": "is_paused"}
        )

    async def _send_request(self, permission: Permission, method: str, route: str, **options: Any) -> TimedResponse:
        """Send a request that requires `permission`, and update `missing_permissions` from the response."""
        response = await self.session.send_request(method, route, **options)
        if response.status == 403:
            self.missing_permissions.add(permission)
            raise AirflowPermissionError(format_permission_error(permission))
        self.missing_permissions.discard(permission)
        return response

    async def _fetch_or_default[T: Struct](self, permission: Permission, route: str, body_type: type[T]) -> T:
        """Return the resource at `route` as a `body_type`, with only default values if it does not exist."""
        response = await self._send_request(permission, "GET", route)
        return response.decode_json(body_type) if response.status == 200 else body_type()

    async def _fetch_pages(
        self, permission: Permission, route: str, query: dict[str, str], min_step: int = 0
    ) -> list[tuple[_PageResponse, TimedResponse]]:
        """Return all pages of `route`, at least one. After each page, the offset advances by at least `min_step`."""
        pages: list[tuple[_PageResponse, TimedResponse]] = []
        offset, total_count = 0, 1
        while offset < total_count:
            page_query = query | {"limit": str(PAGE_SIZE), "offset": str(offset)}
            response = await self._send_request(permission, "GET", route, params=page_query)
            if response.status != 200:
                raise AirflowApiError(f"cannot {permission.action}: Airflow's {route} returned HTTP {response.status}")
            page = response.decode_json(_PageResponse)
            if pages and page.total_entries < total_count:
                # Rows were deleted, which shifts other rows into the pages that were already read. Start again.
                pages, offset, total_count = [], 0, 1
                continue
            pages.append((page, response))
            row_count = len(page.dags) + len(page.import_errors)
            offset += max(row_count, min_step)
            total_count = page.total_entries if row_count else 0
        return pages

    def _convert_dag(self, dag: _DagResponse) -> ParseResult:
        """Return `dag` as a `ParseResult`, and record the bundle's absolute path if `dag` reveals it."""
        relative_path = dag.relative_fileloc if dag.bundle_name == self._bundle else None
        if relative_path and dag.fileloc and dag.fileloc.endswith(f"/{relative_path}"):
            self._bundle_prefix = dag.fileloc.removesuffix(relative_path)
        return ParseResult(
            key=dag.dag_id,
            location=dag.fileloc if self.session.is_airflow_2 else relative_path,
            timestamp=dag.last_parsed_time.timestamp() if dag.last_parsed_time else 0.0,
            file_token=dag.file_token,
            duration=dag.last_parse_duration,
            is_active=bool(dag.is_active) and not dag.is_stale,
            has_import_errors=bool(dag.has_import_errors),
            is_paused=bool(dag.is_paused),
        )

    def _convert_import_error(self, error: _ImportErrorResponse) -> ParseResult:
        return ParseResult(
            key=error.filename,
            # Before Airflow 3.2, a serialization error is stored under the absolute path.
            location=error.filename.removeprefix(self._bundle_prefix),
            timestamp=error.timestamp.timestamp(),
            file_token=error.file_token,
            traceback=error.stack_trace,
        )


def format_permission_error(permission: Permission) -> str:
    """Return the message for the missing `permission`, including the remedy."""
    return (
        f"the agent's Airflow user lacks permission to {permission.action}; give its role {permission.fab_permission}"
    )


def _build_dag_route(dag_id: str) -> str:
    return f"/dags/{quote(dag_id, safe='')}"
