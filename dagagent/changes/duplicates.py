"""The errors for duplicate DAG ids, which `DagInventory` detects."""

import shlex

from dagagent.access import OUTSIDE_PREFIX, Principal
from dagagent.errors import ApiError, format_problems
from dagagent.models import Failure, Problem
from dagagent.paths import DagPath
from dagagent.status.dag_inventory import DagIdConflict


def build_duplicate_error(conflict: DagIdConflict, principal: Principal) -> ApiError:
    """Return the error that rejects the change of `principal` because of `conflict`."""
    problem = _build_problem(conflict, principal.describe_path(conflict.other_path))
    return ApiError("duplicate_dag_id", format_duplicate_detail, [problem])


def build_foreign_dag_error(path: DagPath, dag_id: str, bundle_name: str) -> ApiError:
    """Return the error that rejects `path` because its `dag_id` belongs to the other DAG bundle `bundle_name`."""
    message = (
        f"the dag_id {dag_id!r} belongs to the DAG bundle {bundle_name!r}; "
        "rename the DAG, or remove it from that bundle first"
    )
    return ApiError("duplicate_dag_id", format_duplicate_detail, [Problem(path, None, message)])


def build_stored_problem(conflict: DagIdConflict, author: Principal) -> Problem:
    """Return the problem that the change log stores when `conflict` undoes the change of `author`."""
    # Other tokens read this message in the change log. The quotes let their filter find a path that has spaces.
    other_file = shlex.quote(conflict.other_path) if author.can_access(conflict.other_path) else OUTSIDE_PREFIX
    return _build_problem(conflict, other_file)


def format_duplicate_detail(failure: Failure) -> str:
    """Return the detail of `failure`, whose problems the response filter may have removed."""
    if failure.problems:
        return format_problems(failure.problems)
    return f"This change makes {OUTSIDE_PREFIX} define a dag_id that another file defines"


def _build_problem(conflict: DagIdConflict, other_file: str) -> Problem:
    message = (
        f"the dag_id {conflict.dag_id!r} is also defined by {other_file}; "
        "rename one, or remove the other file in the same deploy"
    )
    return Problem(conflict.path, conflict.line_number, message)
