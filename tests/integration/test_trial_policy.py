"""When a trial runs and what it decides: concurrent commits, writes without `wait`, and the pull-request gate."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.support.samples import (
    RAISE_ERROR_SOURCE,
    build_barrier_source,
    build_dag_source,
    build_multi_dag_source,
    build_multipart_body,
    build_tar,
    write_files,
)
from tests.support.targets import WAIT_TIMEOUT, assert_live, assert_rejected, get_dag_ids, newest_airflow

pytestmark = newest_airflow


@pytest.fixture(autouse=True)
def checker(airflow, agent):
    with airflow.create_checker() as checker:
        wait_until(lambda: agent.get_health()["checker"] == "up")
        yield checker


def build_loader_source(blocking_code=""):
    """Return a loader that lists its specs, runs `blocking_code`, and defines the DAG that each spec names."""
    preamble = f"import pathlib\nSPECS = sorted(pathlib.Path(__file__).parent.glob('*.txt'))\n{blocking_code}\n"
    return preamble.encode() + build_multi_dag_source("[spec.read_text().split()[0] for spec in SPECS]")


def test_stale_trial_is_repeated(agent, unique_name, tmp_path):
    loader_path = f"{unique_name}/loader.py"

    def put_loader_during(name, write_concurrently):
        """PUT the loader, and call `write_concurrently` after its trial has listed the specs."""
        started_path, barrier_path = tmp_path / f"{name}_started", tmp_path / f"{name}_barrier"
        blocking_code = f"open({str(started_path)!r}, 'w').close()\n{build_barrier_source(barrier_path)}"
        with ThreadPoolExecutor() as pool:
            future = pool.submit(agent.put, loader_path, build_loader_source(blocking_code), wait=WAIT_TIMEOUT)
            wait_until(started_path.exists)
            try:
                assert write_concurrently().status < 202
            finally:
                barrier_path.touch()
            return future.result()

    def build_specs(names):
        return build_tar({f"{name}.txt": unique_name + name for name in names})

    agent.deploy(build_specs("ab"), prefix=unique_name)
    empty_spec_path = f"{unique_name}/empty.txt"
    response = put_loader_during("invalid", lambda: agent.put(empty_spec_path, "", wait=WAIT_TIMEOUT))
    assert_rejected(response)
    assert response["trial"] == "failed"
    assert loader_path not in agent.read_dags_directory()

    agent.delete(empty_spec_path)
    assert_live(agent.put(loader_path, build_loader_source(), wait=WAIT_TIMEOUT))
    response = put_loader_during("deleted", lambda: agent.delete(f"{unique_name}/b.txt", wait=WAIT_TIMEOUT))
    assert_live(response)
    assert response["trial"] == "passed"
    assert response["removed_dags"] == []

    response = put_loader_during(
        "added", lambda: agent.deploy(build_specs("cdefgh"), prefix=unique_name, wait=WAIT_TIMEOUT)
    )
    assert_live(response)
    assert response["trial"] == "passed"
    assert response["dag_changes"] == []
    assert len(get_dag_ids(response)) == 7

    # Each commit invalidates the trials of all the others.
    def put_spec(name):
        return agent.put(f"{unique_name}/{name}.txt", "" if name == "z" else unique_name + name, wait=WAIT_TIMEOUT)

    with ThreadPoolExecutor() as pool:
        trial_results = [response["trial"] for response in pool.map(put_spec, "uvwxyz")]
    assert trial_results == ["passed"] * 5 + ["failed"]


def test_write_without_wait_protects_live_dags(agent, unique_name):
    path, helper_module = f"{unique_name}.py", f"{unique_name}_helper"
    source = build_dag_source(unique_name, preamble=f"import {helper_module}")

    response = agent.put(path, source)
    assert response.status == 201
    assert response["trial"] == "failed"
    assert f"No module named '{helper_module}'" in response["warnings"][0]

    assert agent.put(f"{helper_module}.py", "")["trial"] == "passed"
    assert_live(agent.get_status(path, wait=WAIT_TIMEOUT))

    broken_source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)
    body, headers = build_multipart_body(("file", broken_source, path))
    assert_rejected(agent.send_request("POST", "/upload", body, headers))
    assert_rejected(agent.put(f"{helper_module}.py", RAISE_ERROR_SOURCE))
    assert agent.read_dags_directory()[path] == source

    assert agent.put(path, broken_source, keep="true")["trial"] is None
    assert agent.read_dags_directory()[path] == broken_source


def test_inconclusive_dry_run_fails_gate(agent, checker, unique_name, tmp_path):
    preamble = "import subprocess; subprocess.run(['cat', __file__], check=True)"
    write_files(tmp_path, {"etl.py": build_dag_source(unique_name, preamble=preamble)})
    arguments = ("push", tmp_path, "--prefix", unique_name, "--dry-run")

    result = agent.run_cli(*arguments)
    assert result.returncode == 3
    assert "Traceback" in result.stdout
    assert "it saw CalledProcessError" in result.stdout
    assert agent.run_cli(*arguments, "--allow-inconclusive").returncode == 0

    checker.stop()
    assert agent.run_cli(*arguments).returncode == 3
    assert agent.run_cli(*arguments, "--no-check").returncode == 0
