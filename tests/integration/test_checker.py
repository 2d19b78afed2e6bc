"""Trials on a real Airflow: a broken DAG never reaches the dags directory, and a valid one is never rejected.

A checker takes seconds to start, so a test checks several inputs against one checker.
"""

import io
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.support import wait_until
from tests.support.airflow import SHORT_PROCESSOR_TIMEOUT
from tests.support.samples import (
    DAG_IMPORTS,
    FACTORY_LOADERS,
    RAISE_ERROR_SOURCE,
    build_dag_factory_spec,
    build_dag_source,
    build_multi_dag_source,
    build_tar,
    build_zip,
    write_files,
)
from tests.support.targets import (
    NEWEST_AIRFLOW,
    NEWEST_FAB_AIRFLOW,
    OLDER_AIRFLOWS,
    WAIT_TIMEOUT,
    airflow_versions,
    all_real_airflows,
    assert_live,
    assert_rejected,
    get_paths,
    newest_airflow,
)


@pytest.fixture
def checker(airflow, agent):
    with airflow.create_checker() as checker:
        yield checker


def put_dry_run(agent, path, source, wait=WAIT_TIMEOUT, **query):
    return agent.put(path, source, wait=wait, dry_run="true", **query)


def replace_in_zipapp(zipapp_path, old_bytes, new_bytes):
    """Atomically replace the archive at `zipapp_path` with one that has `new_bytes` instead of `old_bytes`."""
    archive = zipfile.ZipFile(io.BytesIO(zipapp_path.read_bytes()))
    members = {name: archive.read(name).replace(old_bytes, new_bytes) for name in archive.namelist()}
    temporary_path = zipapp_path.with_suffix(".tmp")
    temporary_path.write_bytes(build_zip(members))
    temporary_path.replace(zipapp_path)


@all_real_airflows
def test_failed_trial_prevents_write(airflow, agent, checker, unique_name):
    assert agent.get_health()["checker"] == "up"
    response = assert_live(agent.put(f"{unique_name}/ok.py", build_dag_source(unique_name), wait=WAIT_TIMEOUT))
    assert response["trial"] == "passed"

    original_files = agent.read_dags_directory()
    files = {
        "crash.py": build_dag_source(unique_name + "c", preamble="import os; os._exit(3)"),
        "import.py": build_dag_source(unique_name + "i", preamble="import nope"),
        "ok.py": build_dag_source(unique_name, preamble=f"\n{RAISE_ERROR_SOURCE}"),
        "sibling.py": build_dag_source(unique_name + "s"),
    }
    for dry_run in ("true", "false"):
        response = assert_rejected(
            agent.deploy(build_tar(files), prefix=unique_name, wait=WAIT_TIMEOUT, dry_run=dry_run)
        )
        lines = {problem["path"].removeprefix(f"{unique_name}/"): problem["line"] for problem in response["problems"]}
        assert response["code"] == "import_failed"
        assert response["trial"] == "failed"
        assert response["change"] is None
        assert lines == {"crash.py": None, "import.py": 6, "ok.py": 7}
        assert "crashed: its process exited with code 3" in response["detail"]
    assert agent.read_dags_directory() == original_files
    assert len(agent.list_changes()) == 1
    assert airflow.get_task_ids(unique_name + "s") is None

    duplicate_source = build_multi_dag_source([unique_name])
    response = assert_rejected(agent.put(f"{unique_name}/duplicate.py", duplicate_source, wait=WAIT_TIMEOUT), 409)
    assert response["code"] == "duplicate_dag_id"
    assert response["trial"] == "failed"
    assert f"{unique_name}/ok.py" in response["detail"]

    source_without_dags = f"{DAG_IMPORTS}if len(__name__) > 999:\n    dag = DAG('never')"
    response = agent.put(f"{unique_name}/none.py", source_without_dags, wait=WAIT_TIMEOUT)
    assert response.status == 201
    assert response["state"] == "skipped"
    assert "defines no DAG" in response["reason"]

    failing_source = build_dag_source(unique_name + "k", preamble=RAISE_ERROR_SOURCE)
    response = agent.put(f"{unique_name}/keep.py", failing_source, wait=WAIT_TIMEOUT, keep="true")
    assert response["trial"] is None

    invalid_spec = build_dag_factory_spec(unique_name + "y", "a").replace("BashOperator", "Nope")
    for loader_style, loader_source in FACTORY_LOADERS.items():
        archive = build_tar({"loader.py": loader_source, "spec.yml": invalid_spec})
        response = assert_rejected(agent.deploy(archive, prefix=f"{unique_name}/yaml", wait=WAIT_TIMEOUT))
        assert response["trial"] == "failed", loader_style


