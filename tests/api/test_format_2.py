"""Compatibility with format 2 of the state directory. `tests/data/README.md` describes the fixture."""

import json
import tarfile
import time

import msgspec
import msgspec.inspect
import pytest

from dagagent.store import change_log, lock
from tests.support import PROJECT_DIRECTORY, wait_until
from tests.support.agent import Agent
from tests.support.fake_airflow import FakeAirflow
from tests.support.samples import compute_sha256

FIXTURE_KEYS = {
    "record": "id time who action owner steps prefix message reverts key terms made_folders trial dag_changes "
    "removed_dags reads pins cause problems exposed_dags spared",
    "steps": "path before after was_executable staged version",
    "terms": "deadline blamable dags_before old_failures visible may_share_ids may_remove_most unpause",
    "pins": "by paths",
    "problems": "path line message",
    "dag_changes": "dag_id change tasks_added tasks_removed schedule",
}
"""The JSON keys that occur in the fixture, for the change record and for each of its fields that contains structs."""

STRUCT_KEYS = {
    # `phase` is derived from the file name. It is encoded with its default value, so it is omitted from the file.
    "record": "id time who action owner steps prefix message reverts key request_digest terms made_folders "
    "removed_directories trial dag_changes removed_dags dag_files reads pins cause problems exposed_dags spared phase",
    "record.steps": "path before after was_executable staged version size is_executable",
    "record.terms": "deadline blamable dags_before unknown_baselines old_failures visible may_share_ids "
    "may_remove_most unpause baseline_errors timed_out_paths",
    "record.pins": "by paths",
    "record.problems": "path line message",
    "record.dag_changes": "dag_id change tasks_added tasks_removed schedule",
    "record.dag_changes.schedule": "old new",
    "lock_header": "epoch last busy history_size",
}
"""All JSON keys of each stored struct, by its location in the document. A key may be added, but never renamed."""
WAITING_CHANGE_ID = 10
UNDONE_CHANGE_ID = 6


def collect_struct_keys(type_info, location):
    """Return the JSON keys of each struct in `type_info`, recursively, by its dotted path starting at `location`."""
    keys_by_location = {}
    match type_info:
        case msgspec.inspect.StructType(fields=fields):
            keys_by_location[location] = {field.encode_name for field in fields}
            for field in fields:
                keys_by_location |= collect_struct_keys(field.type, f"{location}.{field.encode_name}")
        case msgspec.inspect.UnionType(types=member_types):
            for member_type in member_types:
                keys_by_location |= collect_struct_keys(member_type, location)
        case msgspec.inspect.CollectionType(item_type=item_type) | msgspec.inspect.DictType(value_type=item_type):
            keys_by_location |= collect_struct_keys(item_type, location)
    return keys_by_location


def extract_fixture(dags_directory):
    with tarfile.open(PROJECT_DIRECTORY / "tests/data/format-2.tar.gz") as archive:
        archive.extractall(dags_directory, filter="data")
    return dags_directory / ".dagagent"


def list_record_paths(state_directory):
    return [*state_directory.glob(".changes/*"), *state_directory.glob(".open/*.waiting")]


def read_stored_records(state_directory):
    stored_records = [json.loads(record_path.read_bytes()) for record_path in list_record_paths(state_directory)]
    return {record["id"]: record for record in stored_records}


def shift_timestamps(state_directory):
    """Shift the timestamps of all records to the current time, so that the waiting change has not timed out."""
    offset = time.time() - read_stored_records(state_directory)[WAITING_CHANGE_ID]["time"]
    for record_path in list_record_paths(state_directory):
        record = json.loads(record_path.read_bytes())
        record["time"] += offset
        if "terms" in record:
            record["terms"]["deadline"] += offset
        record_path.write_text(json.dumps(record))


@pytest.fixture
def state_directory(dags_directory):
    return extract_fixture(dags_directory)


