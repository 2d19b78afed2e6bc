"""The automatic undo of failed changes, deferred unpausing, and rollbacks, reverts and replays from the change log."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from dagagent.client import ImportFailed
from dagagent.client.transport import Transport
from tests.support import wait_until
from tests.support.samples import (
    RAISE_ERROR_SOURCE,
    build_barrier_source,
    build_dag_source,
    build_multi_dag_source,
    build_tar,
    compute_sha256,
    write_files,
)
from tests.support.targets import (
    FAKE_AIRFLOW,
    NEWEST_AIRFLOW,
    WAIT_TIMEOUT,
    airflow_versions,
    assert_live,
    assert_rejected,
    get_paths,
)

requires_concurrent_parses = airflow_versions(FAKE_AIRFLOW, NEWEST_AIRFLOW, matrix_versions="3")
"""Excludes Airflow 2, which parses one file at a time on SQLite."""
IDEMPOTENCY_HEADERS = {"Idempotency-Key": "test-key"}


class ParseBarrier:
    """Blocks the parse of every file that contains `source`, until `release` is called."""

    def __init__(self, barrier_path):
        self._barrier_path = barrier_path
        self.source = build_barrier_source(barrier_path)

    def release(self):
        self._barrier_path.touch()


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def parse_barrier(tmp_path):
    barrier = ParseBarrier(tmp_path / "barrier")
    yield barrier
    barrier.release()


def test_undone_change_retains_error_and_diff(agent, unique_name):
    path = f"{unique_name}.py"
    broken_source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)
    assert_live(agent.put(path, build_dag_source(unique_name), wait=WAIT_TIMEOUT))

    change_id = assert_rejected(agent.put(path, broken_source, wait=WAIT_TIMEOUT, message="Update the DAG"))["change"]

    change = agent.send_request("GET", f"/changes/{change_id}")
    assert change["outcome"] == "undone"
    assert change["message"] == "Update the DAG"
    assert "RuntimeError: boom" in change["error"]
    assert f"+{RAISE_ERROR_SOURCE}\n" in agent.send_request("GET", f"/changes/{change_id}/diff").body.decode()


def test_history_purge_removes_errors_and_diffs(agent, unique_name):
    path = f"{unique_name}.py"
    source_with_secret = build_dag_source(unique_name, preamble="raise ValueError('hunter2')")
    change_id = assert_rejected(agent.put(path, source_with_secret, wait=WAIT_TIMEOUT))["change"]

    agent.send_request("DELETE", f"/history/{path}")

    assert "no longer in the history" in agent.send_request("GET", f"/changes/{change_id}/diff").body.decode()
    state_paths = (entry for entry in (agent.dags_directory / ".dagagent").rglob("*") if entry.is_file())
    assert [state_path for state_path in state_paths if b"hunter2" in state_path.read_bytes()] == []


@pytest.mark.parametrize("shutdown_method", ["stop", "kill"])
def test_restarted_agent_reports_undo_to_client(agent, unique_name, pool, parse_barrier, shutdown_method):
    path = f"{unique_name}.py"
    valid_source = build_dag_source(unique_name)
    broken_source = build_dag_source(unique_name, preamble=parse_barrier.source + RAISE_ERROR_SOURCE)
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))
    write_future = pool.submit(agent.create_client().put, path, broken_source, wait=WAIT_TIMEOUT)
    wait_until(lambda: agent.list_changes()[0]["outcome"] == "waiting")

    getattr(agent, shutdown_method)()
    parse_barrier.release()
    agent.start()

    with pytest.raises(ImportFailed) as exception_info:
        write_future.result()
    assert exception_info.value.change == 2
    assert agent.read_dags_directory()[path] == valid_source


def test_replica_undoes_orphaned_change_unless_expired(airflow, agent, unique_name, pool, parse_barrier):
    def create_orphaned_change(dag_id, max_wait):
        """Write a broken file through a second agent, and kill that agent while it waits for the parse."""
        source = build_dag_source(dag_id, preamble=parse_barrier.source + RAISE_ERROR_SOURCE)
        killed_agent = airflow.create_agent(DAGAGENT_MAX_WAIT=str(max_wait)).start().wait_for_airflow()
        pool.submit(killed_agent.put, f"{dag_id}.py", source, wait=1)
        wait_until(lambda: f"{dag_id}.py" in agent.read_dags_directory())
        killed_agent.kill()

    def wait_for_outcome(path):
        [change] = wait_until(lambda: agent.list_changes(prefix=path))
        return agent.send_request("GET", f"/changes/{change['id']}", wait=WAIT_TIMEOUT)["outcome"]

    create_orphaned_change(f"{unique_name}_expired", max_wait=1)
    assert wait_for_outcome(f"{unique_name}_expired.py") == "applied"

    create_orphaned_change(unique_name, max_wait=WAIT_TIMEOUT)
    parse_barrier.release()
    assert wait_for_outcome(f"{unique_name}.py") == "undone"

    assert f"{unique_name}_expired.py" in agent.read_dags_directory()
    assert f"{unique_name}.py" not in agent.read_dags_directory()


def test_overlapping_broken_writes_restore_valid_version(agent, unique_name, pool, parse_barrier):
    path = f"{unique_name}.py"
    valid_source = build_dag_source(unique_name)
    first_source = build_dag_source(unique_name, "first", preamble=parse_barrier.source + RAISE_ERROR_SOURCE)
    second_source = build_dag_source(unique_name, "second", preamble=RAISE_ERROR_SOURCE)
    assert_live(agent.put(path, valid_source, wait=WAIT_TIMEOUT))

    first_future = pool.submit(agent.put, path, first_source, wait=WAIT_TIMEOUT)
    wait_until(lambda: agent.read_dags_directory()[path] == first_source)
    second_future = pool.submit(agent.put, path, second_source, wait=WAIT_TIMEOUT)
    wait_until(lambda: agent.read_dags_directory()[path] != first_source)
    parse_barrier.release()

    assert_rejected(second_future.result())
    assert agent.read_dags_directory()[path] == valid_source
    assert_rejected(first_future.result())


@requires_concurrent_parses
def test_undo_retains_helper_that_later_change_imports(airflow, agent, unique_name, pool, parse_barrier):
    helper_path = f"{unique_name}_helper.py"
    broken_path, importer_path = f"{unique_name}_broken.py", f"{unique_name}_importer.py"
    helper_files = {helper_path: "TASK = 't'"}
    broken_source = build_dag_source(unique_name + "a", preamble=parse_barrier.source + RAISE_ERROR_SOURCE)
    importer_source = build_dag_source(unique_name + "b", "=TASK", preamble=f"from {unique_name}_helper import TASK")
    deploy_future = pool.submit(agent.deploy, build_tar(helper_files | {broken_path: broken_source}), wait=WAIT_TIMEOUT)
    wait_until(lambda: broken_path in agent.read_dags_directory())

    assert agent.create_client().push(helper_files | {importer_path: importer_source}).state == "live"
    parse_barrier.release()

    response = assert_rejected(deploy_future.result())
    assert f"a later change uses: {helper_path}" in response["detail"]
    assert set(agent.read_dags_directory()) == {helper_path, importer_path, "seed.py"}


def test_undo_restores_modes_symlinks_and_empty_directories(airflow, agent, unique_name):
    old_files = {"private.sql": "1", "target.sql": "1", "pruned/query.sql": "1"}
    directory = write_files(airflow.dags_directory / unique_name, old_files)
    (directory / "private.sql").chmod(0o640)
    (directory / "symlink.sql").symlink_to("target.sql")
    (directory / "empty").mkdir()
    new_files = {
        "private.sql": "2",
        "symlink.sql": "2",
        "target.sql": "1",
        "empty/etl.py": build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE),
        "new/query.sql": "",
    }

    assert_rejected(agent.deploy(build_tar(new_files), prefix=unique_name, prune="true", wait=WAIT_TIMEOUT))

    assert sorted(os.listdir(directory)) == ["empty", "private.sql", "pruned", "symlink.sql", "target.sql"]
    assert stat.S_IMODE((directory / "private.sql").stat().st_mode) == 0o640
    assert os.readlink(directory / "symlink.sql") == "target.sql"


@requires_concurrent_parses
def test_undo_response_lists_exposed_dags(airflow, agent, unique_name, pool, parse_barrier):
    files = {
        "unpaused.py": build_dag_source(unique_name).replace(b"None", b"None, is_paused_upon_creation=False"),
        "broken.py": build_dag_source(unique_name + "_broken", preamble=parse_barrier.source + RAISE_ERROR_SOURCE),
    }

    deploy_future = pool.submit(agent.deploy, build_tar(files), prefix=unique_name, wait=WAIT_TIMEOUT)
    wait_until(lambda: airflow.get_task_ids(unique_name), 30)
    parse_barrier.release()

    response = assert_rejected(deploy_future.result())
    assert response["exposed_dags"] == [unique_name]


def test_undo_response_lists_all_failures(agent, unique_name):
    files = {f"{letter}.py": build_dag_source(unique_name + letter, preamble=RAISE_ERROR_SOURCE) for letter in "ab"}

    response = assert_rejected(agent.deploy(build_tar(files), prefix=unique_name, wait=WAIT_TIMEOUT))

    assert get_paths(response["problems"]) == [f"{unique_name}/a.py", f"{unique_name}/b.py"]


def test_retry_after_lost_response_returns_original_outcome(agent, unique_name, monkeypatch):
    original_send_request = Transport._send_request
    responses = []

    def drop_first_response(*arguments):
        responses.append(original_send_request(*arguments))
        if len(responses) == 1:
            raise ConnectionResetError
        return responses[-1]

    monkeypatch.setattr(Transport, "_send_request", drop_first_response)

    with pytest.raises(ImportFailed, match="is undone"):
        agent.create_client().put(f"{unique_name}.py", build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE))

    assert len(responses) == 2
    assert len(agent.list_changes()) == 1


def test_unpause_request_survives_timeout_and_restart(airflow, agent, unique_name, parse_barrier):
    source = build_dag_source(unique_name, preamble=parse_barrier.source)
    assert agent.put(f"{unique_name}.py", source, wait=0.2, unpause="true")["state"] == "pending"

    agent.restart().wait_for_airflow()
    parse_barrier.release()

    wait_until(lambda: airflow.get_task_ids(unique_name) and not airflow.is_paused(unique_name), 40)


def test_unchanged_write_unpauses_unless_manually_paused(airflow, agent, unique_name):
    path = f"{unique_name}.py"
    paused_dag_id = f"{unique_name}_paused"
    source = build_multi_dag_source([unique_name, paused_dag_id])
    assert_live(agent.put(path, source, wait=WAIT_TIMEOUT))
    airflow.set_paused(paused_dag_id, paused=False)
    airflow.set_paused(paused_dag_id)

    assert_live(agent.put(path, source, wait=WAIT_TIMEOUT, unpause="true"))

    assert airflow.is_paused(unique_name) is False
    assert airflow.is_paused(paused_dag_id) is True


def test_scoped_token_cannot_unpause_outside_prefix(airflow, unique_name):
    tokens = f'[{{"name": "team", "token": "team-token", "prefix": "{unique_name}"}}]'
    importer_source = build_dag_source(unique_name, preamble=f"import {unique_name}.helper")
    with airflow.create_agent(DAGAGENT_TOKENS=tokens) as agent:
        agent.wait_for_airflow().put(f"{unique_name}_other.py", importer_source, wait=WAIT_TIMEOUT, keep="true")

        assert_live(agent.put(f"{unique_name}/helper.py", "", wait=WAIT_TIMEOUT, unpause="true", token="team-token"))

        assert airflow.is_paused(unique_name)


def test_rollback_skips_failed_versions(agent, unique_name):
    path = f"{unique_name}.py"
    first_source, second_source = build_dag_source(unique_name, "v1"), build_dag_source(unique_name, "v2")
    broken_source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)
    for source in (first_source, second_source, broken_source):
        agent.put(path, source, wait=WAIT_TIMEOUT, keep="true")

    for expected_source in (second_source, first_source):
        response = assert_live(agent.send_request("POST", f"/rollback/{path}", wait=WAIT_TIMEOUT))
        assert response["sha256"] == compute_sha256(expected_source)


def test_revert_restores_helper_and_importer_together(airflow, agent, unique_name):
    def build_files(symbol):
        return {
            "lib.py": f"{symbol} = '{symbol}'",
            "etl.py": build_dag_source(unique_name, f"={symbol}", preamble=f"from {unique_name}.lib import {symbol}"),
        }

    client = agent.create_client()
    client.push(build_files("old"), prefix=unique_name)
    change_id = client.push(build_files("new"), prefix=unique_name).change

    result = client.revert(change_id)

    assert result.state == "live"
    assert result.updated == [f"{unique_name}/etl.py", f"{unique_name}/lib.py"]
    assert airflow.get_task_ids(unique_name) == ["old"]


def test_new_failures_only_allows_editing_failing_file(agent, unique_name, tmp_path):
    push_arguments = ("push", tmp_path, "--prefix", unique_name, "--new-failures-only")
    other_dag_id = f"{unique_name}_other"
    broken_source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)
    agent.put(f"{unique_name}/broken.py", broken_source, wait=WAIT_TIMEOUT, keep="true")

    edited_source = build_dag_source(unique_name, "edited", preamble=RAISE_ERROR_SOURCE)
    write_files(tmp_path, {"broken.py": edited_source, "other.py": build_dag_source(other_dag_id)})
    result = agent.run_cli(*push_arguments)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "=> live, apart from 1 old failure; change 2 is applied"

    write_files(tmp_path, {"other.py": build_dag_source(other_dag_id, preamble=RAISE_ERROR_SOURCE)})
    assert agent.run_cli(*push_arguments).returncode == 1


def test_only_mass_removal_of_computed_dags_is_undone(agent, unique_name):
    def build_source(dag_count):
        return build_multi_dag_source(f"[f'{unique_name}_{{index}}' for index in range({dag_count})]")

    path = f"{unique_name}/etl.py"
    assert_live(agent.put(path, build_source(9), wait=WAIT_TIMEOUT))

    response = assert_live(agent.put(path, build_source(7), wait=WAIT_TIMEOUT))
    assert response["removed_dags"] == [f"{unique_name}_7", f"{unique_name}_8"]

    response = assert_rejected(agent.put(path, build_source(1), wait=WAIT_TIMEOUT), 409)
    assert response["code"] == "mass_removal"
    assert len(response["removed_dags"]) == 6
    assert agent.read_dags_directory()[path] == build_source(7)


def test_replay_of_undone_change_fails_without_wait(agent, unique_name):
    path = f"{unique_name}.py"
    source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)
    original_response = assert_rejected(agent.put(path, source, headers=IDEMPOTENCY_HEADERS, wait=WAIT_TIMEOUT))

    replay_response = assert_rejected(agent.put(path, source, headers=IDEMPOTENCY_HEADERS))

    assert replay_response["change"] == original_response["change"]
    assert replay_response["error"] == original_response["error"]


def test_replay_of_replaced_content_is_not_live(agent, unique_name):
    path = f"{unique_name}.py"
    source = build_dag_source(unique_name, "first")
    original_response = assert_live(agent.put(path, source, headers=IDEMPOTENCY_HEADERS, wait=WAIT_TIMEOUT))
    assert_live(agent.put(path, build_dag_source(unique_name, "second"), wait=WAIT_TIMEOUT))

    replay_response = agent.put(path, source, headers=IDEMPOTENCY_HEADERS, wait=WAIT_TIMEOUT)

    assert replay_response["change"] == original_response["change"]
    assert replay_response["state"] == "pending"


def test_replay_with_replaced_unchanged_file_is_not_live(agent, unique_name):
    path = f"{unique_name}/unchanged.py"
    source = build_dag_source(unique_name, "first")
    archive = build_tar({"unchanged.py": source, "new.py": build_dag_source(unique_name + "_new")})
    assert_live(agent.put(path, source, wait=WAIT_TIMEOUT))
    assert_live(agent.deploy(archive, prefix=unique_name, headers=IDEMPOTENCY_HEADERS, wait=WAIT_TIMEOUT))
    assert_live(agent.put(path, build_dag_source(unique_name, "second"), wait=WAIT_TIMEOUT))

    replay_response = agent.deploy(archive, prefix=unique_name, headers=IDEMPOTENCY_HEADERS, wait=WAIT_TIMEOUT)

    assert replay_response["state"] == "pending"


@requires_concurrent_parses
def test_undo_retains_data_file_that_later_write_reads(agent, unique_name, pool, parse_barrier):
    files = {
        "read.txt": "task",
        "unread.txt": "",
        "broken.py": build_dag_source(unique_name + "_broken", preamble=parse_barrier.source + RAISE_ERROR_SOURCE),
    }
    read_code = "import pathlib; TASK = (pathlib.Path(__file__).parent / 'read.txt').read_text()"
    reader_source = build_dag_source(unique_name, "=TASK", preamble=read_code)
    deploy_future = pool.submit(agent.deploy, build_tar(files), prefix=unique_name, wait=WAIT_TIMEOUT)
    wait_until(lambda: f"{unique_name}/broken.py" in agent.read_dags_directory())

    assert_live(agent.put(f"{unique_name}/reader.py", reader_source, wait=WAIT_TIMEOUT))
    parse_barrier.release()

    change_id = assert_rejected(deploy_future.result())["change"]
    assert agent.send_request("GET", f"/changes/{change_id}")["spared"] == [f"{unique_name}/read.txt"]


@pytest.mark.parametrize(
    ("deleted_path", "conflicting_path"),
    [("entry/query.sql", "entry"), ("entry", "entry/query.sql")],
    ids=["file_replaces_directory", "directory_replaces_file"],
)
@pytest.mark.parametrize("is_manual", [False, True], ids=["api", "manual"])
def test_undo_path_conflict_does_not_block_writes(
    airflow, agent, unique_name, pool, parse_barrier, deleted_path, conflicting_path, is_manual
):
    directory = airflow.dags_directory / unique_name
    agent.put(f"{unique_name}/{deleted_path}", "1")
    archive = build_tar({"etl.py": build_dag_source(unique_name, preamble=parse_barrier.source + RAISE_ERROR_SOURCE)})
    deploy_future = pool.submit(agent.deploy, archive, prefix=unique_name, prune="true", wait=WAIT_TIMEOUT)
    wait_until(lambda: agent.list_changes()[0]["outcome"] == "waiting" and not (directory / "entry").exists())

    if is_manual:
        write_files(directory, {conflicting_path: "2"})
    else:
        assert agent.put(f"{unique_name}/{conflicting_path}", "2")["code"] == "path_conflict"
    parse_barrier.release()

    response = deploy_future.result()
    if is_manual:
        assert response.status == 202
        assert response["state"] == "failed"
    else:
        assert_rejected(response)
    assert agent.put(f"{unique_name}/other.sql", "1").status == 201


def test_confirmation_does_not_evict_newer_deletion(airflow, unique_name, pool, parse_barrier):
    old_archive = build_tar({"updated.sql": bytes(6000), "deleted.sql": bytes(6000)})
    new_archive = build_tar({"updated.sql": "", "etl.py": build_dag_source(unique_name, preamble=parse_barrier.source)})
    with airflow.create_agent(DAGAGENT_HISTORY_SIZE=10_000) as agent:
        agent.wait_for_airflow().deploy(old_archive, prefix=unique_name)
        deploy_future = pool.submit(agent.deploy, new_archive, prefix=unique_name, wait=WAIT_TIMEOUT)
        wait_until(lambda: f"{unique_name}/etl.py" in agent.read_dags_directory())

        change_id = agent.delete(f"{unique_name}/deleted.sql")["change"]
        parse_barrier.release()

        assert_live(deploy_future.result())
        assert agent.revert(change_id).status == 200


def test_undo_restores_removed_directories(airflow, agent, unique_name):
    prefix_directory = write_files(airflow.dags_directory / unique_name, {"outer/inner/query.sql": "1"})
    directories = [prefix_directory / "outer", prefix_directory / "outer/inner"]
    for directory in directories:
        directory.chmod(0o750)
    archive = build_tar({"etl.py": build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)})

    assert_rejected(agent.deploy(archive, prefix=unique_name, prune="true", wait=WAIT_TIMEOUT))

    assert [stat.S_IMODE(directory.stat().st_mode) for directory in directories] == [0o750, 0o750]
    assert os.listdir(airflow.dags_directory / ".dagagent/.removed") == []
