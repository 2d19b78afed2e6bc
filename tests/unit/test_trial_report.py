"""The interpretation of a checker's results."""

import pytest

from dagagent.access import OUTSIDE_PREFIX, Principal
from dagagent.changes.trial_report import TrialFindings, TrialInterpreter
from dagagent.checker.protocol import DagSummary, FileParseResult, JobResult
from dagagent.models import Dag, DagChange, ScheduleChange
from dagagent.status.evaluator import Failed, Live, Pending
from tests.support.samples import build_dag_factory_spec, build_dag_source

DAG_EDIT = {"etl.py": build_dag_source("etl", "b", preamble="import team.helper")}
HELPER_EDIT = {"team/helper.py": "VALUE = 2"}
NEW_FILE = {"new.py": build_dag_source("=compute_id()")}
IMPORT_ERROR = FileParseResult(error='  File "/dags/etl.py", line 7, in <module>\nKeyError: 1')
OTHER_IMPORT_ERROR = FileParseResult(error="ValueError: 2")


def build_dags(dag_id, *task_ids, schedule=None):
    return {dag_id: DagSummary(list(task_ids), schedule, digest=f"{task_ids} {schedule}", grants_access=False)}


def build_success(dag_id, **fields):
    return FileParseResult(dags=build_dags(dag_id, "a"), **fields)


def build_report(environment, policy, after, before=None, baselines=None, blocked_baselines=()):
    findings = TrialFindings(JobResult(after, before or {}, list(blocked_baselines)), baselines or {})
    interpreter = TrialInterpreter(findings, policy, environment.index, environment.inventory)
    return interpreter.build_report(sorted(policy.plan.parsed_paths))


@pytest.fixture(autouse=True)
def deployed_files(environment):
    environment.add_files(
        {"team/helper.py": "VALUE = 1", "etl.py": build_dag_source("etl", preamble="import team.helper")}
    )
    environment.set_status("etl.py", Live(dags=(Dag("etl", paused=False),)))


def test_successful_parse_passes(environment):
    report = build_report(environment, environment.build_policy(NEW_FILE), {"new.py": build_success("new")})

    assert report.result == "passed"
    assert report.file_results["new.py"].dag_ids == ("new",)
    assert report.dag_changes == [DagChange("new", "added", ["a"], [])]


def test_new_error_rejects_change(environment):
    policy = environment.build_policy(DAG_EDIT)

    report = build_report(environment, policy, {"etl.py": IMPORT_ERROR}, {"etl.py": build_success("etl")})

    assert report.result == "failed"
    [problem] = report.problems
    assert problem.path == "etl.py"
    assert problem.line == 7


def test_checker_frame_gives_no_line_number(environment):
    traceback = (
        '  File "/dags/overlay.py", line 3, in <module>\n'
        '  File "/dags/.dagagent/.checker.py/_dagagent_runtime/overlay.py", line 90, in open\n'
        "FileNotFoundError: query.sql"
    )
    policy = environment.build_policy({"overlay.py": build_dag_source("overlay")})

    [problem] = build_report(environment, policy, {"overlay.py": FileParseResult(error=traceback)}).problems

    assert problem.line == 3


@pytest.mark.parametrize(
    ("after", "before", "expected_reason"),
    [
        ({}, {}, "timed out"),
        ({"etl.py": IMPORT_ERROR}, {}, "timed out"),
        ({"etl.py": IMPORT_ERROR}, {"etl.py": OTHER_IMPORT_ERROR}, "although it is live in Airflow"),
        ({"etl.py": build_success("etl", inconclusive_reason="a subprocess")}, {}, "a subprocess"),
    ],
    ids=["missing_result", "missing_baseline", "different_environment", "checker_reason"],
)
def test_unreliable_result_is_inconclusive(environment, after, before, expected_reason):
    report = build_report(environment, environment.build_policy(DAG_EDIT), after, before)

    assert report.result == "inconclusive"
    assert expected_reason in report.warnings[0]
    assert report.dags == {}
    assert report.dag_changes == []


@pytest.mark.parametrize(
    ("baseline", "expected_result"),
    [(IMPORT_ERROR, "inconclusive"), (OTHER_IMPORT_ERROR, "failed")],
    ids=["same_error", "different_error"],
)
def test_unreported_file_is_compared_with_baseline(environment, baseline, expected_result):
    environment.set_status("etl.py", Pending())

    report = build_report(
        environment, environment.build_policy(DAG_EDIT), {"etl.py": IMPORT_ERROR}, {"etl.py": baseline}
    )

    assert report.result == expected_result


