"""Redacts from error text the paths and source lines of the files outside a token's prefix.

Airflow may mount the dags directory at a different path than the agent. That mount point is inferred from the
absolute paths in the text that end in an indexed path. A traceback frame is retained only if it is known to be under
the prefix or in a library, so a frame of a deleted file outside the prefix is redacted too.

A warning or the summary of an error has no frames, and may contain no indexed path. In such a text, an absolute path
counts as a path in the dags directory from its first segment that is the name of a top-level directory.
"""

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property

from dagagent import paths
from dagagent.access import OUTSIDE_PREFIX, Principal
from dagagent.filesystem.index import FileIndex

PLACEHOLDER = f"<{OUTSIDE_PREFIX}>"

# The lines of an exception group are indented with vertical bars.
_INDENTATION_CHARACTERS = " |"
_FRAME_PATTERN = re.compile(r'[ |]*File "([^"\n]+)", line \d+')
_TRACEBACK_HEADER_PATTERN = re.compile(
    r"[ |+]*((Exception Group )?Traceback \(most recent|During handling of the above|The above exception was)"
)
# PyYAML quotes the source line of an error, but reports no file name if its input was a string.
_ANONYMOUS_YAML_LOCATION_PATTERN = re.compile(r'[ |]*in "<[\w ]+>", line \d+')
_LIBRARY_PATH_PATTERN = re.compile(r"^<|/(site|dist)-packages/|/lib/python3")
# A quoted path may contain spaces, so quoted text is matched first, and then individual words.
# The last pattern splits words further, at characters that are rare in a path, as in `file=[a/b.py]`.
_PATH_PATTERNS = (
    re.compile(r"""(?<=["'(])[^"'()\n]+(?=["')])"""),
    re.compile(r"""[^\s"'(),:;]*[^\s"'(),:;.]"""),
    re.compile(r"""(?<=[=`<\[{])[^\s"'(),:;=`<>\[\]{}]*[^\s"'(),:;=`<>\[\]{}.]"""),
)


def redact_text(text: str, principal: Principal, index: FileIndex) -> str:
    """Return `text` with a placeholder for each path that `principal` may not access, and without its source lines.

    The paths in `index` identify the references to the dags directory in `text`.
    """
    return "\n".join(_Redactor(text, principal, index).redact_lines())


class _Redactor:
    """Redacts one text, using the mount points of the dags directory that it infers from that text."""

    def __init__(self, text: str, principal: Principal, index: FileIndex) -> None:
        self._text = text
        self._principal = principal
        self._entries = index.entries
        agent_mount = f"{index.dags_directory.path}/"
        candidates = {candidate for pattern in _PATH_PATTERNS for candidate in pattern.findall(text)}
        inferred_mounts = {self._infer_mount(path) for path in candidates if not path.startswith(agent_mount)}
        self._mounts = [agent_mount, *sorted(filter(None, inferred_mounts), key=len)]
        self._is_mount_known = len(self._mounts) > 1 or agent_mount in text

    @cached_property
    def _top_level_directories(self) -> set[str]:
        # `list` copies the keys atomically. Another thread may modify the index during a loop in Python.
        return {path.partition("/")[0] for path in list(self._entries) if "/" in path}

    def _infer_mount(self, path: str) -> str | None:
        """Return the part of the absolute `path` that precedes an indexed path, or None if there is no such part."""
        if not path.startswith("/") or _LIBRARY_PATH_PATTERN.search(path):
            return None
        for suffix in _list_suffixes(path):
            if suffix in self._entries:
                return path.removesuffix(suffix)
        return None

    def redact_lines(self) -> Iterator[str]:
        """Yield the redacted lines, without those that may quote a file that the principal may not access.

        A location is a traceback frame or a YAML position. The more deeply indented lines after it quote its file. An
        exception message can quote a file in any format, so its lines after an inaccessible path are omitted.
        """
        location_depth = None
        is_suppressing = False
        for line in self._text.split("\n"):
            depth = len(line) - len(line.lstrip(_INDENTATION_CHARACTERS))
            if location_depth is not None and depth > location_depth:
                if not is_suppressing:
                    yield self._redact_paths(line)
                continue
            if location_depth is not None or _TRACEBACK_HEADER_PATTERN.match(line):
                location_depth, is_suppressing = None, False
            if frame_match := _FRAME_PATTERN.match(line):
                location_depth = depth
                is_suppressing = not self._is_visible_frame(frame_match[1])
                yield f'{line[:depth]}File "{PLACEHOLDER}"' if is_suppressing else line
            elif not is_suppressing:
                redacted_line = self._redact_paths(line)
                location_depth = depth if _ANONYMOUS_YAML_LOCATION_PATTERN.match(line) else None
                is_suppressing = redacted_line != line or location_depth is not None
                yield redacted_line

    def _redact_paths(self, line: str) -> str:
        for pattern in _PATH_PATTERNS:
            line = pattern.sub(self._redact_match, line)
        return line

    def _strip_mount(self, path: str) -> str | None:
        """Return `path` relative to the dags directory, or None if it is not under a known mount point."""
        normalized_path = posixpath.normpath(path)
        for mount in self._mounts:
            if normalized_path.startswith(mount):
                return normalized_path.removeprefix(mount)
        return None

    def _strip_unknown_mount(self, path: str) -> str | None:
        """Return the longest suffix of the absolute `path` that starts with a top-level directory, if there is one."""
        if self._is_mount_known or not self._principal.prefix or _LIBRARY_PATH_PATTERN.search(path):
            return None
        if path.startswith("//"):  # The remainder of a URL.
            return None
        suffixes = _list_suffixes(posixpath.normpath(path))
        return next((suffix for suffix in suffixes if suffix.partition("/")[0] in self._top_level_directories), None)

    def _is_visible_frame(self, path: str) -> bool:
        if relative_path := self._strip_mount(path):
            return self._principal.can_access(relative_path)
        return bool(_LIBRARY_PATH_PATTERN.search(path)) or any(map(self._principal.can_access, _list_suffixes(path)))

    def _redact_match(self, match: re.Match[str]) -> str:
        """Return the placeholder if `match` is an inaccessible path in the dags directory, or else the matched text."""
        candidate = match[0]
        if candidate.startswith("/"):
            path = self._strip_mount(candidate) or self._strip_unknown_mount(candidate)
        else:  # A bare word such as `.airflowignore` is usually not a reference to the top-level file of that name.
            is_path = "/" in candidate or paths.is_source(candidate) or paths.is_zip(candidate)
            path = candidate if is_path and candidate in self._entries else None
        return PLACEHOLDER if path and not self._principal.can_access(f"{path}/") else candidate


def _list_suffixes(path: str) -> list[str]:
    """Return the trailing segments of `path` that could be a path in the dags directory, longest first."""
    start = max(len(path) - paths.MAX_PATH_BYTES - 1, 0)
    return [path[index + 1 :] for index in range(start, len(path)) if path[index] == "/"]
