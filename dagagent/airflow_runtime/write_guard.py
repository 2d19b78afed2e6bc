"""Denies every modification of the dags directory in a worker, and records that the parse attempted one.

There are two layers. An audit hook denies the operations of Python code on every system. Landlock also denies those of
subprocesses and native code, but it does not report them, so `subprocesses` and `native_denials` infer them.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import sqlite3
import sys
import tempfile
import urllib.parse
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from . import landlock
from .locations import DAGS_DIRECTORY, TRIALS_DIRECTORY

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
"""The flags with which `os.open` can modify a file."""

_MAX_SCANNED_ENTRIES = 500
_MAX_SCANNED_DIRECTORIES = 16
"""Every worker searches the dags directory for symlinks, so these bound the search."""
_FALLBACK_TEMPORARY_DIRECTORIES = ("/var/tmp", "/dev/shm")

_Effect = Literal["create", "replace", "remove", "write", "metadata"]
"""The first three modify a directory entry. The last two modify a file, and follow a symlink."""


class _Operand(NamedTuple):
    """A path that an audit event modifies, given by the indexes of the event's arguments."""

    effect: _Effect
    path_index: int = 0
    dir_fd_index: int | None = None


_OPERANDS_BY_EVENT = {
    "os.chflags": [_Operand("metadata")],
    "os.chmod": [_Operand("metadata", 0, 2)],
    "os.chown": [_Operand("metadata", 0, 3)],
    "os.link": [_Operand("create", 1, 3), _Operand("metadata", 0, 2)],  # A hard link gives write access to its source.
    "os.mkdir": [_Operand("create", 0, 2)],
    "os.remove": [_Operand("remove", 0, 1)],
    "os.removexattr": [_Operand("metadata")],
    "os.rename": [_Operand("remove", 0, 2), _Operand("replace", 1, 3)],
    "os.rmdir": [_Operand("remove", 0, 1)],
    "os.setxattr": [_Operand("metadata")],
    "os.symlink": [_Operand("create", 1, 2)],
    "os.truncate": [_Operand("write")],
    "os.utime": [_Operand("metadata", 0, 3)],
}
GUARDED_EVENTS = frozenset((*_OPERANDS_BY_EVENT, "open", "socket.bind", "sqlite3.connect"))

# `FilePatcher` does not replace references in the checker's own modules.
_unpatched_scandir = os.scandir


