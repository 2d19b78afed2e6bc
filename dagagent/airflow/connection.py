"""The state of the connection to Airflow, Airflow's configuration, and the status of its DAG processor."""

import contextlib
import logging
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any

from dagagent import paths
from dagagent.airflow.client import REQUEST_PARSE, AirflowClient, format_permission_error
from dagagent.airflow.config import (
    DEFAULT_FETCH_INTERVAL,
    AirflowConfig,
    ReportedOptions,
    get_option_names,
    resolve_config,
)
from dagagent.airflow.processor_status import ProcessorStatus
from dagagent.airflow.session import AirflowApiError, AirflowRequestError
from dagagent.analysis.discovery import SkipReason
from dagagent.clock import NEVER, Clock
from dagagent.models import Link
from dagagent.paths import DagPath
from dagagent.settings import Settings

logger = logging.getLogger(__name__)

MIN_BACKOFF = 0.2
"""The delay after a failure that new work does not shorten, unless the error specifies a delay of its own."""
AWAITED_RECONNECT_DELAY = 0.5
"""The further delay while a caller waits for a parse status."""
MAX_RECONNECT_DELAY = 5.0
"""Without a waiting caller, the further delay grows by one second for each consecutive failure, up to this limit."""


class AirflowConnection:
    """The only writer of `status`, `config` and `processor_status`. Other classes report events to its methods.

    `client` is None if DAGAGENT_AIRFLOW_URL is not set. `get_checker_options` returns the options that the running
    checkers have read from Airflow's configuration.
    """

    def __init__(
        self,
        client: AirflowClient | None,
        settings: Settings,
        clock: Clock,
        get_checker_options: Callable[[], list[ReportedOptions]],
    ) -> None:
        self.is_configured = client is not None
        self.status = Link("connecting" if client else "none")
        self.config = AirflowConfig()
        self.processor_status = ProcessorStatus()
        self.succeeded_at = NEVER
        self.failed_at = NEVER
        self.options_read_at = NEVER
        self._client = client
        self._settings = settings
        self._clock = clock
        self._get_checker_options = get_checker_options
        self._version: tuple[int, int] | None = None
        self._failure_count = 0
        self._api_options: ReportedOptions = {}
        self._observed_values: dict[str, Any] = {}
        """The fields of `AirflowConfig` for which Airflow's behaviour contradicts the configured value."""
        self._has_served_outdated_tasks = False
        self._processor_health: str | None = None

    @property
    def client(self) -> AirflowClient:
        """The REST client. Requires `is_configured`."""
        assert self._client
        return self._client

    @property
    def is_up(self) -> bool:
        """Whether the agent is connected to Airflow."""
        return self.status.link == "up"

    @property
    def is_connecting(self) -> bool:
        """Whether the first attempt to connect has not ended yet."""
        return self.status.link == "connecting"

    @property
    def configured_mount(self) -> str | None:
        """The prefix of the file locations that Airflow reports, where the version or the settings determine it.

        Airflow 3 reports relative locations. Airflow 2 reports absolute ones, under its own dags folder.
        """
        if not self.config.is_airflow_2:
            return ""
        dags_folder = self._settings.airflow_dags_folder
        return dags_folder and dags_folder.rstrip("/") + "/"

    @property
    def needs_mount_inference(self) -> bool:
        """Whether that prefix must be inferred from the locations themselves."""
        return self.config.is_airflow_2 and not self._settings.airflow_dags_folder

    async def connect(self) -> bool:
        """Log in to Airflow, and return whether its version differs from that of the previous connection.

        A different version resets `config`. `status` changes only with `record_success`. Raises `AirflowApiError`.
        """
        version = await self.client.session.connect()
        is_new_version = version != self._version
        if is_new_version:
            self._version = version
            self._observed_values = {}
            self.config = AirflowConfig(version)
        self.record_processor_busy(self._clock())
        return is_new_version

    async def close(self) -> None:
        """Close the HTTP session, if there is one."""
        if self._client:
            await self._client.session.close()

    def record_success(self, tracked_paths: Container[DagPath], *, has_file_token: bool) -> None:
        """Set `status` to up, with the problems that delay or prevent parse statuses.

        If Airflow reports no file in the configured bundle (`has_file_token` is false), `tracked_paths` identify the
        bundle that contains the dags directory.
        """
        self.succeeded_at = self._clock()
        problem = "; ".join(self._find_problems(tracked_paths, has_file_token=has_file_token)) or None
        self._set_status(Link("up", self.client.session.airflow_version, self._processor_health, problem))

    def record_failure(self, error: Exception) -> float | None:
        """Set `status` to down because of `error`, and return the minimum delay before the next request.

        The first failure of an established connection may be one lost request. Unless `error` has a retry delay, it
        leaves `status` unchanged and returns None, so that the caller retries immediately.
        """
        self._failure_count += 1
        if not isinstance(error, AirflowApiError):
            logger.error("the connection to Airflow failed", exc_info=error)
            error = AirflowApiError("an internal error occurred; see the agent's log")
        self.failed_at = self._clock()
        if self._failure_count == 1 and self.is_up and not error.retry_delay:
            return None
        self._set_status(Link("down", self.client.session.airflow_version or None, problem=str(error)))
        return error.retry_delay or MIN_BACKOFF

    def get_reconnect_delay(self, *, has_waiters: bool) -> float:
        """Return the delay that follows the minimum one from `record_failure`. It is short if `has_waiters`."""
        return AWAITED_RECONNECT_DELAY if has_waiters else min(self._failure_count, MAX_RECONNECT_DELAY)

    def reset_backoff(self) -> None:
        """Reset the count of consecutive failures."""
        self._failure_count = 0

    def _set_status(self, status: Link) -> None:
        if status != self.status:
            level = logging.WARNING if status.problem else logging.INFO
            fields = {"link": status.link, "airflow": status.version, "cause": status.problem}
            logger.log(level, "Airflow connection", extra=fields)
        self.status = status

    def _find_problems(self, tracked_paths: Container[DagPath], *, has_file_token: bool) -> Iterator[str]:
        client = self.client
        yield from map(format_permission_error, sorted(client.missing_permissions))
        if self.config.version >= (3, 4) and client.session.role not in (None, "admin"):
            yield "Airflow shows a new file's import error only to the role admin; give that role to the agent's user"
        if client.other_bundles and not has_file_token:
            bundles = {bundle for path, bundle in client.other_bundles.items() if path in tracked_paths}
            for bundle in sorted(bundles):
                yield (
                    f"Airflow has the files of the dags directory in the bundle {bundle!r}; "
                    "set DAGAGENT_AIRFLOW_BUNDLE to that name"
                )
        yield from self.config.mismatches
        if "update_interval" in self._observed_values:
            yield (
                "Airflow keeps a DAG's old tasks for longer than the agent's update interval, so the agent assumes "
                "30 s; set the same AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL for the DAG processor, the agent "
                "and any checker"
            )
        if "safe_mode" in self._observed_values:
            yield "Airflow parses files that safe mode would skip, so the agent assumes that safe mode is off"

    async def fetch_options(self) -> None:
        """Read Airflow's options from its API, if it exposes them. They take effect with `update_config`."""
        assert self._version
        with contextlib.suppress(AirflowRequestError):
            self._api_options = await self.client.get_config(get_option_names(self._version).values())
        self.options_read_at = self._clock()

    def record_unexpected_parse(self, path: DagPath, skip_reason: SkipReason) -> None:
        """Record that Airflow parsed `path` despite `skip_reason`. This takes effect with `update_config`."""
        if skip_reason.cause == "safe_mode":
            self._observed_values["safe_mode"] = False
        elif skip_reason.cause == "data" and paths.is_yaml(path):
            self._observed_values["extra_suffixes"] = paths.YAML_SUFFIXES

    def record_outdated_tasks(self) -> None:
        """Record that Airflow served old tasks after the configured update interval, and assume its default."""
        self._has_served_outdated_tasks = True
        self.config = replace(self.config, update_interval=AirflowConfig.update_interval)

    def update_config(self) -> None:
        """Recompute `config` from the settings and the reported options. Observed behaviour overrides both."""
        assert self._version
        if self._has_served_outdated_tasks:
            self._observed_values["update_interval"] = AirflowConfig.update_interval
            self._observed_values["fetch_interval"] = DEFAULT_FETCH_INTERVAL if self._version < (3, 0) else 0
        config = resolve_config(self._version, self._settings, [*self._get_checker_options(), self._api_options])
        # Only the simple auth manager reports a role.
        may_use_fab = not config.is_airflow_2 and self.client.session.role is None
        self.config = replace(config, commits_early=may_use_fab, **self._observed_values)

    async def fetch_processor_health(self, checked_at: float) -> None:
        """Read the DAG processor's health from Airflow. An unhealthy one counts as busy at `checked_at`."""
        with contextlib.suppress(AirflowRequestError):
            self._processor_health = await self.client.get_processor_status()
        is_down = self._processor_health not in (None, "healthy")
        self.processor_status = self.processor_status._replace(is_down=is_down)
        if is_down:
            self.record_processor_busy(checked_at)

    def record_processor_busy(self, busy_at: float) -> None:
        """Record that the DAG processor had a backlog, or may have been unavailable, at `busy_at`."""
        self.processor_status = self.processor_status._replace(busy_at=busy_at)

    def update_parse_permission(self) -> None:
        """Update `processor_status` with whether Airflow permitted the latest parse request."""
        is_permitted = REQUEST_PARSE not in self.client.missing_permissions
        self.processor_status = self.processor_status._replace(can_request_parse=is_permitted)

    def update_rescan_support(self, *, has_file_token: bool) -> None:
        """Update `processor_status` with whether the agent can force a rescan, which requires `has_file_token`."""
        can_rescan = has_file_token and self.config.can_force_scan
        self.processor_status = self.processor_status._replace(can_rescan=can_rescan)
