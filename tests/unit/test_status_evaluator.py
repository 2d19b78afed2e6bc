"""The parse status for sequences of events, including those that a real Airflow cannot be made to produce.

Each test feeds responses through the snapshot, `compute_progress` and `evaluate_status`, on a simulated clock.
"""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import pytest

from dagagent.airflow.client import ParseResult, TimedResults
from dagagent.airflow.config import AirflowConfig
from dagagent.airflow.processor_status import ProcessorStatus
from dagagent.analysis.dependency_graph import ModuleClassification
from dagagent.analysis.discovery import DATA_FILE
from dagagent.clock import NEVER
from dagagent.models import Dag, State
from dagagent.status.evaluator import (
    HELPER_STATUS,
    NO_DAG_STATUS,
    PENDING_MESSAGES,
    REMOVED_REASON,
    Failed,
    Live,
    PendingReason,
    Skipped,
    UnconfirmedCause,
    evaluate_status,
)
from dagagent.status.progress import DuplicateDagId, ParseProgress, compute_progress
from dagagent.status.revision import FileRevision
from dagagent.status.snapshot import AirflowSnapshot
from dagagent.status.task_comparison import build_mismatch, list_due_dags
from dagagent.status.waiter import REPLACED_STATUS
from tests.support import PROJECT_DIRECTORY
from tests.support.planning import build_index_entry
from tests.support.samples import build_dag_source

WRITE = 1000.0
"""The time of the write. Airflow's clock equals the agent's, unless a test offsets it."""
PATH = "a.py"
CONFIG = AirflowConfig(update_interval=0, is_reported=True)
AIRFLOW_2_CONFIG = replace(CONFIG, version=(2, 11))
TIMEOUT = 60
"""The timeout for `unconfirmed` that docs/parse-states.md gives for Airflow's defaults."""


def build_revision(source, role="static"):
    entry = build_index_entry(PATH, source)
    classification = ModuleClassification(role, is_imported=False, imported_dag_files=())
    return FileRevision(PATH, entry, classification, WRITE, role=role, dag_ids=entry.analysis.summary.dag_ids)


EDIT = build_revision(build_dag_source("a"))
NEW_FILE = replace(EDIT, path_was_new=True)
NEW_FILE_WITH_TWO_DAGS = replace(build_revision(build_dag_source("a") + build_dag_source("b")), path_was_new=True)
EDIT_WITH_ACCESS_CONTROL = replace(
    EDIT, classification=ModuleClassification("static", False, (), may_grant_access=True)
)
REMOVAL = replace(EDIT, entry=None, role="helper")
HELPER = build_revision(b"import requests  # airflow dag\n", role="helper")
FALLIBLE_HELPER = replace(HELPER, is_fallible_helper=True)


def build_dag(ended, dag_id="a", *, path=PATH, duration=0.1, **fields):
    """Return a DAG from a parse that ended `ended` seconds after the write."""
    return ParseResult(dag_id, path, WRITE + ended, "token", duration=duration, **fields)


def build_error(ended, *, filename=PATH):
    """Return an import error from a parse that ended `ended` seconds after the write."""
    return ParseResult(filename, PATH, WRITE + ended, "token", traceback="Traceback")


def just_before(elapsed):
    """Return a time immediately before `elapsed`, which remains distinct from it when `WRITE` is added."""
    return elapsed - 1e-6


OLD_DAG = build_dag(-20)


class Simulation:
    """One revision in a simulated Airflow. Each `elapsed` is in seconds since the write.

    `old_dags` are listed 10 s before the write. The source code matches, unless a test updates the progress.
    """

    def __init__(self, revision=EDIT, config=CONFIG, old_dags=()):
        self.revision = revision
        self.config = config
        self.progress = ParseProgress(source_matches=True)
        self.snapshot = AirflowSnapshot({PATH}, mount="")
        self.snapshot.api_clock_offset = 0
        self.poll(-10, *old_dags)

    def read_dags(self, elapsed, *dags, latency=0):
        self.snapshot.record_dags(TimedResults(list(dags), WRITE + elapsed, WRITE + elapsed + latency), self.config)

    def read_errors(self, elapsed, *errors, latency=0):
        self.snapshot.record_errors(TimedResults(list(errors), WRITE + elapsed, WRITE + elapsed + latency), self.config)

    def list_dags(self, elapsed, *dags):
        self.snapshot.record_listing([TimedResults(list(dags), WRITE + elapsed, WRITE + elapsed)], self.config)

    def poll(self, elapsed, *dags, errors=()):
        """Record that Airflow has exactly `dags` and `errors`."""
        self.list_dags(elapsed, *dags)
        self.read_errors(elapsed, *errors)

    def update_progress(self, **fields):
        self.progress = replace(self.progress, **fields)

    def evaluate(self, elapsed, **processor_fields):
        """Update the progress from the snapshot, and return the status with a `ProcessorStatus` of the given fields."""
        active_dags = tuple(dag for dag in self.snapshot.list_current_dags(PATH) if dag.result.is_active)
        self.progress = compute_progress(self.revision, self.progress, active_dags, self.snapshot, self.config)
        processor_status = ProcessorStatus(**processor_fields)
        return evaluate_status(self.revision, self.progress, self.config, processor_status, now=WRITE + elapsed)


