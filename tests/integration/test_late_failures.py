"""A change with `wait` is undone if it fails after its response, and never for a failure that it did not cause."""

import time

import pytest

from tests.support import wait_until
from tests.support.airflow import SHORT_PROCESSOR_TIMEOUT
from tests.support.proxy import Proxy
from tests.support.samples import RAISE_ERROR_SOURCE, build_barrier_source, build_dag_source, build_tar
from tests.support.targets import (
    FAKE_AIRFLOW,
    NEWEST_FAB_AIRFLOW,
    WAIT_TIMEOUT,
    airflow_versions,
    assert_live,
    assert_rejected,
)

fake_airflow = airflow_versions(FAKE_AIRFLOW, matrix_versions="3")
fake_and_real_airflow = airflow_versions(FAKE_AIRFLOW, NEWEST_FAB_AIRFLOW, matrix_versions="3")
"""Both exclude Airflow 2, which parses one file at a time on SQLite."""


@pytest.fixture
def barrier_path(tmp_path):
    yield tmp_path / "barrier"
    (tmp_path / "barrier").touch()


def wait_for_outcome(agent, change_id):
    return agent.send_request("GET", f"/changes/{change_id}", wait=WAIT_TIMEOUT)["outcome"]


@fake_and_real_airflow
@pytest.mark.parametrize("restarts_agent", [False, True], ids=["running", "restarted"])
def test_failure_after_wait_is_undone(agent, unique_name, barrier_path, restarts_agent):
    path, valid_source = f"{unique_name}.py", build_dag_source(unique_name)
    broken_source = build_dag_source(unique_name, preamble=build_barrier_source(barrier_path) + RAISE_ERROR_SOURCE)
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))

    response = agent.put(path, broken_source, wait=0.5)
    assert response.status == 202
    assert response["state"] == "pending"
    assert response["waiting"] is True

    if restarts_agent:
        agent.restart()
    barrier_path.touch()
    assert wait_for_outcome(agent, response["change"]) == "undone"
    assert agent.read_dags_directory()[path] == valid_source


@fake_airflow
def test_success_after_wait_is_applied(agent, unique_name, barrier_path):
    source = build_dag_source(unique_name, preamble=build_barrier_source(barrier_path))
    change_id = agent.put(f"{unique_name}.py", source, wait=0.5)["change"]
    resend_response = agent.put(f"{unique_name}.py", source, wait=0.2)
    assert resend_response["change"] is None
    assert resend_response["waiting"] is True

    barrier_path.touch()

    assert wait_for_outcome(agent, change_id) == "applied"


@fake_airflow
def test_max_wait_ends_monitoring(airflow, unique_name, barrier_path):
    source = build_dag_source(unique_name, preamble=build_barrier_source(barrier_path))

    with airflow.create_agent(DAGAGENT_MAX_WAIT="1") as agent:
        response = agent.wait_for_airflow().put(f"{unique_name}.py", source, wait=1)

        assert response.status == 202
        assert response["waiting"] is False
        assert agent.list_changes()[0]["outcome"] == "applied"


@fake_and_real_airflow
def test_failure_during_outage_is_undone(airflow, unique_name):
    path, valid_source = f"{unique_name}.py", build_dag_source(unique_name)

    with Proxy(airflow.port) as proxy, airflow.create_agent(DAGAGENT_AIRFLOW_URL=proxy.url) as agent:
        assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))
        proxy.get_error_status = lambda request_line: 503

        response = agent.create_client().put(path, build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE))
        assert response.state == "unknown"
        assert response.waiting is True

        proxy.get_error_status = lambda request_line: None
        assert wait_for_outcome(agent, response.change) == "undone"
        assert agent.read_dags_directory()[path] == valid_source


@fake_and_real_airflow
def test_slow_helper_failure_is_undone(agent, unique_name, barrier_path):
    path = f"{unique_name}_helper.py"
    source = f"# An Airflow DAG helper\n{build_barrier_source(barrier_path)}{RAISE_ERROR_SOURCE}"

    response = agent.put(path, source, wait=WAIT_TIMEOUT)
    assert response.status == 201
    assert response["state"] == "skipped"
    assert response["waiting"] is True

    barrier_path.touch()
    assert wait_for_outcome(agent, response["change"]) == "undone"
    assert path not in agent.read_dags_directory()


@fake_airflow
def test_valid_helper_is_applied_after_parse_timeout(airflow, unique_name):
    with airflow.create_agent(**SHORT_PROCESSOR_TIMEOUT) as agent:
        source = "# An Airflow DAG helper\nimport os\nos.getcwd()"
        response = agent.wait_for_airflow().put(f"{unique_name}_helper.py", source, wait=WAIT_TIMEOUT)

        assert response["waiting"] is True
        assert wait_for_outcome(agent, response["change"]) == "applied"


