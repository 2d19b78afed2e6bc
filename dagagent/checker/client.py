"""Submits jobs to the checker through the file-based queue that `dagagent.airflow_runtime.protocol` describes."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from dagagent.airflow.config import ReportedOptions
from dagagent.airflow_runtime.protocol import (
    JOB_SUFFIX,
    PROTOCOL,
    REGISTRATION_SUFFIX,
    RESULT_SUFFIX,
    RUNNING_SUFFIX,
    JobRequest,
)
from dagagent.checker.packaging import build_zipapp
from dagagent.checker.protocol import JobResult, Registration
from dagagent.filesystem import operations
from dagagent.models import CheckerStatus
from dagagent.paths import DagPath
from dagagent.settings import Settings

CLAIM_TIMEOUT = 3.0
"""A checker that has not claimed a job within this time is unresponsive."""
FAILOVER_TIMEOUT = 1.5
"""A job whose heartbeat has stopped for this long is submitted again, if another checker is up."""
HEARTBEAT_TIMEOUT = 5.0
"""A checker whose heartbeat for a job has stopped for this long is unresponsive."""
MAX_SUBMISSIONS = 3
"""The limit for one trial, since its own code may be what kills the checkers."""
MIN_POLL_INTERVAL = 0.002
MAX_POLL_INTERVAL = 0.1
POLL_INTERVAL_RATIO = 1 / 30
"""The poll interval as a fraction of the job's age, so that polling adds about 3% to a trial."""
GRACE_PERIOD = 0.5
"""The time that a job gets before the checker's status is read again. With less time left, none is resubmitted."""
RESULT_TIMEOUT = 1.0
"""The time that a checker gets after a job's timeout to publish the partial result."""


class CheckerUnavailableError(Exception):
    """No checker returned a result. The message gives the cause."""


class _ClaimLostError(Exception):
    """The checker that claimed a job has exited or is frozen, and another one is up."""


@dataclass
class _Submission:
    """One job in the queue, and what the agent knows about the checker that has claimed it."""

    timeout: float
    possible_owners: frozenset[str]
    """The names of the registrations. A heartbeat identifies the owner, but an older checker writes none."""
    job_id: str = field(default_factory=lambda: secrets.token_hex(8))
    started_at: float = field(default_factory=time.monotonic)
    heartbeat: bytes | None = None
    heartbeat_changed_at: float = 0.0

    @property
    def age(self) -> float:
        """The seconds since the job was submitted."""
        return time.monotonic() - self.started_at

    @property
    def heartbeat_age(self) -> float:
        """The seconds since the heartbeat last changed, or 0 if there has been none."""
        return time.monotonic() - self.heartbeat_changed_at if self.heartbeat else 0.0

    def record_heartbeat(self, content: bytes) -> None:
        """Store the heartbeat at the start of `content`, the bytes of the job's file, if there is a new one."""
        heartbeat = content.partition(b"\n")[0]
        owner = heartbeat.partition(b" ")[0].decode(errors="replace")
        if owner.removesuffix(REGISTRATION_SUFFIX).isalnum() and heartbeat != self.heartbeat:
            self.possible_owners = frozenset([owner])
            self.heartbeat, self.heartbeat_changed_at = heartbeat, time.monotonic()


