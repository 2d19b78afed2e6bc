"""The warnings about a change that Airflow can parse, but that affects tasks, triggers or DAG runs.

None of them rejects a change. They are built for one principal, and name nothing outside its prefix: the response
filter recognizes paths, but not module names, DAG ids or run ids.
"""

import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from itertools import islice

from dagagent import paths
from dagagent.access import OUTSIDE_PREFIX, Principal
from dagagent.airflow.dag_runs import DagRunPage
from dagagent.airflow.session import AirflowApiError
from dagagent.analysis.dependency_graph import DependencyGraph, list_module_names
from dagagent.analysis.task_imports import BrokenImportFinder
from dagagent.analysis.triggers import TriggerFinder
from dagagent.changes.planner import ChangePlan
from dagagent.filesystem.index import FileIndex
from dagagent.formatting import format_list
from dagagent.paths import DagPath
from dagagent.status.dag_inventory import DagsByFile

MAX_WARNING_COUNT = 20
"""The limit for each kind of warning."""

type RunFetcher = Callable[[Collection[str]], Awaitable[DagRunPage]]


def list_module_warnings(plan: ChangePlan, principal: Principal, index: FileIndex, graph: DependencyGraph) -> list[str]:
    """Return the warnings for `principal` about the modules that `plan` deletes or updates.

    `index` has the files from before the change, and `graph` must include the change.
    """
    return [
        *_limit_warnings(_iter_import_warnings(plan, principal, index, graph), "deleted modules that tasks import"),
        *_limit_warnings(_iter_trigger_warnings(plan, principal, graph), "updated trigger modules"),
    ]


async def list_run_warnings(
    removed_dags: Collection[str], dags_before: DagsByFile, principal: Principal, fetch_active_runs: RunFetcher
) -> list[str]:
    """Return a warning for each of `removed_dags` that has runs in progress, according to `fetch_active_runs`.

    Only the DAGs whose file in `dags_before` `principal` may access are queried. A failed query is a warning too.
    """
    visible_ids = {dag_id for path, dag_ids in dags_before.items() if principal.can_access(path) for dag_id in dag_ids}
    queried_ids = sorted(visible_ids.intersection(removed_dags))
    if not queried_ids:
        return []
    try:
        page = await fetch_active_runs(queried_ids)
    except AirflowApiError as error:
        return [f"the removed DAGs were not checked for runs in progress: {error}"]
    runs_by_dag = defaultdict(list)
    for run in page.dag_runs:
        runs_by_dag[run.dag_id].append(f"{run.dag_run_id} ({run.state})")
    warnings = (
        f"the change removes the DAG {dag_id!r}, which has runs in progress: {format_list(runs)}. Once Airflow "
        "deactivates the DAG, it schedules none of their tasks, so the runs do not finish; restore the DAG to resume "
        "them, or mark them as failed"
        for dag_id, runs in sorted(runs_by_dag.items())
    )
    unread_count = page.total_entries - len(page.dag_runs)
    unread_warnings = [f"the removed DAGs have {unread_count} more runs in progress"] if unread_count > 0 else []
    return [*_limit_warnings(warnings, "removed DAGs with runs in progress"), *unread_warnings]


def _limit_warnings(warnings: Iterator[str], subject: str) -> list[str]:
    """Return the first `MAX_WARNING_COUNT` of `warnings`, and a notice about `subject` if there are more."""
    first_warnings = list(islice(warnings, MAX_WARNING_COUNT))
    if next(warnings, None):
        first_warnings.append(f"only the first {MAX_WARNING_COUNT} {subject} are listed")
    return first_warnings


def _iter_import_warnings(
    plan: ChangePlan, principal: Principal, index: FileIndex, graph: DependencyGraph
) -> Iterator[str]:
    deleted_paths = {path for path, entry in plan.changed_entries.items() if entry is None}
    deleted_modules = sorted(filter(list_module_names, deleted_paths))
    if not deleted_modules:
        return
    written_paths = plan.changed_entries.keys() - deleted_paths
    written_directories = {directory for path in written_paths for directory in paths.iter_parents(path)}

    @functools.cache
    def has_directory(directory: DagPath) -> bool:
        return directory in written_directories or not deleted_paths.issuperset(index.list_paths(directory))

    finder = BrokenImportFinder(graph, has_directory)
    for path in deleted_modules:
        if broken_import := finder.find_broken_import(path):
            importers = _describe_paths(broken_import.importers, principal)
            if broken_import.indirect_importers:
                importers += f", and indirectly by {_describe_paths(broken_import.indirect_importers, principal)}"
            yield (
                f"the change deletes {_describe_module(path, principal)}, which is still imported by {importers}. "
                "The import runs in a function, so a task that calls it will fail; keep the module or edit the import"
            )


def _iter_trigger_warnings(plan: ChangePlan, principal: Principal, graph: DependencyGraph) -> Iterator[str]:
    finder = TriggerFinder(graph)
    for path, old_entry, new_entry, _ in plan.file_changes:
        if not (old_entry and new_entry and list_module_names(path)) or old_entry.sha256 == new_entry.sha256:
            continue
        summaries = (old_entry.analysis.summary.runtime, new_entry.analysis.summary.runtime)
        class_names = sorted({name for summary in summaries for name in finder.list_trigger_classes(path, summary)})
        if class_names and principal.can_access(path):
            yield (
                f"{path} defines the trigger {'classes' if len(class_names) > 1 else 'class'} "
                f"{format_list(class_names)}. A triggerer that has imported this module keeps running its old code; "
                "restart the triggerer. On Airflow 3, it can import the module only if the dags directory is on its "
                "PYTHONPATH"
            )


def _describe_module(path: DagPath, principal: Principal) -> str:
    if not principal.can_access(path):  # A symlink outside the prefix can be an alias of a file within it.
        return OUTSIDE_PREFIX
    return f"the module {list_module_names(path)[0].replace('/', '.')} ({path})"


def _describe_paths(file_paths: Iterable[DagPath], principal: Principal) -> str:
    """Return a list of `file_paths`, with one placeholder for all that `principal` may not access."""
    return format_list(sorted(set(map(principal.describe_path, file_paths))))
