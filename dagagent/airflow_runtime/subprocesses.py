"""Records the subprocesses of a parse, and estimates whether the trial has affected them.

A subprocess sees the dags directory without the change, and cannot write there. Neither can be observed, so the
estimate relies on its command line, its working directory and its exit code.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .locations import is_runtime_module

PROCESS_EVENTS = frozenset(
    (
        "subprocess.Popen",
        "os.system",
        "os.exec",
        "os.posix_spawn",
        "os.spawn",
        "os.fork",
        "os.forkpty",
        "_posixsubprocess.fork_exec",
    )
)

_SYSTEM_INFO_PROGRAMS = ("uname", "ldconfig", "lscpu")
"""Libraries run these on import, to inspect the machine. They do not read the dags directory."""
_TRUSTED_CALLERS = re.compile(r"airflow(\.sdk)?(\._shared)?\.configuration(\.\w+)*|platform|ctypes\.util")
"""Airflow runs the `*_CMD` options and queries secrets backends. The other modules inspect the machine."""
_READ_ONLY_COMMAND = re.compile(
    r"(/usr)?(/bin/)?(cat|date|echo|false|grep|head|hostname|id|ls|nproc|printf|pwd|sleep|tail|true|wc|which|whoami"
    r"|git( -C \S+)? (describe|log|rev-parse))( [^;&|<>`(\n]*)?"
)
_ERROR_MASKING_COMMAND = re.compile(r"[;|&\n]|\.(ba)?sh\b|^\S*\b(ba|da|z)?sh ")
"""A shell script or a command list can exit with 0 after one of its commands has failed."""


@dataclass(frozen=True)
class Subprocess:
    """A process that the parse started."""

    command: str
    """The command line, without the shell that runs it. Empty if it is unknown."""
    working_directory: str
    popen: subprocess.Popen[Any] | None
    """None if the exit code is unavailable."""

    def refers_to(self, is_covered: Callable[[str], object]) -> bool:
        """Return whether `is_covered` accepts the working directory, or a word of the command as a path."""
        words = re.split(r"""[\s'"=,;:|&<>()]+""", os.path.expandvars(self.command))
        return any(is_covered(os.path.join(self.working_directory, word)) for word in ["", *words])

    def may_have_failed_to_write(self, is_covered: Callable[[str], object]) -> bool:
        """Return whether the trial may have denied a write. `is_covered` accepts the paths in the dags directory."""
        if _READ_ONLY_COMMAND.fullmatch(self.command):
            return False
        has_succeeded = self.popen is not None and self.popen.poll() == 0
        return not has_succeeded or bool(_ERROR_MASKING_COMMAND.search(self.command)) or self.refers_to(is_covered)


def describe_subprocess(event: str, arguments: tuple[Any, ...]) -> Subprocess | None:
    """Return the process that the audit `event` starts with `arguments`, or None if it is irrelevant to the trial."""
    frames = list(_walk_calling_frames())
    module_names = [str(frame.f_globals.get("__name__")) for frame in frames]
    if any(map(_TRUSTED_CALLERS.fullmatch, module_names)):
        return None
    if event != "subprocess.Popen":
        if module_names[:1] == ["subprocess"]:
            return None  # `Popen` has raised its own event for this process.
        return Subprocess(os.fsdecode(arguments[0]) if event == "os.system" else "", os.getcwd(), popen=None)

    executable, command_arguments, working_directory, environment = arguments
    program = os.fsdecode(executable)
    if os.path.basename(program) in _SYSTEM_INFO_PROGRAMS or _is_missing_program(program, environment):
        return None
    words = list(map(os.fsdecode, command_arguments))
    if words[1:2] == ["-c"] and os.path.basename(program) in ("sh", "bash"):
        words = words[2:]
    popen = frames[0].f_locals.get("self") if frames else None
    return Subprocess(
        " ".join(words),
        os.path.abspath(os.fsdecode(working_directory or ".")),
        popen if isinstance(popen, subprocess.Popen) else None,
    )


def _walk_calling_frames() -> Iterator[FrameType]:
    """Yield the frames outside the checker, from the innermost one to the top-level code of the nearest module."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not is_runtime_module(str(frame.f_globals.get("__name__"))):
            yield frame
            if frame.f_code.co_name == "<module>":
                return
        frame = frame.f_back


def _is_missing_program(program: str, environment: Any) -> bool:
    """Return whether `program` is a bare name that no directory on the `PATH` of `environment` contains."""
    directories = os.get_exec_path(environment)
    return "/" not in program and not any(os.path.exists(f"{directory}/{program}") for directory in directories)
