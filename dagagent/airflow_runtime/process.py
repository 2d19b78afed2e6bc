"""Runs a function in a forked worker process, and reaps the processes that have exited."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from .protocol import FileResult, build_error_result, build_inconclusive_result, truncate_error
from .usage import WorkerUsage

_PRCTL = getattr(ctypes.CDLL(None), "prctl", None)
"""Only Linux has it."""
_PR_SET_PDEATHSIG = 1  # From <linux/prctl.h>.
_PR_SET_CHILD_SUBREAPER = 36
_PIPE_READ_SIZE = 1 << 20
_STANDARD_DESCRIPTORS = (0, 1, 2)


class ForkedWorker:
    """A child process that calls `target` in its own process group, and writes the result to a pipe as a JSON line.

    The child closes `descriptors_to_close`, and its standard streams are `/dev/null`. Raises OSError if `pipe` or
    `fork` fails.
    """

    def __init__(self, target: Callable[[], object], descriptors_to_close: Iterable[int] = ()) -> None:
        self.reset_usage()
        self.wait_status: int | None = None
        """Set when the process is reaped."""
        self.is_pipe_at_end = False
        """If so, `select` would always report the pipe as readable."""
        self._output = b""
        self._read_descriptor, write_descriptor = os.pipe()
        try:
            self.pid = os.fork()  # Also the id of its process group.
        except OSError:
            os.close(self._read_descriptor)
            os.close(write_descriptor)
            raise
        if not self.pid:
            _run_child(target, write_descriptor, [self._read_descriptor, *descriptors_to_close])
        with contextlib.suppress(OSError):  # The child does the same, since either process can run first.
            os.setpgid(self.pid, self.pid)
        os.close(write_descriptor)
        os.set_blocking(self._read_descriptor, False)

    def reset_usage(self) -> None:
        """Start the measurements of `age` and `usage` at the current time."""
        self.started_at = time.monotonic()
        self.usage = WorkerUsage(self.started_at)

    @property
    def age(self) -> float:
        """The seconds since the worker was started."""
        return time.monotonic() - self.started_at

    def fileno(self) -> int:
        """Return the read end of the pipe, for `select`."""
        return self._read_descriptor

    def poll_result(self) -> Any:
        """Return the result of `target` and kill its processes, or return None if the worker is still running.

        If `target` raised an exception or the process died, return a `FileResult` with the cause. Only `reap_children`
        detects an exit, since a descendant can keep the pipe open after the worker has died.
        """
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._read_descriptor, _PIPE_READ_SIZE):
                self._output += chunk
            self.is_pipe_at_end = True
        if self._output.endswith(b"\n"):
            self.kill_processes()
            try:
                return dict(json.loads(self._output.partition(b"\n")[0]))
            except (TypeError, ValueError):
                return build_inconclusive_result("the file's code wrote to a file descriptor of the checker")
        if self.wait_status is None:
            return None
        self.kill_processes()
        return _build_crash_result(os.waitstatus_to_exitcode(self.wait_status))

    def kill_processes(self) -> None:
        """Kill the process group of the worker and the sampled descendants that have left it, and close the pipe."""
        if self._read_descriptor < 0:
            return
        for pid in (-self.pid, *self.usage.pids):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self.close_pipe()

    def close_pipe(self) -> None:
        """Close the read end of the pipe. Call this at most once."""
        descriptor, self._read_descriptor = self._read_descriptor, -1
        os.close(descriptor)


def _run_child(target: Callable[[], object], write_descriptor: int, descriptors_to_close: list[int]) -> NoReturn:
    """Write the result of `target` to `write_descriptor`, and exit without running the parent's cleanup handlers."""
    exit_code = 1
    try:
        try:
            _detach_child(descriptors_to_close)
            result = target()
        except Exception:
            error = truncate_error(traceback.format_exc(limit=-1))
            result = build_inconclusive_result(f"the checker raised an exception: {error}")
        # The agent's JSON decoder rejects lone surrogates, so they are replaced.
        with open(write_descriptor, "w", encoding="utf-8", errors="replace") as pipe:
            print(json.dumps(result, ensure_ascii=False), file=pipe)
    except SystemExit as exit_request:
        exit_code = exit_request.code if isinstance(exit_request.code, int) else 1
    finally:
        os._exit(exit_code)


def _detach_child(descriptors_to_close: list[int]) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Nothing else ends a hang after the checker is killed.
    for descriptor in descriptors_to_close:
        os.close(descriptor)
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in _STANDARD_DESCRIPTORS:
        os.dup2(null_descriptor, descriptor)


def _build_crash_result(exit_code: int) -> FileResult:
    """Return the result of a worker that ended without writing one. A negative `exit_code` is a signal number."""
    if exit_code == -signal.SIGKILL:
        return build_inconclusive_result("the parse received SIGKILL, possibly from the out-of-memory killer")
    if exit_code == -signal.SIGTERM:  # systemd sends it to every process of the service.
        return build_inconclusive_result("the parse received SIGTERM, possibly because the checker is being stopped")
    if exit_code < 0:
        cause = f"was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    else:
        cause = f"exited with code {exit_code}"
    return build_error_result(f"The parse crashed: its process {cause}")


def adopt_orphans() -> None:
    """Become the parent of every orphaned descendant, since PID 1 of a container may never reap them."""
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)


def reap_children(workers: Iterable[ForkedWorker]) -> None:
    """Reap every child that has exited, and set the `wait_status` of those that are among `workers`."""
    worker_by_pid = {worker.pid: worker for worker in workers}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid in worker_by_pid:
                worker_by_pid[pid].wait_status = wait_status


def _set_process_option(option: int, value: int) -> None:
    if _PRCTL:
        _PRCTL(option, ctypes.c_ulong(value))