@fake_airflow
def test_later_failure_of_live_file_does_not_undo(agent, unique_name, barrier_path, tmp_path):
    fault_path, quick_path = tmp_path / "fault", f"{unique_name}/quick.py"
    files = {
        "quick.py": build_dag_source(
            unique_name, preamble=f"import os; assert not os.path.exists({str(fault_path)!r})"
        ),
        "slow.py": build_dag_source(unique_name + "s", preamble=build_barrier_source(barrier_path)),
    }
    change_id = agent.deploy(build_tar(files), prefix=unique_name, wait=0.5)["change"]
    assert_live(agent.get_status(quick_path, wait=WAIT_TIMEOUT))

    fault_path.touch()
    wait_until(lambda: agent.send_request("POST", f"/reparse/{quick_path}", wait=WAIT_TIMEOUT)["state"] == "failed")
    barrier_path.touch()

    assert wait_for_outcome(agent, change_id) == "applied"


@airflow_versions(NEWEST_FAB_AIRFLOW, matrix_versions="3")
def test_hang_without_import_error_is_undone(airflow, unique_name, barrier_path):
    """The agent's short parse timeout stands for the DAG processor's, which kills a parse and records nothing."""
    path, valid_source = f"{unique_name}.py", build_dag_source(unique_name)
    hang_code = f"import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN)\n{build_barrier_source(barrier_path)}"

    with airflow.create_agent() as agent, airflow.create_checker(**SHORT_PROCESSOR_TIMEOUT):
        assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))
        response = agent.put(path, build_dag_source(unique_name, preamble=hang_code), wait=1)
        assert response["trial"] == "inconclusive"

        assert wait_for_outcome(agent, response["change"]) == "undone"
        assert "did not end in the trial" in agent.list_changes()[0]["error"]
        assert agent.read_dags_directory()[path] == valid_source


@airflow_versions(NEWEST_FAB_AIRFLOW)
def test_only_error_caused_by_change_is_undone(airflow, agent, unique_name, tmp_path):
    fault_path = tmp_path / "fault"
    preamble = (
        f"import os\nif os.path.exists({str(fault_path)!r}) or 'ONLY_IN_THE_CHECKER' in os.environ:\n"
        "    raise OSError(f'no connection in process {os.getpid()}')\n"
        "assert 'bad.sql' not in os.listdir(os.path.dirname(__file__))"
    )
    reader_path = f"{unique_name}/reader.py"
    assert_live(agent.put(reader_path, build_dag_source(unique_name, preamble=preamble), wait=WAIT_TIMEOUT))
    (tmp_path / "q.sql").write_text("1")

    with airflow.create_checker(ONLY_IN_THE_CHECKER="1"):
        response = assert_rejected(agent.put(f"{unique_name}/bad.sql", "1", wait=WAIT_TIMEOUT))
        assert response["restored"] == "live"

        fault_path.touch()
        result = agent.run_cli("push", tmp_path / "q.sql", "--prefix", f"{unique_name}_other")

    assert result.returncode == 0, result.stdout
    assert agent.list_changes()[0]["outcome"] == "applied"
    assert agent.get_status(reader_path, wait=WAIT_TIMEOUT)["state"] == "failed"


@airflow_versions(NEWEST_FAB_AIRFLOW, matrix_versions="3")
def test_only_hang_caused_by_change_is_undone(airflow, agent, unique_name, tmp_path):
    """The hang outlasts the trial. In the DAG processor, it ends at the import timeout of 2 s for this file name."""
    fault_path, reader_path = tmp_path / "fault", f"{unique_name}/short_import_timeout.py"
    preamble = (
        "import os, signal, time\n"
        "if 'ONLY_IN_THE_CHECKER' in os.environ: signal.signal(signal.SIGALRM, signal.SIG_IGN)\n"
        f"if 'hang.sql' in os.listdir(os.path.dirname(__file__)) or os.path.exists({str(fault_path)!r}):\n"
        "    time.sleep(100)"
    )

    with airflow.create_checker(ONLY_IN_THE_CHECKER="1"):
        assert_live(agent.put(reader_path, build_dag_source(unique_name, preamble=preamble), wait=WAIT_TIMEOUT))
        change_id = agent.put(f"{unique_name}/hang.sql", "1", wait=4)["change"]

        def write_other_file():
            """Start a new revision of the reader, more often than one of its parses can end."""
            agent.put(f"{unique_name}_other/q.sql", str(time.time()), keep="true")
            return agent.send_request("GET", f"/changes/{change_id}")["outcome"] != "waiting"

        wait_until(write_other_file, WAIT_TIMEOUT, interval=1)
        assert wait_for_outcome(agent, change_id) == "undone"

        assert_live(agent.get_status(reader_path, wait=WAIT_TIMEOUT))
        fault_path.touch()
        change_id = agent.put(f"{unique_name}_other/q.sql", "1", wait=4)["change"]
        assert wait_for_outcome(agent, change_id) == "applied"
        assert agent.get_status(reader_path)["state"] == "failed"
