"""Finds the trigger classes of a module, following its base classes through the modules of the dags directory."""

from collections import defaultdict
from collections.abc import Iterator

from dagagent.analysis.dependency_graph import DependencyGraph, get_absolute_name
from dagagent.analysis.runtime_summary import RuntimeSummary
from dagagent.analysis.scopes import truncate_dotted_name
from dagagent.paths import DagPath

MAX_LOOKUP_COUNT = 1000
"""The number of names that are resolved for one class. Aliases such as `a = a.b` would otherwise never end."""

type _GlobalName = tuple[DagPath, str]
"""A module, and a dotted name in its namespace."""


class TriggerFinder:
    """Resolves base classes in `graph`."""

    def __init__(self, graph: DependencyGraph) -> None:
        self._graph = graph
        self._bindings_by_summary: dict[RuntimeSummary, dict[str, list[str]]] = {}

    def list_trigger_classes(self, path: DagPath, summary: RuntimeSummary) -> list[str]:
        """Return the trigger classes in `summary`, which is that of any version of `path`, a module in the graph."""
        return [name for name in summary.subclass_names.split() if self._is_trigger(path, summary, name)]

    def _is_trigger(self, class_path: DagPath, class_summary: RuntimeSummary, class_name: str) -> bool:
        queue = [(class_path, class_name)]
        visited_names = set(queue)
        for path, name in queue:  # The loop also visits the names that it appends.
            summary = class_summary if path == class_path else self._graph.get_summary(path).runtime
            for reference in self._iter_references(summary, name):
                if reference.startswith(":"):
                    global_names = {(path, reference.removeprefix(":"))}
                else:
                    global_names = self._resolve_import(path, reference)
                if not global_names and _is_library_trigger(get_absolute_name(path, reference)):
                    return True
                if len(queue) < MAX_LOOKUP_COUNT:
                    queue += sorted(global_names - visited_names)
                    visited_names |= global_names
        return False

    def _iter_references(self, summary: RuntimeSummary, dotted_name: str) -> Iterator[str]:
        """Yield what `dotted_name` may be an alias or a subclass of, in the module of `summary`."""
        if summary not in self._bindings_by_summary:
            self._bindings_by_summary[summary] = _parse_bindings(summary)
        bindings = self._bindings_by_summary[summary]
        name, dot, attributes = truncate_dotted_name(dotted_name).partition(".")
        star_references = [reference.removesuffix("*") + name for reference in bindings.get("*", ())]
        for reference in filter(None, bindings.get(name, star_references)):
            yield reference + attributes if reference.endswith(":") else reference + dot + attributes

    def _resolve_import(self, importer: DagPath, reference: str) -> set[_GlobalName]:
        """Return the global names in the dags directory that `reference` may mean in `importer`."""
        parts = get_absolute_name(importer, reference).split("/")
        return {
            (path, ".".join(parts[part_count:]))
            for part_count in range(1, len(parts))
            for path in self._graph.resolve_module(importer, "/".join(parts[:part_count]))
        }


def _parse_bindings(summary: RuntimeSummary) -> dict[str, list[str]]:
    references_by_name = defaultdict(list)
    for binding in summary.bindings.split():
        name, _, reference = binding.partition("=")
        references_by_name[name].append(reference)
    return references_by_name


def _is_library_trigger(name: str) -> bool:
    """Return whether the slash-separated `name` follows the naming convention for triggers of Airflow and providers."""
    is_airflow = name.startswith("airflow") and not name.startswith("airflow/models/")
    return name.endswith("Trigger") and (is_airflow or "provider" in name)