def test_old_error_of_dependent_passes(environment):
    environment.set_status("etl.py", Failed(error=IMPORT_ERROR.error))
    policy = environment.build_policy(HELPER_EDIT)

    report = build_report(environment, policy, {"etl.py": IMPORT_ERROR}, {"etl.py": IMPORT_ERROR})

    assert report.result == "passed"
    assert report.tolerated_errors == {"etl.py": IMPORT_ERROR.error}


@pytest.mark.parametrize("edit_result", [IMPORT_ERROR, build_success("etl")], ids=["failing_edit", "passing_edit"])
@pytest.mark.parametrize(
    ("new_file_result", "expected_result"),
    [(FileParseResult(error="KeyError: 1"), "inconclusive"), (OTHER_IMPORT_ERROR, "failed")],
    ids=["same_error", "different_error"],
)
def test_different_environment_excuses_only_same_error(environment, edit_result, new_file_result, expected_result):
    policy = environment.build_policy(DAG_EDIT | NEW_FILE)
    after = {"etl.py": edit_result, "new.py": new_file_result}

    report = build_report(environment, policy, after, {"etl.py": IMPORT_ERROR})

    assert report.result == expected_result


def test_warning_omits_path_outside_prefix(environment):
    policy = environment.build_policy(HELPER_EDIT, Principal("team", prefix="team"))

    [warning] = build_report(environment, policy, after={}).warnings

    assert OUTSIDE_PREFIX in warning
    assert "etl.py" not in warning


def test_computed_duplicate_id_rejects_change(environment):
    report = build_report(environment, environment.build_policy(NEW_FILE), {"new.py": build_success("etl")})

    assert report.result == "failed"
    [conflict] = report.conflicts
    assert "'etl' is also defined by etl.py" in str(conflict)


def test_imported_dag_is_not_duplicate(environment):
    policy = environment.build_policy({"new.py": "from etl import dag  # Airflow"})

    report = build_report(environment, policy, {"new.py": build_success("etl")})

    assert report.result == "passed"
    assert report.dag_changes == []


def test_dag_change_lists_tasks_and_schedule(environment):
    after = {"etl.py": FileParseResult(dags=build_dags("etl", "b", schedule="@daily"))}
    baselines = {"etl.py": build_dags("etl", "a")}

    report = build_report(environment, environment.build_policy(DAG_EDIT), after, baselines=baselines)

    assert report.dag_changes == [DagChange("etl", "changed", ["b"], ["a"], ScheduleChange(None, "@daily"))]


def test_only_undetected_reads_are_recorded(environment):
    result = build_success("etl", read_paths=["team/helper.py", "team/__pycache__/", "query.sql"])

    report = build_report(environment, environment.build_policy(DAG_EDIT), {"etl.py": result})

    assert report.file_reads == {"etl.py": ["query.sql"]}


@pytest.mark.parametrize(
    ("content", "expected_paths"),
    [(build_dag_factory_spec("spec", "a"), ["spec.yml"]), ("retries: 3", [])],
    ids=["spec", "other_yaml"],
)
def test_logged_error_rejects_only_spec(environment, content, expected_paths):
    policy = environment.build_policy(DAG_EDIT | {"spec.yml": content})
    result = build_success("etl", logged_errors=["Failed to load /dags/spec.yml\nKeyError: 1"])

    report = build_report(environment, policy, {"etl.py": result})

    assert [problem.path for problem in report.problems] == expected_paths


def test_inconclusive_result_shows_error(environment):
    result = FileParseResult(error="ValueError: 2", inconclusive_reason="a subprocess")

    report = build_report(environment, environment.build_policy(NEW_FILE), {"new.py": result})

    assert report.warnings == ["the trial was inconclusive for new.py: a subprocess; it saw ValueError: 2"]
    assert report.inconclusive_errors == {"new.py": "ValueError: 2"}


def test_warnings_omit_text_outside_prefix(environment):
    policy = environment.build_policy(HELPER_EDIT, Principal("team", prefix="team"))
    failure = FileParseResult(error="KeyError: secret", inconclusive_reason="a subprocess")
    success = build_success("etl", warnings=["secret"], read_paths=["team/helper.py"])

    reports = [
        build_report(environment, policy, {"etl.py": result}, {"etl.py": success}) for result in (failure, success)
    ]

    assert [report.warnings for report in reports] == [[f"the trial was inconclusive for {OUTSIDE_PREFIX}"], []]


@pytest.mark.parametrize(
    ("contents", "result", "is_rejected"),
    [
        (DAG_EDIT, IMPORT_ERROR, True),
        (HELPER_EDIT, IMPORT_ERROR, True),
        (NEW_FILE, IMPORT_ERROR, False),
        (NEW_FILE, FileParseResult(error="DataError: 1", is_unstorable=True), True),
    ],
    ids=["live_file", "helper_of_live_file", "new_file", "unstorable_new_file"],
)
def test_write_without_wait_protects_only_working_dags(environment, contents, result, is_rejected):
    policy = environment.build_policy(contents, wait=0)
    [path] = policy.plan.parsed_paths

    report = build_report(environment, policy, {path: result}, {"etl.py": build_success("etl")})

    assert report.result == "failed"
    assert bool(report.problems) is is_rejected
    assert any("is accepted" in warning for warning in report.warnings) is not is_rejected


