"""The attribution of failures to a change, before and after its commit."""

import pytest

from dagagent.changes.failure_policy import find_attributed_errors
from dagagent.changes.import_errors import compute_signatures
from dagagent.models import Dag, State
from dagagent.status.evaluator import Failed, Live, Pending, Unconfirmed, UnconfirmedCause
from dagagent.store.change_log import UndoPolicy
from tests.support.samples import build_dag_factory_spec, build_dag_source

IMPORTER_SOURCE = build_dag_source("etl", preamble="import helper")
HELPER_EDIT = {"helper.py": "VALUE = 2"}
IMPORTER_EDIT = {"etl.py": build_dag_source("etl", "new_task", preamble="import helper")}
LIVE = Live(dags=(Dag("etl", paused=False),))
FAILED = Failed(error="RuntimeError: boom")


@pytest.fixture(autouse=True)
def deployed_files(environment):
    environment.add_files({"helper.py": "VALUE = 1", "etl.py": IMPORTER_SOURCE, "other.py": build_dag_source("other")})


@pytest.mark.parametrize(
    ("status", "is_attributed"),
    [(LIVE, True), (Pending(), True), (FAILED, False), (Unconfirmed(), False)],
    ids=["live", "pending", "failed", "unconfirmed"],
)
def test_dependent_error_is_attributed_unless_old(environment, status, is_attributed):
    environment.set_status("etl.py", status)

    policy = environment.build_policy(HELPER_EDIT)

    assert policy.is_trial_error_attributed("etl.py", has_baseline_error=False) is is_attributed


def test_baseline_error_exempts_dependent(environment):
    policy = environment.build_policy(HELPER_EDIT)

    assert not policy.is_trial_error_attributed("etl.py", has_baseline_error=True)


def test_pending_file_uses_previous_state(environment):
    environment.set_status("etl.py", Pending(), previous_state=State.FAILED)

    policy = environment.build_policy(HELPER_EDIT)

    assert not policy.is_trial_error_attributed("etl.py", has_baseline_error=False)


@pytest.mark.parametrize("new_failures_only", [False, True])
def test_written_old_failure_follows_option(environment, new_failures_only):
    environment.set_status("etl.py", FAILED)

    policy = environment.build_policy(IMPORTER_EDIT, new_failures_only=new_failures_only)

    assert policy.is_trial_error_attributed("etl.py", has_baseline_error=True) is not new_failures_only
    assert policy.list_undo_trigger_paths() == ([] if new_failures_only else ["etl.py"])


def test_unignored_file_error_is_always_attributed(environment):
    environment.add_files({".airflowignore": "etl.py"})

    policy = environment.build_policy({".airflowignore": "# no rules"}, new_failures_only=True)

    assert policy.is_trial_error_attributed("etl.py", has_baseline_error=True)


def test_unchanged_file_error_is_not_attributed(environment):
    environment.set_status("etl.py", FAILED)

    policy = environment.build_policy({"etl.py": IMPORTER_SOURCE, "new.py": build_dag_source("new")})

    assert not policy.is_trial_error_attributed("etl.py", has_baseline_error=True)
    assert policy.list_resent_paths() == []


def test_resent_failure_is_attributed(environment):
    environment.set_status("etl.py", FAILED)

    policy = environment.build_policy({"etl.py": IMPORTER_SOURCE})

    assert policy.is_trial_error_attributed("etl.py", has_baseline_error=True)
    assert policy.list_resent_paths() == ["etl.py"]


@pytest.mark.parametrize("option", ["keep", "new_failures_only"])
def test_option_exempts_resent_failure(environment, option):
    environment.set_status("etl.py", FAILED)

    policy = environment.build_policy({"etl.py": IMPORTER_SOURCE}, **{option: True})

    assert policy.list_resent_paths() == []


