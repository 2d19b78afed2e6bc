"""Support code for the tests, the benchmarks and the demo: process launchers, a fake Airflow and sample data."""

import contextlib
import itertools
import os
import socket
import time
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[2]
FIRST_PORT = 20_000
PORTS_PER_WORKER = 500

_port_counter = itertools.count(os.getpid())  # Concurrent test runs start at different ports.


def find_free_port():
    """Return a TCP port that is currently unused on the loopback interface.

    Airflow binds its port many seconds later. The port is therefore below the kernel's ephemeral range, in a block that
    only this pytest worker uses, so that no other test's server can take it meanwhile.
    """
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for _ in range(PORTS_PER_WORKER):
        port = FIRST_PORT + worker_index * PORTS_PER_WORKER + next(_port_counter) % PORTS_PER_WORKER
        with contextlib.suppress(OSError), socket.socket() as probe_socket:
            probe_socket.bind(("127.0.0.1", port))
            return port
    raise OSError(f"all {PORTS_PER_WORKER} ports of pytest worker {worker_index} are in use")


def wait_until(condition, timeout=15, interval=0.05):
    """Call `condition` every `interval` seconds until it returns a truthy value, and return that value.

    Raise TimeoutError after `timeout` seconds.
    """
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"condition was not met within the timeout of {timeout} s; last result: {result!r}")
        time.sleep(interval)
    return result
