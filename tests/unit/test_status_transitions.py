"""What a new revision inherits from the previous revision of its file."""

from dataclasses import replace

import pytest

from dagagent.airflow.client import ParseResult, TimedResults
from dagagent.airflow.config import AirflowConfig
from dagagent.analysis.dependency_graph import ModuleClassification
from dagagent.filesystem.entries import AffectedFile, IndexEvent
from dagagent.status.evaluator import HELPER_STATUS, Failed, Live, Pending, Unconfirmed, UnconfirmedCause
from dagagent.status.progress import ParseProgress
from dagagent.status.snapshot import AirflowSnapshot
from dagagent.status.transitions import PROCESSOR_LOOP_DURATION, create_next_revision
from tests.support.planning import build_index_entry
from tests.support.samples import build_dag_source

WRITE = 1000.0
PATH = "a.py"
SOURCE = build_dag_source("a")


@pytest.fixture
def snapshot():
    snapshot = AirflowSnapshot({PATH}, mount="")
    snapshot.api_clock_offset = 0
    return snapshot


def apply_write(snapshot, previous, source, *, role="static", occurred_at=WRITE, fingerprints=None):
    """Return the status that follows `previous` when `source` is written, or when the file is deleted for None."""
    entry = None if source is None else build_index_entry(PATH, source)
    classification = ModuleClassification(role, is_imported=False, imported_dag_files=())
    affected_files = {PATH: AffectedFile(entry, skip_reason=None, classification=classification)}
    event = IndexEvent(affected_files, changed_paths={PATH}, fingerprints=fingerprints, occurred_at=occurred_at)
    return create_next_revision(previous, PATH, event, snapshot, is_new=False)


def build_previous_status(snapshot, parse_status, source=SOURCE, *, role="static"):
    return replace(apply_write(snapshot, None, source, role=role, occurred_at=0), parse_status=parse_status)


@pytest.mark.parametrize(
    ("dag_ended", "dag_read", "expected_serialized"),
    [
        pytest.param(-0.05, -0.01, True, id="DAG read immediately before the write"),
        pytest.param(0.09, 0.11, False, id="DAG from the same parse as the error"),
        pytest.param(-5, 0.11, True, id="DAG parsed long before the error"),
    ],
)
def test_undo_is_already_serialized_unless_failed_parse_stored_dag(snapshot, dag_ended, dag_read, expected_serialized):
    dag = ParseResult("a", PATH, WRITE + dag_ended, "token")
    error = ParseResult(PATH, PATH, WRITE + 0.1, "token", traceback="Traceback")
    snapshot.record_listing([TimedResults([dag], WRITE + dag_read, WRITE + dag_read)], AirflowConfig())
    snapshot.record_errors(TimedResults([error], WRITE + 0.2, WRITE + 0.2), AirflowConfig())
    written = apply_write(snapshot, build_previous_status(snapshot, Live()), SOURCE, fingerprints=(1, 2))
    progress = ParseProgress(errors=tuple(snapshot.errors[PATH].values()))
    failed = replace(written, parse_status=Failed(), progress=progress)

    restored = apply_write(snapshot, failed, SOURCE, occurred_at=WRITE + 1, fingerprints=(2, 1))

    assert restored.revision.is_already_serialized is expected_serialized


def test_revert_of_pending_write_is_not_already_serialized(snapshot):
    pending = apply_write(snapshot, build_previous_status(snapshot, Live()), SOURCE, fingerprints=(1, 2))

    restored = apply_write(snapshot, pending, SOURCE, occurred_at=WRITE + 1, fingerprints=(2, 1))

    assert not restored.revision.is_already_serialized


@pytest.mark.parametrize(
    ("parse_status", "expected_delay"), [(Live(), 0), (Pending(), PROCESSOR_LOOP_DURATION)], ids=["live", "pending"]
)
def test_removal_allows_for_running_parse(snapshot, parse_status, expected_delay):
    removal = apply_write(snapshot, build_previous_status(snapshot, parse_status), None).revision

    assert removal.written_at == WRITE + expected_delay
    assert removal.dag_ids == ("a",)


def test_edit_records_new_task_ids(snapshot):
    status = apply_write(snapshot, build_previous_status(snapshot, Live()), build_dag_source("a", "a", "b"))

    assert status.revision.new_task_ids == {"b"}


@pytest.mark.parametrize(
    ("source", "expected_unconfirmed"), [(SOURCE, True), (SOURCE + b"\n", False)], ids=["same", "edited"]
)
def test_unconfirmed_is_inherited_by_same_source(snapshot, source, expected_unconfirmed):
    status = apply_write(snapshot, build_previous_status(snapshot, Unconfirmed()), source)

    assert status.revision.was_unconfirmed is expected_unconfirmed


@pytest.mark.parametrize(
    ("changed_paths", "has_matched_trial", "expected_task_ids"),
    [
        pytest.param((), False, {"a": ("a",)}, id="reparse"),
        pytest.param((), True, None, id="reparse after live"),
        pytest.param({"helper.py"}, False, {"a": ("a",)}, id="change without a trial"),
    ],
)
def test_reparse_inherits_unmatched_task_ids(snapshot, changed_paths, has_matched_trial, expected_task_ids):
    previous = build_previous_status(snapshot, Unconfirmed(cause=UnconfirmedCause.TASK_MISMATCH))
    revision = replace(previous.revision, trial_task_ids={"a": ("a",)})
    previous = replace(previous, revision=revision, progress=ParseProgress(has_matched_trial=has_matched_trial))
    event = IndexEvent({PATH: AffectedFile(revision.entry, None, revision.classification)}, changed_paths)

    status = create_next_revision(previous, PATH, event, snapshot, is_new=False)

    assert status.revision.trial_task_ids == expected_task_ids
    assert not status.revision.was_unconfirmed


@pytest.mark.parametrize(
    ("source", "expected_fallible"),
    [
        pytest.param(b"import requests\nLIMIT = 2\n", False, id="working import"),
        pytest.param(b"import requests, pandas\n", True, id="new import"),
        pytest.param(b"import requests\nLIMIT = int('x')\n", True, id="top-level call"),
    ],
)
def test_helper_with_untested_code_is_fallible(snapshot, source, expected_fallible):
    previous = build_previous_status(snapshot, HELPER_STATUS, b"import requests\n", role="helper")

    status = apply_write(snapshot, previous, source, role="helper")

    assert status.revision.is_fallible_helper is expected_fallible