def simulate_parsed_edit(revision=EDIT, config=CONFIG):
    """Return a simulation in which the parse after `OLD_DAG` started after the write, and was read after 0.6 s."""
    simulation = Simulation(revision, config, [OLD_DAG])
    simulation.poll(0.5, OLD_DAG)
    simulation.poll(0.6, build_dag(0.55))
    return simulation


def assert_pending(status, expected_reason):
    assert status.state is State.PENDING
    assert status.pending_reason is expected_reason


# Condition 1: a parse started after the write.


class DagRead(NamedTuple):
    """A read at `elapsed` that returns the DAG of a parse that ended at `ended`."""

    elapsed: float
    ended: float
    duration: float | None = 0.1


class ErrorRead(NamedTuple):
    """A read at `elapsed` that returns the import error of a parse that ended at `ended`, and the DAG as inactive."""

    elapsed: float
    ended: float


def collect_states(reads, *, update_interval=0, processor_clock_offset=0, version=(3, 4), revision=EDIT):
    """Return the state after each of `reads`, separated by spaces."""
    config = AirflowConfig(version, update_interval=update_interval, commits_early=version >= (3, 0))
    dag = build_dag(-20 + processor_clock_offset)
    simulation = Simulation(revision, config, [dag])
    states = []
    for read in [DagRead(0.01, -20), *reads]:
        ended = read.ended + processor_clock_offset
        if isinstance(read, DagRead):
            dag, errors = build_dag(ended, duration=read.duration), []
        else:
            dag, errors = dag._replace(is_active=False), [build_error(ended)]
        simulation.read_dags(read.elapsed, dag, latency=0.01)
        simulation.read_errors(read.elapsed + 0.01, *errors, latency=0.01)
        states.append(simulation.evaluate(read.elapsed + 0.02).state.value)
    return " ".join(states[1:])


UNCHANGED = DagRead(0.5, -20)


@pytest.mark.parametrize(
    ("reads", "options", "expected_states"),
    [
        pytest.param([UNCHANGED, DagRead(0.6, 0.55)], {}, "pending live", id="parse started after the write"),
        pytest.param(
            [UNCHANGED, DagRead(0.6, 0.55, duration=2), DagRead(1, 0.9)],
            {},
            "pending pending live",
            id="slow parse started before the write",
        ),
        pytest.param(
            [DagRead(3, -20), DagRead(3.1, 0.2, duration=0.5)], {}, "pending pending", id="old parse committed late"
        ),
        pytest.param(
            [DagRead(0.6, 0.55, duration=None), DagRead(1, 0.9, duration=None)],
            {},
            "pending live",
            id="second result without a duration",
        ),
        pytest.param(
            [DagRead(0.6, 0.55, None), DagRead(1, 0.99, None), DagRead(1.1, 0.99, None), DagRead(1.3, 0.99, None)],
            {"version": (2, 11)},
            "pending pending pending live",
            id="Airflow 2 commits errors after DAGs",
        ),
        pytest.param(
            [ErrorRead(0.6, 0.55), ErrorRead(0.7, 0.55), ErrorRead(1, 0.9)],
            {},
            "pending pending failed",
            id="second import error",
        ),
        pytest.param(
            [ErrorRead(0.6, 0.55), ErrorRead(0.9, 0.55), DagRead(1, 0.95)],
            {},
            "pending pending live",
            id="import error of the old content",
        ),
        pytest.param(
            [DagRead(2, 0.5, duration=1)], {"processor_clock_offset": 1}, "pending", id="processor clock 1 s ahead"
        ),
        pytest.param(
            [UNCHANGED, DagRead(0.6, 0.55, duration=2)],
            {"processor_clock_offset": 60},
            "pending pending",
            id="processor clock 60 s ahead",
        ),
        pytest.param(
            [DagRead(0.6, 0.55), DagRead(1, 0.9)],
            {"processor_clock_offset": -60},
            "pending live",
            id="processor clock 60 s behind",
        ),
        pytest.param(
            [UNCHANGED, DagRead(0.6, 0.55), DagRead(9, 8.9), DagRead(12, 11.9)],
            {"update_interval": 30},
            "pending pending pending live",
            id="update interval starts at the last old parse",
        ),
        pytest.param(
            [DagRead(2, 1.9), DagRead(2.5, 2.4), DagRead(12, 11.9), DagRead(34, 33.9)],
            {"update_interval": 30},
            "pending pending pending live",
            id="update interval starts at a possibly missed parse",
        ),
        pytest.param(
            [UNCHANGED, DagRead(0.6, 0.55), DagRead(0.7, 0.55), DagRead(1, 0.9)],
            {"revision": EDIT_WITH_ACCESS_CONTROL},
            "pending pending pending live",
            id="access_control requires a second parse",
        ),
        pytest.param(
            [UNCHANGED, DagRead(0.6, 0.55)],
            {"revision": replace(EDIT_WITH_ACCESS_CONTROL, passed_trial=True)},
            "pending live",
            id="trial excludes access_control",
        ),
    ],
)
def test_state_sequence(reads, options, expected_states):
    assert collect_states(reads, **options) == expected_states