@pytest.mark.parametrize(
    ("status", "expected_paths"),
    [(LIVE, ["etl.py", "helper.py"]), (FAILED, ["helper.py"]), (Pending(), ["helper.py"])],
    ids=["live", "failed", "pending"],
)
def test_only_working_dependents_trigger_undo(environment, status, expected_paths):
    environment.set_status("etl.py", status)
    environment.set_status("other.py", LIVE)

    assert environment.build_policy(HELPER_EDIT).list_undo_trigger_paths() == expected_paths


@pytest.mark.parametrize("options", [{"wait": 0}, {"keep": True}], ids=["no_wait", "keep"])
def test_option_disables_undo(environment, options):
    assert environment.build_policy(IMPORTER_EDIT, **options).list_undo_trigger_paths() == []


def test_unloaded_spec_is_old_failure(environment):
    specs = {"valid.yml": build_dag_factory_spec("valid", "a"), "invalid.yml": build_dag_factory_spec("invalid", "a")}
    loader_source = "# Airflow DAGs\nfrom dagfactory import load_yaml_dags\nload_yaml_dags(globals())\n"
    environment.add_files(specs | {"loader.py": loader_source})
    environment.set_status("loader.py", Live(dags=(Dag("valid", paused=False),)))

    policy = environment.build_policy(specs | {"loader.py": loader_source}, new_failures_only=True)

    assert policy.old_failures == {"invalid.yml"}


def build_traceback(source_line, summary):
    return (
        f'Traceback (most recent call last):\n  File "/dags/etl.py", line 3, in <module>\n    {source_line}\n{summary}'
    )


@pytest.mark.parametrize(
    ("airflow_error", "is_attributed"),
    [
        (build_traceback("connect()", "OSError: refused at 0x7f3a"), False),
        (build_traceback("reconnect()", "OSError: refused at 0x7e19"), False),
        (build_traceback("connect()", "OSError: reset by the peer"), False),
        (build_traceback("connect()", "TypeError: missing argument"), True),
        (build_traceback("open(QUERY_PATH)", "OSError: no such file"), True),
    ],
    ids=["identical", "other_number", "other_message", "other_class", "other_frame"],
)
def test_error_of_baseline_does_not_trigger_undo(airflow_error, is_attributed):
    signatures = compute_signatures(build_traceback("connect()", "OSError: refused at 0x7f3a"))
    policy = UndoPolicy(deadline=0, undo_trigger_paths=["etl.py"], baseline_errors={"etl.py": signatures})

    assert bool(find_attributed_errors(policy, {"etl.py": Failed(error=airflow_error)})) is is_attributed


@pytest.mark.parametrize(
    ("timed_out_paths", "cause", "is_attributed"),
    [
        (["etl.py"], UnconfirmedCause.TIMEOUT, True),
        (["etl.py"], UnconfirmedCause.DUPLICATE_DAG_ID, False),
        ([], UnconfirmedCause.TIMEOUT, False),
    ],
)
def test_timeout_triggers_undo_only_after_trial_timeout(timed_out_paths, cause, is_attributed):
    policy = UndoPolicy(deadline=0, undo_trigger_paths=["etl.py"], timed_out_paths=timed_out_paths)

    assert bool(find_attributed_errors(policy, {"etl.py": Unconfirmed(cause=cause)})) is is_attributed


@pytest.mark.parametrize(("contents", "expected_failures"), [(HELPER_EDIT, set()), ({"query.sql": "1"}, {"etl.py"})])
def test_task_mismatch_is_old_failure_unless_import_changes(environment, contents, expected_failures):
    environment.add_files({"etl.py": build_dag_source("etl", preamble="import helper; open(compute_path())")})
    environment.set_status("etl.py", Unconfirmed(cause=UnconfirmedCause.TASK_MISMATCH))

    policy = environment.build_policy(contents)

    assert policy.old_failures == expected_failures
    assert policy.is_trial_error_attributed("etl.py", has_baseline_error=False)
