"""The steps of a trial after the parse, on SQLite. `test_celery.py` has those that differ on PostgreSQL."""

import contextlib
import sqlite3

import pytest

from tests.support import wait_until
from tests.support.samples import build_tar, write_files
from tests.support.storage_samples import (
    LONG_LINK_ARGUMENT,
    NUL_TASK,
    build_custom_dag_source,
    deploy_dry_run,
    get_errors_by_name,
)
from tests.support.targets import (
    NEWEST_AIRFLOW,
    WAIT_TIMEOUT,
    airflow_versions,
    assert_live,
    assert_rejected,
    newest_airflow,
)

OWNER_LIST_TASK = 'BashOperator(task_id="a", bash_command="true", owner=["ops"])'
ORM_QUERY = "from airflow.models import DagRun; DagRun.find(dag_id='seed')"


@pytest.fixture
def checker(airflow, agent):
    with airflow.create_checker() as checker:
        yield checker


def build_mapped_task(arguments):
    return f'BashOperator.partial(task_id="a", {arguments}).expand(bash_command=["true"])'


@airflow_versions(NEWEST_AIRFLOW, "2.11")
def test_trial_agrees_with_dag_processor(airflow, agent, checker, unique_name):
    # SQLite stores what PostgreSQL rejects, and an operator converts `retries`.
    valid_files = {
        "nul.py": build_custom_dag_source(unique_name + "nul", NUL_TASK),
        "link.py": build_custom_dag_source(unique_name + "link", arguments=LONG_LINK_ARGUMENT),
        "mapped.py": build_custom_dag_source(unique_name + "mapped", build_mapped_task('retries="2"')),
    }
    response = assert_live(agent.deploy(build_tar(valid_files), prefix=unique_name, wait=WAIT_TIMEOUT))
    assert response["trial"] == "passed"

    invalid_files = {
        "nul.py": build_custom_dag_source(unique_name + "valid")
        + build_custom_dag_source(unique_name + "nul", OWNER_LIST_TASK),
        "mapped.py": build_custom_dag_source(unique_name + "mapped", build_mapped_task('max_active_tis_per_dag="2"')),
        "rule.py": build_custom_dag_source(unique_name + "rule", build_mapped_task('trigger_rule="nope"')),
        "role.py": build_custom_dag_source(unique_name + "role", arguments='access_control={"Nope": {"can_read"}}'),
        "orm.py": build_custom_dag_source(unique_name + "orm", preamble=ORM_QUERY),
    }
    errors = get_errors_by_name(assert_rejected(deploy_dry_run(agent, invalid_files, unique_name)))
    assert f"cannot store DAG '{unique_name}nul' in" in errors["nul.py"]
    assert "unhashable type: 'list'" in errors["nul.py"]
    assert "in the function 'owner'" in errors["nul.py"]
    assert f"task 'a' of DAG '{unique_name}mapped'" in errors["mapped.py"]
    assert "max_active_tis_per_dag" in errors["mapped.py"]
    assert "nope" in errors["rule.py"]
    assert ("a role named 'Nope'" in errors.get("role.py", "")) == airflow.use_fab
    assert ("access via the ORM is not allowed" in errors.get("orm.py", "")) == (not airflow.is_airflow_2)

    for name in ("orm.py", "role.py"):
        response = agent.put(f"{unique_name}/{name}", invalid_files[name], wait=WAIT_TIMEOUT, check="false")
        assert (response.status == 422) == (name in errors), response.body

    # An unstorable file is rejected without `wait` too, even if it is new.
    assert_rejected(agent.put(f"{unique_name}/new.py", build_custom_dag_source(unique_name, OWNER_LIST_TASK)))


@airflow_versions(NEWEST_AIRFLOW, matrix_versions=("3.3", "3.4"))
def test_dag_processor_does_not_store_owner_list(airflow, unique_name):
    """On Airflow 3.0 and 3.2, the DAG processor exits instead."""
    write_files(airflow.dags_directory, {f"{unique_name}.py": build_custom_dag_source(unique_name, OWNER_LIST_TASK)})
    airflow.request_parse("seed")

    log_path = airflow.home / "dag-processor.log"
    wait_until(lambda: f"Failed to persist parsing result for {unique_name}.py" in log_path.read_text(), WAIT_TIMEOUT)
    assert airflow.get_task_ids(unique_name) is None