def test_unparsed_edit_requests_parse():
    status = Simulation(old_dags=[OLD_DAG]).evaluate(0)

    assert_pending(status, PendingReason.PARSE)
    assert status.min_parse_timestamp == NEVER
    assert status.dags == ()


def test_live_status_lists_sorted_dags():
    simulation = Simulation(NEW_FILE_WITH_TWO_DAGS)
    simulation.poll(1, build_dag(0.9, "b", is_paused=True), build_dag(0.9, "a"))

    assert simulation.evaluate(1) == Live(dags=(Dag("a", False), Dag("b", True)))


@pytest.mark.parametrize(("ended", "expected_state"), [(just_before(55), State.PENDING), (55, State.LIVE)])
def test_parse_timeout_bounds_start_time(ended, expected_state):
    simulation = Simulation(old_dags=[OLD_DAG])
    simulation.poll(56, build_dag(ended, duration=None))

    assert simulation.evaluate(56).state is expected_state


def test_new_file_ignores_result_seen_before_write():
    assert_pending(Simulation(NEW_FILE, old_dags=[OLD_DAG]).evaluate(0), PendingReason.PARSE)


def test_parse_of_other_file_does_not_bound_start_time():
    simulation = Simulation(old_dags=[OLD_DAG])
    simulation.poll(1, OLD_DAG)
    simulation.poll(2, build_dag(1.9, path="other.py", duration=None))
    simulation.poll(3, build_dag(2.9, duration=None))

    assert_pending(simulation.evaluate(3), PendingReason.PARSE)


def test_dag_flagged_with_error_is_not_live():
    simulation = Simulation(NEW_FILE)
    simulation.poll(1, build_dag(0.9, has_import_errors=True))

    assert_pending(simulation.evaluate(1), PendingReason.PARSE)


def test_import_error_overrides_parsed_dag():
    simulation = Simulation(NEW_FILE)
    simulation.poll(1, build_dag(0.9), errors=[build_error(0.9)])

    assert simulation.evaluate(1) == Failed("Airflow could not import the file", error="Traceback")


def test_possibly_stale_error_requests_parse():
    simulation = simulate_parsed_edit()
    simulation.read_errors(0.6, build_error(0.55))

    assert_pending(simulation.evaluate(0.6), PendingReason.STALE_ERROR)


def test_error_deleted_by_scan_applies_until_next_parse():
    simulation = Simulation(NEW_FILE, replace(CONFIG, version=(3, 1)))
    simulation.poll(1, build_dag(0.8), errors=[build_error(0.9, filename=f"/dags/{PATH}")])

    simulation.poll(2, build_dag(0.8))
    assert simulation.evaluate(2).state is State.FAILED

    simulation.poll(3, build_dag(2.9))
    assert simulation.evaluate(3).state is State.LIVE


# Condition 1: all results of that parse were read.


@pytest.mark.parametrize(
    ("passed_trial", "version"), [(False, (3, 4)), (True, (3, 1))], ids=["without trial", "errors do not flag DAGs"]
)
def test_errors_must_be_read_after_first_result(passed_trial, version):
    simulation = Simulation(replace(NEW_FILE, passed_trial=passed_trial), replace(CONFIG, version=version))
    simulation.read_errors(just_before(1))
    simulation.list_dags(1, build_dag(0.9))
    assert_pending(simulation.evaluate(1), PendingReason.REMAINING_RESULTS)

    simulation.read_errors(1)
    assert simulation.evaluate(1).state is State.LIVE


def test_passed_trial_replaces_error_read():
    simulation = Simulation(replace(NEW_FILE, passed_trial=True))
    simulation.list_dags(1, build_dag(0.9))

    assert simulation.evaluate(1).state is State.LIVE


@pytest.mark.parametrize(
    "revision",
    [NEW_FILE_WITH_TWO_DAGS, replace(NEW_FILE, role="computed"), replace(HELPER, path_was_new=True)],
    ids=["second DAG", "computed ids", "helper with a DAG"],
)
def test_other_dags_must_be_read_after_first_result(revision):
    simulation = Simulation(revision)
    simulation.read_dags(1, build_dag(0.9))
    simulation.read_errors(1)
    assert_pending(simulation.evaluate(1), PendingReason.REMAINING_RESULTS)

    simulation.list_dags(2, build_dag(0.9))
    assert simulation.evaluate(2).state is State.LIVE


