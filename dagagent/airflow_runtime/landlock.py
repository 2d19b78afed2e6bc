"""Restricts file system writes with Linux's Landlock, which needs no privilege and applies to descendant processes.

A Landlock rule can only grant access, and it applies to a whole hierarchy. To protect a path, the ruleset therefore
grants access to every sibling of that path and of its ancestors. As a side effect, no entry can be created, renamed or
removed directly in those ancestors. Landlock does not restrict modes, owners, timestamps or extended attributes.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Iterator, Set

try:
    import ctypes
except ImportError:  # CPython can be built without libffi.
    _syscall = _prctl = None
else:
    _libc = ctypes.CDLL(None)
    _syscall, _prctl = getattr(_libc, "syscall", None), getattr(_libc, "prctl", None)

# See landlock(7). The numbers are the same on every architecture except Alpha and MIPS.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

_ACCESS_WRITE_FILE = 1 << 1
_ACCESS_REMOVE_AND_MAKE = 0b111111111 << 4
"""The rights from `LANDLOCK_ACCESS_FS_REMOVE_DIR` to `LANDLOCK_ACCESS_FS_MAKE_SYM`."""
_ACCESS_REFER = 1 << 13
"""Since ABI version 2. Without a rule that grants it, every rename or link between two directories fails."""
_ACCESS_TRUNCATE = 1 << 14
"""Since ABI version 3."""

# `FilePatcher` does not replace references in the checker's own modules.
_unpatched_open = os.open
_unpatched_scandir = os.scandir


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    if sys.platform != "linux" or not (_syscall and _prctl):
        return 0
    return max(_call_kernel(_CREATE_RULESET, 0, 0, _CREATE_RULESET_VERSION), 0)


def deny_writes(protected_paths: Set[str], exempt_directories: Set[str]) -> set[str] | None:
    """Irreversibly deny this thread and its descendants every write to the symlink-free `protected_paths`.

    `exempt_directories` remain writable. Return the roots of all writable hierarchies, or None without Landlock.
    """
    abi_version = get_abi_version()
    if not abi_version or not _prctl:
        return None
    file_access = _ACCESS_WRITE_FILE | (_ACCESS_TRUNCATE if abi_version >= 3 else 0)
    directory_access = file_access | _ACCESS_REMOVE_AND_MAKE | (_ACCESS_REFER if abi_version >= 2 else 0)
    ruleset_attributes = struct.pack("=Q", directory_access)
    ruleset = _call_kernel(_CREATE_RULESET, ruleset_attributes, len(ruleset_attributes), 0)
    if ruleset < 0:
        return None
    try:
        rules = [*_list_siblings(protected_paths), *((path, True) for path in exempt_directories)]
        writable_paths = {
            path
            for path, is_directory in rules
            if _add_rule(ruleset, path, directory_access if is_directory else file_access)
        }
        _prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        return writable_paths if _call_kernel(_RESTRICT_SELF, ruleset, 0) == 0 else None
    finally:
        os.close(ruleset)


def list_ancestors(path: str) -> Iterator[str]:
    """Yield the ancestor directories of the absolute, normalized `path`, from its parent to the root."""
    while path.strip("/"):
        path = path.rpartition("/")[0] or "/"
        yield path


def _list_siblings(protected_paths: Set[str]) -> list[tuple[str, bool]]:
    """Return each sibling of `protected_paths` and of their ancestors, and whether it is a directory."""
    outermost_paths = {path for path in protected_paths if protected_paths.isdisjoint(list_ancestors(path))}
    ancestors = {ancestor for path in outermost_paths for ancestor in list_ancestors(path)}
    siblings = []
    for ancestor in ancestors:
        with contextlib.suppress(OSError), _unpatched_scandir(ancestor) as entries:
            siblings += [
                (entry.path, entry.is_dir(follow_symlinks=False))
                for entry in entries
                if not (entry.is_symlink() or entry.path in ancestors or entry.path in outermost_paths)
            ]
    return siblings


def _add_rule(ruleset: int, path: str, access: int) -> bool:
    """Grant `access` to the hierarchy at `path` in the descriptor `ruleset`, and return whether that succeeded."""
    try:
        descriptor = _unpatched_open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return False
    status = _call_kernel(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
    os.close(descriptor)
    return status == 0


def _call_kernel(*arguments: int | bytes) -> int:
    """Call syscall(2), which reads each of `arguments` as a `long` or a pointer. Return -1 on failure."""
    assert _syscall
    return int(_syscall(*[ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]))
