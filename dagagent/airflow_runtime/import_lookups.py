"""Records the paths in the dags directory whose creation or removal would change the result of an import.

The import system lists a directory once and searches that listing, so its file accesses do not show these paths.
"""

from __future__ import annotations

import functools
import sys
from importlib.machinery import FileFinder, ModuleSpec
from typing import Any

from .overlay import Overlay


def record_import_lookups(overlay: Overlay) -> None:
    """Make the import system use `overlay`, and add the candidates of each module lookup to its `lookup_paths`."""
    sys.path_hooks.insert(0, functools.partial(_create_finder, overlay, list(sys.path_hooks)))
    # An existing finder has cached a listing without the change, and records nothing.
    # Only in cold mode can a package in the dags directory have one already.
    path_entries = list(sys.path_importer_cache) if overlay.executed_paths else sys.path
    for directory in filter(overlay.resolve_covered_path, path_entries):
        sys.path_importer_cache.pop(directory, None)


def _create_finder(overlay: Overlay, path_hooks: list[Any], path_entry: str) -> Any:
    """Return the finder that the first of `path_hooks` creates for `path_entry`. This is a path hook."""
    resolved_path = overlay.resolve_covered_path(path_entry)
    if resolved_path:
        overlay.record_lookup(resolved_path)  # The directory or the zip may not exist yet.
        for path_hook in path_hooks:
            try:
                finder = path_hook(path_entry)
            except ImportError:
                continue
            if isinstance(finder, FileFinder):
                vars(finder)["find_spec"] = functools.partial(_find_spec, overlay, resolved_path, finder.find_spec)
            return finder
    raise ImportError("not a directory or a zip in the dags directory", path=path_entry)


def _find_spec(overlay: Overlay, directory: str, find_spec: Any, module_name: str, *args: Any) -> ModuleSpec | None:
    """Record the candidates for `module_name` in the resolved `directory`, and return the result of `find_spec`."""
    stem = f"{directory}/{module_name.rpartition('.')[2]}"
    for candidate_path in (stem, f"{stem}.py", f"{stem}/__init__.py"):
        overlay.record_lookup(candidate_path)
    spec: ModuleSpec | None = find_spec(module_name, *args)
    if spec and spec.origin:  # It can be bytecode or an extension module.
        overlay.record_lookup(overlay.resolve_path(spec.origin))
    return spec
