"""The warning about the runs in progress of a removed DAG."""

import pytest

from tests.support import wait_until
from tests.support.proxy import Proxy
from tests.support.samples import build_dag_source, build_multi_dag_source
from tests.support.targets import (
    FAKE_AIRFLOW,
    NEWEST_AIRFLOW,
    WAIT_TIMEOUT,
    airflow_versions,
    all_airflow_targets,
    assert_live,
)

RUN_QUERY = "POST /api/v2/dags/~/dagRuns/list"
LONG_TIMEOUT_PRELUDE = f"""\
from unittest import mock
mock.patch("dagagent.airflow.dag_runs.TIMEOUT", {WAIT_TIMEOUT}).start()
"""
"""A response of Airflow can take more than the default timeout on a loaded machine."""

fake_airflow = airflow_versions(FAKE_AIRFLOW, matrix_versions="3")


@pytest.fixture
def agent(airflow):
    with airflow.create_agent(prelude=LONG_TIMEOUT_PRELUDE) as agent:
        yield agent.wait_for_airflow()


def queue_run(airflow, dag_id, run_id):
    body = {"dag_run_id": run_id} | ({} if airflow.is_airflow_2 else {"logical_date": None})
    response = airflow.request_api("POST", f"/dags/{dag_id}/dagRuns", body)
    assert response.status == 200, response.body


@all_airflow_targets
def test_removal_names_runs(airflow, agent, unique_name):
    path, retained_id = f"{unique_name}.py", f"{unique_name}_retained"
    dag_ids = [unique_name, retained_id, f"{unique_name}_idle"]
    assert_live(agent.put(path, build_multi_dag_source(dag_ids), wait=WAIT_TIMEOUT))
    queue_run(airflow, unique_name, "nightly")
    queue_run(airflow, retained_id, "unaffected")

    for dry_run in ("true", "false"):
        [warning] = agent.put(path, build_dag_source(retained_id), dry_run=dry_run, force="true")["warnings"]

        assert f"removes the DAG {unique_name!r}, which has runs in progress: nightly (queued). " in warning


@airflow_versions(NEWEST_AIRFLOW, matrix_versions="3")
def test_run_of_removed_dag_resumes_only_after_restore(airflow, agent, unique_name):
    """On Airflow 2, the scheduler also parses, so it would start the run before the removal."""
    path, control_id = f"{unique_name}.py", f"{unique_name}_control"
    for dag_id in (unique_name, control_id):
        assert_live(agent.put(f"{dag_id}.py", build_dag_source(dag_id), wait=WAIT_TIMEOUT, unpause="true"))
    queue_run(airflow, unique_name, "nightly")
    change_id = agent.delete(path, wait=WAIT_TIMEOUT)["change"]
    wait_until(lambda: not airflow.is_active(unique_name), WAIT_TIMEOUT)

    def get_run_state():
        return airflow.request_api("GET", f"/dags/{unique_name}/dagRuns/nightly")["state"]

    with airflow.run_services("scheduler"):
        assert airflow.run_dag(control_id)[0] == "success"
        assert get_run_state() == "queued"

        assert_live(agent.revert(change_id, wait=WAIT_TIMEOUT))
        wait_until(lambda: get_run_state() == "success", WAIT_TIMEOUT)


@fake_airflow
def test_runs_are_read_once_and_before_removal(airflow):
    file_path = airflow.dags_directory / "etl.py"
    existed_at_queries = []
    with (
        Proxy(airflow.port) as proxy,
        airflow.create_agent(prelude=LONG_TIMEOUT_PRELUDE, DAGAGENT_AIRFLOW_URL=proxy.url) as agent,
    ):
        proxy.get_error_status = lambda line: existed_at_queries.append(file_path.exists()) if line == RUN_QUERY else 0
        assert_live(agent.wait_for_airflow().put("etl.py", build_dag_source("etl"), wait=WAIT_TIMEOUT))
        assert_live(agent.put("etl.py", build_dag_source("etl", "edited"), wait=WAIT_TIMEOUT))
        assert existed_at_queries == []

        assert agent.delete("etl.py")["warnings"] == []
        assert existed_at_queries == [True]


@fake_airflow
@pytest.mark.parametrize(
    ("error_status", "expected_cause"),
    [(403, "give its role can_read on DAG Runs"), (500, "HTTP 500"), (404, "HTTP 404"), (None, "did not respond")],
)
def test_failed_query_does_not_fail_removal(airflow, error_status, expected_cause):
    prelude = LONG_TIMEOUT_PRELUDE if error_status else ""
    with Proxy(airflow.port) as proxy, airflow.create_agent(prelude=prelude, DAGAGENT_AIRFLOW_URL=proxy.url) as agent:
        assert_live(agent.wait_for_airflow().put("etl.py", build_dag_source("etl"), wait=WAIT_TIMEOUT))
        proxy.get_error_status = lambda request_line: error_status if request_line == RUN_QUERY else None
        if not error_status:
            proxy.forwarding_enabled.clear()

        response = agent.delete("etl.py")
        proxy.forwarding_enabled.set()

        assert response["removed_dags"] == ["etl"]
        assert not (airflow.dags_directory / "etl.py").exists()
        assert expected_cause in response["warnings"][0]
        assert agent.get_health()["airflow"]["link"] == "up"
