"""Recognizes the errors with which native code reports a write that Landlock has denied."""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Callable

DENIAL_MESSAGE = re.compile(
    r"permission denied|cross-device link|unable to open database|readonly database|disk I/O error", re.IGNORECASE
)
"""How the C library and SQLite describe such a write."""
DENIAL_REASON = "native code may have tried to write to the dags directory or to an ancestor, which a trial denies"

_MONITORING_TOOL_ID = 4
"""`sys.monitoring` does not reserve this id for a kind of tool."""


def watch_exceptions(is_covered: Callable[[object], object], mark_inconclusive: Callable[[str], None]) -> None:
    """Call `mark_inconclusive` whenever an exception reports a denied write, even if the DAG then catches it.

    An OSError that names a file counts only if `is_covered` accepts that file. This costs milliseconds in each parse,
    and does nothing before Python 3.12, where only the import error can reveal such a write.
    """
    monitoring = getattr(sys, "monitoring", None)
    if not monitoring or monitoring.get_tool(_MONITORING_TOOL_ID):
        return

    def handle_exception(code: object, offset: int, exception: BaseException) -> None:
        if isinstance(exception, OSError) and exception.filename is not None:
            is_denial = exception.errno == errno.EACCES and bool(is_covered(exception.filename))
        else:
            is_denial = any(DENIAL_MESSAGE.search(text) for text in exception.args if isinstance(text, str))
        if is_denial:
            mark_inconclusive(DENIAL_REASON)

    monitoring.use_tool_id(_MONITORING_TOOL_ID, "dagagent")
    monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.RAISE, handle_exception)
    monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.RAISE)
