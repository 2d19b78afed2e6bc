"""Replaces Python's file functions with wrappers that route calls to an overlay."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from .locations import is_runtime_module
from .overlay import FileFunction, Overlay, has_parent_reference, is_write_call
from .write_guard import build_absolute_path

_OPTIONAL_METADATA_FUNCTIONS = ("statvfs", "listxattr", "getxattr")
"""`shutil` uses these functions of `os`. Only Linux has the last two."""
_UNAUDITED_FUNCTIONS = ("mkfifo", "mknod")
"""These functions of `os` create a file, and raise no audit event."""


class FilePatcher:
    """Owns the patches of this process, and the overlay to which they route."""

    def __init__(self) -> None:
        self.active_overlay: Overlay | None = None
        """Set only in a worker. While it is None, the patched functions behave like the originals."""

    def install_patches(self) -> None:
        """Replace every module-level reference to a file function, except in the checker's own modules.

        Call this before Airflow is imported, since a library can store a reference where it cannot be replaced later.
        """
        patches_by_id = {
            id(original): _PatchedFileFunction(self, original, handler) for original, handler in _map_handlers().items()
        }
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            functions.update([patches_by_id[id(function)] for function in functions if id(function) in patches_by_id])
        for module_name, module in list(sys.modules.items()):
            if is_runtime_module(module_name):
                continue
            for name, value in list(vars(module).items()):
                if id(value) in patches_by_id:
                    setattr(module, name, patches_by_id[id(value)])


def _map_handlers() -> dict[FileFunction, Callable[..., Any] | None]:
    """Return the method of `Overlay` that handles each file function, or None for `_UNAUDITED_FUNCTIONS`."""
    handlers: dict[FileFunction, Callable[..., Any] | None] = {
        builtins.open: Overlay.handle_open,
        io.open_code: Overlay.handle_open,
        os.open: Overlay.handle_open,
        os.stat: Overlay.handle_stat,
        os.lstat: Overlay.handle_stat,
        os.access: Overlay.handle_access,
        os.listdir: Overlay.handle_listdir,
        os.scandir: Overlay.handle_scandir,
    }
    for name in _OPTIONAL_METADATA_FUNCTIONS:
        if hasattr(os, name):
            handlers[getattr(os, name)] = Overlay.handle_stat
    return handlers | {getattr(os, name): None for name in _UNAUDITED_FUNCTIONS if hasattr(os, name)}


class _PatchedFileFunction:
    """Calls `handler` on the active overlay of `patcher` for a path that it covers, and otherwise `original`.

    It is an object and not a Python function because, like the built-in that it replaces, it must not bind as a method
    when it is stored in a class.
    """

    def __init__(self, patcher: FilePatcher, original: FileFunction, handler: Callable[..., Any] | None) -> None:
        self._patcher = patcher
        self._original = original
        self._handler = handler
        functools.update_wrapper(self, original)

    def __reduce__(self) -> str:
        """Pickle by name, like the original function."""
        return self._original.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        overlay = self._patcher.active_overlay
        try:
            return self._call_with_overlay(overlay, args, kwargs) if overlay else self._original(*args, **kwargs)
        except Exception as error:
            # Airflow reports only the last two frames, so the checker's would displace the line of the DAG file.
            traceback = error.__traceback__
            while traceback and is_runtime_module(str(traceback.tb_frame.f_globals.get("__name__"))):
                traceback = traceback.tb_next
            error.__traceback__ = traceback
            if sys.version_info < (3, 11):
                raise error  # This adds one frame. There, a bare `raise` would restore the whole traceback.
            raise

    def _call_with_overlay(self, overlay: Overlay, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = args[0] if args else kwargs.pop("file", None) or kwargs.pop("path", None) or "."
        dir_fd = kwargs.get("dir_fd")
        if self._handler is None:
            overlay.write_guard.check_operation(f"os.{self._original.__name__}", "create", path, dir_fd)
        elif dir_fd is not None:
            if self._handler is Overlay.handle_open and is_write_call(args[1:], kwargs):
                path = build_absolute_path(path, dir_fd)  # The audit event of `os.open` omits `dir_fd`.
        else:
            follow_symlinks = self._original.__name__ != "lstat" and kwargs.get("follow_symlinks", True)
            resolved_path = overlay.resolve_path(path, follow_symlinks)
            if overlay.is_covered(resolved_path) or (resolved_path and has_parent_reference(path)):
                return self._handler(overlay, self._original, resolved_path, path, *args[1:], **kwargs)
        return self._original(path, *args[1:], **kwargs)
