"""Warms up Airflow, and parses one file through an overlay."""

from __future__ import annotations

import itertools
import logging
import os
import sys
import time

from . import airflow_adapter
from .dag_summary import get_dag_id, summarize_dag
from .database import TrialDatabase
from .isolation import diagnose_parse, isolate_worker
from .locations import DAGS_DIRECTORY, TRIALS_DIRECTORY
from .overlay import Overlay
from .patches import FilePatcher
from .protocol import FileResult, truncate_error
from .storage import StorageCheck
from .supervisor import TrialSupervisor
from .task_checks import find_template_warnings, limit_warnings, list_parser_warnings

_WARM_UP_BUNDLE = "dags-folder"
_WARM_UP_SOURCE = """\
from datetime import datetime
from airflow import DAG
try:
    from airflow.providers.standard.operators.bash import BashOperator
except ImportError:
    from airflow.operators.bash import BashOperator
with DAG("warm_up", schedule=None):
    BashOperator(task_id="a", bash_command="true") >> BashOperator(task_id="b", bash_command="true")
with DAG("warm_up_scheduled", schedule="@daily", start_date=datetime(2020, 1, 1), catchup=False, tags=["a"]):
    BashOperator.partial(task_id="a").expand(bash_command=["true"])
"""


class TrialParser:
    """Parses files for trials, and knows whether this process has imported Airflow. Each worker inherits a copy."""

    def __init__(self, patcher: FilePatcher) -> None:
        self._patcher = patcher
        self._warm_modules: frozenset[str] = frozenset()
        """The modules that were loaded after the warm-up. Empty until then."""
        self._database = TrialDatabase()
        self._storage_check = StorageCheck(self._database)
        self._parse_timeout = 0.0

    @property
    def is_warm(self) -> bool:
        """Whether this process has run `warm_up_airflow`."""
        return bool(self._warm_modules)

    def warm_up_airflow(self) -> dict[str, str]:
        """Parse and store sample DAGs, which loads the code that every trial needs, and return Airflow's settings."""
        file_path = f"{TRIALS_DIRECTORY}/{os.urandom(8).hex()}.py"
        with open(file_path, "w") as file:
            file.write(_WARM_UP_SOURCE)
        saved_dont_write_bytecode = sys.dont_write_bytecode
        saved_sys_path = list(sys.path)
        try:
            airflow_adapter.import_airflow()
            saved_sys_path = list(sys.path)  # Keep the entries that the import adds, but not those of the parse.
            sys.dont_write_bytecode = True
            sample = airflow_adapter.parse_file(file_path, bundle_path=TRIALS_DIRECTORY, bundle_name=_WARM_UP_BUNDLE)
            self._storage_check.warm_up_storage(sample, _WARM_UP_BUNDLE)
        finally:
            sys.dont_write_bytecode = saved_dont_write_bytecode
            sys.path[:] = saved_sys_path
            os.unlink(file_path)
        self._warm_modules = frozenset(sys.modules)
        settings = airflow_adapter.read_settings()
        self._parse_timeout = airflow_adapter.get_parse_timeout(settings)
        return settings

    def parse_file(self, path: str, overlay: Overlay, bundle_name: str, *, is_baseline: bool = False) -> FileResult:
        """Parse the relative `path` of the bundle `bundle_name` through `overlay`, and return the result.

        Unless `is_baseline` is true, also check whether Airflow can store and run the DAGs.

        Call this only in a worker: it executes uploaded code, and modifies the process irreversibly.
        """
        self._prepare_worker(overlay)
        deadline = time.monotonic() + self._parse_timeout
        inherited_module_count = len(sys.modules)
        collector = _ErrorCollector()
        logging.getLogger().addHandler(collector)

        def mark_inconclusive(reason: str) -> None:
            overlay.inconclusive_reason = reason

        self._database.block_writes(mark_inconclusive)
        try:
            with TrialSupervisor(mark_inconclusive).supervise_parse():
                parsed_file = airflow_adapter.parse_file(
                    f"{DAGS_DIRECTORY}/{path}", bundle_path=DAGS_DIRECTORY, bundle_name=bundle_name
                )
        except SystemExit:  # Airflow 2 does not catch it. A denied write may have caused it.
            diagnosis = diagnose_parse(path, "", overlay, self._warm_modules)
            if diagnosis["doubt"]:
                return diagnosis
            raise

        # The template files belong to the read set, so they are looked up before the diagnosis.
        warnings = [] if is_baseline else find_template_warnings(parsed_file.dags)
        error = "\n".join(parsed_file.import_errors)
        result = diagnose_parse(path, error, overlay, self._warm_modules) | FileResult(
            dags={get_dag_id(dag): summarize_dag(dag) for dag in parsed_file.serialized_dags},
            logged=list(collector.messages),
        )
        if not is_baseline:
            outcome = self._storage_check.check_file(parsed_file, bundle_name, deadline)
            error = "\n".join(filter(None, [error, outcome.get("error")]))
            result |= FileResult(
                unstorable=bool(outcome.get("error")),
                foreign_dags=outcome.get("foreign_dags", {}),
                doubt=result.get("doubt") or (None if error else outcome.get("doubt")),
                warnings=limit_warnings(warnings + outcome.get("warnings", []) + list_parser_warnings(parsed_file)),
            )
        return result | FileResult(
            error=truncate_error(error) or None, modules=_list_new_airflow_modules(inherited_module_count)
        )

    def _prepare_worker(self, overlay: Overlay) -> None:
        """Activate `overlay`, load Airflow if necessary, and restrict the side effects of this process."""
        self._patcher.active_overlay = overlay
        sys.dont_write_bytecode = True
        if not self.is_warm:
            sys.addaudithook(overlay.handle_audit_event)  # The worker of a warm checker inherits a hook.
            self.warm_up_airflow()
            overlay.inconclusive_reason = None  # Airflow's own startup does not make the trial inconclusive.
        self._database.open_sqlite_file()
        isolate_worker(overlay)


def _list_new_airflow_modules(inherited_module_count: int) -> list[str]:
    """Return the modules of Airflow that follow the first `inherited_module_count` entries of `sys.modules`.

    Iterating over the inherited entries would update their reference counts, and so copy their pages into the worker.
    """
    new_module_count = max(len(sys.modules) - inherited_module_count, 0)
    new_modules = list(itertools.islice(reversed(sys.modules), new_module_count))
    return sorted(name for name in new_modules if name.startswith("airflow.") and ".example_dags" not in name)


class _ErrorCollector(logging.Handler):
    """Collects the exceptions that are logged outside Airflow. dag-factory logs an invalid spec and continues."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        """Store `record` with its traceback, unless it has no exception or is from one of Airflow's loggers."""
        if record.exc_info and not record.name.startswith("airflow"):
            self.messages.append(truncate_error(logging.Formatter().format(record)))
