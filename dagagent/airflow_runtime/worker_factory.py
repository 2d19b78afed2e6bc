"""Starts workers, one of which is forked before its job arrives.

Python updates the reference count of every object that it uses, so a new fork must copy each page that its parse and
Airflow's storage code touch. Those page faults take about half of a small trial. An idle checker therefore keeps a
spare worker, which has already parsed and stored the sample DAGs, and has run no uploaded code.
"""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Iterable

from . import airflow_adapter
from .overlay import Overlay
from .parser import TrialParser
from .process import ForkedWorker
from .protocol import FileResult

IDLE_DELAY = 0.4
"""The seconds after a parse before a spare is forked. Until then, the DAG processor needs the CPU for the change."""
_READY_MESSAGE = b"\n"


class WorkerFactory:
    """Starts the workers that run `parser`, and owns the spare one."""

    def __init__(self, parser: TrialParser) -> None:
        self._parser = parser
        self._spare: tuple[ForkedWorker, socket.socket] | None = None
        self._last_start_at = 0.0

    def start_worker(
        self, path: str, overlay: Overlay, bundle_name: str, descriptors_to_close: Iterable[int], *, is_baseline: bool
    ) -> ForkedWorker:
        """Return a worker that passes the arguments to `TrialParser.parse_file`, without `descriptors_to_close`.

        Raises OSError if the fork fails.
        """
        self._last_start_at = time.monotonic()
        return self._take_spare([path, overlay.edits, bundle_name, is_baseline]) or ForkedWorker(
            lambda: self._parser.parse_file(path, overlay, bundle_name, is_baseline=is_baseline), descriptors_to_close
        )

    def _take_spare(self, request: list[object]) -> ForkedWorker | None:
        """Send `request` to the spare and return it, or return None unless it is ready."""
        if self._spare is None:
            return None
        worker, channel = self._spare
        try:
            channel.recv(len(_READY_MESSAGE), socket.MSG_DONTWAIT)
            channel.sendall(json.dumps(request).encode() + b"\n")
        except BlockingIOError:
            return None
        except OSError:  # It has exited.
            self.discard_spare()
            return None
        channel.close()
        self._spare = None
        worker.reset_usage()
        return worker

    def prepare_spare(self, descriptors_to_close: Iterable[int]) -> None:
        """Fork a spare that closes `descriptors_to_close`, if one is due. Call this only while no job is running."""
        if self._spare or not self._parser.is_warm or time.monotonic() < self._last_start_at + IDLE_DELAY:
            return
        self._last_start_at = time.monotonic()
        with contextlib.suppress(OSError):  # A later call tries again.
            channel, child_channel = socket.socketpair()
            with child_channel:
                descriptors = [channel.fileno(), *descriptors_to_close]
                self._spare = ForkedWorker(lambda: self._run_spare(child_channel), descriptors), channel

    def discard_spare(self) -> None:
        """Close the descriptors of the spare, if there is one. It then exits."""
        if self._spare:
            worker, channel = self._spare
            channel.close()
            worker.close_pipe()
            self._spare = None

    def _run_spare(self, channel: socket.socket) -> FileResult:
        self._parser.warm_up_airflow()
        airflow_adapter.close_database_connections()  # The database may restart before the request arrives.
        with channel, channel.makefile("rb") as stream:
            channel.sendall(_READY_MESSAGE)
            path, edits, bundle_name, is_baseline = json.loads(stream.readline())
        return self._parser.parse_file(path, Overlay(edits), bundle_name, is_baseline=is_baseline)