class WriteGuard:
    """Protects the dags directory, whose resolved path is `root`, from one worker.

    `resolve_path` returns the symlink-free form of a path without adding it to the read set.
    """

    def __init__(self, root: str, resolve_path: Callable[[str], str | None]) -> None:
        self.denial_reason: str | None = None
        """The first denied operation, as an inconclusive reason."""
        self.substitute_temporary_directory: str | None = None
        """The directory that replaces the default of `tempfile`, if Landlock makes that one read-only."""

        self._root = root
        self._resolve_path = resolve_path
        self._exempt_directories = {os.path.join(root, os.path.relpath(TRIALS_DIRECTORY, DAGS_DIRECTORY))}
        """In cold mode, the worker writes its warm-up file there."""
        self._writable_paths: set[str] | None = None
        """The roots of the hierarchies in which Landlock permits writes, or None while it does not apply."""
        self._database_connection: sqlite3.Connection | None = None

    @property
    def uses_landlock(self) -> bool:
        """Whether the kernel denies writes too."""
        return self._writable_paths is not None

    @functools.cached_property
    def _protected_paths(self) -> set[str]:
        """The dags directory, the symlink that names it if there is one, and the targets of the symlinks in it."""
        parent, name = os.path.split(DAGS_DIRECTORY)
        targets = set(filter(None, map(self._resolve_path, _find_directory_symlinks(self._root))))
        targets -= set(landlock.list_ancestors(self._root))  # Protecting `/tmp` or `/` would deny every write.
        return {self._root, os.path.join(os.path.realpath(parent), name), *targets}

    def restrict_startup(self) -> None:
        """Apply Landlock, unless it applies already, and leave the directory of the warm-up file writable."""
        if self._exempt_directories and not self.uses_landlock:
            self._database_connection = _connect_to_sqlite_database()
            self._apply_landlock()

    def restrict_parse(self) -> None:
        """Apply Landlock, and protect the whole state directory in both layers."""
        self._exempt_directories = set()
        self._apply_landlock()

    def _apply_landlock(self) -> None:
        self._writable_paths = landlock.deny_writes(self._protected_paths, self._exempt_directories)

        default_directory = os.path.realpath(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")
        if self._is_denied_by_landlock(f"{default_directory}/file", "create"):
            for directory in _FALLBACK_TEMPORARY_DIRECTORIES:
                if os.access(directory, os.W_OK) and not self._is_denied_by_landlock(f"{directory}/file", "create"):
                    self.substitute_temporary_directory = tempfile.tempdir = os.environ["TMPDIR"] = directory
                    break

    def check_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Raise OSError if `event`, one of `GUARDED_EVENTS`, would modify the dags directory with `arguments`."""
        if event == "open":
            if arguments[2] & WRITE_FLAGS and not isinstance(arguments[0], int):
                self.check_operation("open", "write", arguments[0])
        elif event == "sqlite3.connect":
            if database_path := _get_database_path(arguments[0]):
                self.check_operation(event, "write", database_path)
        elif event == "socket.bind":
            if isinstance(arguments[1], (str, bytes)):
                self.check_operation(event, "create", arguments[1])
        else:
            for effect, path_index, dir_fd_index in _OPERANDS_BY_EVENT[event]:
                self.check_operation(event, effect, arguments[path_index], dir_fd_index and arguments[dir_fd_index])

    def check_operation(self, function_name: str, effect: _Effect, path: Any, dir_fd: int | None = None) -> None:
        """Raise OSError if `function_name` would have `effect` on the dags directory, given `path` and `dir_fd`.

        An operation that fails anyway, such as `os.mkdir` of an existing directory, gets its usual error.
        """
        try:
            absolute_path = build_absolute_path(path, dir_fd)
            directory, name = os.path.split(absolute_path.rstrip("/") or "/")
            entry_path = os.path.normpath(os.path.join(os.path.realpath(directory), name))
            resolved_path = os.path.realpath(entry_path) if effect in ("write", "metadata") else entry_path
        except (TypeError, ValueError, OSError):
            return  # The function rejects the path itself.

        # The unresolved path reveals a write through a symlink that the bounded search did not find.
        is_protected = any(map(self._is_protected, {resolved_path, entry_path, os.path.normpath(absolute_path)}))
        if effect == "remove":
            is_protected |= any(other.startswith(f"{resolved_path}/") for other in self._protected_paths)
        if not is_protected and not self._is_denied_by_landlock(resolved_path, effect):
            return

        if effect in ("create", "remove") and os.path.lexists(entry_path) == (effect == "create"):
            error_number = errno.EEXIST if effect == "create" else errno.ENOENT
            raise OSError(error_number, os.strerror(error_number), path)
        if is_protected:
            location = os.path.relpath(resolved_path, self._root)
            reason = f"the file calls {function_name} on '{location}', but a trial cannot modify the dags directory"
        else:
            reason = (
                f"the file calls {function_name} on '{resolved_path}', but a trial cannot add or remove entries "
                "in an ancestor of the dags directory; use an existing subdirectory"
            )
        self.record_denial(reason)
        raise PermissionError(errno.EACCES, "Permission denied in a trial", path)

    def record_denial(self, reason: str) -> None:
        """Make `reason` the `denial_reason`, unless there is an earlier one."""
        self.denial_reason = self.denial_reason or reason

    def _is_protected(self, path: str) -> bool:
        hierarchy = {path, *landlock.list_ancestors(path)}
        is_inside = DAGS_DIRECTORY in hierarchy or not hierarchy.isdisjoint(self._protected_paths)
        return is_inside and hierarchy.isdisjoint(self._exempt_directories)

    def _is_denied_by_landlock(self, resolved_path: str, effect: _Effect) -> bool:
        """Return whether Landlock denies `effect` on `resolved_path`, although the file permissions allow it."""
        if self._writable_paths is None or effect == "metadata":
            return False
        if not self._writable_paths.isdisjoint(landlock.list_ancestors(resolved_path)):
            return False
        # `tempfile` passes its directory to `open`, together with an opener that creates the file.
        if effect == "write" and (resolved_path in self._writable_paths or os.path.isdir(resolved_path)):
            return False
        return os.access(os.path.dirname(resolved_path), os.W_OK)


def build_absolute_path(path: Any, dir_fd: int | None = None) -> str:
    """Return an absolute path for `path`, which is a file descriptor or is relative to the descriptor `dir_fd`."""
    if isinstance(path, int):
        return f"/proc/self/fd/{path}"
    path = os.fsdecode(path)
    if os.path.isabs(path):
        return str(path)
    return os.path.join(os.getcwd() if dir_fd is None or dir_fd < 0 else f"/proc/self/fd/{dir_fd}", path)


def _get_database_path(database: Any) -> str | None:
    """Return the path of `database`, the argument of `sqlite3.connect`, or None if it names no file."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        uri = urllib.parse.urlsplit(name)
        name = "" if "mode=memory" in uri.query else urllib.parse.unquote(uri.path)
    return None if name in ("", ":memory:") else name


def _find_directory_symlinks(root: str) -> list[str]:
    """Return the paths of the symlinks to directories, in the shallowest directories of `root`."""
    directories, symlink_paths, entry_count = [root], [], 0
    for directory in itertools.islice(directories, _MAX_SCANNED_DIRECTORIES):  # The loop appends to `directories`.
        with contextlib.suppress(OSError), _unpatched_scandir(directory) as entries:
            for entry in entries:
                entry_count += 1
                if entry.is_dir():
                    if entry.is_symlink():
                        symlink_paths.append(entry.path)
                    elif not entry.name.startswith((".", "__pycache__")):
                        directories.append(entry.path)
        if entry_count >= _MAX_SCANNED_ENTRIES:
            break
    return symlink_paths


def _connect_to_sqlite_database() -> sqlite3.Connection | None:
    """Return a connection to Airflow's database if that is SQLite, or else None.

    This has the purpose of `TrialDatabase.open_sqlite_file`, but works while Airflow starts and has no engine yet.
    """
    url = getattr(sys.modules.get("airflow.settings"), "SQL_ALCHEMY_CONN", None) or ""
    if not url.startswith("sqlite"):
        return None
    database_path = url.partition(":///")[2].partition("?")[0]
    with contextlib.suppress(sqlite3.Error, OSError):
        connection = sqlite3.connect(f"file:{urllib.parse.quote(database_path)}?mode=rw", timeout=0.05, uri=True)
        connection.execute("PRAGMA user_version").close()
        return connection
    return None
