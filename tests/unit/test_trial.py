"""The validation of a trial's read sets against concurrent changes."""

import pytest

from dagagent.changes.trial import MAX_ATTEMPT_COUNT, StaleTrialError, Trial
from dagagent.checker.protocol import DagSummary, FileParseResult, JobResult
from dagagent.models import Dag
from dagagent.status.evaluator import Live
from tests.support.samples import build_dag_source

DAGS = {"etl": DagSummary(["a"], None, digest="", grants_access=False)}
DAG_EDIT = {"etl.py": build_dag_source("etl", "b", preamble="import helper")}


@pytest.fixture
def trial(environment):
    etl_source = build_dag_source("etl", preamble="import helper")
    environment.add_files({"etl.py": etl_source, "helper.py": "VALUE = 1", "specs/a.yml": "1", "query.sql": "1"})
    environment.set_status("etl.py", Live(dags=(Dag("etl", paused=False),)))
    with environment.index.record_modifications() as modifications:
        yield Trial(modifications, deadline=1, final_deadline=1, clock=lambda: 0)


def add_results(trial, policy, **fields):
    """Add one result with `fields` for each file that `trial` has yet to parse, and a passing baseline of `etl.py`."""
    dag_paths = trial.list_unsubmitted_paths(policy.plan)
    after = dict.fromkeys(dag_paths, FileParseResult(**{"dags": DAGS, "lookup_paths": []} | fields))
    job_result = JobResult(after, before={"etl.py": FileParseResult(dags=DAGS, lookup_paths=[])})
    trial.add_results(policy.plan, dag_paths, job_result, {"etl.py": DAGS})


def build_report(environment, trial, contents):
    return trial.build_report(environment.build_policy(contents), environment.index, environment.inventory)


@pytest.mark.parametrize("error", [None, "KeyError: 1"], ids=["passed", "failed"])
@pytest.mark.parametrize(
    ("read_set", "written_path"),
    [
        ({"read_paths": ["query.sql"]}, "query.sql"),
        ({"read_paths": ["missing.sql"]}, "missing.sql"),
        ({"read_paths": ["specs/"]}, "specs/b.yml"),
        ({"read_paths": ["specs/"]}, "specs/new/b.yml"),
        ({"read_paths": ["/"]}, "top.yml"),
        ({"read_paths": ["new"]}, "new/b.yml"),
        ({"read_paths": ["new/"]}, "new/b.yml"),
        ({"lookup_paths": ["module.py"]}, "module.py"),
        ({"lookup_paths": None}, "helper.py"),
    ],
)
def test_intersecting_change_repeats_trial(environment, trial, read_set, written_path, error):
    add_results(trial, environment.build_policy(DAG_EDIT), error=error, **read_set)

    environment.add_files({written_path: "VALUE = 2"})

    with pytest.raises(StaleTrialError):
        build_report(environment, trial, DAG_EDIT)


@pytest.mark.parametrize("written_path", ["other.py", "specs/a.yml", "other/b.yml"])
def test_disjoint_change_keeps_result(environment, trial, written_path):
    add_results(trial, environment.build_policy(DAG_EDIT), read_paths=["specs/", "query.sql"])

    environment.add_files({written_path: "VALUE = 2"})

    assert build_report(environment, trial, DAG_EDIT).result == "passed"


def test_only_new_importer_is_parsed_again(environment, trial):
    helper_edit = {"helper.py": "VALUE = 2"}
    add_results(trial, environment.build_policy(helper_edit), read_paths=["helper.py"])

    environment.add_files({"late.py": build_dag_source("late", preamble="import helper")})

    with pytest.raises(StaleTrialError):
        build_report(environment, trial, helper_edit)
    assert trial.list_unsubmitted_paths(environment.build_policy(helper_edit).plan) == ["late.py"]


def test_last_stale_attempt_is_inconclusive(environment, trial):
    policy = environment.build_policy(DAG_EDIT)
    for attempt_index in range(MAX_ATTEMPT_COUNT):
        trial.discard_stale_results(policy.plan)
        add_results(trial, policy, read_paths=["query.sql"])
        environment.add_files({"query.sql": f"-- {attempt_index}"})

    report = build_report(environment, trial, DAG_EDIT)

    assert report.result == "inconclusive"
    assert "other changes modified" in report.warnings[0]
    assert report.dags == {}
    assert report.timed_out_paths == []


@pytest.mark.parametrize("wait", [0, 30])
def test_contention_for_one_file_does_not_hide_error(environment, trial, wait):
    policy = environment.build_policy(DAG_EDIT, wait=wait)
    for attempt_index in range(MAX_ATTEMPT_COUNT):
        trial.discard_stale_results(policy.plan)
        add_results(trial, policy, dags={}, error=f"KeyError: {attempt_index}")
        environment.add_files({"etl.py": build_dag_source("etl", f"task_{attempt_index}")})

    report = trial.build_report(policy, environment.index, environment.inventory)

    assert [problem.path for problem in report.problems] == ["etl.py"]


@pytest.mark.parametrize(("second_error", "is_rejected"), [("KeyError: 1", True), ("KeyError: 2", False)])
def test_recurring_error_is_not_stale(environment, trial, second_error, is_rejected):
    policy = environment.build_policy(DAG_EDIT)
    for error in ("KeyError: 1", second_error):
        trial.discard_stale_results(policy.plan)
        add_results(trial, policy, error=error, read_paths=["query.sql"])
        environment.add_files({"query.sql": f"-- {error} {trial.has_stale_errors}"})

    trial.discard_stale_results(policy.plan)

    assert trial.has_errors is is_rejected
