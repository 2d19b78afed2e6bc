"""Restricts the side effects of a worker, and reports what its parse depended on."""

from __future__ import annotations

import contextlib
import resource
import sys
from collections.abc import Set

from .diagnostics import find_inconclusive_reason
from .import_lookups import record_import_lookups
from .locations import DAGS_DIRECTORY
from .overlay import Overlay
from .protocol import FileResult


def isolate_worker(overlay: Overlay) -> None:
    """Restrict this process irreversibly. Call this after Airflow is loaded, with `overlay` active."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # If the container runs out of memory, the kernel kills the worker first.
    if DAGS_DIRECTORY not in sys.path:
        sys.path.append(DAGS_DIRECTORY)
    record_import_lookups(overlay)
    overlay.subprocesses.clear()  # In cold mode, Airflow's own startup does not make the trial inconclusive.
    overlay.write_guard.restrict_parse()


def diagnose_parse(path: str, error: str, overlay: Overlay, warm_modules: Set[str]) -> FileResult:
    """Return the read set and the inconclusive reason of the parse of `path` through `overlay`.

    `error` is its import error, or empty. `warm_modules` are the modules that were loaded after the warm-up.
    """
    read_paths = (overlay.read_paths | overlay.executed_paths) - {path, ""}
    lookup_paths = overlay.lookup_paths - read_paths - {path, ""}
    inconclusive_reason = find_inconclusive_reason(error, overlay, warm_modules)
    return FileResult(doubt=inconclusive_reason, reads=sorted(read_paths), lookups=sorted(lookup_paths))
