"""Finds the imports in function bodies that the deletion of a module breaks. No parse reveals them.

The search starts at the deleted modules and follows the reverse indexes of the graph, so its cost depends on the
number of their importers, and not on the number of files. Module names use slashes, as in the graph.
"""

from collections.abc import Callable
from typing import NamedTuple

from dagagent import paths
from dagagent.analysis.dependency_graph import DependencyGraph, get_absolute_name, list_module_names
from dagagent.paths import DagPath


class BrokenImport(NamedTuple):
    """The remaining files that need a deleted module when a task runs."""

    importers: set[DagPath]
    """The files that import the module themselves."""
    indirect_importers: set[DagPath]
    """The other files, which import in a function a module whose top-level code needs the deleted one."""


class BrokenImportFinder:
    """Searches `graph`, which must include the change. `has_directory` returns whether a directory exists after it."""

    def __init__(self, graph: DependencyGraph, has_directory: Callable[[DagPath], bool]) -> None:
        self._graph = graph
        self._has_directory = has_directory
        self._importers_by_module: dict[DagPath, tuple[set[DagPath], set[DagPath]]] = {}
        """The results of `_find_importers` for the modules that remain."""

    def find_broken_import(self, deleted_path: DagPath) -> BrokenImport | None:
        """Return the files whose functions fail without the module `deleted_path`, or None if there are none."""
        function_importers, top_level_importers = self._find_importers(deleted_path, self._is_broken)
        indirect_importers: set[DagPath] = set()
        # These modules can no longer be imported. Without a function that imports one, only a parse can fail.
        visited_paths = set(top_level_importers)
        stack = list(visited_paths)
        while stack:
            path = stack.pop()
            if path not in self._importers_by_module:
                self._importers_by_module[path] = self._find_importers(path, self._may_import)
            functions, modules = self._importers_by_module[path]
            indirect_importers |= functions
            stack += modules - visited_paths
            visited_paths |= modules
        if not indirect_importers:
            return BrokenImport(function_importers, set()) if function_importers else None
        importers = function_importers | top_level_importers
        return BrokenImport(importers, indirect_importers - importers)

    def _find_importers(
        self, path: DagPath, is_match: Callable[[DagPath, str, DagPath, str], bool]
    ) -> tuple[set[DagPath], set[DagPath]]:
        """Return the files with an import of `path` that satisfies `is_match`: in a function, and at the top level."""
        function_importers: set[DagPath] = set()
        top_level_importers: set[DagPath] = set()
        for name in list_module_names(path):
            for importer in self._graph.find_importers_of_name(name):
                runtime = self._graph.get_summary(importer).runtime
                for references, importers in (
                    (runtime.function_imports, function_importers),
                    (runtime.top_level_imports, top_level_importers),
                ):
                    if any(is_match(importer, reference, path, name) for reference in references.split()):
                        importers.add(importer)
        return function_importers, top_level_importers

    def _may_import(self, importer: DagPath, reference: str, path: DagPath, name: str) -> bool:
        """Return whether the import of `reference` in `importer` may load `path` as the module `name`."""
        if not paths.is_under(f"{get_absolute_name(importer, reference)}/", name):
            return False
        search_directory = _get_search_directory(path, name)
        if reference.startswith("."):
            return search_directory == paths.ROOT
        return paths.is_under(importer, search_directory) or self._graph.get_summary(importer).extends_path

    def _is_broken(self, importer: DagPath, reference: str, deleted_path: DagPath, name: str) -> bool:
        """Return whether the import of `reference` in `importer` fails without `deleted_path`, the module `name`."""
        if not self._may_import(importer, reference, deleted_path, name):
            return False
        if self._has_replacement(importer, deleted_path, name):
            return False
        search_directory = _get_search_directory(deleted_path, name)
        full_name = get_absolute_name(importer, reference)
        full_path = paths.join(search_directory, full_name)
        # A directory without an `__init__.py` is a namespace package, which has submodules but no other attributes.
        if self._has_directory(full_path) or self._graph.has_module(DagPath(f"{full_path}.py")):
            return False
        module_name, _, attribute = reference.partition(":")
        if full_name == name:
            return not (attribute and self._is_bound_in_parent(importer, full_path))
        if get_absolute_name(importer, module_name) == name:
            return True
        # The reference is to a submodule, whose own deletion is reported, unless `name` is no longer a package.
        return not deleted_path.endswith("/__init__.py")

    def _has_replacement(self, importer: DagPath, deleted_path: DagPath, name: str) -> bool:
        """Return whether another file is the module `name` in `importer`, in place of `deleted_path`.

        The directories that `importer` adds to `sys.path` are unknown. The nearest one is assumed.
        """

        def count_common_parents(path: DagPath) -> int:
            return sum(paths.is_under(path, directory) for directory in paths.iter_parents(importer))

        extends_path = self._graph.get_summary(importer).extends_path
        return any(
            _get_search_directory(path, name) in (paths.ROOT, _get_search_directory(deleted_path, name))
            or (extends_path and count_common_parents(path) >= count_common_parents(deleted_path))
            for path in self._graph.resolve_module(importer, name)
        )

    def _is_bound_in_parent(self, importer: DagPath, full_path: DagPath) -> bool:
        """Return whether the parent module of `full_path` has a global of that name, and is not `importer` itself."""
        parent_name, binding = paths.get_parent(full_path), f" {paths.get_basename(full_path)}="
        parent_paths = {DagPath(f"{parent_name}/__init__.py"), DagPath(f"{parent_name}.py")} - {importer}
        summaries = map(self._graph.get_summary, filter(self._graph.has_module, parent_paths))
        return any(binding in f" {summary.runtime.bindings}" for summary in summaries)


def _get_search_directory(path: DagPath, name: str) -> DagPath:
    """Return the directory that must be on `sys.path` for `path` to be the module `name`."""
    return DagPath(list_module_names(path)[0].removesuffix(name).removesuffix("/"))
