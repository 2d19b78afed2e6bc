"""Finds the tasks that parse but cannot run. `dags` is a list of Airflow's DAG objects."""

from __future__ import annotations

import contextlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from .airflow_adapter import ParsedFile, is_airflow_2

MAX_WARNING_COUNT = 10
"""For one file."""
MAX_WARNING_LENGTH = 600
_MAX_VALUE_LENGTH = 120
_DEFAULT_POOL = "default_pool"
_UNCHECKED_ARGUMENTS = ("self", "dag", "task_group", "default_args", "params", "resources", "inlets", "outlets")
"""These would attach an operator to the DAG, or `partial` has already converted them."""


def find_mapped_task_errors(dags: list[Any]) -> list[str]:
    """Return an error for each mapped task of `dags` whose `partial` arguments an ordinary operator would reject.

    Airflow creates that operator only when the task runs. The scheduler uses the arguments earlier, and can crash.
    """
    module = import_module("airflow.models" if is_airflow_2() else "airflow.sdk")
    errors = []
    for dag in dags:
        for task in filter(_is_mapped_task, getattr(dag, "tasks", ())):
            names = _list_base_arguments(task.operator_class, module.BaseOperator) - set(task.template_fields)
            arguments = {name: value for name, value in task.partial_kwargs.items() if name in names}
            try:
                module.BaseOperator(**arguments | {"task_id": task.task_id}, dag=module.DAG("trial", schedule=None))
            except Exception as error:
                errors.append(
                    f"The mapped task '{task.task_id}' of DAG '{dag.dag_id}' has an invalid argument: "
                    f"{type(error).__name__}: {error}"
                )
    return errors


def _is_mapped_task(task: Any) -> bool:
    return isinstance(getattr(task, "partial_kwargs", None), dict) and inspect.isclass(task.operator_class)


def _list_base_arguments(operator_class: type[Any], base_class: type[Any]) -> set[str]:
    """Return the parameters of `base_class` that no other constructor of `operator_class` declares, and may convert."""
    names = set(inspect.signature(base_class.__init__).parameters).difference(_UNCHECKED_ARGUMENTS)
    for subclass in operator_class.__mro__[: operator_class.__mro__.index(base_class)]:
        if "__init__" in vars(subclass):
            names.difference_update(inspect.signature(vars(subclass)["__init__"]).parameters)
    return names


def find_template_warnings(dags: list[Any]) -> list[str]:
    """Return a warning for each template file that a task of `dags` names and that Jinja cannot find."""
    warnings = []
    for dag in dags:
        for task in getattr(dag, "tasks", ()):
            # A custom operator or loader can raise anything, and Airflow would run that code only in the task.
            with contextlib.suppress(Exception):
                warnings += [
                    f"Task '{task.task_id}' of DAG '{dag.dag_id}' will fail: its field '{field}' names the template "
                    f"file {_format_value(name)}, which is not in the DAG file's directory or in template_searchpath. "
                    "Add the file or, if the value is not a template file, end it with a space."
                    for field, name in _find_template_names(task)
                    if not _has_template(dag, name)
                ]
    return warnings


def _find_template_names(task: Any) -> Iterator[tuple[str, str]]:
    """Yield each template field of `task` with each literal name of a template file in it."""
    extensions = tuple(task.template_ext)
    if not extensions:
        return
    if _is_mapped_task(task):
        expand_value = task._get_specified_expand_input().value  # A list for `expand_kwargs`.
        argument_sets = [task.partial_kwargs, *(expand_value if isinstance(expand_value, list) else [expand_value])]
        fields = [item for arguments in argument_sets if isinstance(arguments, dict) for item in arguments.items()]
    else:
        fields = [(field, getattr(task, field, None)) for field in task.template_fields]
    for field, value in fields:
        for text in _find_strings(value, set()) if field in task.template_fields else ():
            if text.endswith(extensions) and "{{" not in text and "{%" not in text:
                yield field, text


def _find_strings(value: Any, visited_ids: set[int]) -> Iterator[str]:
    """Yield the strings in `value` that Airflow renders. `visited_ids` has the ids of the objects already searched."""
    if isinstance(value, str):
        yield value
    elif id(value) not in visited_ids:
        visited_ids.add(id(value))
        if isinstance(value, dict):
            items = list(value.values())
        elif isinstance(value, (list, tuple, set)):
            items = list(value)
        else:
            items = [getattr(value, field, None) for field in getattr(value, "template_fields", ())]
        for item in items:
            yield from _find_strings(item, visited_ids)


def _has_template(dag: Any, name: str) -> bool:
    environment = dag.get_template_env()
    try:
        environment.loader.get_source(environment, name)
    except LookupError:  # A base class of Jinja's `TemplateNotFound`.
        return False
    return True


def find_pool_warnings(dags: list[Any], read_pool_names: Callable[[], set[str]]) -> list[str]:
    """Return a warning for each DAG of `dags` and each of its pools that `read_pool_names` does not return."""
    task_ids_by_pool: dict[tuple[str, str], list[str]] = {}
    for dag in dags:
        for task in getattr(dag, "tasks", ()):
            if isinstance(task.pool, str) and task.pool != _DEFAULT_POOL:
                task_ids_by_pool.setdefault((dag.dag_id, task.pool), []).append(task.task_id)
    pool_names = read_pool_names() if task_ids_by_pool else set()
    warnings = []
    for (dag_id, pool), task_ids in task_ids_by_pool.items():
        if pool not in pool_names:
            others = f", like {len(task_ids) - 1} more of its tasks" if len(task_ids) > 1 else ""
            warnings.append(
                f"Task '{task_ids[0]}' of DAG '{dag_id}' will not be scheduled{others}: "
                f"the pool {_format_value(pool)} does not exist. Create the pool in Airflow."
            )
    return warnings


def list_parser_warnings(parsed_file: ParsedFile) -> list[str]:
    """Return the DAG warnings that Airflow's parser reported for `parsed_file`."""
    warnings = []
    for warning in getattr(parsed_file.parsing_result, "warnings", None) or ():
        fields = warning if isinstance(warning, dict) else vars(warning)
        message = " ".join(str(fields.get("message")).split())
        warnings.append(f"Airflow has a warning for DAG '{fields.get('dag_id')}': {message}")
    return warnings


def limit_warnings(warnings: list[str]) -> list[str]:
    """Return the distinct `warnings` within `MAX_WARNING_COUNT` and `MAX_WARNING_LENGTH`, and the number omitted."""
    warnings = list(dict.fromkeys(warnings))
    limited = [
        warning if len(warning) <= MAX_WARNING_LENGTH else textwrap.shorten(warning, MAX_WARNING_LENGTH)
        for warning in warnings[:MAX_WARNING_COUNT]
    ]
    if len(warnings) > MAX_WARNING_COUNT:
        limited.append(f"Only {MAX_WARNING_COUNT} of the file's {len(warnings)} warnings are shown.")
    return limited


def _format_value(value: str) -> str:
    """Return `value` in quotes. A long one keeps its end, which has the extension of a template file."""
    return repr(value if len(value) <= _MAX_VALUE_LENGTH else f"...{value[-_MAX_VALUE_LENGTH:]}")
