"""A view of the dags directory with a change applied, which also records how a parse uses that directory.

`path` is the argument that a caller passed to a file function. `resolved_path` is its absolute, symlink-free form.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from .locations import DAGS_DIRECTORY, RUNTIME_PACKAGES, STATE_DIRECTORY
from .native_denials import watch_exceptions
from .scandir import OverlayScandirIterator
from .subprocesses import PROCESS_EVENTS, Subprocess, describe_subprocess
from .write_guard import GUARDED_EVENTS, WRITE_FLAGS, WriteGuard

FileFunction = Callable[..., Any]

_FORWARDING_PACKAGES = frozenset(("os", "glob", "pathlib", "genericpath", "posixpath", "contextlib", "zipfile"))
"""They access a file on behalf of their caller, so the access is attributed to that caller."""
_IMPORT_SYSTEM_PREFIXES = (
    "importlib._bootstrap",
    "_frozen_importlib",
    "zipimport",
    "importlib.metadata",
    "importlib_metadata",
    "pkg_resources",
)
"""They list the directories on `sys.path` in every parse, whatever the file depends on."""

# `FilePatcher` does not replace references in the checker's own modules.
_unpatched_listdir = os.listdir
_unpatched_stat = os.stat


class Overlay:
    """Implements the file functions for a dags directory with `edits` applied, without modifying that directory.

    `edits` has the format of `JobRequest`. A `handle_*` method for a file function receives the unpatched function as
    `original`, followed by `resolved_path` and the arguments of the call.
    """

    def __init__(self, edits: dict[str, str | None]) -> None:
        self.edits = edits
        self.root = os.path.realpath(DAGS_DIRECTORY)
        self.staged_paths = {
            f"{self.root}/{path}": staged_path and f"{STATE_DIRECTORY}/{staged_path}"
            for path, staged_path in edits.items()
        }
        """The staged file of each changed resolved path, or None if the change removes that path."""
        self.opened_paths: set[str] = set()
        """The resolved paths that were opened for reading through the overlay."""
        self.read_paths: set[str] = set()
        """The relative paths that the code of the DAG accessed. A directory that it listed ends with a slash."""
        self.lookup_paths: set[str] = set()
        """The relative paths that the import system or Airflow accessed or looked for, in the same format."""
        self.executed_paths: set[str] = set()
        """The relative paths of the modules in the dags directory that were executed."""
        self.inconclusive_reason: str | None = None
        """The last operation of the parse that a trial cannot reproduce, if there was one."""
        self.subprocesses: list[Subprocess] = []
        self.write_guard = WriteGuard(self.root, self.resolve_path)

        self._written_names = self._index_written_names()
        self._resolve_directory = functools.lru_cache(maxsize=None)(os.path.realpath)
        self._thread_state = threading.local()

    def _index_written_names(self) -> dict[str, set[str]]:
        """Return, for each ancestor directory of a written file, the names of its entries on the way to such a file."""
        written_names: dict[str, set[str]] = {}
        for resolved_path, staged_path in self.staged_paths.items():
            while staged_path and resolved_path != self.root:
                resolved_path, name = os.path.split(resolved_path)
                written_names.setdefault(resolved_path, set()).add(name)
        return written_names

    def resolve_path(self, path: Any, follow_symlinks: bool = True) -> str | None:
        """Return the resolved form of `path`. Without `follow_symlinks`, a symlink is resolved only in a parent.

        Return None for a file descriptor or an invalid path. Also return None for a reentrant call, which occurs
        because `os.path.realpath` calls the patched `os.lstat`.
        """
        if isinstance(path, int) or getattr(self._thread_state, "is_resolving", False):
            return None
        self._thread_state.is_resolving = True
        try:
            directory, name = os.path.split(os.path.join(os.getcwd(), os.fsdecode(path)))
            resolved_path = os.path.normpath(os.path.join(self._resolve_directory(directory), name))
            if follow_symlinks and resolved_path not in self.staged_paths and _is_symlink_on_disk(resolved_path):
                return os.path.realpath(resolved_path)
            return resolved_path
        except (TypeError, ValueError, OSError):
            return None
        finally:
            self._thread_state.is_resolving = False

    def is_covered(self, resolved_path: str | None) -> bool:
        """Return whether `resolved_path` is the dags directory or is under it, and outside the state directory."""
        terminated_path = f"{resolved_path}/"
        return terminated_path.startswith(f"{self.root}/") and not terminated_path.startswith(f"{self.root}/.dagagent/")

    def resolve_covered_path(self, path: Any) -> str | None:
        """Return the resolved form of `path` if the overlay covers it, or else None."""
        resolved_path = self.resolve_path(path)
        return resolved_path if self.is_covered(resolved_path) else None

    def resolve_code_path(self, code: object) -> str | None:
        """Return the resolved path of the source file of `code` if the overlay covers it, or else None."""
        file_path = getattr(code, "co_filename", "")
        return self.resolve_covered_path(file_path) if os.path.isabs(file_path) else None

    def get_relative_path(self, resolved_path: str) -> str:
        """Return the covered `resolved_path` relative to the dags directory."""
        return resolved_path[len(self.root) + 1 :]

    def _redirect_path(self, resolved_path: str, path: Any) -> Any:
        """Return the path to pass to the operating system instead of `path`.

        Raise FileNotFoundError if the change removes `path`, or if `path` is the bytecode of a changed module.
        """
        directory, name = os.path.split(resolved_path)
        source_path = f"{os.path.dirname(directory)}/{name.partition('.')[0]}.py"
        is_stale_bytecode = directory.endswith("/__pycache__") and source_path in self.staged_paths
        is_written_directory = resolved_path in self._written_names
        is_removed = self.staged_paths.get(resolved_path, path) is None and not is_written_directory
        if is_stale_bytecode or is_removed:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        if is_written_directory:
            return self.root  # The directory may not exist yet, so an existing one substitutes for it.
        return self.staged_paths.get(resolved_path, resolved_path if has_parent_reference(path) else path)

    def record_lookup(self, resolved_path: str | None, suffix: str = "") -> None:
        """Add `resolved_path` and `suffix` to `lookup_paths`, if the overlay covers that path."""
        if resolved_path and self.is_covered(resolved_path) and "/__pycache__" not in resolved_path:
            self.lookup_paths.add(self.get_relative_path(resolved_path) + suffix)

    def _record_read(self, resolved_path: str, suffix: str = "", *, is_open: bool = False) -> None:
        """Add `resolved_path` and `suffix` to `read_paths` or to `lookup_paths`, depending on the caller.

        An access by the import system counts only if `is_open` is true, since `import_lookups` records its searches.
        """
        if not self.is_covered(resolved_path):
            return
        module_name = str(_find_calling_frame(_FORWARDING_PACKAGES).f_globals.get("__name__"))
        if module_name.startswith(_IMPORT_SYSTEM_PREFIXES):
            if is_open:
                self.record_lookup(resolved_path)
        elif module_name.startswith("airflow."):
            self.record_lookup(resolved_path, suffix)
        else:
            self.read_paths.add(self.get_relative_path(resolved_path) + suffix)

    def handle_open(self, original: FileFunction, resolved_path: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Open the content that `path` has after the change. Raise PermissionError if `write_guard` denies a write."""
        if is_write_call(args, kwargs):
            self.write_guard.check_operation("open", "write", path)  # The audit event has only `resolved_path`.
            return original(resolved_path, *args, **kwargs)

        if resolved_path in self._written_names:
            self.inconclusive_reason = (
                "the file opens a file descriptor for a changed directory, which shows the content before the change"
            )
        self._record_read(resolved_path, is_open=True)
        self.opened_paths.add(resolved_path)
        redirected_path = self._redirect_path(resolved_path, path)
        file = original(redirected_path, *args, **kwargs)
        if redirected_path is not path:
            _set_file_name(file, path)
        return file

    def handle_stat(self, original: FileFunction, resolved_path: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the metadata that `original` reports for `path` after the change."""
        self._record_read(resolved_path)
        is_existing_directory = resolved_path in self._written_names and _is_directory_on_disk(resolved_path)
        redirected_path = resolved_path if is_existing_directory else self._redirect_path(resolved_path, path)
        return original(redirected_path, *args, **kwargs)

    def handle_access(self, original: FileFunction, resolved_path: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the result of `os.access` for `path` after the change."""
        try:
            return self.handle_stat(original, resolved_path, path, *args, **kwargs)
        except FileNotFoundError:
            return False

    def handle_listdir(self, original: FileFunction, resolved_path: str, path: Any) -> list[Any]:
        """Return the names in the directory `path` after the change."""
        self._record_read(resolved_path, suffix="/")
        written_names = self._written_names.get(resolved_path, set())
        if not written_names and resolved_path in self.staged_paths:
            # The change replaces this directory with a file, or removes it.
            error_number = errno.ENOTDIR if self.staged_paths[resolved_path] else errno.ENOENT
            raise OSError(error_number, os.strerror(error_number), os.fspath(path))

        is_new_directory = written_names and not _is_directory_on_disk(resolved_path)
        names_on_disk = [] if is_new_directory else _unpatched_listdir(resolved_path)
        unchanged_names = [
            name
            for name in names_on_disk
            if name not in written_names and f"{resolved_path}/{name}" not in self.staged_paths
        ]
        names = unchanged_names + sorted(written_names)
        return list(map(os.fsencode, names)) if isinstance(os.fspath(path), bytes) else names

    def handle_scandir(self, original: FileFunction, resolved_path: str, path: Any) -> OverlayScandirIterator:
        """Return the entries of the directory `path` after the change."""
        return OverlayScandirIterator(os.fspath(path), self.handle_listdir(original, resolved_path, path))

    def _watch_native_code(self) -> None:
        if self.write_guard.uses_landlock:
            watch_exceptions(self.resolve_covered_path, self.write_guard.record_denial)

    def handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record or deny `event` with `arguments`, if it concerns the dags directory. This is an audit hook."""
        if event == "sqlite3.connect" or (event == "import" and is_third_party_extension(arguments[1])):
            self._watch_native_code()
        if event in GUARDED_EVENTS:
            try:
                self.write_guard.check_event(event, arguments)
            except OSError as error:
                error.__traceback__ = None  # See `_PatchedFileFunction.__call__`.
                raise
        elif event == "exec":
            resolved_path = self.resolve_code_path(arguments[0])
            if resolved_path:
                self.executed_paths.add(self.get_relative_path(resolved_path))
                self.write_guard.restrict_startup()  # In cold mode, a plugin imports uploaded code before the parse.
        elif event in PROCESS_EVENTS:
            if process := describe_subprocess(event, arguments):
                self.subprocesses.append(process)
        elif event == "ctypes.dlsym" and self.resolve_code_path(_find_calling_frame(("ctypes",)).f_code):
            self.inconclusive_reason = (
                "the file calls native code through ctypes, which sees the dags directory without the change "
                "and cannot modify it"
            )
        elif event == "os.chdir" and self.resolve_covered_path(arguments[0]):
            self.inconclusive_reason = f"the file calls {event} in the dags directory, which a trial cannot simulate"


def has_parent_reference(path: Any) -> bool:
    """Return whether `path` has a `..` component.

    The operating system cannot resolve `new/../../include` if only the change creates `new`, so such a path must be
    replaced with its resolved form, even if it ends outside the dags directory.
    """
    return ".." in os.fsdecode(path).split("/")


def is_third_party_extension(file_path: object) -> bool:
    """Return whether `file_path` is that of an extension module outside the standard library."""
    return isinstance(file_path, str) and file_path.endswith(".so") and "/lib-dynload/" not in file_path


def is_write_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether `open` or `os.open` can modify a file, given the `args` after its path, and `kwargs`."""
    mode = args[0] if args else kwargs.get("flags", kwargs.get("mode", "r"))
    if isinstance(mode, int):
        return bool(mode & WRITE_FLAGS)
    return bool(set(mode) & set("wax+"))


def _find_calling_frame(skipped_packages: Collection[str]) -> FrameType:
    """Return the innermost frame that is neither the checker's nor in `skipped_packages`, or else the outermost."""
    frame = sys._getframe(1)
    while frame.f_back:
        package_name = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package_name not in skipped_packages and package_name not in RUNTIME_PACKAGES:
            break
        frame = frame.f_back
    return frame


def _is_symlink_on_disk(path: str) -> bool:
    try:
        return stat.S_ISLNK(_unpatched_stat(path, follow_symlinks=False).st_mode)
    except OSError:
        return False


def _is_directory_on_disk(resolved_path: str) -> bool:
    try:
        return stat.S_ISDIR(_unpatched_stat(resolved_path).st_mode)
    except OSError:
        return False


def _set_file_name(file: Any, path: Any) -> None:
    """Set `file.name` to `path`, so that the errors of a parser such as PyYAML do not name the staged file."""
    with contextlib.suppress(AttributeError):  # `os.open` returns an integer.
        binary_file = getattr(file, "buffer", file)
        getattr(binary_file, "raw", binary_file).name = os.fspath(path)