class CheckerClient:
    """Installs the checker's zipapp under `state_path`, tracks whether a checker is running, and submits jobs.

    `allocate_path` returns an unused temporary path on the same file system.
    """

    def __init__(self, state_path: str, settings: Settings, allocate_path: Callable[[], str]) -> None:
        self.status: CheckerStatus = "none"
        self.reported_options: list[ReportedOptions] = []
        """The options of each checker's Airflow. They are retained when the last checker goes down."""
        self._state_path = state_path
        self._queue_directory = f"{state_path}/.trials"
        self._settings = settings
        self._allocate_path = allocate_path
        self._live_registrations: frozenset[str] = frozenset()
        """The names of the registrations of the checkers that are up."""
        self._unresponsive_mtimes: dict[str, float] = {}
        """The mtime of each registration when a job was last left unclaimed. It is ignored until it is renewed."""

    def install_runtime(self, *, replace: bool) -> None:
        """Write the zipapp if it is missing or, with `replace`, if it differs.

        Only the agent's startup sets `replace`. Otherwise two releases on one volume would overwrite it alternately.
        """
        operations.create_directory(self._queue_directory)
        zipapp_path = f"{self._state_path}/.checker.py"
        if replace or not os.path.exists(zipapp_path):
            zipapp = build_zipapp()
            if operations.read_file(zipapp_path) != zipapp:
                operations.write_atomically(zipapp_path, zipapp, self._allocate_path())

    def refresh_status(self) -> CheckerStatus:
        """Update `status` and `reported_options` from the registrations on the volume, and return `status`.

        The registration of the last checker outlives it, so the status is `down` until an operator deletes that file.
        """
        mtimes = self._read_registration_mtimes()
        options_by_name: dict[str, ReportedOptions] = {}
        for name, mtime in mtimes.items():
            file_path = f"{self._queue_directory}/{name}"
            with contextlib.suppress(OSError, msgspec.DecodeError):
                if operations.is_locked(file_path) and self._unresponsive_mtimes.get(name) != mtime:
                    registration = msgspec.json.decode(operations.read_file(file_path) or b"", type=Registration)
                    if registration.protocol == PROTOCOL:
                        options_by_name[name] = registration.settings
        self._live_registrations = frozenset(options_by_name)
        if options_by_name:
            self.reported_options, self.status = list(options_by_name.values()), "up"
        else:
            self.status = "down" if mtimes else "none"
        return self.status

    def _read_registration_mtimes(self) -> dict[str, float]:
        mtimes = {}
        for name in operations.list_directory(self._queue_directory):
            if name.endswith(REGISTRATION_SUFFIX):
                with contextlib.suppress(OSError):
                    mtimes[name] = os.stat(f"{self._queue_directory}/{name}").st_mtime
        return mtimes

    async def run_job(
        self,
        overlay: Mapping[DagPath, str | None],
        dag_paths: list[DagPath],
        baseline_paths: list[DagPath],
        timeout: float,
    ) -> JobResult:
        """Parse `dag_paths` with `overlay` and `baseline_paths` without it, within `timeout` seconds.

        `overlay` maps each changed path to its staged file, or to None for a removed file or directory. If the checker
        stops, the remaining files are submitted to another one. Raises `CheckerUnavailableError` if there is no result.
        """
        state_prefix = f"{self._state_path}/"
        edits: dict[str, str | None] = {
            path: staged_path and staged_path.removeprefix(state_prefix) for path, staged_path in overlay.items()
        }
        deadline = time.monotonic() + timeout
        result = JobResult()
        for _ in range(MAX_SUBMISSIONS):
            request = JobRequest(
                edits=edits,
                files=list(dag_paths),
                baselines=list(baseline_paths),
                seconds=deadline - time.monotonic(),
                bundle=self._settings.bundle,
                memory=int(self._settings.max_check_memory),
            )
            try:
                partial_result = await self._run_submission(request)
            except _ClaimLostError:
                continue
            except CheckerUnavailableError:
                if result.after:
                    return result
                raise
            result = JobResult(
                result.after | partial_result.after,
                result.before | partial_result.before,
                partial_result.blocked_baselines,
            )
            # A checker that receives SIGTERM publishes the results that it has.
            dag_paths = [path for path in dag_paths if path not in result.after]
            baseline_paths = [path for path in baseline_paths if path not in result.before]
            if not (dag_paths or baseline_paths) or deadline - time.monotonic() < GRACE_PERIOD:
                return result
        if result.after:
            return result
        raise CheckerUnavailableError(f"a checker stopped during each of {MAX_SUBMISSIONS} attempts; read their logs")

    async def _run_submission(self, request: JobRequest) -> JobResult:
        """Submit `request` under a new id, for which no earlier checker can publish, and return its result."""
        submission = _Submission(request["seconds"], self._live_registrations)
        try:
            await asyncio.to_thread(self._submit_job, submission.job_id, request)
            while True:
                poll_interval = max(submission.age * POLL_INTERVAL_RATIO, MIN_POLL_INTERVAL)
                await asyncio.sleep(min(poll_interval, MAX_POLL_INTERVAL))
                if result := await asyncio.to_thread(self._poll_result, submission):
                    return result
        except (OSError, msgspec.DecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise CheckerUnavailableError(f"cannot use the checker's job queue: {cause}") from None
        finally:
            asyncio.get_running_loop().run_in_executor(None, self._discard_job, submission.job_id)

    def _submit_job(self, job_id: str, request: JobRequest) -> None:
        job_path = f"{self._queue_directory}/{job_id}{JOB_SUFFIX}"
        operations.write_atomically(job_path, msgspec.json.encode(request), self._allocate_path(), durable=False)

    def _poll_result(self, submission: _Submission) -> JobResult | None:
        job_id, age = submission.job_id, submission.age
        # NFS caches a failed lookup by name, so the directory is listed instead.
        names = operations.list_directory(self._queue_directory)
        if job_id + RESULT_SUFFIX in names:
            content = operations.read_file(f"{self._queue_directory}/{job_id}{RESULT_SUFFIX}")
            return msgspec.json.decode(content or b"", type=JobResult)
        if age > submission.timeout + RESULT_TIMEOUT:
            raise CheckerUnavailableError(f"the checker timed out after {submission.timeout:.1f} s")
        if age > GRACE_PERIOD:
            self._verify_checker(submission, is_claimed=job_id + JOB_SUFFIX not in names)
        return None

    def _verify_checker(self, submission: _Submission, *, is_claimed: bool) -> None:
        """Raise `CheckerUnavailableError` if no checker is up, or `_ClaimLostError` if `submission` needs another."""
        if is_claimed:
            with contextlib.suppress(OSError):  # NFS reports ESTALE if the file is renamed during the read.
                running_path = f"{self._queue_directory}/{submission.job_id}{RUNNING_SUFFIX}"
                submission.record_heartbeat(operations.read_file(running_path) or b"")
        heartbeat_age = submission.heartbeat_age
        if heartbeat_age > HEARTBEAT_TIMEOUT or (not is_claimed and submission.age > CLAIM_TIMEOUT):
            self._unresponsive_mtimes = self._read_registration_mtimes()
        if self.refresh_status() != "up":
            raise CheckerUnavailableError("the checker is down or unresponsive")
        live_registrations, possible_owners = self._live_registrations, submission.possible_owners
        has_owner_exited = not possible_owners <= live_registrations
        has_other_checker = not live_registrations <= possible_owners
        if not is_claimed:
            submission.possible_owners = live_registrations
        elif has_owner_exited or (heartbeat_age > FAILOVER_TIMEOUT and has_other_checker):
            raise _ClaimLostError

    def _discard_job(self, job_id: str) -> None:
        for suffix in (JOB_SUFFIX, RUNNING_SUFFIX, RESULT_SUFFIX):
            operations.discard_file(f"{self._queue_directory}/{job_id}{suffix}")