def test_several_new_dags_require_second_parse_with_fab():
    simulation = Simulation(NEW_FILE_WITH_TWO_DAGS, replace(CONFIG, commits_early=True))
    simulation.poll(1, build_dag(0.9, "a"))
    assert_pending(simulation.evaluate(1), PendingReason.UNKNOWN_DAG_SET)

    simulation.poll(2, build_dag(0.9, "a"), build_dag(0.95, "b"))
    assert_pending(simulation.evaluate(2), PendingReason.UNKNOWN_DAG_SET)

    simulation.poll(3, build_dag(2.9, "a"), build_dag(2.95, "b"))
    assert simulation.evaluate(3).state is State.LIVE


def test_single_new_dag_requires_one_parse_with_fab():
    simulation = Simulation(NEW_FILE, replace(CONFIG, commits_early=True))
    simulation.poll(1, build_dag(0.9))

    assert simulation.evaluate(1).state is State.LIVE


def test_dag_of_ambiguous_parse_requires_reparse():
    simulation = Simulation(old_dags=[OLD_DAG])
    ambiguous_dag = build_dag(0.3, "b", duration=2)
    simulation.poll(0.5, OLD_DAG)
    simulation.poll(0.6, build_dag(0.55), ambiguous_dag)
    assert_pending(simulation.evaluate(0.6), PendingReason.UNKNOWN_DAG_SET)

    simulation.poll(5, build_dag(4.9), ambiguous_dag)
    assert simulation.evaluate(5) == Live(dags=(Dag("a", False),))


def test_dag_missing_from_latest_parse_is_not_listed():
    simulation = Simulation(replace(NEW_FILE, role="computed"))
    simulation.poll(5, build_dag(4.9, "a"), build_dag(1, "b"))

    assert simulation.evaluate(5) == Live(dags=(Dag("a", False),))


def test_dag_not_read_since_latest_parse_is_listed():
    simulation = Simulation(NEW_FILE_WITH_TWO_DAGS)
    simulation.poll(1, build_dag(0.9, "a"), build_dag(0.9, "b"))
    simulation.read_dags(5, build_dag(4.9, "a"))

    assert simulation.evaluate(5) == Live(dags=(Dag("a", False), Dag("b", False)))


def test_missing_dag_may_indicate_hidden_error():
    simulation = Simulation(NEW_FILE_WITH_TWO_DAGS, replace(CONFIG, version=(3, 1)))
    simulation.poll(1, build_dag(0.9, "a"))
    assert_pending(simulation.evaluate(1), PendingReason.MISSING_DAGS)

    simulation.poll(2, build_dag(1.9, "a"), build_dag(1.9, "b"))
    assert simulation.evaluate(2).state is State.LIVE


# Condition 2: the source code matches.


def test_source_must_be_compared_after_result():
    simulation = simulate_parsed_edit()
    simulation.update_progress(source_matches=False, source_compared_at=WRITE + just_before(0.6))

    status = simulation.evaluate(0.7)

    assert_pending(status, PendingReason.SOURCE)
    assert status.min_parse_timestamp is None
    assert status.expires_at == WRITE + 0.7


def test_source_mismatch_requests_parse():
    simulation = simulate_parsed_edit()
    simulation.update_progress(source_matches=False, source_compared_at=WRITE + 0.6)

    status = simulation.evaluate(0.7)

    assert_pending(status, PendingReason.SOURCE_MISMATCH)
    assert status.min_parse_timestamp == NEVER


def test_new_result_after_mismatch_is_compared_again():
    simulation = simulate_parsed_edit()
    simulation.update_progress(source_matches=False, source_compared_at=WRITE + 0.6)
    simulation.poll(2, build_dag(1.9))

    assert_pending(simulation.evaluate(2), PendingReason.SOURCE)


# Condition 3: the serialized DAG was updated.


def test_update_interval_delays_live():
    simulation = simulate_parsed_edit(config=replace(CONFIG, update_interval=30))

    status = simulation.evaluate(0.6)

    assert_pending(status, PendingReason.UPDATE_INTERVAL)
    assert status.min_parse_timestamp == pytest.approx(OLD_DAG.timestamp + 30 + 1.05)  # With the timestamp spread.
    assert status.dags == (Dag("a", False),)
    assert "30 s after a DAG's last update; set AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL=0" in status.reason