@newest_airflow
def test_error_with_lone_surrogate_is_reported(airflow, agent, checker, unique_name):
    source = build_dag_source(unique_name, preamble=r"raise ValueError('größe \udcff')")

    response = assert_rejected(put_dry_run(agent, f"{unique_name}.py", source))

    assert response["trial"] == "failed"
    assert "ValueError: größe ?" in response["detail"]


@all_real_airflows
def test_external_reads_do_not_cause_rejection(airflow, agent, checker, unique_name):
    connection = {"connection_id": unique_name, "conn_type": "http", "host": "conn"}
    assert airflow.request_api("POST", "/variables", {"key": unique_name, "value": "variable"}).status < 300
    assert airflow.request_api("POST", "/connections", connection).status < 300
    write_files(airflow.home, {"include/task.txt": "include"})
    preamble = "import os, pathlib; HERE = pathlib.Path(__file__).parent\n"
    # Each snippet reads its own key from somewhere, and its DAG uses that as the task id.
    code_by_task_id = {
        "variable": f"from airflow.models import Variable; TASK = Variable.get({unique_name!r})",
        "conn": f"from airflow.hooks.base import BaseHook; TASK = BaseHook.get_connection({unique_name!r}).host",
        "absolute": f"TASK = open({f'{airflow.dags_directory}/{unique_name}/data/absolute'!r}).read()",
        "home": f"TASK = open(os.environ['AIRFLOW_HOME'] + '/dags/{unique_name}/data/home').read()",
        "relative": "TASK = next(HERE.glob('data/rel*')).read_text()",
        "include": "TASK = next((HERE / '../../include').glob('*.txt')).read_text()",
        "package": (
            f"import importlib.resources as r; TASK = r.files('{unique_name}.data').joinpath('package').read_text()"
        ),
        "program": "import subprocess; TASK = subprocess.check_output(['cat', HERE / 'data/program'], text=True)",
    }
    if not airflow.is_airflow_2:
        assert airflow.request_api("POST", "/variables", {"key": unique_name + "s", "value": "sdk"}).status < 300
        code_by_task_id["sdk"] = f"from airflow.sdk import Variable; TASK = Variable.get('{unique_name}s')"
    zipped_source = build_dag_source(unique_name + "zip", "=TASK", preamble="from lib import TASK")
    files = {"data/__init__.py": "", "packed.zip": build_zip({"main.py": zipped_source, "lib.py": "TASK = 'zip'"})}
    for task_id, code in code_by_task_id.items():
        files[f"{task_id}.py"] = build_dag_source(unique_name + task_id, "=TASK", preamble=preamble + code)
        files[f"data/{task_id}"] = task_id

    response = assert_live(agent.deploy(build_tar(files), prefix=unique_name, wait=2 * WAIT_TIMEOUT))

    for task_id in [*code_by_task_id, "zip"]:
        assert airflow.get_task_ids(unique_name + task_id) == [task_id]
    inconclusive_names = [warning.partition(f"{unique_name}/")[2].partition(".")[0] for warning in response["warnings"]]
    assert response["trial"] == "inconclusive"
    assert inconclusive_names == ["program"]

    write_code = f"from airflow.models import Variable; Variable.set({unique_name!r}, 'written')"
    response = put_dry_run(agent, f"{unique_name}/writer.py", build_dag_source(unique_name, preamble=write_code))
    assert response["trial"] == "inconclusive"
    assert "could not read" not in response["warnings"][0]
    assert airflow.request_api("GET", f"/variables/{unique_name}")["value"] == "variable"