@pytest.mark.parametrize(("old_task_id", "expected_result"), [("a", "passed"), ("old", "failed")])
def test_unstorable_dependent_is_attributed_if_it_differs(environment, old_task_id, expected_result):
    after = {"etl.py": build_success("etl", error="TypeError: 1", is_unstorable=True)}
    before = {"etl.py": FileParseResult(dags=build_dags("etl", old_task_id))}

    assert build_report(environment, environment.build_policy(HELPER_EDIT), after, before).result == expected_result


@pytest.mark.parametrize(
    ("contents", "expected_result"),
    [({"query.sql": "1"}, "passed"), (HELPER_EDIT, "inconclusive")],
    ids=["unread_file", "imported_module"],
)
def test_independent_failure_is_inconclusive_only_for_dependency(environment, contents, expected_result):
    environment.add_files({"etl.py": build_dag_source("etl", preamble="import team.helper; open(compute_path())")})
    environment.set_status("etl.py", Live(dags=(Dag("etl", paused=False),)))

    report = build_report(
        environment, environment.build_policy(contents), {"etl.py": IMPORT_ERROR}, {"etl.py": IMPORT_ERROR}
    )

    assert report.result == expected_result
    assert list(report.baseline_signatures) == ["etl.py"]


def test_timeout_of_old_failure_is_not_inconclusive(environment):
    environment.set_status("etl.py", Failed(error="AirflowTaskTimeout"))

    assert build_report(environment, environment.build_policy(HELPER_EDIT), after={}).result == "passed"


def test_unstorable_dag_is_always_conclusive(environment):
    result = build_success("etl", error="DataError: 1", is_unstorable=True, inconclusive_reason="a subprocess")

    assert build_report(environment, environment.build_policy(DAG_EDIT), {"etl.py": result}).result == "failed"


def test_foreign_dag_rejects_inconclusive_file(environment):
    result = build_success("new", foreign_dags={"new": "git"}, inconclusive_reason="a subprocess")

    [conflict] = build_report(environment, environment.build_policy(NEW_FILE), {"new.py": result}).conflicts

    assert "belongs to the DAG bundle 'git'" in str(conflict)


@pytest.mark.parametrize(
    ("changed_path", "read_paths", "expected_result"),
    [
        ("other/query.sql", [], "passed"),
        ("other/query.sql", ["other/"], "inconclusive"),
        ("dbt/models/query.sql", [], "inconclusive"),
        ("query.sql", [], "inconclusive"),
    ],
)
def test_subprocess_concerns_only_accessed_directories(environment, changed_path, read_paths, expected_result):
    environment.add_files(
        {"dbt/dag.py": build_dag_source("dbt", preamble="import subprocess; subprocess.run(COMMAND)")}
    )
    result = build_success("dbt", read_paths=read_paths, inconclusive_reason="a subprocess")

    report = build_report(environment, environment.build_policy({changed_path: "1"}), {"dbt/dag.py": result})

    assert report.result == expected_result


@pytest.mark.parametrize(("read_paths", "expected_result"), [(["team/helper.py"], "failed"), ([], "inconclusive")])
def test_cached_baseline_suffices_for_reader(environment, read_paths, expected_result):
    after = {"etl.py": FileParseResult(error="KeyError: 1", read_paths=read_paths)}
    policy = environment.build_policy(HELPER_EDIT, wait=0)

    report = build_report(environment, policy, after, baselines={"etl.py": build_dags("etl", "a")})

    assert report.result == expected_result
    assert bool(report.problems) is (expected_result == "failed")


@pytest.mark.parametrize(
    ("changed_path", "blocked_baselines", "expected_result"),
    [
        ("other/spec.yml", ["slow/loader.py"], "passed"),
        ("other/spec.yml", [], "inconclusive"),
        ("slow/spec.yml", ["slow/loader.py"], "inconclusive"),
    ],
)
def test_blocked_baseline_excuses_only_other_directories(environment, changed_path, blocked_baselines, expected_result):
    environment.add_files({"slow/loader.py": build_dag_source("slow", preamble="open(compute_path())")})
    policy = environment.build_policy({changed_path: "1"})

    report = build_report(environment, policy, after={}, blocked_baselines=blocked_baselines)

    assert report.result == expected_result
    assert list(report.baseline_signatures) == blocked_baselines