@newest_airflow
def test_trial_warns_about_tasks_that_cannot_run(airflow, agent, checker, unique_name):
    assert airflow.request_api("POST", "/pools", {"name": unique_name, "slots": 1}).status < 300
    tasks = {
        "missing": 'BashOperator(task_id="a", bash_command="missing.sh")',
        "nested": 'BashOperator(task_id="a", bash_command="true", env={"A": "nested.sh"})',
        "mapped": 'BashOperator.partial(task_id="a").expand(bash_command=["run.sh", "mapped.sh"])',
        "pool": 'BashOperator(task_id="a", bash_command="true", pool="nope")',
        "found": f'BashOperator(task_id="a", bash_command="run.sh", env={{"A": "run.sh"}}, pool={unique_name!r})',
        "space": 'BashOperator(task_id="a", bash_command="/opt/run.sh ")',
        "computed": 'BashOperator(task_id="a", bash_command="{{ params.name }}.sh")',
    }
    files = {f"{name}.py": build_custom_dag_source(unique_name + name, task) for name, task in tasks.items()}
    files["varying.py"] = build_custom_dag_source(
        unique_name + "varying", arguments="start_date=datetime.now()", preamble="from datetime import datetime"
    )

    response = deploy_dry_run(agent, files | {"run.sh": "true"}, unique_name)

    assert response["trial"] == "passed"
    warnings = dict(warning.removeprefix(f"{unique_name}/").split(".py: ", 1) for warning in response["warnings"])
    assert len(response["warnings"]) == len(warnings)
    if airflow.version not in ("2.11", "3.0", "3.1"):  # They have no such warning.
        assert "runtime-varying value" in warnings.pop("varying")
    assert sorted(warnings) == ["mapped", "missing", "nested", "pool"]
    assert f"Task 'a' of DAG '{unique_name}missing'" in warnings["missing"]
    assert "field 'bash_command' names the template file 'missing.sh'" in warnings["missing"]
    assert "field 'env' names the template file 'nested.sh'" in warnings["nested"]
    assert "template file 'mapped.sh'" in warnings["mapped"]
    assert "the pool 'nope' does not exist" in warnings["pool"]

    many_tasks = '[BashOperator(task_id=f"t{index}", bash_command="x" * 5000 + ".sh") for index in range(50)]'
    response = deploy_dry_run(agent, {"many.py": build_custom_dag_source(unique_name, many_tasks)}, unique_name)
    assert len(response["warnings"]) == 11
    assert max(map(len, response["warnings"])) < 700

    # The live DAG's template exists on disk, but not after the change.
    live_files = {"found.py": files["found.py"], "run.sh": "true"}
    assert_live(agent.deploy(build_tar(live_files), prefix=unique_name, wait=WAIT_TIMEOUT))
    response = agent.delete(f"{unique_name}/run.sh", wait=WAIT_TIMEOUT, dry_run="true")
    assert "template file 'run.sh'" in " ".join(response["warnings"])


@newest_airflow
def test_trial_needs_no_write_lock_and_reports_missing_database(airflow, agent, unique_name, tmp_path):
    """The checker's database is first missing, and then is a copy of Airflow's whose write lock is held."""
    database_path = tmp_path / "airflow.db"
    files = {"etl.py": build_custom_dag_source(unique_name)}
    with airflow.create_checker(AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=f"sqlite:///{database_path}"):
        response = deploy_dry_run(agent, files, unique_name)
        assert response["trial"] == "inconclusive"
        assert "could not test whether Airflow can store the DAGs" in response["warnings"][0]
        assert_rejected(deploy_dry_run(agent, {"etl.py": files["etl.py"] + "import nope"}, unique_name))

        with contextlib.closing(sqlite3.connect(database_path)) as connection:
            with contextlib.closing(sqlite3.connect(airflow.home / "airflow.db")) as source:
                source.backup(connection)
            connection.execute("BEGIN IMMEDIATE")
            assert deploy_dry_run(agent, files, unique_name)["trial"] == "passed"