@airflow_versions(NEWEST_AIRFLOW, "2.11")
def test_native_file_access_makes_trial_inconclusive(agent, checker, unique_name, tmp_path):
    write_files(tmp_path, {"native.py": "__file__ = '/native.so'\ndef load(glob): raise KeyError('no match')"})
    expected_trial_by_code = {
        "import shutil, tempfile; shutil.copytree(HERE, (d := tempfile.mkdtemp()) + '/a'); shutil.rmtree(d)": "passed",
        "import errno; raise OSError(errno.EAGAIN, 'fork failed')": "inconclusive",
        "import pickle; pickle.dumps(os.listdir)": "passed",
        "import ssl; ssl.create_default_context(cafile=FILE)": "inconclusive",
        "assert [files for _, _, files, _ in os.fwalk(HERE + '/trusted')] == [['authority.pem']]": "inconclusive",
        f"import sys; sys.path.append({str(tmp_path)!r}); import native; native.load('*.pem')": "inconclusive",
        "raise ValueError('x' * 20_000 + FILE + 'x' * 20_000)": "inconclusive",  # Truncation removes the path.
        "import __main__; open(__main__.__file__).close()": "inconclusive",
        "import inspect; [os.stat(f.filename) for f in inspect.stack() if f.filename[0] == '/']": "inconclusive",
        "open(HERE + '/misspelt.pem')": "failed",
        RAISE_ERROR_SOURCE: "failed",
    }
    preamble = (
        "import os; HERE = os.path.dirname(__file__); FILE = os.path.join(HERE, 'trusted', 'authority' + '.pem')\n"
    )

    for code, expected_trial in expected_trial_by_code.items():
        files = {
            "x.py": build_dag_source(unique_name, preamble=preamble + code),
            "trusted/authority.pem": trustme.CA().cert_pem.bytes(),
        }
        response = agent.deploy(build_tar(files), prefix=unique_name, wait=WAIT_TIMEOUT, dry_run="true")
        assert response["trial"] == expected_trial, code


@airflow_versions(NEWEST_AIRFLOW, "2.11")
def test_dag_changes_are_printed_and_recorded(agent, checker, unique_name, tmp_path):
    client = agent.create_client()
    old_files = {
        "a.py": build_dag_source(unique_name + "a", "x", "y"),
        "b.py": build_dag_source(unique_name + "b"),
        "same.py": build_dag_source(unique_name),
    }
    client.push(old_files, prefix=unique_name, wait=0)
    daily_schedule = b"'0 3 * * *', start_date=__import__('datetime').datetime(2026, 1, 1)"
    new_files = {
        "a.py": build_dag_source(unique_name + "a", "y", "z").replace(b"None", daily_schedule),
        "c.py": build_dag_source(unique_name + "c"),
        "same.py": build_dag_source(unique_name) + b"# A comment",
    }
    write_files(tmp_path, new_files)

    output = agent.run_cli("push", tmp_path, "--prefix", unique_name, "--prune", "--dry-run").stdout
    assert [line for line in output.splitlines() if line.startswith("DAG")] == [
        f"DAG {unique_name}a changed: tasks +z, -x; schedule none -> 0 3 * * *",
        f"DAG {unique_name}b removed: tasks -a",
        f"DAG {unique_name}c added: tasks +a",
    ]

    change_id = client.push(tmp_path, prefix=unique_name, prune=True).change
    dag_changes = client.change(change_id).dag_changes
    assert [dag_change.change for dag_change in dag_changes] == ["changed", "removed", "added"]


@newest_airflow
def test_trial_tracks_reads_and_attributes_failures(airflow, agent, checker, unique_name):
    """Static analysis cannot detect that `x.py` reads `x.txt`, so only a trial can record that dependency."""
    helper_path = f"{unique_name}/h.py"
    import_code = f"import {unique_name}.h"
    read_code = "import builtins; TASK = getattr(builtins, 'op' + 'en')(__file__[:-2] + 'txt').readline()"
    files = {
        "h.py": "",
        "x.txt": "one",
        "x.py": build_dag_source(unique_name, "=TASK", preamble=f"{import_code}; {read_code}"),
    }
    assert_live(agent.deploy(build_tar(files), prefix=unique_name, wait=WAIT_TIMEOUT))
    agent.restart().wait_for_airflow()

    response = assert_live(agent.put(f"{unique_name}/x.txt", "two", wait=WAIT_TIMEOUT))
    assert get_paths(response["affected"]) == [f"{unique_name}/x.py"]
    assert airflow.get_task_ids(unique_name) == ["two"]

    # An importer that was already failing does not reject a change to the helper.
    failing_source = build_dag_source(unique_name + "o", preamble=f"{import_code}; {RAISE_ERROR_SOURCE}")
    agent.put(f"{unique_name}/old.py", failing_source, wait=WAIT_TIMEOUT, keep="true")
    response = agent.put(helper_path, "A = 1", wait=WAIT_TIMEOUT)
    assert response.status == 200
    assert response["trial"] == "passed"
    assert agent.read_dags_directory()[helper_path] == b"A = 1"

    response = assert_rejected(agent.put(helper_path, RAISE_ERROR_SOURCE, wait=WAIT_TIMEOUT))
    assert get_paths(response["problems"]) == [f"{unique_name}/x.py"]


