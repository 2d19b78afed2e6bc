"""Gives a parse the access to Airflow's database that it has in the DAG processor of Airflow 3.

There, a parse has no ORM access. It looks for a Variable or a Connection in `[workers] secrets_backend` and in the
environment, and then sends a request to its supervisor, which searches the secrets backends of the server.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from .airflow_adapter import PROCESS_CONTEXT_VARIABLE, is_airflow_2
from .database import WRITE_REASON

_WRITE_REQUESTS = ("PutVariable", "DeleteVariable")
_CONNECTION_FIELDS = ("conn_type", "host", "schema", "login", "password", "port", "extra")
_UNSUPPORTED_REASON = "the file calls an Airflow API that is available only in the DAG processor"


class TrialSupervisor:
    """Implements Airflow's `SUPERVISOR_COMMS` in the process of the parse.

    `mark_inconclusive` is called with the reason after a request that a trial cannot serve.
    """

    def __init__(self, mark_inconclusive: Callable[[str], None]) -> None:
        self._mark_inconclusive = mark_inconclusive
        self._lock = threading.RLock()
        self._orm_settings: dict[str, Any] = {}
        """The attributes of `airflow.settings` before the ORM was blocked."""

    @contextlib.contextmanager
    def supervise_parse(self) -> Iterator[None]:
        """Block the ORM and serve requests for the duration of the block. Do nothing on Airflow 2."""
        if is_airflow_2():
            yield
            return
        settings = import_module("airflow.settings")
        task_runner = import_module("airflow.sdk.execution_time.task_runner")
        self._orm_settings = dict(vars(settings))
        import_module("airflow.sdk.execution_time.supervisor").block_orm_access()
        os.environ[PROCESS_CONTEXT_VARIABLE] = "client"
        vars(task_runner)["SUPERVISOR_COMMS"] = self
        try:
            yield
        finally:
            vars(task_runner).pop("SUPERVISOR_COMMS", None)
            os.environ[PROCESS_CONTEXT_VARIABLE] = "server"
            vars(settings).update(self._orm_settings)

    def send(self, msg: Any) -> Any:
        """Return the response to the request `msg`. Raise PermissionError if a trial cannot serve it."""
        request_type = type(msg).__name__
        if request_type == "MaskSecret":
            return None
        if request_type in ("GetVariable", "GetConnection"):
            try:
                with self._allow_orm_access():
                    return _read_variable(msg.key) if request_type == "GetVariable" else _read_connection(msg.conn_id)
            except Exception as error:
                self._mark_inconclusive(
                    f"the checker could not read a Variable or a Connection: {type(error).__name__}"
                )
                raise
        reason = WRITE_REASON if request_type in _WRITE_REQUESTS else f"{_UNSUPPORTED_REASON} ({request_type})"
        self._mark_inconclusive(reason)
        raise PermissionError(reason)

    async def asend(self, msg: Any) -> Any:
        """Return the response to the request `msg`, like `send`."""
        return self.send(msg)

    def __getattr__(self, name: str) -> Any:
        """Make the trial inconclusive, since this version of Airflow uses `name` of another protocol."""
        if not name.startswith("__"):
            self._mark_inconclusive(f"{_UNSUPPORTED_REASON} ({name})")
        raise AttributeError(name)

    @contextlib.contextmanager
    def _allow_orm_access(self) -> Iterator[None]:
        """Restore the ORM for the duration of the block, in one thread at a time."""
        attributes = vars(import_module("airflow.settings"))
        with self._lock:
            removed_names = self._orm_settings.keys() - attributes.keys()
            blocked_session = attributes["Session"]
            attributes.update({name: self._orm_settings[name] for name in ("Session", *removed_names)})
            try:
                yield
            finally:
                attributes["Session"] = blocked_session
                for name in removed_names:
                    del attributes[name]


def _search_secrets_backends(method_name: str, key: str) -> Any:
    """Return the first value that the method `method_name` of a server's secrets backend has for `key`, or None.

    If no backend has a value, raise the exception of the last one that failed, since it might work for Airflow.
    """
    last_error = None
    for backend in import_module("airflow.configuration").ensure_secrets_loaded():
        try:
            value = getattr(backend, method_name)(key)
        except Exception as error:
            last_error = error
        else:
            if value is not None:
                return value
    if last_error:
        raise last_error
    return None


def _read_variable(key: str) -> Any:
    value = _search_secrets_backends("get_variable", key)
    if value is None:
        return _build_error_response("VARIABLE_NOT_FOUND", key=key)
    return import_module("airflow.sdk.execution_time.comms").VariableResult(key=key, value=value)


def _read_connection(connection_id: str) -> Any:
    connection = _search_secrets_backends("get_connection", connection_id)
    if connection is None:
        return _build_error_response("CONNECTION_NOT_FOUND", conn_id=connection_id)
    fields = {name: getattr(connection, name) for name in _CONNECTION_FIELDS}
    return import_module("airflow.sdk.execution_time.comms").ConnectionResult(conn_id=connection_id, **fields)


def _build_error_response(error_name: str, **detail: str) -> Any:
    error_type = import_module("airflow.sdk.exceptions").ErrorType[error_name]
    return import_module("airflow.sdk.execution_time.comms").ErrorResponse(error=error_type, detail=detail)
