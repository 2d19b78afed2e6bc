"""Runs the code with which the DAG processor stores a parse result, without its effects outside a transaction."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from .airflow_adapter import ParsedFile, is_airflow_2, replace_attribute
from .dag_summary import get_dag_id
from .database_errors import describe_database_error, describe_exception_with_frames, is_transient_error

_ALIAS_SUFFIX_LENGTH = 12
_FRAME_HEADER_LENGTH = 4
_API_SERVER_MODULE = "airflow.api_fastapi.app"


class StorableDag(NamedTuple):
    """A DAG in the form that Airflow's storage code accepts."""

    dag_id: str
    dag: Any
    """A `LazyDeserializedDAG` on Airflow 3, and a `DAG` on Airflow 2."""
    source_code: Any
    """The `DagSourceCode` on Airflow 3.4 and later. If it is None, Airflow reads the file."""


class WriteFailure(NamedTuple):
    """The reason why DAGs were not stored."""

    cause: str
    is_transient: bool = False
    """Whether the cause is the state of the database, such as a lock, and not a value."""


class _WriteAborted(BaseException):
    """Carries the first database error past Airflow's handlers, which would retry it or record the SQL parameters."""

    def __init__(self, failure: WriteFailure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


class _NullHooks:
    """An object whose methods accept any arguments and do nothing."""

    def __getattr__(self, name: str) -> Any:
        return _ignore_call


def _ignore_call(*args: object, **kwargs: object) -> None:
    pass


def list_storable_dags(parsed_file: ParsedFile) -> list[StorableDag]:
    """Return the serialized DAGs of `parsed_file` as the storage code receives them.

    Raise the encoder's exception if Airflow 3 cannot send them from the parse to the DAG processor.
    """
    if is_airflow_2():
        dag_ids = set(map(get_dag_id, parsed_file.serialized_dags))
        return [StorableDag(dag.dag_id, dag, None) for dag in parsed_file.dags if dag.dag_id in dag_ids]

    # The encoding converts values such as sets and enums, so the storage code never sees them.
    result = parsed_file.parsing_result
    comms = import_module("airflow.sdk.execution_time.comms")
    frame_type = getattr(comms, "_RequestFrame", None)
    if frame_type is None:  # The first releases of Airflow 3.0 use JSON.
        result = result.model_validate_json(result.model_dump_json())
    else:
        frame_bytes = frame_type(id=0, body=result.model_dump()).as_bytes()[_FRAME_HEADER_LENGTH:]
        result = result.model_validate(comms.msgspec.msgpack.decode(frame_bytes, type=frame_type).body)
    source_codes = getattr(result, "dag_source_codes", {})
    return [StorableDag(dag.dag_id, dag, source_codes.get(dag.dag_id)) for dag in result.serialized_dags]


def set_file_path(storable_dag: StorableDag, file_path: str) -> None:
    """Make Airflow read the source code of `storable_dag` from `file_path`."""
    if is_airflow_2():
        storable_dag.dag.fileloc = file_path
    else:
        storable_dag.dag.data["dag"]["fileloc"] = file_path


def write_dags(dags: list[StorableDag], bundle_name: str, connection: Any) -> WriteFailure | None:
    """Store `dags` of the bundle `bundle_name` through the SQLAlchemy `connection`, and return the failure, if any."""
    dag_ids_by_alias = {_assign_alias(dag): dag.dag_id for dag in dags}
    session_factory = import_module("sqlalchemy.orm").sessionmaker(connection, autoflush=False, expire_on_commit=False)
    write = _write_on_airflow_2 if is_airflow_2() else _write_on_airflow_3
    try:
        with _contain_side_effects(session_factory, dags), _abort_on_database_error(connection.engine):
            session = session_factory()
            import_errors = write(dags, bundle_name, session)
            session.flush()
        failure = WriteFailure("\n".join(import_errors)) if import_errors else None
    except _WriteAborted as abort:
        failure = abort.failure
    except Exception as error:
        failure = WriteFailure(describe_exception_with_frames(error))
    for alias, dag_id in dag_ids_by_alias.items():
        failure = failure and failure._replace(cause=failure.cause.replace(alias, dag_id))
    return failure


def _assign_alias(storable_dag: StorableDag) -> str:
    """Replace the id in the DAG object of `storable_dag` with a random one, and return that.

    Airflow then inserts new rows. It neither locks the rows of the live DAG, which the scheduler needs, nor skips the
    write because of an unchanged hash or `min_serialized_dag_update_interval`. A long id keeps its length.
    """
    alias = storable_dag.dag_id[:-_ALIAS_SUFFIX_LENGTH] + os.urandom(_ALIAS_SUFFIX_LENGTH // 2).hex()
    dag = storable_dag.dag
    if is_airflow_2():
        dag.dag_id = alias
        for subdag in dag.subdags:
            _assign_alias(StorableDag(subdag.dag_id, subdag, None))
        dag.fileloc = f"/.{dag.fileloc}"  # An equivalent path, since it is the key of the table `dag_code`.
    else:
        dag.data["dag"]["dag_id"] = alias
    return alias


def _write_on_airflow_2(dags: list[StorableDag], bundle_name: str, session: Any) -> list[str]:
    dag_bag_class = import_module("airflow.models.dagbag").DagBag
    return list(dag_bag_class._sync_to_db({entry.dag.dag_id: entry.dag for entry in dags}, session=session).values())


def _write_on_airflow_3(dags: list[StorableDag], bundle_name: str, session: Any) -> list[str]:
    bundle_class = import_module("airflow.models.dagbundle").DagBundleModel
    if session.get(bundle_class, bundle_name) is None:  # The DAG processor has not registered it yet.
        bundle_name = os.urandom(_ALIAS_SUFFIX_LENGTH // 2).hex()
        session.add(bundle_class(name=bundle_name))
        session.flush()
    update_database = import_module("airflow.dag_processing.collection").update_dag_parsing_results_in_db
    import_errors: dict[Any, str] = {}
    optional_arguments = {
        "parse_duration": 0.0,
        "dag_source_codes": {entry.dag.dag_id: entry.source_code for entry in dags if entry.source_code},
    }
    parameter_names = inspect.signature(update_database).parameters
    with _cache_timetables(type(dags[0].dag)):
        update_database(
            bundle_name=bundle_name,
            bundle_version=None,
            dags=[entry.dag for entry in dags],
            import_errors=import_errors,
            warnings=set(),
            session=session,
            **{name: value for name, value in optional_arguments.items() if name in parameter_names},
        )
    return list(import_errors.values())


def _cache_timetables(dag_class: type[Any]) -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which each instance of `dag_class` deserializes its timetable only once.

    The storage code reads that property about 20 times, which for a cron expression is half of its duration.
    """
    original = vars(dag_class).get("timetable")
    if not isinstance(original, property):
        return contextlib.nullcontext()
    timetables: dict[str, Any] = {}

    def get_timetable(dag: Any) -> Any:
        if dag.dag_id not in timetables:
            timetables[dag.dag_id] = original.__get__(dag)
        return timetables[dag.dag_id]

    return replace_attribute(dag_class, "timetable", property(get_timetable))


@contextlib.contextmanager
def _contain_side_effects(session_factory: Any, dags: list[StorableDag]) -> Iterator[None]:
    """Make Airflow take every session from `session_factory`, and disable the steps that the write of `dags` omits."""
    settings = import_module("airflow.settings")
    replacements: list[tuple[object, str, object]] = [
        (settings, "Session", session_factory),
        (settings, "NonScopedSession", session_factory),
        (import_module("airflow.listeners.listener").ListenerManager, "hook", _NullHooks()),
        (import_module("airflow.models.serialized_dag"), "stats", _NullHooks()),
    ]
    if not is_airflow_2():
        collection = import_module("airflow.dag_processing.collection")
        # The first would lock the rows of the live file. The second has nothing to store.
        replacements += [(collection, name, _ignore_call) for name in ("_update_import_errors", "_update_dag_warnings")]
    with contextlib.ExitStack() as stack:
        if not any(entry.dag.access_control for entry in dags):
            # FAB's permission sync takes dozens of statements, and can reject only an `access_control`.
            stack.enter_context(_skip_permission_sync())
        for owner, name, value in replacements:
            stack.enter_context(replace_attribute(owner, name, value))
        yield


def _skip_permission_sync() -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which the storage code does not call FAB's permission sync."""
    if is_airflow_2():
        return replace_attribute(import_module("airflow.models.dagbag").DagBag, "_sync_perm_for_dag", _ignore_call)
    collection = import_module("airflow.dag_processing.collection")
    if hasattr(collection, "_sync_dag_perms"):
        return replace_attribute(collection, "_sync_dag_perms", _ignore_call)
    if _API_SERVER_MODULE in sys.modules:
        return replace_attribute(sys.modules[_API_SERVER_MODULE], "get_auth_manager_cls", _ignore_call)
    return _stub_api_server_module()


@contextlib.contextmanager
def _stub_api_server_module() -> Iterator[None]:
    """Keep Airflow 3.4 from importing its API server to find the auth manager, which takes about 50 MiB."""
    stub = sys.modules[_API_SERVER_MODULE] = ModuleType(_API_SERVER_MODULE)
    vars(stub)["get_auth_manager_cls"] = _ignore_call
    try:
        yield
    finally:
        del sys.modules[_API_SERVER_MODULE]


@contextlib.contextmanager
def _abort_on_database_error(engine: Any) -> Iterator[None]:
    """Raise `_WriteAborted` instead of any error of a statement on `engine`, for the duration of the block."""

    def abort_write(context: Any) -> None:
        if not isinstance(context.original_exception, _WriteAborted):
            raise _WriteAborted(WriteFailure(describe_database_error(context), is_transient_error(context)))

    event = import_module("sqlalchemy.event")
    event.listen(engine, "handle_error", abort_write)
    try:
        yield
    finally:
        event.remove(engine, "handle_error", abort_write)
