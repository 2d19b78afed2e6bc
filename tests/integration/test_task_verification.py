"""`live` requires that Airflow serves the DAGs and the task ids of the trial.

A checker and a DAG processor take seconds to start, so a test checks several cases against one of each.
"""

import contextlib
import subprocess

from tests.support import wait_until
from tests.support.airflow import get_executable_path
from tests.support.proxy import Proxy
from tests.support.samples import DAG_IMPORTS, build_barrier_source, build_dag_source, build_tar, write_files
from tests.support.targets import WAIT_TIMEOUT, assert_live, newest_airflow

UPDATE_INTERVAL_VARIABLE = "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL"
UPDATE_INTERVAL = 4
SHORT_ASSUMED_INTERVAL = f"""\
from dagagent.status import task_comparison
task_comparison.MIN_ASSUMED_UPDATE_INTERVAL = {UPDATE_INTERVAL}
"""
"""A prelude for an agent that considers a mismatch conclusive after `UPDATE_INTERVAL` instead of 30 s."""
MAPPED_TASK_GROUP_SOURCE = """\
from airflow.decorators import task_group
with DAG({dag_id!r}, schedule=None):
    @task_group
    def group(command):
        BashOperator(task_id="inner", bash_command=command)
    group.expand(command=["true", "false"])
    BashOperator.partial(task_id="mapped").expand(bash_command=["true", "false"])
    for index in range(120):
        BashOperator(task_id=f"task_{{index}}", bash_command="true")
empty = DAG({dag_id!r} + "_empty", schedule=None)
"""


def assert_mismatch(record, expected_difference):
    assert record["state"] == "unconfirmed", record
    assert expected_difference in record["reason"]


