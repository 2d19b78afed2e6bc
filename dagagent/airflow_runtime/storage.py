"""Checks what Airflow does with a file after its parse: whether the DAGs can be stored, and whose ids they take.

The DAG processor records no import error for a value that its database rejects, and on PostgreSQL it exits. The check
therefore runs Airflow's storage code in a transaction that is rolled back. A failure rejects the file only if it is
repeatable and if sample DAGs can be stored in the same way. Any other failure is the checker's, and is inconclusive.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import time
from collections.abc import Iterator

from .airflow_adapter import ParsedFile, is_airflow_2
from .dag_summary import get_dag_id
from .dag_writer import StorableDag, WriteFailure, list_storable_dags, set_file_path, write_dags
from .database import Transaction, TrialDatabase
from .database_errors import describe_exception
from .locations import DAGS_DIRECTORY
from .protocol import FileResult, build_error_result, build_inconclusive_result
from .task_checks import find_mapped_task_errors, find_pool_warnings

_MAX_DURATION = 20.0
"""The seconds that the check of one file may take."""
_DEADLINE_MARGIN = 1.0
"""The seconds before the parse timeout at which the check ends, since that timeout would reject the file."""
_MAX_ATTEMPTS = 5
_MAX_RETRY_DELAY = 0.2
"""In seconds."""


class _StorageUnavailableError(Exception):
    """The database cannot be used at present, whatever the DAGs contain."""


class StorageCheck:
    """Checks parsed files against `database`."""

    def __init__(self, database: TrialDatabase) -> None:
        self._database = database
        self._sample_dags: list[StorableDag] = []
        """DAGs that a working database accepts."""

    def warm_up_storage(self, sample: ParsedFile, bundle_name: str) -> None:
        """Keep the DAGs of `sample`, and store them in the bundle `bundle_name` to load modules and compile statements.

        A failure is only logged, since the database can become available later.
        """
        try:
            with contextlib.closing(self._database), _discard_output():  # Airflow would log that it creates DAGs.
                find_mapped_task_errors(sample.dags)
                self._sample_dags = list_storable_dags(sample)
                for dag in self._sample_dags:
                    set_file_path(dag, random.__file__)  # The sample's file is temporary, and any source text suffices.
                # SQLAlchemy compiles different statements for one row and for several.
                for dags in (self._sample_dags, *([dag] for dag in self._sample_dags)):
                    self._verify_storage(dags, bundle_name)
        except Exception as error:
            print(f"dagagent checker: cannot test whether Airflow can store DAGs: {_describe_own_error(error)}")

    def check_file(self, parsed_file: ParsedFile, bundle_name: str, deadline: float) -> FileResult:
        """Return the `error` or `doubt`, the `foreign_dags` and the `warnings` for `parsed_file` in `bundle_name`.

        `deadline` is the value of `time.monotonic` at which the parse times out.
        """
        if self._database.get_dialect_name() == "postgresql" and "\0" in "".join(parsed_file.import_errors):
            return build_error_result("Airflow cannot store this import error, because it contains a NUL character.")
        if not parsed_file.serialized_dags:
            return FileResult()
        results: list[FileResult] = []

        def run_check() -> None:
            try:
                results.append(self._check_dags(parsed_file, bundle_name))
            except Exception as error:
                results.append(_build_unchecked_result(_describe_own_error(error)))

        # A database driver that waits for the network cannot be interrupted. The thread ends with the worker.
        thread = threading.Thread(target=run_check, daemon=True)
        thread.start()
        timeout = min(max(deadline - time.monotonic() - _DEADLINE_MARGIN, 0), _MAX_DURATION)
        thread.join(timeout)
        return results[0] if results else _build_unchecked_result(f"the check did not finish within {timeout:.1f} s")

    def _check_dags(self, parsed_file: ParsedFile, bundle_name: str) -> FileResult:
        if not (self._sample_dags and parsed_file.dags):
            raise _StorageUnavailableError("the checker does not support the storage code of this version of Airflow")
        if errors := find_mapped_task_errors(parsed_file.dags):
            return build_error_result("\n".join(errors))
        try:
            dags = list_storable_dags(parsed_file)
        except (OverflowError, TypeError, ValueError, NotImplementedError) as error:
            dag_ids = ", ".join(repr(get_dag_id(dag)) for dag in parsed_file.serialized_dags)
            return build_error_result(f"Airflow cannot encode a value of DAG {dag_ids}: {describe_exception(error)}")

        with self._database.open_transaction() as transaction:
            result = FileResult(
                foreign_dags=_find_foreign_dags([dag.dag_id for dag in dags], bundle_name, transaction),
                warnings=find_pool_warnings(parsed_file.dags, lambda: _read_pool_names(transaction)),
            )
            failure = write_dags(dags, bundle_name, transaction.connection)
        # The repetition excludes a race, such as with a DAG processor that inserts the same asset.
        if failure and (failure := self._write_with_retries(dags, bundle_name)):
            result["error"] = self._explain_failure(dags, bundle_name, failure)
        return result

    def _write_with_retries(self, dags: list[StorableDag], bundle_name: str) -> WriteFailure | None:
        """Return the failure of a write of `dags`, if any. Raise `_StorageUnavailableError` if it remains transient."""
        for _ in range(_MAX_ATTEMPTS):
            with self._database.open_transaction() as transaction:
                failure = write_dags(dags, bundle_name, transaction.connection)
            if failure is None or not failure.is_transient:
                return failure
            cause = failure.cause.partition("\n")[0]
            time.sleep(random.uniform(0, _MAX_RETRY_DELAY))
        raise _StorageUnavailableError(cause)

    def _verify_storage(self, sample_dags: list[StorableDag], bundle_name: str) -> None:
        """Raise `_StorageUnavailableError` unless `sample_dags` can be stored."""
        if failure := self._write_with_retries(sample_dags, bundle_name):
            raise _StorageUnavailableError(failure.cause.strip())

    def _explain_failure(self, dags: list[StorableDag], bundle_name: str, failure: WriteFailure) -> str:
        """Return the error for `dags`, whose write ended in `failure`. A binary search finds the DAG that causes it."""
        self._verify_storage(self._sample_dags, bundle_name)
        while len(dags) > 1:
            for half in (dags[: len(dags) // 2], dags[len(dags) // 2 :]):
                if half_failure := self._write_with_retries(half, bundle_name):
                    dags, failure = half, half_failure
                    break
            else:  # Only the combination fails.
                break
        dag_ids = ", ".join(repr(dag.dag_id) for dag in dags)
        return f"Airflow cannot store DAG {dag_ids} in its database: {failure.cause.strip()}"


@contextlib.contextmanager
def _discard_output() -> Iterator[None]:
    """Redirect the descriptors of the standard output and error to `/dev/null` for the duration of the block."""
    with contextlib.ExitStack() as stack:
        null_file = stack.enter_context(open(os.devnull, "w"))
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            stream.flush()
            saved_descriptor = os.dup(stream.fileno())
            stack.callback(os.close, saved_descriptor)
            stack.callback(os.dup2, saved_descriptor, stream.fileno())
            stack.callback(stream.flush)
            os.dup2(null_file.fileno(), stream.fileno())
        yield


def _describe_own_error(error: Exception) -> str:
    return str(error) if isinstance(error, _StorageUnavailableError) else describe_exception(error)


def _build_unchecked_result(cause: str) -> FileResult:
    return build_inconclusive_result(f"the checker could not test whether Airflow can store the DAGs: {cause}")


def _read_pool_names(transaction: Transaction) -> set[str]:
    return {name for (name,) in transaction.select_rows("SELECT pool FROM slot_pool", {})}


def _find_foreign_dags(dag_ids: list[str], bundle_name: str, transaction: Transaction) -> dict[str, str]:
    """Return the active bundle other than `bundle_name` in which each of `dag_ids` is an active DAG, by DAG id."""
    if is_airflow_2():
        return {}
    active_bundles = {name for (name,) in transaction.select_rows("SELECT name FROM dag_bundle WHERE active", {})}
    # If Airflow does not know `bundle_name`, any of its bundles can be the one of the dags directory.
    if bundle_name not in active_bundles or len(active_bundles) == 1:
        return {}
    parameters = {f"id_{index}": dag_id for index, dag_id in enumerate(dag_ids)}
    placeholders = ", ".join(f":{name}" for name in parameters)
    query = f"SELECT dag_id, bundle_name, fileloc FROM dag WHERE NOT is_stale AND dag_id IN ({placeholders})"
    # A bundle can overlap the dags directory. The agent finds the duplicates among those files itself.
    own_prefixes = (f"{DAGS_DIRECTORY}/", f"{os.path.realpath(DAGS_DIRECTORY)}/")
    return {
        dag_id: owner
        for dag_id, owner, file_path in transaction.select_rows(query, parameters)
        if owner in active_bundles - {bundle_name} and not (file_path or "").startswith(own_prefixes)
    }
