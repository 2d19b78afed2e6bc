"""The main use case on PostgreSQL and Celery: after `live`, a worker executes the uploaded code.

The tests of a trial's storage on PostgreSQL are here too, so that they share this Airflow.
"""

import json
import os

import pytest

from dagagent.client import ImportFailed
from tests.support import wait_until
from tests.support.airflow import FAST_SETTINGS
from tests.support.celery import WORKER, run_celery_airflow
from tests.support.samples import RAISE_ERROR_SOURCE, build_dag_source, write_files
from tests.support.services import connect_postgresql, find_missing_packages
from tests.support.storage_samples import (
    LONG_LINK_ARGUMENT,
    NUL_TASK,
    build_custom_dag_source,
    deploy_dry_run,
    get_errors_by_name,
)
from tests.support.targets import WAIT_TIMEOUT, assert_live, assert_rejected

MISSING_PACKAGES = find_missing_packages()
pytestmark = [
    pytest.mark.real_airflow,
    pytest.mark.xdist_group("celery"),
    pytest.mark.skipif(
        bool(MISSING_PACKAGES) and not os.environ.get("CI"),
        reason=f"needs PostgreSQL and Redis; install them with `apt-get install {' '.join(MISSING_PACKAGES)}`",
    ),
]

DAG_TEMPLATE = """\
import json, pathlib, psutil
from airflow.sdk import DAG, task
from {dag_id} import helper

with DAG({dag_id!r}, schedule=None):
    @task(task_id="task_{version}")
    def write_report(params=None):
        ancestor_pids = [process.pid for process in psutil.Process().parents()]
        report = {{"dag": {version!r}, "helper": helper.VERSION, "ancestor_pids": ancestor_pids}}
        pathlib.Path(params["report_path"]).write_text(json.dumps(report))

    write_report()
"""
LISTENER_PLUGIN_SOURCE = """\
import os, pathlib
from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin

class Listener:
    @hookimpl
    def on_asset_created(self, asset):
        pathlib.Path(os.environ["AIRFLOW_HOME"], f"created-{asset.name}").touch()

class ListenerPlugin(AirflowPlugin):
    name = "listener"
    listeners = [Listener()]
"""


def build_release(dag_id, version):
    """Return a DAG file and a helper that both report `version`. Push them with `dag_id` as the prefix."""
    return {"etl.py": DAG_TEMPLATE.format(dag_id=dag_id, version=version), "helper.py": f"VERSION = {version!r}"}


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    """Override the shared Airflow with one that runs on PostgreSQL and Celery."""
    assert not MISSING_PACKAGES, f"CI must install {MISSING_PACKAGES}"
    home = tmp_path_factory.mktemp("airflow")
    files = {
        "dags/seed.py": build_dag_source("seed"),
        "other/foreign.py": build_dag_source("foreign"),
        "plugins/listener.py": LISTENER_PLUGIN_SOURCE,
        "variables.json": json.dumps({"task_id": "from_workers_backend"}),
    }
    write_files(home, files)
    bundle_class = "airflow.dag_processing.bundles.local.LocalDagBundle"
    bundles = [
        {"name": "dags-folder", "classpath": bundle_class, "kwargs": {}},
        {"name": "other", "classpath": bundle_class, "kwargs": {"path": str(home / "other")}},
    ]
    settings = FAST_SETTINGS | {
        "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(bundles),
        "AIRFLOW__WORKERS__SECRETS_BACKEND": "airflow.secrets.local_filesystem.LocalFilesystemBackend",
        "AIRFLOW__WORKERS__SECRETS_BACKEND_KWARGS": json.dumps({"variables_file_path": str(home / "variables.json")}),
    }
    with run_celery_airflow(home, settings) as airflow:
        wait_until(lambda: airflow.get_task_ids("seed"), timeout=90)
        yield airflow


@pytest.fixture
def checker(airflow, agent):
    with airflow.create_checker() as checker:
        yield checker


