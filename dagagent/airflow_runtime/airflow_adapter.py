"""Loads Airflow, reads its settings and calls its parser, on Airflow 2 and 3."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

SerializedDag = dict[str, Any]

_REPORTED_OPTIONS = (
    "core.min_serialized_dag_update_interval",
    "core.min_serialized_dag_fetch_interval",
    "core.plugins_folder",
    "core.dag_discovery_safe_mode",
    "core.dag_ignore_file_syntax",
    "core.dag_file_processor_timeout",
    "dag_processor.dag_file_processor_timeout",
    "dag_processor.refresh_interval",
    "dag_processor.dag_importer_configs",
    "scheduler.dag_dir_list_interval",
)
_TIMEOUT_OPTIONS = ("dag_processor.dag_file_processor_timeout", "core.dag_file_processor_timeout")
"""The names of the option in Airflow 3 and in Airflow 2, in order of precedence."""
_DEFAULT_PARSE_TIMEOUT = 50.0
"""Airflow's default, in seconds."""
PROCESS_CONTEXT_VARIABLE = "_AIRFLOW_PROCESS_CONTEXT"


class ParsedFile(NamedTuple):
    """The outcome of Airflow's parser for one file."""

    dags: list[Any]
    """The DAG objects, after the cluster policies. It includes those whose serialization failed."""
    serialized_dags: list[SerializedDag]
    import_errors: list[str]
    parsing_result: Any
    """The `DagFileParsingResult` that Airflow 3 would send to the DAG processor. None on Airflow 2."""


def enable_direct_database_access() -> None:
    """Make Airflow 3 read Variables and Connections from its database, as the DAG processor's main process does."""
    os.environ[PROCESS_CONTEXT_VARIABLE] = "server"


def import_airflow() -> None:
    """Import Airflow and its configuration. This can extend `sys.path`, and run `airflow_local_settings`."""
    import_module("airflow.configuration")


def is_airflow_2() -> bool:
    """Return whether the installed Airflow has the major version 2."""
    return str(import_module("airflow").__version__).startswith("2.")


@contextlib.contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of the module, class or object `owner` to `value` for the duration of the block.

    Do nothing if `owner` lacks the attribute, since Airflow's private names differ between versions.
    """
    if not hasattr(owner, name):
        yield
        return
    original = vars(owner).get(name, getattr(owner, name))  # `vars` preserves a descriptor such as a `classmethod`.
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def read_settings() -> dict[str, str]:
    """Return the options that the checker and the agent need, by `section.key`, without the empty ones."""
    configuration = import_module("airflow.configuration").conf
    settings = {option: configuration.get(*option.split("."), fallback=None) for option in _REPORTED_OPTIONS}
    return {option: value for option, value in settings.items() if value}


def get_parse_timeout(settings: dict[str, str]) -> float:
    """Return the seconds after which a DAG processor with `settings` kills a parse."""
    for option in _TIMEOUT_OPTIONS:
        if option in settings:
            return float(settings[option])
    return _DEFAULT_PARSE_TIMEOUT


def get_plugins_directory(settings: dict[str, str]) -> str:
    """Return the plugins directory in `settings`, or an empty string."""
    return settings.get("core.plugins_folder", "")


def parse_file(file_path: str, *, bundle_path: str, bundle_name: str) -> ParsedFile:
    """Parse `file_path` as the DAG processor does, including its stability check, executor check and cluster policies.

    `bundle_path` and `bundle_name` identify the DAG bundle of the file. Airflow 2 does not use them.
    """
    if is_airflow_2():
        return _parse_file_on_airflow_2(file_path)
    processor = import_module("airflow.dag_processing.processor")
    serialize_dags: Any = getattr(processor, "_serialize_dags", None)
    dags: list[Any] = []

    def record_dags(dag_bag: Any, *args: Any, **kwargs: Any) -> Any:
        dags.extend(dag_bag.dags.values())
        return serialize_dags(dag_bag, *args, **kwargs)

    request = processor.DagFileParseRequest(file=file_path, bundle_path=bundle_path, bundle_name=bundle_name)
    with replace_attribute(processor, "_serialize_dags", record_dags):
        result = processor._parse_file(request, import_module("structlog").get_logger())
    serialized_dags = [dag.data["dag"] for dag in result.serialized_dags]
    return ParsedFile(dags, serialized_dags, list((result.import_errors or {}).values()), result)


def _parse_file_on_airflow_2(file_path: str) -> ParsedFile:
    dag_bag = import_module("airflow.models.dagbag").DagBag(file_path, include_examples=False)
    serializer = import_module("airflow.serialization.serialized_objects").SerializedDAG
    dags = [dag for dag in dag_bag.dags.values() if not dag.is_subdag]  # Airflow does not list SubDAGs.
    serialized_dags = []
    import_errors = list(dag_bag.import_errors.values())
    for dag in dags:
        try:
            serialized_dags.append(serializer.to_dict(dag)["dag"])
        except Exception:
            import_errors.append(traceback.format_exc(limit=-2))
    return ParsedFile(dags, serialized_dags, import_errors, None)


def close_database_connections() -> None:
    """Close the pooled connections to Airflow's database. Airflow must have been imported."""
    engine = getattr(sys.modules["airflow.settings"], "engine", None)
    if engine is not None:
        engine.dispose()
