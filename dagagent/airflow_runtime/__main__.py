"""The entry point of the checker. Importing this module imports every other module of the package."""

from __future__ import annotations

import contextlib
import linecache
import os
import signal
import sys
from typing import NoReturn

from . import airflow_adapter
from .locations import ZIPAPP_PATH, is_runtime_module
from .parser import TrialParser
from .patches import FilePatcher
from .process import adopt_orphans
from .server import Checker
from .startup import COLD_MODE_FLAG, probe_volume, retry_until_success, start_cold_mode, start_warm_mode


def main() -> NoReturn:
    """Load Airflow, and run jobs until SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Airflow takes seconds to load, and an agent that starts at the same time can replace the zipapp meanwhile.
    zipapp_mtime = retry_until_success(lambda: os.stat(ZIPAPP_PATH), "read the zipapp").st_mtime_ns
    detach_from_zipapp()
    adopt_orphans()
    airflow_adapter.enable_direct_database_access()
    os.umask(0o002)  # The agent can run as another user of the same group.
    retry_until_success(probe_volume, "write to the volume")

    patcher = FilePatcher()
    patcher.install_patches()
    parser = TrialParser(patcher)
    settings = start_cold_mode(parser) if COLD_MODE_FLAG in sys.argv else start_warm_mode(parser, patcher)
    Checker(parser, settings, zipapp_mtime).serve_forever()


def detach_from_zipapp() -> None:
    """Prevent any further read of the zipapp, which the agent can replace while this process runs.

    `zipimport` caches the offsets of the members, so a read from a replaced archive can raise any exception. Formatting
    a traceback would read the source of the checker's frames, so that source is cached here.
    """
    resolved_zipapp_path = os.path.realpath(ZIPAPP_PATH)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != resolved_zipapp_path]
    for module_name, module in list(sys.modules.items()):
        if is_runtime_module(module_name):
            with contextlib.suppress(Exception):  # If the zipapp is already replaced, the checker will restart.
                linecache.getlines(getattr(module, "__file__", ""), vars(module))
