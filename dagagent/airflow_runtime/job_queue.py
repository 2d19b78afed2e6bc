"""The checker's side of the job queue in `.dagagent/.trials/`. `protocol` describes the files."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import select
import time

from .job import Job
from .locations import TRIALS_DIRECTORY
from .protocol import JOB_SUFFIX, PROTOCOL, REGISTRATION_SUFFIX, RESULT_SUFFIX, RUNNING_SUFFIX, JobResult, Registration

STALE_FILE_AGE = 3600.0
"""In seconds. An older file in the trials directory was left by an agent or a checker that has exited."""
HEARTBEAT_INTERVAL = 0.5
"""In seconds. The agent submits a job again if its heartbeat stops for a few intervals."""
_IN_MOVED_TO = 0x80  # From <sys/inotify.h>.
_EVENT_READ_SIZE = 1 << 16


class JobQueue:
    """Registers this checker with Airflow's `settings`, claims jobs and publishes their results.

    Only `renew_registration` raises OSError when the volume fails. The other methods succeed in a later call.
    """

    def __init__(self, settings: dict[str, str]) -> None:
        self._settings = settings
        self._registration_name = f"{os.urandom(8).hex()}{REGISTRATION_SUFFIX}"
        self._lock_descriptors: list[int] = []
        self._watch_descriptors: list[int] = []
        self._heartbeat_times: dict[str, float] = {}
        """The monotonic time of the last heartbeat, by job id."""

    @property
    def descriptors(self) -> list[int]:
        """The open file descriptors. A worker must close them, or it could hold the lock after the checker exits."""
        return [*self._lock_descriptors, *self._watch_descriptors]

    def renew_registration(self) -> None:
        """Update the mtime of the registration file or create it, and delete the files of exited processes."""
        registration_path = f"{TRIALS_DIRECTORY}/{self._registration_name}"
        try:
            os.utime(registration_path)
        except FileNotFoundError:
            self._register(registration_path)
        self._delete_stale_files(volume_time=os.stat(registration_path).st_mtime)

    def _register(self, registration_path: str) -> None:
        """Create the registration file, complete and locked, and watch its directory, which may be a new one."""
        create_trials_directory()
        temporary_path = f"{registration_path}.draft"
        descriptor = os.open(temporary_path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o664)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            with open(descriptor, "w", closefd=False) as file:
                json.dump(Registration(protocol=PROTOCOL, settings=self._settings), file)
            os.fsync(descriptor)
            os.rename(temporary_path, registration_path)
        except OSError:
            os.close(descriptor)
            raise
        old_descriptors = self.descriptors
        self._lock_descriptors, self._watch_descriptors = [descriptor], _watch_directory(TRIALS_DIRECTORY)
        for old_descriptor in old_descriptors:
            with contextlib.suppress(OSError):
                os.close(old_descriptor)

    def _delete_stale_files(self, volume_time: float) -> None:
        """Delete the registrations of exited checkers, and the files that are `STALE_FILE_AGE` old at `volume_time`.

        No checker deletes its own registration. That of the last one therefore remains, and agents report it as down.
        """
        for name in set(os.listdir(TRIALS_DIRECTORY)) - {self._registration_name}:
            file_path = f"{TRIALS_DIRECTORY}/{name}"
            with contextlib.suppress(OSError):
                is_stale = volume_time > os.stat(file_path).st_mtime + STALE_FILE_AGE
                if is_stale or (name.endswith(REGISTRATION_SUFFIX) and not _is_locked(file_path)):
                    os.unlink(file_path)

    def claim_jobs(self) -> list[Job]:
        """Claim and return every job that no other checker has claimed."""
        try:
            names = os.listdir(TRIALS_DIRECTORY)
        except OSError:
            return []
        jobs = []
        for name in names:
            if name.endswith(JOB_SUFFIX):
                # The rename fails if another checker was first. The other exceptions are from a malformed request.
                with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                    jobs.append(_claim_job(name.removesuffix(JOB_SUFFIX)))
        return jobs

    def send_heartbeats(self, jobs: list[Job]) -> list[Job]:
        """Write the heartbeats of `jobs` that are due, and return the jobs that the agent has cancelled."""
        now = time.monotonic()
        self._heartbeat_times = {job.id: self._heartbeat_times.get(job.id, -HEARTBEAT_INTERVAL) for job in jobs}
        cancelled_jobs = []
        for job in jobs:
            if now - self._heartbeat_times[job.id] < HEARTBEAT_INTERVAL:
                continue
            self._heartbeat_times[job.id] = now
            try:
                # Overwriting needs no free space. Unlike an mtime, the content is never cached by NFS after an `open`.
                with open(_get_job_path(job.id, RUNNING_SUFFIX), "r+") as file:
                    file.write(f"{self._registration_name} {now:.3f}\n")
            except OSError as error:
                if _is_cancellation(error):
                    cancelled_jobs.append(job)
        return cancelled_jobs

    def publish_result(self, job_id: str, result: JobResult) -> bool:
        """Write `result` for `job_id` unless the job is cancelled. Return False if the volume has failed."""
        running_path = _get_job_path(job_id, RUNNING_SUFFIX)
        try:
            with open(running_path, "r+") as file:
                file.write(json.dumps(result))
                file.truncate()
            os.rename(running_path, _get_job_path(job_id, RESULT_SUFFIX))
        except OSError as error:
            return _is_cancellation(error)
        return True

    def wait_for_event(self, other_descriptors: list[int], timeout: float) -> bool:
        """Wait up to `timeout` seconds for a file event, or until one of `other_descriptors` is readable.

        Return whether a file was renamed into the trials directory, which may be a new job.
        """
        readable_descriptors, _, _ = select.select([*other_descriptors, *self._watch_descriptors], [], [], timeout)
        for descriptor in self._watch_descriptors:
            if descriptor in readable_descriptors:
                os.read(descriptor, _EVENT_READ_SIZE)
                return True
        return False


def create_trials_directory() -> None:
    """Create the trials directory unless it exists. Its parent is not created, since the volume may be unmounted."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(TRIALS_DIRECTORY)


def _claim_job(job_id: str) -> Job:
    running_path = _get_job_path(job_id, RUNNING_SUFFIX)
    os.rename(_get_job_path(job_id, JOB_SUFFIX), running_path)
    with open(running_path, encoding="utf-8") as file:
        # The agent's write set the mtime and the rename set the ctime, both on the volume's clock.
        status = os.fstat(file.fileno())
        return Job(job_id, json.load(file), queue_time=max(status.st_ctime - status.st_mtime, 0))


def _is_cancellation(error: OSError) -> bool:
    """Return whether `error`, from an access to a job's file, shows that the agent has deleted that file."""
    return isinstance(error, FileNotFoundError) and os.path.isdir(TRIALS_DIRECTORY)


def _is_locked(file_path: str) -> bool:
    with open(file_path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _get_job_path(job_id: str, suffix: str) -> str:
    return f"{TRIALS_DIRECTORY}/{job_id}{suffix}"


def _watch_directory(directory: str) -> list[int]:
    """Return an inotify descriptor for renames into `directory`, in a list that is empty if inotify is unavailable."""
    with contextlib.suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        descriptor = libc.inotify_init1(os.O_CLOEXEC)
        if descriptor >= 0 and libc.inotify_add_watch(descriptor, os.fsencode(directory), _IN_MOVED_TO) >= 0:
            return [descriptor]
        os.close(descriptor)
    return []
