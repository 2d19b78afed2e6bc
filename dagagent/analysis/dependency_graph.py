"""Tracks the dependencies between files, and infers from them which modules may build DAGs.

A file depends on the modules that it imports and on the files that it may read while Airflow parses it. Side effects
propagate from a module to its importers: its `on_import` effects to all of them, and its `on_use` effects to those
whose top-level code references one of its names.

Each query takes a collection of files, and traverses the relevant subgraph once for all of them.

Module names in the graph use slashes: `lib/util` is the module `lib.util`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Literal

from msgspec import Struct

from dagagent import paths
from dagagent.analysis import file_access
from dagagent.analysis.module_summary import ModuleSummary, SideEffects, is_reserved_module_name
from dagagent.analysis.scopes import MAX_NAME_PARTS
from dagagent.paths import DagPath

type Role = Literal["helper", "static", "computed"]
"""`helper`: appears to build no DAG. `static`: all its DAG ids are constants. `computed`: may define other ids."""
type _EffectPredicate = Callable[[DagPath, SideEffects], bool]
type _ReverseIndex = defaultdict[str, set[DagPath]]

_MODULE_SUFFIXES = (".py", "/__init__.py")


class ModuleClassification(Struct, frozen=True, gc=False):
    """The properties of a file that depend on the other files in the graph."""

    role: Role
    is_imported: bool
    imported_dag_files: tuple[DagPath, ...]
    """The imported modules that build DAGs themselves. Airflow attributes those DAGs to both files."""
    may_grant_access: bool = False
    """Whether the file, or a module that it imports, may set the `access_control` of a DAG."""


class DependencyGraph:
    """The module summaries of a dags directory, with reverse indexes of their imports and file reads."""

    def __init__(self) -> None:
        self._summaries: dict[DagPath, ModuleSummary] = {}
        self._modules_by_short_name: dict[str, list[DagPath]] = {}
        """The modules to which each name can refer if a subdirectory is on `sys.path`."""
        self._importers_by_name: _ReverseIndex = defaultdict(set)
        self._runtime_importers_by_name: _ReverseIndex = defaultdict(set)
        """The imports that are missing from `_importers_by_name`, such as a call of `import_module` in a task."""
        self._readers_by_pattern: _ReverseIndex = defaultdict(set)
        self._readers_by_location: _ReverseIndex = defaultdict(set)
        """The files whose trial read each file or listed each directory."""

    def set_module(self, path: DagPath, summary: ModuleSummary | None) -> None:
        """Add or replace the `summary` of the module at `path`, or remove the module if `summary` is None."""
        old_summary = self._summaries.pop(path, None)
        if old_summary:
            for reverse_index, key in self._list_index_keys(path, old_summary):
                reverse_index[key].discard(path)
                if not reverse_index[key]:
                    del reverse_index[key]
        if summary:
            self._summaries[path] = summary
            for reverse_index, key in self._list_index_keys(path, summary):
                reverse_index[key].add(path)
        if summary and not old_summary:
            self._add_short_names(path)
        elif old_summary and not summary:
            self._remove_short_names(path)

    def has_module(self, path: DagPath) -> bool:
        """Return whether `path` is in the graph."""
        return path in self._summaries

    def get_summary(self, path: DagPath) -> ModuleSummary:
        """Return the summary of `path`, which must be in the graph."""
        return self._summaries[path]

    def find_importers_of_name(self, name: str) -> set[DagPath]:
        """Return the files that import the module `name` or a submodule, in a parse or later. It need not exist."""
        return {*self._importers_by_name.get(name, ()), *self._runtime_importers_by_name.get(name, ())}

    def record_file_reads(self, reader: DagPath, locations: Iterable[str]) -> None:
        """Record the `locations` that a trial of `reader` read: files, and listed directories with a trailing slash."""
        for location in locations:
            self._readers_by_location[location].add(reader)

    def get_file_reads(self) -> dict[DagPath, list[str]]:
        """Return the locations from `record_file_reads`, for each reader that is in the graph."""
        locations_by_reader = defaultdict(list)
        for location, readers in self._readers_by_location.items():
            for reader in readers & self._summaries.keys():
                locations_by_reader[reader].append(location)
        return dict(locations_by_reader)

    def find_dependents(self, changed_paths: Collection[DagPath]) -> set[DagPath]:
        """Return `changed_paths` and the files whose parse result may depend on them.

        The path of a directory ends in a slash.
        """
        dependents = self._find_readers_and_importers(changed_paths)
        # A YAML spec can reference a helper, such as an operator's module. The readers of the spec import that helper.
        spec_paths: set[DagPath] = set()
        for path in dependents:
            if not self._is_dag_file(path) and (module_names := list_module_names(path)):
                pattern = f"{paths.get_basename(module_names[0])}.py"
                spec_paths.update(filter(paths.is_yaml, self._readers_by_pattern.get(pattern, ())))
        if spec_paths:
            dependents |= self._find_readers_and_importers(spec_paths)
        return dependents

    def find_read_keys(self, files: Iterable[DagPath]) -> set[str]:
        """Return the patterns and locations that a parse of `files` may read.

        The parse depends on a data file if the result contains one of that file's `list_read_keys`.
        """
        modules = {path for path in self.find_import_closure(files) if path in self._summaries}
        keys = {location for location, readers in self._readers_by_location.items() if not readers.isdisjoint(modules)}
        patterns = {pattern for path in modules for pattern in _collect_read_patterns(self._summaries[path])}
        for pattern in patterns:
            candidates = self._readers_by_pattern[pattern] & modules
            if self._find_files_with_effect(candidates, partial(self._may_read_patterns, {pattern}), within=modules):
                keys.add(pattern)
        return keys

    def find_import_closure(self, files: Iterable[DagPath]) -> set[DagPath]:
        """Return `files` and the modules that they import, directly or indirectly."""
        return _compute_closure(files, self._list_direct_imports)

    def classify_modules(
        self, files: Collection[DagPath], is_parsed: Callable[[DagPath], bool]
    ) -> dict[DagPath, ModuleClassification]:
        """Return the classification of each of `files`. `is_parsed` returns whether Airflow parses a path."""
        modules = self.find_import_closure(path for path in files if path in self._summaries)
        imported_modules = {path for path in modules if self._list_direct_importers(path, limit=1)}
        dag_builders = self._find_files_with_effect(modules, lambda _, effects: effects.builds_dags, within=modules)
        package_callers = self._find_files_with_effect(modules, self._has_external_calls, within=modules)
        access_setters = [path for path in modules if self._summaries[path].may_grant_access]
        access_granters = self._find_importer_closure(access_setters, within=modules)

        dag_files_by_importer: defaultdict[DagPath, set[DagPath]] = defaultdict(set)
        for builder in dag_builders & imported_modules:
            if self._summaries[builder].on_import.builds_dags or is_parsed(builder):
                for importer in self._find_importer_closure([builder]) - {builder}:
                    dag_files_by_importer[importer].add(builder)

        def get_role(path: DagPath) -> Role:
            summary = self._summaries.get(path)
            if summary is None:
                return "helper"
            if summary.on_import.builds_dags:
                return "computed" if summary.has_computed_dag_ids or self._may_build_dags_indirectly(path) else "static"
            # A module that may build DAGs is assumed to be a DAG file, unless another file imports it.
            may_build_dags = path in dag_builders or path in package_callers or path in dag_files_by_importer
            return "computed" if may_build_dags and path not in imported_modules else "helper"

        return {
            path: ModuleClassification(
                role=get_role(path),
                is_imported=path in imported_modules,
                imported_dag_files=tuple(sorted(dag_files_by_importer.get(path, ()))),
                may_grant_access=path in access_granters,
            )
            for path in files
        }

    def resolve_module(self, importer: DagPath, name: str) -> Collection[DagPath]:
        """Return the files to which the module `name` may refer in `importer`.

        Airflow adds the dags directory to `sys.path`, and a DAG file may add one of its own parent directories. If the
        module is in none of those, other code may have extended `sys.path`, so every module with that name matches.
        """
        short_name_matches = self._modules_by_short_name.get(name, [])
        search_directories = (paths.ROOT, *paths.iter_parents(importer)) if short_name_matches else (paths.ROOT,)
        candidates = (
            paths.join(directory, name + suffix) for directory in search_directories for suffix in _MODULE_SUFFIXES
        )
        parent_matches = [path for path in candidates if path in self._summaries]
        if self._summaries[importer].extends_path:
            return parent_matches + short_name_matches
        if parent_matches or is_reserved_module_name(name.partition("/")[0]):
            return parent_matches
        return short_name_matches

    def _add_short_names(self, path: DagPath) -> None:
        for name in list_module_names(path)[1:]:
            self._modules_by_short_name.setdefault(name, []).append(path)

    def _remove_short_names(self, path: DagPath) -> None:
        for name in list_module_names(path)[1:]:
            self._modules_by_short_name[name].remove(path)
            if not self._modules_by_short_name[name]:
                del self._modules_by_short_name[name]

    def _list_index_keys(self, path: DagPath, summary: ModuleSummary) -> list[tuple[_ReverseIndex, str]]:
        """Return each reverse index and key under which the module at `path` is listed."""
        imported_names = _expand_imports(path, summary.imports)
        runtime_names = _expand_imports(path, summary.runtime.function_imports.split()) - imported_names
        return [
            *((self._importers_by_name, name) for name in imported_names),
            *((self._runtime_importers_by_name, name) for name in runtime_names),
            *((self._readers_by_pattern, pattern) for pattern in _collect_read_patterns(summary)),
        ]

    def _find_readers_and_importers(self, changed_paths: Collection[DagPath]) -> set[DagPath]:
        """Return `changed_paths`, the files that may read them, and the direct and indirect importers of both."""
        direct_dependents = {*changed_paths}
        direct_dependents |= self._find_inferred_readers(changed_paths)
        direct_dependents |= self._find_observed_readers(changed_paths)
        for path in changed_paths:
            if path.endswith("/"):
                direct_dependents.update(self._iter_namespace_importers(path.removesuffix("/")))
        return self._find_importer_closure(direct_dependents)

    def _find_inferred_readers(self, changed_paths: Collection[DagPath]) -> set[DagPath]:
        """Return the files that may read one of `changed_paths` on import, according to static analysis."""
        patterns: set[str] = set()
        for path in changed_paths:
            if paths.is_ignore_file(path):
                continue
            if self._is_dag_file(path):
                # Code that is loaded by a computed name is assumed to be a helper, and not another DAG file.
                patterns.add(paths.get_basename(path))
            else:
                patterns.update(file_access.list_matching_patterns(path))
        candidates = {reader for pattern in patterns for reader in self._readers_by_pattern.get(pattern, ())}
        return self._find_files_with_effect(candidates, partial(self._may_read_patterns, patterns))

    def _find_observed_readers(self, changed_paths: Collection[DagPath]) -> set[DagPath]:
        """Return the files whose trial read one of `changed_paths`."""
        locations: set[str] = set(changed_paths)
        for path in changed_paths:
            # A loader that lists the whole dags directory depends on its data files, but not on every other DAG file.
            if not paths.is_source(path):
                locations.update(_list_read_locations(path))
        readers = {reader for location in locations for reader in self._readers_by_location.get(location, ())}
        return readers & self._summaries.keys()

    def _iter_namespace_importers(self, directory: str) -> Iterator[DagPath]:
        """Yield the files that may import `directory` as a namespace package, from the root or through `sys.path`.

        Python prefers a module of the same name to a namespace package, anywhere on `sys.path`.
        """
        for name in list_module_names(DagPath(f"{directory}.py")):
            if is_reserved_module_name(name.partition("/")[0]):
                continue
            for importer in self._importers_by_name.get(name, ()):
                if name == directory or not self.resolve_module(importer, name):
                    yield importer

    def _is_dag_file(self, path: DagPath) -> bool:
        return path in self._summaries and bool(self._summaries[path].unconditional_dag_ids)

    def _may_read_patterns(self, patterns: set[str], path: DagPath, effects: SideEffects) -> bool:
        """Return whether the `effects` of the module at `path` may read a file that matches `patterns`."""
        if not patterns.isdisjoint(effects.read_patterns):
            return True
        return file_access.ANY_DATA in patterns and self._has_external_calls(path, effects)

    def _has_external_calls(self, path: DagPath, effects: SideEffects) -> bool:
        """Return whether the `effects` of the module at `path` call an unknown package outside the dags directory."""
        for package in effects.called_packages:
            dotted_names = [name for name in effects.used_names if name.partition(".")[0] == package]
            if not self._resolve_imports(path, dotted_names):
                return True
        return False

    def _may_build_dags_indirectly(self, path: DagPath) -> bool:
        """Return whether the top-level code of `path` may build DAGs through another module or an external package."""
        if self._has_external_calls(path, self._summaries[path].on_import):
            return True
        used_effects = (self._summaries[module].on_use for module in self._list_modules_used_on_import(path))
        return any(effects.builds_dags or effects.called_packages for effects in used_effects)

    def _find_files_with_effect(
        self, candidates: Collection[DagPath], has_effect: _EffectPredicate, within: Collection[DagPath] | None = None
    ) -> set[DagPath]:
        """Return the files whose top-level code has an effect, either directly or by using a module that has it.

        `has_effect` is evaluated only for `candidates`. If `within` is set, only importers in it are considered.
        """
        direct_matches = {path for path in candidates if has_effect(path, self._summaries[path].on_import)}
        on_use_matches = (path for path in candidates if has_effect(path, self._summaries[path].on_use))
        # A module can re-export any name that it imports, so its importers also have the effect on use.
        providers = self._find_importer_closure(on_use_matches, within)
        users = {path for path in providers if not providers.isdisjoint(self._list_modules_used_on_import(path))}
        return direct_matches | users

    def _find_importer_closure(
        self, modules: Iterable[DagPath], within: Collection[DagPath] | None = None
    ) -> set[DagPath]:
        """Return `modules` and their direct and indirect importers. If `within` is set, skip importers outside it."""

        def list_importers(path: DagPath) -> list[DagPath]:
            return [importer for importer in self._list_direct_importers(path) if within is None or importer in within]

        return _compute_closure(modules, list_importers)

    def _list_direct_importers(self, path: DagPath, limit: int | None = None) -> list[DagPath]:
        importers = []
        for name in list_module_names(path):
            for importer in self._importers_by_name.get(name, ()):
                if importer != path and path in self.resolve_module(importer, name):
                    importers.append(importer)
                    if len(importers) == limit:
                        return importers
        return importers

    def _list_direct_imports(self, path: DagPath) -> list[DagPath]:
        summary = self._summaries.get(path)
        return self._resolve_imports(path, summary.imports) if summary else []

    def _list_modules_used_on_import(self, path: DagPath) -> list[DagPath]:
        """Return the modules that provide the names that `path` uses on import, without their parent packages."""
        used_modules: list[DagPath] = []
        for dotted_name in self._summaries[path].on_import.used_names:
            for name in sorted(_expand_imports(path, [dotted_name]), key=len, reverse=True):
                if modules := self.resolve_module(path, name):
                    used_modules += modules
                    break
        return [module for module in used_modules if module != path]

    def _resolve_imports(self, importer: DagPath, dotted_names: Iterable[str]) -> list[DagPath]:
        """Return the other files that `importer` may load by importing `dotted_names`."""
        names = _expand_imports(importer, dotted_names)
        return [path for name in names for path in self.resolve_module(importer, name) if path != importer]


def list_read_keys(path: DagPath) -> list[str]:
    """Return the keys under which `DependencyGraph.find_read_keys` reports a read of the data file `path`."""
    patterns = () if paths.is_ignore_file(path) else file_access.list_matching_patterns(path)
    return [*patterns, *_list_read_locations(path)]


def _list_read_locations(path: DagPath) -> list[str]:
    """Return the entries of a trial's read set that depend on the data file or directory `path`."""
    parent_listings = [f"{directory}/" for directory in (paths.ROOT, *paths.iter_parents(path))]
    return [path.removesuffix("/"), *parent_listings]