def test_update_interval_ends_at_min_parse_timestamp():
    simulation = simulate_parsed_edit(config=replace(CONFIG, update_interval=30))
    min_timestamp = simulation.evaluate(0.6).min_parse_timestamp

    simulation.poll(40, OLD_DAG._replace(timestamp=math.nextafter(min_timestamp, 0)))
    assert_pending(simulation.evaluate(40), PendingReason.UPDATE_INTERVAL)

    simulation.poll(41, OLD_DAG._replace(timestamp=min_timestamp))
    assert simulation.evaluate(41).state is State.LIVE


@pytest.mark.parametrize(
    ("revision", "old_dags", "ended", "expected_state"),
    [
        pytest.param(NEW_FILE, [], 1, State.LIVE, id="new DAG in a new file"),
        pytest.param(NEW_FILE, [build_dag(-20, path="other.py")], 1, State.PENDING, id="existing DAG in a new file"),
        pytest.param(EDIT, [], 20, State.PENDING, id="new DAG after a possibly missed parse"),
        pytest.param(replace(EDIT, is_already_serialized=True), [OLD_DAG], 20, State.LIVE, id="already serialized"),
        pytest.param(EDIT, [OLD_DAG], 90, State.PENDING, id="may have started within the interval"),
        pytest.param(EDIT, [OLD_DAG], 91, State.LIVE, id="started after the interval"),
    ],
)
def test_update_interval_exemptions(revision, old_dags, ended, expected_state):
    simulation = Simulation(revision, replace(CONFIG, update_interval=30), old_dags)
    simulation.poll(ended + 0.1, build_dag(ended))

    assert simulation.evaluate(ended + 0.1).state is expected_state


def test_update_interval_ends_with_last_dag():
    old_dags = [build_dag(-20, "a"), build_dag(-15, "b")]
    simulation = Simulation(config=replace(CONFIG, update_interval=30), old_dags=old_dags)
    simulation.poll(0.5, *old_dags)
    simulation.poll(0.6, build_dag(0.55, "a"), build_dag(0.55, "b"))

    assert simulation.evaluate(0.6).min_parse_timestamp == pytest.approx(WRITE - 15 + 30 + 1.1)


def test_new_dag_does_not_end_fetch_interval_of_existing_dag():
    simulation = Simulation(config=replace(AIRFLOW_2_CONFIG, fetch_interval=10), old_dags=[OLD_DAG])
    simulation.poll(0.5, OLD_DAG)
    simulation.poll(0.6, build_dag(0.55, "a"), build_dag(0.55, "b"))
    simulation.read_errors(1)

    assert_pending(simulation.evaluate(1), PendingReason.FETCH_INTERVAL)


def test_fetch_interval_delays_live():
    simulation = simulate_parsed_edit(config=replace(AIRFLOW_2_CONFIG, fetch_interval=10))
    simulation.read_errors(1)

    status = simulation.evaluate(just_before(10.6))

    assert_pending(status, PendingReason.FETCH_INTERVAL)
    assert status.expires_at == WRITE + 10.6
    assert "10 s; set AIRFLOW__CORE__MIN_SERIALIZED_DAG_FETCH_INTERVAL=0" in status.reason
    assert simulation.evaluate(10.6).state is State.LIVE


def test_unverified_interval_requires_task_comparison():
    simulation = simulate_parsed_edit(replace(EDIT, new_task_ids=frozenset({"a"})), replace(CONFIG, is_reported=False))
    assert_pending(simulation.evaluate(0.6), PendingReason.TASKS)

    simulation.update_progress(tasks_compared=True)
    assert simulation.evaluate(0.6).state is State.LIVE


@pytest.mark.parametrize(
    "config", [CONFIG, replace(CONFIG, is_reported=False, update_interval=30)], ids=["reported", "default"]
)
def test_trusted_interval_requires_no_task_comparison(config):
    simulation = Simulation(replace(NEW_FILE, new_task_ids=frozenset({"a"})), config)
    simulation.poll(1, build_dag(0.9))

    assert simulation.evaluate(1).state is State.LIVE


# Condition 4: Airflow serves the tasks of the trial.

EDIT_WITH_TRIAL = replace(EDIT, trial_task_ids={"a": ("new",)})


def record_mismatch(simulation, elapsed):
    """Record that a request at `elapsed` has returned other tasks for the newest result, and return the status."""
    simulation.evaluate(elapsed)
    progress = simulation.progress
    mismatch = build_mismatch(progress.newest_result, "a differs", WRITE + elapsed, progress, simulation.config)
    simulation.update_progress(task_mismatch=mismatch)
    return simulation.evaluate(elapsed)


def list_due_dag_ids(simulation, elapsed):
    simulation.evaluate(elapsed)
    dags = list_due_dags(simulation.revision, simulation.progress, simulation.config, WRITE + elapsed)
    return [dag.result.key for dag in dags]


