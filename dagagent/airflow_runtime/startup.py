"""Loads Airflow in warm or in cold mode, and restarts the checker.

A warm checker imports Airflow once, and its workers inherit the modules. The checker's own process must never execute
uploaded code, so this is impossible if a plugin or a cluster policy imports from the dags directory. The checker then
runs in cold mode, in which each worker imports Airflow.
"""

from __future__ import annotations

import contextlib
import gc
import os
import re
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from . import airflow_adapter
from .job_queue import create_trials_directory
from .locations import TRIALS_DIRECTORY, ZIPAPP_PATH
from .overlay import Overlay
from .parser import TrialParser
from .patches import FilePatcher
from .process import ForkedWorker, reap_children
from .protocol import get_failure_message

COLD_MODE_FLAG = "--cold"
_LOAD_ERROR = "dagagent checker: cannot load Airflow; start the checker in the environment of the DAG processor"
_PROBE_POLL_INTERVAL = 0.1
RETRY_INTERVAL = 1.0
"""The seconds between two attempts of an operation that has failed with OSError."""

_Result = TypeVar("_Result")


def start_warm_mode(parser: TrialParser, patcher: FilePatcher) -> dict[str, str]:
    """Import Airflow into this process with `parser`, and return its settings. Exit if Airflow cannot be loaded.

    This installs a permanent audit hook. In a worker, it forwards events to the active overlay of `patcher`. In this
    process, it restarts the checker in cold mode just before any code from the dags directory would be executed.
    """
    empty_overlay = Overlay({})

    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if patcher.active_overlay:
            patcher.active_overlay.handle_audit_event(event, arguments)
        elif event == "exec" and empty_overlay.resolve_code_path(arguments[0]):
            restart_checker(COLD_MODE_FLAG)

    sys.addaudithook(handle_audit_event)
    try:
        settings = parser.warm_up_airflow()
    except Exception:
        _handle_load_error(traceback.format_exc(limit=-1))
    prepare_for_fork()
    return settings


def start_cold_mode(parser: TrialParser) -> dict[str, str]:
    """Import Airflow in a temporary worker with `parser`, and return its settings. Exit if Airflow cannot be loaded."""
    probe = retry_until_success(lambda: ForkedWorker(lambda: {"settings": parser.warm_up_airflow()}), "fork")
    while (result := probe.poll_result()) is None:
        select.select([probe], [], [], _PROBE_POLL_INTERVAL)
        reap_children([probe])
    if "settings" not in result:
        _handle_load_error(str(get_failure_message(result)))
    return dict(result["settings"])


def _handle_load_error(error: str) -> NoReturn:
    """Restart if the volume caused `error`, since the warm-up writes a file to it. Otherwise exit with `error`."""
    with contextlib.suppress(OSError):
        probe_volume()
        if not re.search(rf"\[Errno \d+\].*{re.escape(TRIALS_DIRECTORY)}", error):
            sys.exit(f"{_LOAD_ERROR}: {error}")
    log_message(f"dagagent checker: cannot use the volume, and will restart: {error}")
    time.sleep(RETRY_INTERVAL)
    restart_checker()


def probe_volume() -> None:
    """Raise OSError unless a file can be written in the trials directory, which is created if it is missing."""
    create_trials_directory()
    file_path = f"{TRIALS_DIRECTORY}/{os.urandom(8).hex()}.probe"
    try:
        with open(file_path, "w") as file:
            file.write("probe")
    finally:
        with contextlib.suppress(OSError):
            os.unlink(file_path)


def retry_until_success(operation: Callable[[], _Result], action: str) -> _Result:
    """Call `operation` until it raises no OSError, and return its result. `action` describes it in the log."""
    last_errno: int | None = 0
    while True:
        try:
            return operation()
        except OSError as error:
            if error.errno != last_errno:
                log_message(f"dagagent checker: cannot {action}, and will retry: {error}")
            last_errno = error.errno
        time.sleep(RETRY_INTERVAL)


def log_message(message: str) -> None:
    """Print `message`, unless that fails because the log's disk is full."""
    with contextlib.suppress(OSError):
        print(message, flush=True)


def prepare_for_fork() -> None:
    """Make this process safe and cheap to fork. Call this after every import of Airflow's modules."""
    airflow_adapter.close_database_connections()  # A connection must not be shared with a worker.
    gc.freeze()  # Otherwise the first garbage collection in each worker copies every page.


def restart_checker(*arguments: str) -> NoReturn:
    """Replace this process with the zipapp that is currently installed, and pass `arguments` to it."""
    signal.setitimer(signal.ITIMER_REAL, 0)  # A timer would survive the `execv`.

    def execute_zipapp() -> NoReturn:
        with open(ZIPAPP_PATH, "rb") as file:  # The new interpreter would exit if it could not read the file.
            file.read()
        os.execv(sys.executable, [sys.executable, ZIPAPP_PATH, *arguments])

    retry_until_success(execute_zipapp, "restart")