def _collect_read_patterns(summary: ModuleSummary) -> set[str]:
    """Return the patterns of all files that the module of `summary` may read, on import or on use."""
    patterns = {*summary.on_import.read_patterns, *summary.on_use.read_patterns}
    if summary.on_import.called_packages or summary.on_use.called_packages:
        patterns.add(file_access.ANY_DATA)  # An unknown package may open any data file.
    return patterns


def list_module_names(path: DagPath) -> list[str]:
    """Return the names under which `path` can be imported: its full name, followed by its short names.

    For `a/b/c.py`, the full name is `a/b/c`, and the short names are `c` and `b/c`.
    """
    if not path.endswith(".py"):
        return []
    full_name = path.removesuffix(".py").removesuffix("/__init__")
    parts = full_name.split("/")
    short_names = ["/".join(parts[-part_count:]) for part_count in range(1, min(len(parts), MAX_NAME_PARTS))]
    return [full_name, *short_names]


def get_absolute_name(importer: DagPath, dotted_name: str) -> str:
    """Return the slash-separated name that `importer` imports as `dotted_name`, which can be a runtime reference."""
    relative_name = dotted_name.lstrip(".")
    level = len(dotted_name) - len(relative_name)
    package_parts = importer.split("/")[:-level] if level else []
    name_parts = relative_name.replace(":", ".").split(".")
    return "/".join(part for part in package_parts + name_parts if part not in ("", "*"))


def _expand_imports(importer: DagPath, dotted_names: Iterable[str]) -> set[str]:
    """Return the names of the modules that `importer` may load by importing `dotted_names`, with parent packages."""
    module_names: set[str] = set()
    for dotted_name in dotted_names:
        module_name = get_absolute_name(importer, dotted_name)
        module_names.update(paths.iter_parents(module_name), [module_name])
    return module_names


def _compute_closure(
    start_paths: Iterable[DagPath], list_neighbors: Callable[[DagPath], Iterable[DagPath]]
) -> set[DagPath]:
    """Return `start_paths` and all paths that are reachable from them through `list_neighbors`."""
    visited = set(start_paths)
    stack = list(visited)
    while stack:
        new_paths = {path for path in list_neighbors(stack.pop()) if path not in visited}
        visited |= new_paths
        stack += new_paths
    return visited