@pytest.fixture
def airflow_and_agent(tmp_path):
    """Yield a fake Airflow and an agent, both started on the format 2 fixture."""
    airflow = FakeAirflow(tmp_path)
    shift_timestamps(extract_fixture(airflow.dags_directory))
    with airflow, airflow.create_agent() as agent:
        yield airflow, agent


def test_stored_struct_keys_are_stable():
    """Decoding ignores unknown keys, so renaming an attribute without retaining its key would silently lose data.

    The fixture does not contain every key, so the round-trip tests cannot detect every such rename.
    """
    record_keys = collect_struct_keys(msgspec.inspect.type_info(change_log.ChangeRecord), "record")
    header_keys = collect_struct_keys(msgspec.inspect.type_info(lock.LockHeader), "lock_header")

    assert record_keys | header_keys == {location: set(keys.split()) for location, keys in STRUCT_KEYS.items()}


@pytest.mark.parametrize("struct_name", FIXTURE_KEYS)
def test_fixture_contains_expected_keys(state_directory, struct_name):
    keys = set()
    for record in read_stored_records(state_directory).values():
        value = record if struct_name == "record" else record.get(struct_name, [])
        json_objects = value if isinstance(value, list) else [value]
        keys.update(*json_objects)

    assert keys == set(FIXTURE_KEYS[struct_name].split())


def test_record_round_trip_is_lossless(state_directory):
    """Decoding ignores an unknown key, so a renamed field would be missing from the rewritten file."""
    expected_records = read_stored_records(state_directory)
    log = change_log.ChangeLog(str(state_directory), lambda: f"{state_directory}/.temporary")

    for change_id in expected_records:
        log.write_record(log.read_record(change_id))

    assert read_stored_records(state_directory) == expected_records


def test_lock_header_round_trip_is_lossless(state_directory):
    stored_header = (state_directory / ".lock").read_bytes()

    assert msgspec.to_builtins(lock.parse_header(stored_header)) == json.loads(stored_header)


def test_change_log_serves_stored_fields(state_directory, dags_directory):
    stored_records = read_stored_records(state_directory)

    with Agent(dags_directory) as agent:
        changes = {change["id"]: change for change in agent.list_changes()}

    assert changes.keys() == stored_records.keys()
    for change_id, record in stored_records.items():
        for key in ("who", "action", "message", "reverts", "trial", "spared", "dag_changes", "removed_dags"):
            assert (changes[change_id][key] or None) == record.get(key), (change_id, key)
    assert changes[UNDONE_CHANGE_ID]["outcome"] == "undone"
    assert changes[UNDONE_CHANGE_ID]["error"] == stored_records[UNDONE_CHANGE_ID]["problems"][0]["message"]


def test_history_is_readable(state_directory, dags_directory):
    expected_versions = [compute_sha256(content) for content in (b"#!1", b"#!2", b"#!1")]

    with Agent(dags_directory) as agent:
        assert agent.list_versions("team/run.sh") == expected_versions
        assert agent.send_request("GET", "/history/failing.py")["versions"][0]["failed"]
        assert b"+++ b/undone/bad.py\n" in agent.send_request("GET", f"/changes/{UNDONE_CHANGE_ID}/diff").body
        assert agent.send_request("POST", "/rollback/team/report.py")["change"] == 12


def test_resumed_undo_retains_pinned_files(airflow_and_agent):
    _, agent = airflow_and_agent

    change = agent.send_request("GET", f"/changes/{WAITING_CHANGE_ID}", wait=30)

    assert change["outcome"] == "undone"
    assert change["spared"] == ["team/helper.py", "team/query.sql"]
    assert agent.read_dags_directory()["team/run.sh"] == b"#!1"


def test_pending_unpause_is_resumed(airflow_and_agent):
    airflow, _ = airflow_and_agent

    wait_until(lambda: airflow.get_task_ids("new") and not airflow.is_paused("new"), 30)

    assert airflow.is_paused("uploaded")