def test_trial_requires_task_comparison():
    simulation = simulate_parsed_edit(EDIT_WITH_TRIAL)
    assert_pending(simulation.evaluate(0.6), PendingReason.TASKS)
    assert list_due_dag_ids(simulation, 0.6) == ["a"]

    simulation.update_progress(tasks_matched_at={"a": WRITE + 0.6})
    assert simulation.evaluate(0.6).state is State.LIVE


def test_task_mismatch_is_conclusive_after_default_update_interval():
    simulation = simulate_parsed_edit(EDIT_WITH_TRIAL)
    status = record_mismatch(simulation, 0.6)
    assert_pending(status, PendingReason.TASK_MISMATCH)
    assert status.min_parse_timestamp == NEVER
    assert list_due_dag_ids(simulation, 1) == []

    simulation.poll(30, build_dag(29.9))
    assert list_due_dag_ids(simulation, 30) == ["a"]
    assert record_mismatch(simulation, 30).min_parse_timestamp == pytest.approx(WRITE + 0.55 + 30 + 1.05)

    simulation.poll(32, build_dag(31.9))
    assert_pending(simulation.evaluate(32), PendingReason.TASK_MISMATCH)
    status = record_mismatch(simulation, 32)
    assert status.cause is UnconfirmedCause.TASK_MISMATCH
    assert "a differs" in status.reason
    assert "a Variable" in status.reason

    simulation.poll(60, build_dag(59.9))
    assert simulation.evaluate(60).state is State.UNCONFIRMED
    assert list_due_dag_ids(simulation, 60) == ["a"]


def test_task_mismatch_from_api_cache_is_inconclusive():
    simulation = simulate_parsed_edit(EDIT_WITH_TRIAL, replace(CONFIG, version=(3, 0)))
    record_mismatch(simulation, 0.6)
    simulation.poll(32, build_dag(31.9))

    assert_pending(record_mismatch(simulation, just_before(42)), PendingReason.TASK_MISMATCH)
    assert list_due_dag_ids(simulation, 42) == ["a"]
    assert record_mismatch(simulation, 42).state is State.UNCONFIRMED


@pytest.mark.parametrize(
    ("trial_task_ids", "expected_difference"),
    [({"a": (), "b": (), "c": ()}, "Airflow lacks the DAGs b, c"), ({}, "Airflow has the extra DAG a")],
)
def test_dag_difference_is_conclusive_after_another_parse(trial_task_ids, expected_difference):
    simulation = simulate_parsed_edit(replace(EDIT, trial_task_ids=trial_task_ids))
    assert_pending(simulation.evaluate(0.6), PendingReason.TASK_MISMATCH)

    simulation.poll(1.9, build_dag(0.55))
    simulation.poll(2, build_dag(1.95))
    status = simulation.evaluate(2)

    assert status.cause is UnconfirmedCause.TASK_MISMATCH
    assert expected_difference in status.reason


def test_subdag_of_airflow_2_is_not_compared():
    revision = replace(EDIT, trial_task_ids={"a": ("section",), "a.section": ("inner",)})
    simulation = simulate_parsed_edit(revision, AIRFLOW_2_CONFIG)
    simulation.read_errors(1)
    simulation.update_progress(tasks_matched_at={"a": WRITE + 0.6})

    assert simulation.evaluate(1).state is State.LIVE


@pytest.mark.parametrize(
    ("ended", "duration", "expected_dag_ids"),
    [
        pytest.param(20, None, ["a"], id="may be a parse of the old content"),
        pytest.param(20, 0.1, [], id="the duration shows the start"),
        pytest.param(70, None, [], id="after the parse timeout"),
    ],
)
def test_live_revision_is_compared_again_only_after_possibly_old_parse(ended, duration, expected_dag_ids):
    simulation = simulate_parsed_edit(EDIT_WITH_TRIAL)
    simulation.update_progress(is_verified=True, has_matched_trial=True, tasks_matched_at={"a": WRITE + 0.6})
    simulation.poll(ended, build_dag(ended, duration=duration))

    assert list_due_dag_ids(simulation, ended) == expected_dag_ids
    assert simulation.evaluate(ended).state is State.LIVE


def test_second_result_from_overlapping_parse_is_not_live():
    simulation = Simulation(old_dags=[OLD_DAG])
    simulation.poll(0.5, OLD_DAG)
    simulation.poll(1, build_dag(0.9, duration=4))
    simulation.poll(2, build_dag(1.9, duration=4))

    assert_pending(simulation.evaluate(2), PendingReason.PARSE)


# Revisions that were already verified, and duplicate DAG ids.


def test_verified_revision_is_not_compared_again():
    simulation = simulate_parsed_edit()
    simulation.update_progress(is_verified=True, source_matches=False)

    assert simulation.evaluate(0.6).state is State.LIVE


def test_verified_revision_can_fail():
    simulation = Simulation(NEW_FILE)
    simulation.update_progress(is_verified=True)
    simulation.poll(100, build_dag(1), errors=[build_error(99)])

    assert simulation.evaluate(100).state is State.FAILED


