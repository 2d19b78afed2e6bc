"""A trial's access to Airflow's metadata database: reads, and transactions that are never committed."""

from __future__ import annotations

import contextlib
import urllib.parse
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

from .airflow_adapter import replace_attribute

WRITE_REASON = "the file writes to Airflow's database, which is read-only in a trial"

_READ_ONLY_STATEMENTS = ("SELECT", "SHOW", "SET", "PRAGMA")
_TRIAL_OPTION = "dagagent_trial"
"""The execution option that marks a connection of `open_transaction`."""
_CONNECT_TIMEOUT = 5
"""In seconds."""
_DRIVERS_WITH_CONNECT_TIMEOUT = ("psycopg", "psycopg2", "mysqldb", "pymysql")
_TIMEOUT_STATEMENTS = {
    # `lock_timeout` is below the default `deadlock_timeout` of 1 s, so the trial yields before PostgreSQL selects a
    # transaction to abort. The settings are local to the transaction, as PgBouncer requires.
    "postgresql": "SELECT set_config('lock_timeout', '250ms', true), set_config('statement_timeout', '5s', true), "
    "set_config('idle_in_transaction_session_timeout', '5s', true)",
    "mysql": "SET SESSION innodb_lock_wait_timeout = 1, lock_wait_timeout = 1, wait_timeout = 5",
}
_COPIED_TABLES = ("ab_role", "dag_bundle", "dag_bundle_team", "team")
"""The tables whose rows decide whether Airflow stores a DAG."""


class Transaction(NamedTuple):
    """A transaction that is never committed."""

    connection: Any
    """The SQLAlchemy connection to write to."""
    select_rows: Callable[[str, dict[str, Any]], list[Any]]
    """Returns the rows of a query with named parameters on Airflow's database."""


class TrialDatabase:
    """Owns the connections of a trial. Airflow must have been imported before any method is called.

    SQLite has one write lock for the whole database, so there a transaction uses an in-memory copy of the schema. A
    worker inherits that copy from the warm-up.
    """

    def __init__(self) -> None:
        self._sqlite_connection: Any = None
        """The `sqlite3` connection to Airflow's database file."""
        self._memory_engine: Any = None
        self._schema_version: int | None = None
        """The version of the schema that `_memory_engine` has."""
        self._copied_tables: list[str] = []

    def block_writes(self, mark_inconclusive: Callable[[str], None]) -> None:
        """Make every write outside `open_transaction` raise PermissionError.

        `mark_inconclusive` is called with the reason after such a write, and after any database error.
        """
        engine = _get_engine()
        event = import_module("sqlalchemy.event")

        def check_statement(connection: Any, cursor: object, statement: str, *_: object) -> None:
            is_read = statement.lstrip().upper().startswith(_READ_ONLY_STATEMENTS)
            if not is_read and not connection.get_execution_options().get(_TRIAL_OPTION):
                mark_inconclusive(WRITE_REASON)
                raise PermissionError(WRITE_REASON)

        def handle_error(context: Any) -> None:
            if context.original_exception.args != (WRITE_REASON,):
                mark_inconclusive("the checker could not read Airflow's database")

        if engine is not None:
            event.listen(engine, "before_cursor_execute", check_statement)
            event.listen(engine, "handle_error", handle_error)

    def open_sqlite_file(self) -> None:
        """Open Airflow's database and keep it open, if it is a readable SQLite file.

        The first reader of a database in WAL mode creates two files beside it, which an isolated worker cannot do.
        """
        if self.get_dialect_name() == "sqlite":
            with contextlib.suppress(_get_engine().dialect.dbapi.Error):  # `open_transaction` reports the error.
                self._select_sqlite_rows("PRAGMA schema_version", {})

    def close(self) -> None:
        """Close the SQLite file if it is open, since a connection must not be shared with a forked process."""
        if self._sqlite_connection is not None:
            self._sqlite_connection.close()
            self._sqlite_connection = None

    def get_dialect_name(self) -> str | None:
        """Return SQLAlchemy's name for the kind of database that Airflow uses, or None if it has no engine."""
        engine = _get_engine()
        return None if engine is None else str(engine.dialect.name)

    @contextlib.contextmanager
    def open_transaction(self) -> Iterator[Transaction]:
        """Yield a transaction in which a commit has no effect, and roll it back after the block."""
        is_sqlite = self.get_dialect_name() == "sqlite"
        engine = self._prepare_memory_engine() if is_sqlite else _get_engine()
        text = import_module("sqlalchemy").text
        # Airflow and FAB commit their sessions. Every kind of commit ends in this method of the dialect.
        with replace_attribute(engine.dialect, "do_commit", lambda _: None), _connect_engine(engine) as connection:
            connection.begin()
            if is_sqlite:
                self._copy_rows(connection)
                yield Transaction(connection, self._select_sqlite_rows)
            else:
                connection.exec_driver_sql(_TIMEOUT_STATEMENTS[engine.dialect.name])
                yield Transaction(connection, lambda query, values: connection.execute(text(query), values).fetchall())

    def _select_sqlite_rows(self, query: str, parameters: dict[str, Any]) -> list[Any]:
        if self._sqlite_connection is None:
            uri = f"file:{urllib.parse.quote(_get_engine().url.database)}?mode=rw"  # It does not create the file.
            self._sqlite_connection = _get_engine().dialect.dbapi.connect(uri, uri=True, check_same_thread=False)
        return list(self._sqlite_connection.execute(query, parameters))

    def _prepare_memory_engine(self) -> Any:
        """Return the engine of an empty in-memory database with the current schema of Airflow's SQLite file."""
        schema_version = self._select_sqlite_rows("PRAGMA schema_version", {})[0][0]
        if schema_version != self._schema_version:
            query = "SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND name NOT LIKE 'sqlite%' ORDER BY rowid"
            statements = dict(self._select_sqlite_rows(query, {}))
            connection = _get_engine().dialect.dbapi.connect(":memory:", check_same_thread=False)
            connection.executescript(";".join(statements.values()))
            pool = import_module("sqlalchemy.pool").StaticPool(lambda: connection)
            self._memory_engine = import_module("sqlalchemy").create_engine("sqlite://", pool=pool, future=True)
            self._copied_tables = [table for table in _COPIED_TABLES if table in statements]
            self._schema_version = schema_version
        return self._memory_engine

    def _copy_rows(self, connection: Any) -> None:
        for table in self._copied_tables:
            rows = self._select_sqlite_rows(f"SELECT * FROM {table}", {})
            if rows:
                connection.exec_driver_sql(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def _get_engine() -> Any:
    return getattr(import_module("airflow.settings"), "engine", None)


@contextlib.contextmanager
def _connect_engine(engine: Any) -> Iterator[Any]:
    """Yield a connection of `engine` that may write, and close it after the block, which rolls its transaction back."""
    connect = engine.dialect.connect

    def connect_with_timeout(*args: Any, **kwargs: Any) -> Any:
        if engine.dialect.driver in _DRIVERS_WITH_CONNECT_TIMEOUT:
            kwargs.setdefault("connect_timeout", _CONNECT_TIMEOUT)
        return connect(*args, **kwargs)

    with replace_attribute(engine.dialect, "connect", connect_with_timeout):
        connection = engine.connect()
    with connection:
        options: dict[str, Any] = {_TRIAL_OPTION: True}
        if engine.dialect.name != "sqlite":
            options["isolation_level"] = "READ COMMITTED"  # A configured AUTOCOMMIT must not apply.
        yield connection.execution_options(**options)