@newest_airflow
def test_blocked_parse_times_out_without_delaying_others(airflow, agent, unique_name):
    blocking_code = "import signal, time; signal.signal(signal.SIGALRM, signal.SIG_IGN); time.sleep(100)"
    blocking_source = build_dag_source(unique_name, preamble=blocking_code)

    with airflow.create_checker(**SHORT_PROCESSOR_TIMEOUT), ThreadPoolExecutor() as pool:
        blocked_request = pool.submit(agent.put, f"{unique_name}.py", blocking_source, wait=WAIT_TIMEOUT)

        response = put_dry_run(agent, f"{unique_name}.py", blocking_source, wait=1)
        assert response["trial"] == "inconclusive"
        assert "timed out" in response["warnings"][0]

        response = put_dry_run(agent, f"{unique_name}x.py", build_dag_source(unique_name + "x"))
        assert response["trial"] == "passed"
        assert not blocked_request.done()

        assert "The parse timed out" in assert_rejected(blocked_request.result())["detail"]


@airflow_versions(NEWEST_AIRFLOW, "2.11")
def test_memory_limit_counts_only_resident_memory(airflow, unique_name):
    reserve_code = "import mmap, os\ntry: mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)\nexcept OSError: os.abort()"
    allocate_code = "import time; data = b'x' * (600 << 20); time.sleep(20)"
    expected_trial_by_code = {
        reserve_code: "passed",
        allocate_code: "inconclusive",
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {allocate_code!r}])": "inconclusive",
    }

    with airflow.create_agent(DAGAGENT_MAX_CHECK_MEMORY="500MiB") as agent, airflow.create_checker():
        for code, expected_trial in expected_trial_by_code.items():
            response = put_dry_run(agent, f"{unique_name}.py", build_dag_source(unique_name, preamble=code))
            has_memory_warning = "MAX_CHECK_MEMORY" in str(response["warnings"])
            assert response["trial"] == expected_trial, code
            assert has_memory_warning == (expected_trial != "passed"), code


@airflow_versions("3.1", matrix_versions="3")
def test_checker_claims_jobs_during_preload(airflow, agent, unique_name, tmp_path):
    import_log = tmp_path / "imports"
    provider_source = f"import time; open({str(import_log)!r}, 'a').write('x'); time.sleep(4)"
    write_files(tmp_path, {"airflow/providers/slow.py": provider_source})
    source = build_dag_source(unique_name, preamble="import airflow.providers.slow")

    with airflow.create_checker(PYTHONPATH=str(tmp_path)):
        assert put_dry_run(agent, f"{unique_name}.py", source)["trial"] == "passed"
        wait_until(lambda: import_log.read_text() == "xx")  # A worker has imported it, and the preload has begun.

        assert put_dry_run(agent, f"{unique_name}.py", source)["trial"] == "passed"
        assert import_log.read_text() == "xx"


@airflow_versions(NEWEST_FAB_AIRFLOW)
def test_faulty_checker_rejects_nothing(airflow, agent, unique_name):
    """The checker first lacks a variable of the DAG processor, then is unresponsive, and finally is down."""
    path = f"{unique_name}.py"
    variable = "AIRFLOW__CORE__PARALLELISM"
    read_code = f"import os; os.environ[{variable!r}]"
    assert agent.get_health()["checker"] == "none"
    response = assert_live(agent.put(path, build_dag_source(unique_name, preamble=read_code), wait=WAIT_TIMEOUT))
    assert response["trial"] is None

    checker = airflow.create_checker()
    del checker.environment[variable]
    with checker:
        response = assert_live(
            agent.put(path, build_dag_source(unique_name, "b", preamble=read_code), wait=WAIT_TIMEOUT)
        )
        assert response["trial"] == "inconclusive"
        assert "current content fails" in response["warnings"][0]

        checker.process.send_signal(signal.SIGSTOP)
        response = assert_live(
            agent.put(path, build_dag_source(unique_name, "c", preamble=read_code), wait=WAIT_TIMEOUT)
        )
        assert response["trial"] == "inconclusive"
        assert "unresponsive" in response["warnings"][0]
        assert agent.get_health()["checker"] == "down"

    failing_source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)
    response = assert_rejected(agent.put(path, failing_source, wait=WAIT_TIMEOUT))
    assert response["trial"] == "inconclusive"
    assert response["restored"] == "live"
    assert agent.get_metric("dagagent_checker_up") == 0