def test_cached_live_status_applies_until_displacement():
    simulation = Simulation(replace(EDIT, was_live_before_restart=True), old_dags=[OLD_DAG])
    simulation.update_progress(source_matches=False)
    assert simulation.evaluate(0).state is State.LIVE

    simulation.poll(1, build_dag(0.9, path="other.py"))
    assert_pending(simulation.evaluate(1), PendingReason.PARSE)

    simulation.poll(2, build_dag(1.9))
    assert_pending(simulation.evaluate(2), PendingReason.SOURCE)


def test_displaced_dag_restarts_update_interval():
    simulation = Simulation(config=AirflowConfig())
    states = []

    for elapsed, path in [(100, PATH), (101, "other.py"), (102, PATH), (140, PATH)]:
        simulation.poll(elapsed, build_dag(elapsed, path=path))
        state = simulation.evaluate(elapsed).state
        simulation.update_progress(is_verified=state is State.LIVE)
        states.append(state)

    assert states == [State.LIVE, State.PENDING, State.PENDING, State.LIVE]


@pytest.mark.parametrize("is_verified", [False, True])
def test_duplicate_dag_id_is_unconfirmed(is_verified):
    simulation = simulate_parsed_edit()
    duplicates = (DuplicateDagId("a", "other.py"), DuplicateDagId("a", None))
    simulation.update_progress(duplicates=duplicates, is_verified=is_verified)

    status = simulation.evaluate(0.6)

    assert status.state is State.UNCONFIRMED
    assert status.reason.startswith("another file also defines a, so")
    assert status.dags == (Dag("a", False),)


def test_import_error_overrides_duplicate_dag_id():
    simulation = Simulation(NEW_FILE)
    simulation.poll(1, errors=[build_error(0.9)])
    simulation.update_progress(duplicates=(DuplicateDagId("a", "other.py"),))

    assert simulation.evaluate(1).state is State.FAILED


# Removals, helpers and other files without DAGs.


def test_removal_waits_for_deactivation():
    simulation = Simulation(REMOVAL, old_dags=[OLD_DAG])
    simulation.poll(1, OLD_DAG)
    assert_pending(simulation.evaluate(1), PendingReason.REMOVAL)

    simulation.poll(2, OLD_DAG._replace(is_active=False))
    assert simulation.evaluate(2) == Skipped(REMOVED_REASON)


def test_removal_requires_read_after_write():
    simulation = Simulation(REMOVAL)
    simulation.poll(just_before(0))
    assert_pending(simulation.evaluate(1), PendingReason.REMOVAL)

    simulation.poll(0)
    assert simulation.evaluate(1) == Skipped(REMOVED_REASON)


def test_skip_reason_is_reported():
    assert Simulation(replace(EDIT, skip_reason=DATA_FILE)).evaluate(0) == Skipped(DATA_FILE.message)


def test_trial_without_dags_is_skipped_immediately():
    assert Simulation(replace(FALLIBLE_HELPER, has_no_dag=True)).evaluate(0) == NO_DAG_STATUS


def test_infallible_helper_is_skipped_immediately():
    assert Simulation(HELPER).evaluate(0) == HELPER_STATUS


def test_fallible_helper_is_skipped_at_deadline():
    simulation = Simulation(FALLIBLE_HELPER)
    simulation.read_errors(4.5)

    status = simulation.evaluate(just_before(4.5))

    assert_pending(status, PendingReason.HELPER_PARSE)
    assert status.expires_at == WRITE + 4.5
    assert simulation.evaluate(4.5) == HELPER_STATUS


def test_fallible_helper_requires_error_read_after_deadline():
    simulation = Simulation(FALLIBLE_HELPER)
    simulation.read_errors(just_before(4.5))

    assert_pending(simulation.evaluate(100), PendingReason.HELPER_PARSE)


def test_helper_with_import_error_fails():
    simulation = Simulation(replace(FALLIBLE_HELPER, path_was_new=True))
    simulation.read_errors(1, build_error(0.9))

    assert simulation.evaluate(1).state is State.FAILED


# The timeout for `unconfirmed`.


def simulate_pending_reason(pending_reason):
    """Return a simulation that waits for a parse because of `pending_reason`. Its last read is within 1 s."""
    match pending_reason:
        case PendingReason.PARSE:
            simulation = Simulation(old_dags=[OLD_DAG])
        case PendingReason.REMOVAL:
            simulation = Simulation(REMOVAL, old_dags=[OLD_DAG])
        case PendingReason.STALE_ERROR:
            simulation = Simulation()
            simulation.read_errors(1, build_error(0.9))
        case PendingReason.UNKNOWN_DAG_SET:
            simulation = simulate_parsed_edit(EDIT_WITH_ACCESS_CONTROL, replace(CONFIG, commits_early=True))
        case PendingReason.MISSING_DAGS:
            simulation = Simulation(NEW_FILE_WITH_TWO_DAGS, replace(CONFIG, version=(3, 1)))
            simulation.poll(1, build_dag(0.9))
        case PendingReason.SOURCE_MISMATCH:
            simulation = simulate_parsed_edit()
            simulation.update_progress(source_matches=False, source_compared_at=WRITE + 1)
    return simulation