@pytest.fixture
def run_sql(airflow):
    with connect_postgresql(airflow.environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"]) as run_sql:
        yield run_sql


@pytest.fixture
def run_dag(airflow, tmp_path):
    """Return a function that runs a DAG on the Celery worker, and returns the versions that its task executed."""

    def run_dag(dag_id):
        report_path = tmp_path / "report.json"
        run_state, task_states = airflow.run_dag(dag_id, {"report_path": str(report_path)})
        assert run_state == "success", task_states
        report = json.loads(report_path.read_text())
        report_path.unlink()
        ancestor_pids = report.pop("ancestor_pids")
        assert airflow.processes[WORKER].pid in ancestor_pids
        return report

    return run_dag


def test_worker_executes_uploaded_code(airflow, agent, run_dag, unique_name):
    client = agent.create_client()
    with airflow.create_checker():
        for version in ("v1", "v2"):
            result = client.push(build_release(unique_name, version), prefix=unique_name, unpause=True)
            assert result.trial == "passed"
            assert result.state == "live"
            assert run_dag(unique_name) == {"dag": version, "helper": version}

        assert client.put(f"{unique_name}/helper.py", "VERSION = 'v3'").state == "live"
        assert run_dag(unique_name) == {"dag": "v2", "helper": "v3"}


def test_worker_executes_restored_code_after_undo(agent, run_dag, unique_name):
    client = agent.create_client()
    assert client.push(build_release(unique_name, "v1"), prefix=unique_name, unpause=True).state == "live"
    broken_release = build_release(unique_name, "v2") | {"helper.py": RAISE_ERROR_SOURCE}

    with pytest.raises(ImportFailed) as exc_info:
        client.push(broken_release, prefix=unique_name)

    assert exc_info.value.failure.restored == "live"
    assert run_dag(unique_name) == {"dag": "v1", "helper": "v1"}


def test_trial_has_no_effect_on_database(airflow, agent, checker, run_sql, unique_name):
    preamble = "from airflow.sdk import Asset, Variable"
    task = f'BashOperator(task_id=Variable.get("task_id"), bash_command="true", outlets=[Asset({unique_name!r})])'
    files = {
        f"{name}.py": build_custom_dag_source(unique_name + name, task, preamble=preamble) for name in ("a", "b", "c")
    }
    listener_path = airflow.home / f"created-{unique_name}"
    wait_until(lambda: airflow.get_task_ids("foreign"), WAIT_TIMEOUT)
    count_query = ";".join(f"SELECT count(*) FROM {table}" for table in ("dag", "serialized_dag", "dag_code", "asset"))
    row_counts = run_sql(count_query)

    assert deploy_dry_run(agent, files, unique_name)["trial"] == "passed"  # Concurrent parses insert the same asset.

    assert run_sql(count_query) == row_counts
    assert not listener_path.exists()

    assert_live(agent.put(f"{unique_name}/a.py", files["a.py"], wait=WAIT_TIMEOUT))
    assert airflow.get_task_ids(unique_name + "a") == ["from_workers_backend"]
    assert listener_path.exists()

    run_sql(f"BEGIN; SELECT 1 FROM dag WHERE dag_id = '{unique_name}a' FOR UPDATE")
    assert deploy_dry_run(agent, {"a.py": files["a.py"] + "\n"}, unique_name)["trial"] == "passed"

    run_sql("ROLLBACK; BEGIN; LOCK TABLE dag_code IN SHARE MODE")
    response = deploy_dry_run(agent, {"b.py": files["b.py"]}, unique_name)
    assert response["trial"] == "inconclusive"
    assert "lock timeout" in response["warnings"][0]


def test_dag_id_of_other_bundle_is_rejected_until_stale(airflow, agent, checker, unique_name):
    wait_until(lambda: airflow.get_task_ids("foreign"), WAIT_TIMEOUT)
    source = build_dag_source("foreign", "moved")

    response = assert_rejected(agent.put(f"{unique_name}.py", source, wait=WAIT_TIMEOUT), 409)
    assert b"'other'" in response.body

    (airflow.home / "other/foreign.py").unlink()
    airflow.request_parse("foreign")
    wait_until(lambda: not airflow.is_active("foreign"), WAIT_TIMEOUT)
    assert_live(agent.put(f"{unique_name}.py", source, wait=WAIT_TIMEOUT))


def test_trial_rejects_values_that_stop_dag_processor(airflow, agent, checker, unique_name):
    files = {
        "nul.py": build_custom_dag_source(unique_name + "nul", NUL_TASK),
        "link.py": build_custom_dag_source(unique_name + "link", arguments=LONG_LINK_ARGUMENT),
        "integer.py": build_custom_dag_source(unique_name + "integer", arguments="max_active_runs=2**40"),
    }

    response = assert_rejected(deploy_dry_run(agent, files, unique_name))

    errors = get_errors_by_name(response)
    assert f"cannot store DAG '{unique_name}nul'" in errors["nul.py"]
    assert "task 'a'['env']['SEP'] contains a NUL character" in errors["nul.py"]
    assert "'link' has 524 characters, and the limit is 500" in errors["link.py"]
    assert "integer out of range" in errors["integer.py"]
    assert b"top-secret" not in response.body

    write_files(airflow.dags_directory, {"nul.py": files["nul.py"]})
    try:
        airflow.request_parse("seed")
        wait_until(lambda: airflow.processes["dag-processor"].poll() is not None, WAIT_TIMEOUT)
        assert "cannot be converted to text" in (airflow.home / "dag-processor.log").read_text()
    finally:
        (airflow.dags_directory / "nul.py").unlink()
        airflow.restart_exited_services()
