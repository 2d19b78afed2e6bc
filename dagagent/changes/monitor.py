"""Follows the parse statuses on which the outcome of one waiting change depends."""

import asyncio
from collections.abc import Mapping

from dagagent.changes.failure_policy import find_attributed_errors, has_timed_out
from dagagent.clock import Clock, convert_from_unix_time
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.status.evaluator import HELPER_STATUS, Failed
from dagagent.status.file_status import FileStatus
from dagagent.status.service import StatusService
from dagagent.status.waiter import REPLACED_STATUS, StatusesByPath, is_unresolved
from dagagent.store.change_log import UndoPolicy

FAILURE_GRACE_PERIOD = 0.7
"""The seconds to wait, after the first import error, for those of the other files."""
LATE_RESULT_READ_INTERVAL = 2.0
"""The seconds between two reads of a file whose import error may still arrive."""


class ChangeMonitor:
    """Monitors the files of `policy`, with the content in `expected_hashes`, for a change committed at `unix_time`."""

    def __init__(
        self,
        policy: UndoPolicy,
        expected_hashes: Mapping[DagPath, str | None],
        unix_time: float,
        status_service: StatusService,
        clock: Clock,
    ) -> None:
        self.policy = policy
        self.deadline = convert_from_unix_time(policy.deadline, clock)
        self.is_idle = asyncio.Event()
        """Set while only a late result can undo the change. A response does not wait for such a result."""
        self.has_passed = False
        """Whether the latest evaluation has found no cause for an undo, and no unresolved file."""
        self._expected_hashes = expected_hashes
        self._committed_at = convert_from_unix_time(unix_time, clock)
        self._status_service = status_service
        self._clock = clock
        self._started_at = clock()
        self._waiter = status_service.create_waiter((), expected_hashes)
        self._live_statuses: StatusesByPath = {}
        file_statuses = self._waiter.get_file_statuses()
        self._slow_revisions = {
            path: file_statuses[path].revision for path in file_statuses.keys() & policy.timed_out_paths
        }
        """The first revision with this change of each file whose trial timed out."""

    def get_statuses(self) -> StatusesByPath:
        """Return the parse status of each file. One that was live with this change fails for another cause."""
        return self._adjust_statuses(self._waiter.get_statuses())

    def _adjust_statuses(self, statuses: StatusesByPath) -> StatusesByPath:
        return self._retain_live_statuses(statuses | self._find_late_errors(statuses))

    def _find_late_errors(self, statuses: StatusesByPath) -> StatusesByPath:
        """Return the slow files that have failed with this change, although `statuses` has no result for them.

        Each write to a dependency starts a new revision. A hanging parse can outlast every one of them.
        """
        failures: StatusesByPath = {}
        for path, revision in self._slow_revisions.items():
            file_status = self._status_service.view.get_status(path)
            if file_status and is_unresolved(statuses[path]):
                for error in filter(revision.was_parsed_in, file_status.progress.errors):
                    failures[path] = Failed(error=error.result.traceback)
        return failures

    def _retain_live_statuses(self, statuses: StatusesByPath) -> StatusesByPath:
        for path, status in statuses.items():
            if status.state is State.LIVE and path not in self._live_statuses:
                file_status = self._status_service.view.get_status(path)
                # A later write may have repaired the file, and may itself be undone.
                if file_status and file_status.revision.written_at <= self._started_at:
                    self._live_statuses[path] = status
        return {
            path: self._live_statuses.get(path, status) if status.state is State.FAILED else status
            for path, status in statuses.items()
        }

    def get_file_statuses(self) -> dict[DagPath, FileStatus]:
        """Return a snapshot of the files that the last call of `get_statuses` reported on."""
        return self._waiter.get_file_statuses()

    def get_replaced_hashes(self, statuses: StatusesByPath) -> dict[DagPath, str | None]:
        """Return the expected hash of each file that, according to `statuses`, a later write has replaced."""
        return {path: self._expected_hashes[path] for path, status in statuses.items() if status is REPLACED_STATUS}

    async def wait_for_statuses(self) -> None:
        """Wait until every file is resolved, one has failed, Airflow is unreachable, or the deadline passes."""

        def has_failure(statuses: StatusesByPath) -> bool:
            return bool(find_attributed_errors(self.policy, self._adjust_statuses(statuses)))

        await self._waiter.wait(self.deadline, has_failure)
        if has_failure(self.get_statuses()):
            await self._waiter.wait(min(self.deadline, self._clock() + FAILURE_GRACE_PERIOD))

    async def wait_for_late_result(self, statuses: StatusesByPath) -> bool:
        """Wait while one of `statuses` may still become a failure, and return whether one has changed.

        That applies during an outage of Airflow, and to a file for which it has reported nothing within the timeout.
        It also applies to a helper until Airflow's parse timeout, because Airflow records no successful parse.
        """
        service = self._status_service
        while service.is_airflow_configured and not service.is_stopping and self._clock() < self.deadline:
            open_paths = self._list_open_paths(statuses)
            if not open_paths:
                break
            self.is_idle.set()
            await service.sleep(min(LATE_RESULT_READ_INTERVAL, self.deadline - self._clock()))
            await service.refresh_statuses(open_paths, LATE_RESULT_READ_INTERVAL)
            if any(status.state is not statuses[path].state for path, status in self.get_statuses().items()):
                self.is_idle.clear()
                return True
        return False

    def _list_open_paths(self, statuses: StatusesByPath) -> list[DagPath]:
        """Return the files in `statuses` that have no final result."""
        service, file_statuses = self._status_service, self.get_file_statuses()
        is_connected = service.connection_status.link == "up"
        may_be_parsing = not is_connected or self._clock() < self._committed_at + service.parse_timeout
        has_live_file = any(status.state is State.LIVE for status in statuses.values())
        open_paths = [path for path, status in statuses.items() if is_unresolved(status)]
        for path in file_statuses.keys() & self.policy.undo_trigger_paths:
            status, revision = statuses[path], file_statuses[path].revision
            is_untried_helper = status is HELPER_STATUS and revision.is_fallible_helper
            was_imported = has_live_file and revision.classification.is_imported
            if (revision.entry and has_timed_out(status)) or (
                is_untried_helper and may_be_parsing and not was_imported
            ):
                open_paths.append(path)
        return open_paths