@pytest.mark.parametrize(
    "pending_reason",
    [
        PendingReason.PARSE,
        PendingReason.REMOVAL,
        PendingReason.STALE_ERROR,
        PendingReason.UNKNOWN_DAG_SET,
        PendingReason.MISSING_DAGS,
        PendingReason.SOURCE_MISMATCH,
    ],
    ids=lambda pending_reason: pending_reason.name,
)
def test_wait_for_parse_is_unconfirmed_at_deadline(pending_reason):
    simulation = simulate_pending_reason(pending_reason)
    simulation.update_progress(requested_since=WRITE + 2)
    deadline = 2 + TIMEOUT

    assert_pending(simulation.evaluate(just_before(deadline)), pending_reason)

    status = simulation.evaluate(deadline)
    assert status.state is State.UNCONFIRMED
    assert status.reason.startswith(f"timed out after {TIMEOUT} s waiting for Airflow to ")


@pytest.mark.parametrize(
    ("revision", "old_dags", "processor_fields", "deadline"),
    [
        pytest.param(NEW_FILE, [], {}, TIMEOUT, id="new file"),
        pytest.param(NEW_FILE, [], {"can_rescan": False}, TIMEOUT + 300, id="new file without a scan"),
        pytest.param(REMOVAL, [OLD_DAG], {"can_rescan": False}, TIMEOUT + 300, id="removal without a scan"),
        pytest.param(EDIT, [OLD_DAG], {"can_rescan": False}, TIMEOUT, id="edit without a scan"),
        pytest.param(EDIT, [OLD_DAG], {"can_request_parse": False}, TIMEOUT + 50, id="edit without permission"),
        pytest.param(NEW_FILE, [], {"can_request_parse": False}, TIMEOUT + 350, id="new file without permission"),
        pytest.param(EDIT, [OLD_DAG], {"busy_at": WRITE + 100}, TIMEOUT + 100, id="backlog"),
        pytest.param(replace(EDIT, was_unconfirmed=True), [OLD_DAG], {}, 4.5, id="previously unconfirmed source"),
    ],
)
def test_deadline_depends_on_conditions(revision, old_dags, processor_fields, deadline):
    simulation = Simulation(revision, old_dags=old_dags)
    simulation.update_progress(requested_since=WRITE)

    assert simulation.evaluate(just_before(deadline), **processor_fields).state is State.PENDING
    assert simulation.evaluate(deadline, **processor_fields).state is State.UNCONFIRMED


def test_timeout_starts_at_parse_request():
    assert_pending(Simulation(NEW_FILE).evaluate(10_000), PendingReason.PARSE)


def test_timeout_is_suspended_while_processor_is_down():
    simulation = Simulation(NEW_FILE)
    simulation.update_progress(requested_since=WRITE)

    status = simulation.evaluate(10_000, is_down=True)

    assert_pending(status, PendingReason.PARSE)
    assert status.reason.endswith("(its DAG processor is not healthy)")


def test_late_result_replaces_unconfirmed():
    simulation = Simulation(NEW_FILE)
    simulation.update_progress(requested_since=WRITE)
    assert simulation.evaluate(100).state is State.UNCONFIRMED

    simulation.poll(101, build_dag(100.9))
    assert simulation.evaluate(101).state is State.LIVE


# Messages.


@pytest.mark.parametrize(
    ("config", "expected_variable"),
    [
        (AIRFLOW_2_CONFIG, "AIRFLOW__SCHEDULER__DAG_DIR_LIST_INTERVAL"),
        (CONFIG, "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL"),
    ],
    ids=["Airflow 2", "Airflow 3"],
)
def test_scan_message_names_interval_variable(config, expected_variable):
    status = Simulation(NEW_FILE, config).evaluate(0, can_rescan=False)

    assert f"every 300 s; {expected_variable} " in status.reason


def test_documented_reason_fragments_exist():
    page_text = (PROJECT_DIRECTORY / "docs/why-pending.md").read_text()
    first_cells = re.findall(r"^\| (.*?) \|", page_text, re.MULTILINE)[1:]
    fragments = re.findall(r"`(.*?)`", " ".join(first_cells))
    extended_status = Simulation(NEW_FILE).evaluate(0, can_request_parse=False, is_down=True)
    messages = "\n".join([*PENDING_MESSAGES.values(), extended_status.reason, REPLACED_STATUS.reason])

    assert fragments
    assert [fragment for fragment in fragments if fragment not in messages] == []
