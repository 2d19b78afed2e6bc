"""The parse status that the agent reports, compared with the tasks that Airflow has stored."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until, web
from tests.support.agent import AUTHORIZATION
from tests.support.airflow import SHORT_PROCESSOR_TIMEOUT
from tests.support.samples import (
    DAG_IMPORTS,
    RAISE_ERROR_SOURCE,
    build_dag_source,
    build_multi_dag_source,
    build_tar,
    build_zip,
    compute_sha256,
    write_files,
)
from tests.support.targets import (
    NEWEST_FAB_AIRFLOW,
    OLDER_AIRFLOWS,
    WAIT_TIMEOUT,
    airflow_versions,
    all_airflow_targets,
    all_real_airflows,
    assert_live,
    assert_rejected,
    get_dag_ids,
    get_paths,
)


@all_real_airflows
def test_live_dag_runs_its_current_version(airflow, agent, unique_name):
    path = f"{unique_name}.py"
    response = assert_live(agent.put(path, build_dag_source(unique_name, "a"), wait=WAIT_TIMEOUT, unpause="true"))
    assert response.status == 201
    assert response["dags"] == [{"dag_id": unique_name, "paused": False}]

    with airflow.run_services("scheduler"):
        run_state, task_states = airflow.run_dag(unique_name)
        assert run_state == "success"
        assert task_states == {"a": "success"}

        assert_live(agent.put(path, build_dag_source(unique_name, "b"), wait=WAIT_TIMEOUT))
        run_state, task_states = airflow.run_dag(unique_name)
        assert run_state == "success"
        assert task_states == {"b": "success"}

    assert agent.get_metric("dagagent_verdict_seconds_count") == 2


@all_airflow_targets
def test_broken_update_is_undone_with_traceback(airflow, agent, unique_name):
    path = f"{unique_name}.py"
    valid_source = build_dag_source(unique_name, "valid")
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))

    response = agent.put(path, build_dag_source(unique_name, "broken", preamble=RAISE_ERROR_SOURCE), wait=WAIT_TIMEOUT)

    assert_rejected(response)
    assert response["code"] == "import_failed"
    assert response["restored"] == "live"
    assert "RuntimeError: boom" in response["error"]
    assert get_paths(response["problems"]) == [path]
    assert response["problems"][0]["line"] == 6
    assert agent.read_dags_directory()[path] == valid_source
    assert airflow.get_task_ids(unique_name) == ["valid"]
    assert airflow.is_active(unique_name)
    assert agent.list_versions(path) == []
    assert agent.get_leaked_files() == []


@all_airflow_targets
def test_broken_new_file_is_removed_until_fixed(airflow, agent, unique_name):
    path = f"{unique_name}/etl.py"
    assert_rejected(agent.put(path, build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE), wait=WAIT_TIMEOUT))
    assert not (airflow.dags_directory / unique_name).exists()

    response = assert_live(agent.put(path, build_dag_source(unique_name), wait=WAIT_TIMEOUT, unpause="true"))
    assert response["dags"][0]["paused"] is False


@pytest.mark.parametrize("has_valid_dag", [False, True], ids=["single_dag", "with_valid_dag"])
@all_real_airflows
def test_unserializable_dag_is_undone(airflow, agent, unique_name, has_valid_dag):
    path = f"{unique_name}.py"
    timetable_source = (
        "import pendulum, airflow.timetables.simple as simple\nclass CustomTimetable(simple.NullTimetable): pass"
    )
    broken_source = build_dag_source(unique_name, "broken", preamble=timetable_source).replace(
        b"None", b"CustomTimetable(), start_date=pendulum.datetime(2026, 1, 1)"
    )
    if has_valid_dag:
        broken_source += build_dag_source(unique_name + "_valid")

    for _ in range(2):  # The first iteration creates the file, and the second overwrites a valid version.
        response = assert_rejected(agent.put(path, broken_source, wait=WAIT_TIMEOUT))
        assert "not registered" in response["error"]

        response = assert_live(agent.put(path, build_dag_source(unique_name, "valid"), wait=WAIT_TIMEOUT))
        assert unique_name in get_dag_ids(response)
        assert airflow.get_task_ids(unique_name) == ["valid"]


def test_broken_update_without_dags_is_undone(agent, unique_name):
    path = f"{unique_name}.py"
    valid_source = build_dag_source(unique_name)
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))

    response = assert_rejected(agent.put(path, "from airflow import DAG\nimport no_such_module\n", wait=WAIT_TIMEOUT))

    assert response["restored"] == "live"
    assert agent.read_dags_directory()[path] == valid_source


def test_client_disconnect_does_not_cancel_undo(agent, unique_name):
    path = f"{unique_name}.py"
    valid_source = build_dag_source(unique_name)
    broken_source = build_dag_source(unique_name, preamble=f"import time; time.sleep(1); {RAISE_ERROR_SOURCE}")
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))

    headers = {"Authorization": AUTHORIZATION}
    with pytest.raises(TimeoutError):
        web.send_request(agent.port, "PUT", f"/dags/{path}?wait={WAIT_TIMEOUT}", broken_source, headers, timeout=0.5)

    wait_until(lambda: agent.get_metric('dagagent_changes_total{outcome="undone"}'), WAIT_TIMEOUT)
    assert agent.read_dags_directory()[path] == valid_source


def test_push_prints_traceback_and_outcome(agent, unique_name, tmp_path):
    push_arguments = ("push", tmp_path, "--prefix", unique_name)
    (tmp_path / "etl.py").write_bytes(build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE))
    failed_push = agent.run_cli(*push_arguments)
    assert failed_push.returncode == 1, failed_push.stderr
    assert failed_push.stderr.startswith(f"{unique_name}/etl.py:6:\nTraceback")
    assert failed_push.stderr.endswith("=> not applied: change 1 was undone\n")

    (tmp_path / "etl.py").write_bytes(build_dag_source(unique_name))
    fixed_push = agent.run_cli(*push_arguments)
    assert fixed_push.stdout.splitlines()[-1] == "=> live; change 2 is applied"

    repeated_push = agent.run_cli(*push_arguments)
    assert repeated_push.stdout.splitlines()[-1] == "=> live; no changes"


def test_push_reports_unchanged_failing_file(agent, unique_name):
    client = agent.create_client()
    broken_path = f"{unique_name}/broken.py"
    files = {"broken.py": build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)}
    assert client.push(files, prefix=unique_name, keep=True, wait=WAIT_TIMEOUT).state == "failed"

    for added_files in ({}, {"valid.py": build_dag_source(unique_name + "_valid")}):
        result = client.push(files | added_files, prefix=unique_name, wait=WAIT_TIMEOUT)
        assert result.state == "failed"
        assert result.reason.partition(":")[0] == broken_path
        assert [record.path for record in result.affected] == [broken_path]
        assert "boom" in result.affected[0].error

    assert client.status(f"{unique_name}/valid.py").state == "live"


def test_keep_option_retains_broken_file(agent, unique_name):
    path = f"{unique_name}.py"
    broken_source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)

    response = agent.put(path, broken_source, wait=WAIT_TIMEOUT, keep="true")

    assert response.status == 202
    assert response["state"] == "failed"
    assert "boom" in response["error"]
    assert agent.read_dags_directory()[path] == broken_source
    assert path in agent.list_files(state="failed")


@all_airflow_targets
def test_write_triggers_parse_and_delete_deactivates_dag(airflow, agent, unique_name):
    path = f"{unique_name}.py"
    assert agent.put(path, build_dag_source(unique_name))["state"] == "pending"
    # Without a parse request, Airflow 3 would find the file at its next scan, after up to 300 s.
    wait_until(lambda: airflow.get_task_ids(unique_name), 20)

    assert agent.delete(path, wait=WAIT_TIMEOUT).status == 200
    assert not airflow.is_active(unique_name)


def test_unpause_skips_manually_paused_dag(airflow, agent, unique_name):
    path = f"{unique_name}.py"
    new_dag_id = f"{unique_name}_new"
    assert_live(agent.put(path, build_multi_dag_source([unique_name]), wait=WAIT_TIMEOUT, unpause="true"))
    airflow.set_paused(unique_name)
    wait_until(lambda: agent.get_status(path)["dags"][0]["paused"])

    source = build_multi_dag_source([unique_name, new_dag_id])
    response = assert_live(agent.put(path, source, wait=WAIT_TIMEOUT, unpause="true"))

    assert response["dags"] == [{"dag_id": unique_name, "paused": True}, {"dag_id": new_dag_id, "paused": False}]
    assert airflow.is_paused(new_dag_id) is False


@pytest.mark.parametrize(
    ("is_old_broken", "is_new_broken"),
    [(False, False), (False, True), (True, False)],
    ids=["valid_to_valid", "valid_to_broken", "broken_to_valid"],
)
@all_airflow_targets
def test_slow_parse_of_old_content_is_ignored(airflow, agent, unique_name, tmp_path, is_old_broken, is_new_broken):
    path = f"{unique_name}.py"
    start_marker, barrier_path = tmp_path / "started", tmp_path / "barrier"
    blocking_code = (
        f"import os, time\nopen({str(start_marker)!r}, 'w')\n"
        f"while not os.path.exists({str(barrier_path)!r}): time.sleep(0.05)\n"
    )
    old_error_code = RAISE_ERROR_SOURCE if is_old_broken else ""
    new_error_code = RAISE_ERROR_SOURCE if is_new_broken else ""
    new_source = build_dag_source(unique_name, "new", preamble=new_error_code)
    assert_live(agent.put(path, build_dag_source(unique_name, "first"), wait=WAIT_TIMEOUT))
    agent.put(path, build_dag_source(unique_name, "old", preamble=blocking_code + old_error_code))
    wait_until(start_marker.exists, 30)

    with ThreadPoolExecutor() as pool:
        write_future = pool.submit(agent.put, path, new_source, wait=WAIT_TIMEOUT)
        wait_until(lambda: agent.get_status(path)["sha256"] == compute_sha256(new_source))
        barrier_path.touch()
        response = write_future.result()

    if is_new_broken:
        assert_rejected(response)
        assert b"'old'" in agent.read_dags_directory()[path]
    else:
        assert_live(response)
        assert airflow.get_task_ids(unique_name) == ["new"]


def test_concurrent_writes_report_their_own_content(airflow, agent, unique_name):
    path = f"{unique_name}.py"
    broken_source = build_dag_source(unique_name, preamble=f"import time; time.sleep(2); {RAISE_ERROR_SOURCE}")
    later_source = build_dag_source(unique_name, "later")
    assert_live(agent.put(path, build_dag_source(unique_name, "first"), wait=WAIT_TIMEOUT))

    with ThreadPoolExecutor() as pool:
        earlier_future = pool.submit(agent.put, path, broken_source, wait=WAIT_TIMEOUT)
        wait_until(lambda: agent.read_dags_directory()[path] == broken_source)
        later_response = assert_live(agent.put(path, later_source, wait=WAIT_TIMEOUT))
    earlier_response = earlier_future.result()

    assert later_response["sha256"] == compute_sha256(later_source)
    assert earlier_response.status == 202
    assert earlier_response["sha256"] == compute_sha256(broken_source)
    assert earlier_response["state"] in ("pending", "failed")
    assert agent.read_dags_directory()[path] == later_source
    assert airflow.get_task_ids(unique_name) == ["later"]


def test_partially_overwritten_deploy_is_not_undone(agent, unique_name):
    query_path = f"{unique_name}/query.sql"
    broken_source = build_dag_source(unique_name, preamble=f"import time; time.sleep(2); {RAISE_ERROR_SOURCE}")
    archive = build_tar({"etl.py": broken_source, "query.sql": b"1"})

    with ThreadPoolExecutor() as pool:
        deploy_future = pool.submit(agent.deploy, archive, prefix=unique_name, wait=WAIT_TIMEOUT)
        wait_until(lambda: agent.get_status(query_path).status == 200)
        agent.put(query_path, b"2")
    response = deploy_future.result()

    assert response.status == 202
    assert response["state"] == "failed"
    assert agent.read_dags_directory()[f"{unique_name}/etl.py"] == broken_source
    assert agent.read_dags_directory()[query_path] == b"2"


@all_airflow_targets
def test_helper_change_is_verified_through_importers(airflow, agent, unique_name):
    helper_path, dag_path = f"{unique_name}/indirect.py", f"{unique_name}_dag.py"
    files = {
        f"{unique_name}/__init__.py": "",
        helper_path: "TASK = 'v0'",
        f"{unique_name}/direct.py": "from .indirect import TASK",
        dag_path: build_dag_source(unique_name, "=TASK", preamble=f"from {unique_name}.direct import TASK"),
    }
    assert_live(agent.deploy(build_tar(files), wait=WAIT_TIMEOUT))
    assert list((airflow.dags_directory / unique_name / "__pycache__").glob("indirect.*.pyc"))

    for task_id in ("v1", "v2"):
        response = assert_live(agent.put(helper_path, f"TASK = '{task_id}'", wait=WAIT_TIMEOUT))
        assert [record["path"] for record in response["affected"] if record["dags"]] == [dag_path]
        assert airflow.get_task_ids(unique_name) == [task_id]

    response = assert_rejected(agent.put(helper_path, "OTHER = 1", wait=WAIT_TIMEOUT))
    assert response["problems"][0]["path"] == dag_path
    assert response["restored"] == "live"

    assert_rejected(agent.delete(helper_path, wait=WAIT_TIMEOUT))
    assert agent.read_dags_directory()[helper_path] == b"TASK = 'v2'"


def test_existing_failure_does_not_trigger_undo(airflow, agent, unique_name):
    helper_module = f"{unique_name}_helper"
    helper_path, broken_path = f"{helper_module}.py", f"{unique_name}_broken.py"
    valid_source = build_dag_source(unique_name, "=TASK", preamble=f"from {helper_module} import TASK")
    broken_source = build_dag_source(unique_name + "_broken", preamble=f"import {helper_module}; {RAISE_ERROR_SOURCE}")
    agent.put(helper_path, "TASK = 'a'")
    assert_live(agent.put(f"{unique_name}_valid.py", valid_source, wait=WAIT_TIMEOUT))
    agent.put(broken_path, broken_source, wait=WAIT_TIMEOUT, keep="true")

    response = agent.put(helper_path, "TASK = 'b'", wait=WAIT_TIMEOUT)

    assert response.status == 200
    assert response["state"] == "failed"
    assert response["new_state"] == "live"
    assert response["old_failures"] == [broken_path]
    assert [record["state"] for record in response["affected"]] == ["failed", "live"]
    assert agent.read_dags_directory()[helper_path] == b"TASK = 'b'"
    assert airflow.get_task_ids(unique_name) == ["b"]

    assert_live(agent.put(f"{unique_name}_other.py", build_dag_source(unique_name + "_other"), wait=WAIT_TIMEOUT))
    agent.delete(broken_path)


def test_one_failure_undoes_entire_deploy(airflow, agent, unique_name):
    old_files = {"etl.py": build_dag_source(unique_name, "old"), "pruned.sql": "1"}
    new_files = {
        "etl.py": build_dag_source(unique_name, "new"),
        "failing.py": build_dag_source(unique_name + "_failing", preamble=RAISE_ERROR_SOURCE),
        "sql/added.sql": "2",
    }
    assert_live(agent.deploy(build_tar(old_files), prefix=unique_name, wait=WAIT_TIMEOUT))
    expected_files = agent.read_dags_directory()

    assert_rejected(agent.deploy(build_tar(new_files), prefix=unique_name, prune="true", wait=WAIT_TIMEOUT))

    assert agent.read_dags_directory() == expected_files
    assert airflow.get_task_ids(unique_name) == ["old"]


@all_real_airflows
def test_packaged_dag_reports_parse_status(airflow, agent, unique_name):
    def build_package(task_id, top_level_code=""):
        import_code = f"from {unique_name}_lib import TASK\n"
        main_source = build_dag_source(unique_name, "=TASK", preamble=import_code + top_level_code)
        return build_zip({"main.py": main_source, f"{unique_name}_lib/__init__.py": f"TASK = {task_id!r}"})

    path = f"{unique_name}.zip"
    for task_id in ("v1", "v2"):
        response = assert_live(agent.put(path, build_package(task_id), wait=WAIT_TIMEOUT))
        assert get_dag_ids(response) == [unique_name]
        assert airflow.get_task_ids(unique_name) == [task_id]

    response = assert_rejected(agent.put(path, build_package("v3", RAISE_ERROR_SOURCE), wait=WAIT_TIMEOUT))
    assert "boom" in response["error"]


@all_real_airflows
def test_zip_failure_persists_after_directory_scan(airflow, agent, unique_name):
    def build_package(top_level_code=""):
        member_source = build_dag_source(unique_name + "_edited", preamble=top_level_code)
        return build_zip({"valid.py": build_dag_source(unique_name), "edited.py": member_source})

    path = f"{unique_name}.zip"
    assert agent.put(path, build_package(RAISE_ERROR_SOURCE), wait=WAIT_TIMEOUT, keep="true")["state"] == "failed"

    # Airflow has to scan the dags directory to find this new file.
    assert_live(agent.put(f"{unique_name}_next.py", build_dag_source(unique_name + "_next"), wait=WAIT_TIMEOUT))
    assert agent.get_status(path)["state"] == "failed"

    assert_live(agent.put(path, build_package(), wait=WAIT_TIMEOUT))


@all_airflow_targets
def test_computed_dag_ids_follow_file_updates(agent, unique_name):
    for suffixes in ("abc", "ad"):
        source = build_multi_dag_source(f"['{unique_name}_' + suffix for suffix in {suffixes!r}]")
        response = assert_live(agent.put(f"{unique_name}.py", source, wait=WAIT_TIMEOUT))
        assert get_dag_ids(response) == [f"{unique_name}_{suffix}" for suffix in suffixes]


@all_airflow_targets
def test_broken_multi_dag_file_is_undone(airflow, agent, unique_name):
    path = f"{unique_name}.py"
    valid_source = build_multi_dag_source(f"['{unique_name}_' + suffix for suffix in 'abc']")
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))

    response = assert_rejected(agent.put(path, valid_source + RAISE_ERROR_SOURCE.encode(), wait=WAIT_TIMEOUT))

    assert response.json.get("restored") == "live", response.body
    for suffix in "abc":
        assert airflow.is_active(f"{unique_name}_{suffix}")


def test_factory_dag_is_attributed_to_caller(agent, unique_name):
    factory_source = f"{DAG_IMPORTS}def create_job(dag_id):\n    return DAG(dag_id, schedule=None)\n"
    caller_source = f"# airflow dag\nfrom {unique_name}_factory import create_job\njob = create_job({unique_name!r})\n"
    assert agent.put(f"{unique_name}_factory.py", factory_source, wait=WAIT_TIMEOUT)["state"] == "skipped"

    response = assert_live(agent.put(f"{unique_name}.py", caller_source, wait=WAIT_TIMEOUT))
    assert get_dag_ids(response) == [unique_name]


@all_airflow_targets
def test_deploy_moves_dag_between_files(airflow, agent, unique_name):
    old_archive = build_tar({"a.py": build_dag_source(unique_name, "a")})
    new_archive = build_tar({"b.py": build_dag_source(unique_name, "b")})
    assert_live(agent.deploy(old_archive, prefix=unique_name, wait=WAIT_TIMEOUT))

    response = assert_live(agent.deploy(new_archive, prefix=unique_name, prune="true", wait=WAIT_TIMEOUT))

    assert response["files"][0]["warnings"] == []
    assert airflow.get_task_ids(unique_name) == ["b"]
    assert airflow.is_active(unique_name)


def test_computed_duplicate_id_warns_on_both_files(airflow, agent, unique_name):
    original_path, duplicate_path = f"{unique_name}_a.py", f"{unique_name}_b.py"
    assert_live(agent.put(original_path, build_dag_source(unique_name, "original"), wait=WAIT_TIMEOUT))

    duplicate_source = build_multi_dag_source(f"['{unique_name}'.lower()]")
    duplicate_response = agent.put(duplicate_path, duplicate_source, wait=WAIT_TIMEOUT, keep="true")
    original_response = agent.get_status(original_path)
    assert duplicate_response.status == 202
    assert duplicate_response["state"] == "unconfirmed"
    assert original_response["state"] == "unconfirmed"
    assert duplicate_path in original_response["warnings"][0]
    assert original_path in duplicate_response["warnings"][0]

    agent.delete(duplicate_path)
    original_response = assert_live(agent.get_status(original_path, wait=WAIT_TIMEOUT))
    assert original_response["warnings"] == []
    assert airflow.get_task_ids(unique_name) == ["original"]


@all_real_airflows
def test_unicode_path_with_bom_and_crlf_is_live(agent, unique_name):
    source = b"\xef\xbb\xbf" + build_dag_source(unique_name, preamble="# 数据").replace(b"\n", b"\r\n")

    response = assert_live(agent.put(f"{unique_name} 团队/v1.2 é.py", source, wait=WAIT_TIMEOUT))

    assert get_dag_ids(response) == [unique_name]


@all_airflow_targets
def test_manual_edits_are_tracked_across_restarts(airflow, agent, unique_name):
    path, broken_path = f"{unique_name}.py", f"{unique_name}_broken.py"
    for task_id in ("v1", "v2"):
        (airflow.dags_directory / path).write_bytes(build_dag_source(unique_name, task_id))
        wait_until(lambda task_id=task_id: airflow.get_task_ids(unique_name) == [task_id], 20)
        assert agent.get_status(path, wait=WAIT_TIMEOUT)["state"] == "live"

    broken_source = build_dag_source(unique_name + "_broken", preamble=RAISE_ERROR_SOURCE)
    agent.put(broken_path, broken_source, wait=WAIT_TIMEOUT, keep="true")
    agent.restart().wait_for_airflow()
    assert agent.get_status(path)["state"] == "live"
    assert agent.get_status(broken_path, wait=WAIT_TIMEOUT)["state"] == "failed"

    agent.stop()
    (airflow.dags_directory / path).write_bytes(build_dag_source(unique_name, "offline"))
    (airflow.dags_directory / broken_path).unlink()
    agent.start()
    assert agent.get_status(path, wait=WAIT_TIMEOUT)["state"] == "live"
    assert airflow.get_task_ids(unique_name) == ["offline"]


def test_manual_edit_invalidates_helper_bytecode(airflow, agent, unique_name):
    """Both versions of the helper have the same size and mtime, so Python would accept the stale `.pyc` file."""
    path = f"{unique_name}.py"
    temporary_path = airflow.dags_directory / ".temporary"
    agent.put(path, build_dag_source(unique_name, "=TASK", preamble=f"from {unique_name}_helper import TASK"))

    for task_id in ("v1", "v2"):
        write_files(airflow.dags_directory, {temporary_path.name: f"TASK = {task_id!r}"})
        os.utime(temporary_path, (1e9, 1e9))
        temporary_path.rename(airflow.dags_directory / f"{unique_name}_helper.py")

        assert_live(agent.get_status(path, wait=WAIT_TIMEOUT))
        assert airflow.get_task_ids(unique_name) == [task_id]


@all_real_airflows
def test_state_directory_is_hidden_from_airflow(airflow, agent, unique_name):
    zip_path = f"{unique_name}.zip"
    assert_live(agent.put(zip_path, build_zip({"etl.py": build_dag_source(unique_name + "old")}), wait=WAIT_TIMEOUT))
    assert_live(agent.put(zip_path, build_zip({"etl.py": build_dag_source(unique_name)}), wait=WAIT_TIMEOUT))
    assert_live(agent.put(f"{unique_name}.py", build_dag_source(unique_name + "later"), wait=WAIT_TIMEOUT))

    assert len(agent.list_versions(zip_path)) == 1
    assert [dag for dag in airflow.list_all_pages("/dags", "dags") if ".dagagent" in dag["fileloc"]] == []


@airflow_versions(NEWEST_FAB_AIRFLOW, "2.11")
def test_parse_without_result_is_unconfirmed(airflow, unique_name):
    files = {
        "crash.py": build_dag_source(unique_name + "a", preamble="import os; os._exit(1)"),
        "no_result.py": f"{DAG_IMPORTS}if len(__name__) > 999:\n    dag = DAG('{unique_name}b')\n",
    }
    with airflow.create_agent(**SHORT_PROCESSOR_TIMEOUT) as agent:
        response = agent.wait_for_airflow().deploy(build_tar(files), prefix=unique_name, wait=150)
        assert response.status == 202
        assert [record["state"] for record in response["files"]] == ["unconfirmed"] * 2
        assert "times out or crashes" in response["reason"]

        extended_files = files | {"new.py": build_dag_source(unique_name)}
        result = agent.create_client().push(extended_files, prefix=unique_name, new_failures_only=True)
        assert result.new_state == "live"
        assert result.old_failures == [f"{unique_name}/crash.py", f"{unique_name}/no_result.py"]


@airflow_versions(NEWEST_FAB_AIRFLOW, matrix_versions="3")
@pytest.mark.parametrize("has_checker", [False, True], ids=["rest", "checker"])
def test_status_waits_for_access_control_commits(airflow, agent, unique_name, has_checker):
    """FAB commits after each permission, so Airflow reports a parse before it stores the last task or the error."""

    def build_rules_source(roles):
        return (
            f"{DAG_IMPORTS}def set_access_control(dag):\n"
            f"    dag.access_control = dict.fromkeys({roles}, {{'can_read', 'can_edit', 'can_delete'}})\n"
            f"    BashOperator(task_id='roles_{len(roles)}', bash_command='true', dag=dag)\n"
        )

    def build_protected_source(dag_ids):
        definitions = [f"with DAG({dag_id!r}, schedule=None) as dag: set_access_control(dag)\n" for dag_id in dag_ids]
        return f"{DAG_IMPORTS}from {unique_name}_rules import set_access_control\n" + "".join(definitions)

    dag_path, rules_path = f"{unique_name}.py", f"{unique_name}_rules.py"
    dag_ids = [f"{unique_name}_{index}" for index in range(30)]
    archive = build_tar({dag_path: build_protected_source(dag_ids), rules_path: build_rules_source([])})
    with airflow.create_checker() if has_checker else contextlib.nullcontext():
        assert_live(agent.deploy(archive, wait=WAIT_TIMEOUT))
        assert_live(agent.put(rules_path, build_rules_source(["Viewer", "User", "Op"]), wait=WAIT_TIMEOUT))
        assert airflow.get_task_ids(dag_ids[-1]) == ["roles_3"]

        assert agent.delete(dag_path, force="true").status == 200
        assert agent.put(rules_path, build_rules_source(["Viewer", "User", "Op", "UnknownRole"])).status == 200
        for dag_id in (f"{unique_name}a", f"{unique_name}b", f"{unique_name}c"):
            response = assert_rejected(agent.put(f"{dag_id}.py", build_protected_source([dag_id]), wait=WAIT_TIMEOUT))
            assert "role does not exist" in response["error"]


@airflow_versions(NEWEST_FAB_AIRFLOW, "2.11")
def test_import_timeout_is_reported(agent, unique_name):
    path = f"{unique_name}_short_import_timeout.py"  # `LOCAL_SETTINGS_SOURCE` sets a 2 s timeout.
    source = build_dag_source(unique_name, preamble="import time; time.sleep(100)")

    response = assert_rejected(agent.put(path, source, wait=WAIT_TIMEOUT))

    expected_pattern = r"py: AirflowTaskTimeout: DagBag import timeout for \S+ after 2.0s\. The change"
    assert re.search(expected_pattern, response["detail"])


@airflow_versions(*OLDER_AIRFLOWS, matrix_versions=("2", "3.0", "3.1", "3.2", "3.3"))
def test_syntax_error_on_older_python_is_undone(agent, unique_name):
    """`except` without parentheses is valid on the agent's Python, but not on the Python of these Airflow versions."""
    path = f"{unique_name}.py"
    valid_source = build_dag_source(unique_name)
    new_syntax_source = build_dag_source(unique_name, preamble="try: pass\nexcept KeyError, ValueError: pass")
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))

    response = assert_rejected(agent.put(path, new_syntax_source, wait=WAIT_TIMEOUT))

    assert "SyntaxError" in response["error"]
    assert agent.read_dags_directory()[path] == valid_source