@airflow_versions(NEWEST_FAB_AIRFLOW)
def test_partial_failure_after_trial_is_undone(airflow, agent, unique_name):
    code_by_fault = {
        "cycle": "a >> a",
        "unserializable": "second.timetable = type('Custom', (type(second.timetable),), {})()",
    }

    with airflow.create_checker(ONLY_IN_THE_CHECKER="1"):
        for fault, code in code_by_fault.items():
            dag_id = unique_name + fault
            second_dag_source = (
                "import os\n"
                "if 'ONLY_IN_THE_CHECKER' not in os.environ:\n"
                f"    with DAG('{dag_id}2', schedule=None) as second:\n"
                "        a = BashOperator(task_id='a', bash_command='true')\n"
                f"    {code}\n"
            )
            source = build_dag_source(dag_id) + second_dag_source.encode()

            response = assert_rejected(agent.put(f"{dag_id}.py", source, wait=WAIT_TIMEOUT))

            assert response["trial"] == "passed"
            assert f"{dag_id}.py" not in agent.read_dags_directory()


@airflow_versions(NEWEST_FAB_AIRFLOW)
def test_checkers_report_settings_upgrade_and_share_jobs(airflow, unique_name):
    tokens = '[{"name": "r", "token": "r", "read_only": true}]'
    failing_source = build_dag_source(unique_name, preamble=RAISE_ERROR_SOURCE)

    with (
        airflow.create_agent(DAGAGENT_TOKENS=tokens) as agent,
        airflow.create_checker(AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL="7") as first_checker,
        airflow.create_checker(),
    ):
        problem = wait_until(lambda: agent.wait_for_airflow().get_health()["airflow"]["problem"])
        assert "is 0 for the agent but 7 in Airflow" in problem

        response = put_dry_run(agent, f"{unique_name}.py", failing_source, token="r")
        assert response.status == 200
        assert response["trial"] is None
        assert "read-only" in response["warnings"][0]

        # The checker restarts into a modified zipapp, and again after the agent has reinstalled its own.
        replace_in_zipapp(airflow.dags_directory / ".dagagent/.checker.py", b"checker: ready", b"checker: older")
        wait_until(lambda: "checker: older" in first_checker.log_path.read_text(), WAIT_TIMEOUT)
        agent.restart()
        wait_until(lambda: first_checker.log_path.read_text().count("checker: ready") == 2, WAIT_TIMEOUT)

        with ThreadPoolExecutor() as pool:
            responses = pool.map(lambda index: agent.put(f"{index}.py", failing_source, wait=WAIT_TIMEOUT), range(8))
        assert [response["trial"] for response in responses] == ["failed"] * 8


@airflow_versions(NEWEST_AIRFLOW)
def test_upgrade_during_startup_restarts_checker(airflow, agent, tmp_path):
    """Airflow imports the local settings while the checker starts. They give the zipapp a new mtime, once."""
    zipapp_path = str(airflow.dags_directory / ".dagagent/.checker.py")
    write_files(tmp_path, {"airflow_local_settings.py": f"import os; os.utime({zipapp_path!r}, (1, 1))"})

    with airflow.create_checker(PYTHONPATH=str(tmp_path)) as checker:
        wait_until(lambda: checker.log_path.read_text().count("checker: ready") == 2, WAIT_TIMEOUT)

        assert checker.process.poll() is None


@airflow_versions(NEWEST_AIRFLOW, *OLDER_AIRFLOWS[1:])
def test_cluster_policy_imports_from_dags_directory(airflow, agent, unique_name, tmp_path):
    """The policy applies with the change, and its helper never runs in the checker's own process."""
    rules_module = f"{unique_name}_rules"
    policy_source = (
        f"import sys; sys.path.append({str(airflow.dags_directory)!r}); import {rules_module}\n"
        "def dag_policy(dag):\n"
        "    from airflow.exceptions import AirflowClusterPolicyViolation\n"
        f"    if dag.dag_id == {rules_module}.BANNED: raise AirflowClusterPolicyViolation('banned')\n"
    )
    write_files(tmp_path, {"airflow_local_settings.py": policy_source})
    pid_log = tmp_path / "pids"
    rules_source = f"import os; print(os.getpid(), file=open({str(pid_log)!r}, 'a')); BANNED = 'nobody'"
    agent.put(f"{rules_module}.py", rules_source)

    with airflow.create_checker(PYTHONPATH=str(tmp_path)) as checker:
        assert str(checker.process.pid) not in pid_log.read_text().split()

        files = {f"{rules_module}.py": f"BANNED = {unique_name!r}", f"{unique_name}.py": build_dag_source(unique_name)}
        response = assert_rejected(agent.deploy(build_tar(files), wait=WAIT_TIMEOUT, dry_run="true"))
        assert "banned" in response["error"]