@contextlib.contextmanager
def run_second_processor(airflow):
    """Start a DAG processor that has `IS_SECOND_PROCESSOR` set and parses each file once, and yield its process."""
    command = [get_executable_path(airflow.version, "airflow"), "dag-processor", "--num-runs", "1"]
    if airflow.is_airflow_2:  # Its standalone DAG processor does not run on SQLite.
        script = "from airflow.models import DagBag; DagBag().sync_to_db()"
        command = [get_executable_path(airflow.version, "python"), "-c", script]
    settings = {"IS_SECOND_PROCESSOR": "1"}
    with (
        open(airflow.home / "second-dag-processor.log", "ab") as log_file,
        subprocess.Popen(command, env=airflow.environment | settings, stdout=log_file, stderr=log_file) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


@newest_airflow
def test_old_tasks_are_not_live(airflow, unique_name, tmp_path):
    """The DAG processor has a plugin and an update interval, and the checker has neither."""
    cached_id, throttled_id = f"{unique_name}_cached", f"{unique_name}_throttled"
    cached_path, throttled_path, helper = f"{cached_id}.py", f"{throttled_id}.py", f"{unique_name}_helper"
    cached_source = build_dag_source(cached_id, "=TASK_ID", preamble=f"from {helper} import TASK_ID")
    write_files(airflow.dags_directory, {f"{helper}.py": "TASK_ID = 'old'", cached_path: cached_source})
    plugin_source = f"import sys\nsys.path.append({str(airflow.dags_directory)!r})\nimport {helper}\n"
    write_files(tmp_path, {"plugin.py": plugin_source})
    overrides = {"AIRFLOW__CORE__PLUGINS_FOLDER": str(tmp_path), UPDATE_INTERVAL_VARIABLE: str(UPDATE_INTERVAL)}
    difference = f"the DAG {cached_id} lacks the task new and has the extra task old"

    with airflow.create_agent(prelude=SHORT_ASSUMED_INTERVAL) as agent, airflow.create_checker():
        with airflow.override_parser_settings(**overrides):
            agent.wait_for_airflow().put(f"{helper}.py", "TASK_ID = 'new'", wait=WAIT_TIMEOUT)
            assert_mismatch(agent.get_status(cached_path).json, difference)
            assert "restart the DAG processor" in agent.get_status(cached_path)["reason"]
            assert airflow.get_task_ids(cached_id) == ["old"]
            assert agent.get_health()["airflow"]["problem"] is None

            assert_mismatch(agent.put(cached_path, cached_source, wait=WAIT_TIMEOUT).json, difference)
            assert_mismatch(agent.send_request("POST", f"/reparse/{cached_path}", wait=WAIT_TIMEOUT).json, difference)
            agent.restart().wait_for_airflow()
            assert_mismatch(agent.get_status(cached_path, wait=WAIT_TIMEOUT).json, difference)

            # The ids are computed, so that only the trial shows them.
            for version in (1, 2):
                source = build_dag_source(throttled_id, f"='v%d' % {version}")
                assert_live(agent.put(throttled_path, source, wait=WAIT_TIMEOUT))
                assert airflow.get_task_ids(throttled_id) == [f"v{version}"]

        # A listing, unlike a status request, does not make the agent read the file's DAGs.
        wait_until(lambda: agent.list_files()[cached_path]["state"] == "live", WAIT_TIMEOUT)
        assert airflow.get_task_ids(cached_id) == ["new"]


@newest_airflow
def test_late_parse_on_second_processor_is_repeated(airflow, agent, unique_name, tmp_path):
    path, started_path, barrier_path = f"{unique_name}.py", tmp_path / "started", tmp_path / "barrier"
    blocking_source = f"open({str(started_path)!r}, 'w').close()\n{build_barrier_source(barrier_path)}"
    preamble = f"import os\nif 'IS_SECOND_PROCESSOR' in os.environ: exec({blocking_source!r})"
    assert_live(agent.put(path, build_dag_source(unique_name, "old", preamble=preamble), wait=WAIT_TIMEOUT))

    with run_second_processor(airflow) as second_processor, airflow.create_checker():
        try:
            wait_until(started_path.exists, WAIT_TIMEOUT)
            response = assert_live(agent.put(path, build_dag_source(unique_name, "new"), wait=WAIT_TIMEOUT))
            assert response["trial"] == "passed"
        finally:
            barrier_path.touch()
        second_processor.wait(WAIT_TIMEOUT)

    if airflow.version == "3.0":  # Its API caches the tasks for 10 s, which delays the detection.
        assert airflow.get_task_ids(unique_name) == ["old"]
        wait_until(lambda: airflow.get_task_ids(unique_name) == ["new"], 20, interval=1)
    assert_live(agent.get_status(path, wait=WAIT_TIMEOUT))
    assert airflow.get_task_ids(unique_name) == ["new"]


@newest_airflow
def test_comparison_of_dynamic_and_unreadable_tasks(airflow, unique_name, tmp_path):
    path, task_id_path = f"{unique_name}.py", tmp_path / "task_id"
    with (
        Proxy(airflow.port) as proxy,
        airflow.create_agent(DAGAGENT_AIRFLOW_URL=proxy.url) as agent,
        airflow.create_checker(IS_CHECKER="1"),
    ):
        # Mapped tasks, task groups, more tasks than a page has, a DAG without tasks, and an imported DAG file.
        grouped_id, importer_id = f"{unique_name}_grouped", f"{unique_name}_importer"
        files = {
            f"{grouped_id}.py": DAG_IMPORTS + MAPPED_TASK_GROUP_SOURCE.format(dag_id=grouped_id),
            f"{importer_id}.py": build_dag_source(importer_id, preamble=f"import {grouped_id}"),
        }
        assert assert_live(agent.wait_for_airflow().deploy(build_tar(files), wait=WAIT_TIMEOUT))["trial"] == "passed"

        # Task ids may change after the verification.
        task_id_path.write_text("first")
        assert_live(agent.put(path, build_dag_source(unique_name, f"=open({str(task_id_path)!r}).read()"), wait=60))
        task_id_path.write_text("second")
        assert_live(agent.send_request("POST", f"/reparse/{path}", wait=WAIT_TIMEOUT))
        assert airflow.get_task_ids(unique_name) == ["second"]

        # A DAG that only the trial defines.
        preamble = f"import os\nif 'IS_CHECKER' in os.environ: other = DAG('{unique_name}_other', schedule=None)"
        response = agent.put(path, build_dag_source(unique_name, preamble=preamble), wait=WAIT_TIMEOUT)
        assert_mismatch(response.json, f"Airflow lacks the DAG {unique_name}_other")

        for status in (500, 403):
            proxy.get_error_status = lambda line, status=status: status if line.endswith("/tasks") else None
            assert_live(agent.put(path, build_dag_source(unique_name, f"task_{status}"), wait=WAIT_TIMEOUT))
        wait_until(lambda: "lacks permission to read tasks" in str(agent.get_health()["airflow"]["problem"]))
