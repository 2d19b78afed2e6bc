"""The write routes return the warnings about deleted modules that tasks import, and about updated trigger classes."""

import json

import pytest

from dagagent.access import OUTSIDE_PREFIX
from tests.support.samples import build_dag_source, build_multipart_body, build_tar, compute_sha256

IMPORT_WARNING = "the change deletes the module team.util (team/util.py), which is still imported by "
TRIGGER_WARNING = "poll.py defines the trigger class Poll. "
TRIGGER_SOURCE = b"from airflow.triggers.base import BaseTrigger\nclass Poll(BaseTrigger): pass\n"
DAG_SOURCE = build_dag_source("etl", preamble="def load():\n    from team import util")

pytestmark = pytest.mark.settings(DAGAGENT_TOKENS=json.dumps([{"name": "team", "token": "team", "prefix": "team"}]))


@pytest.mark.parametrize("dry_run", ["false", "true"])
@pytest.mark.parametrize("route", ["delete", "deploy", "revert"])
def test_deleted_module(agent, route, dry_run):
    change_id = agent.put("team/util.py", "VALUE = 1")["change"]
    agent.put("other/etl.py", DAG_SOURCE)
    options = {"dry_run": dry_run, "token": "team"}

    if route == "delete":
        response = agent.delete("team/util.py", **options)
    elif route == "deploy":
        response = agent.deploy(build_tar({"tools.py": "VALUE = 1"}), prefix="team", prune="true", **options)
    else:
        response = agent.revert(change_id, **options)

    assert response.status == 200, response.body
    [warning] = response["warnings"]
    assert warning.startswith(f"{IMPORT_WARNING}{OUTSIDE_PREFIX}. ")


@pytest.mark.parametrize("route", ["put", "dry_run", "upload", "rollback"])
def test_updated_trigger_class(agent, route):
    assert agent.put("poll.py", TRIGGER_SOURCE)["warnings"] == []
    new_source = TRIGGER_SOURCE + b"INTERVAL = 2\n"

    if route == "upload":
        body, headers = build_multipart_body(("file", new_source, "poll.py"))
        warnings = [agent.send_request("POST", "/upload", body, headers)["warning"]]
    elif route == "rollback":
        agent.put("poll.py", new_source)
        warnings = agent.send_request("POST", "/rollback/poll.py", to=compute_sha256(TRIGGER_SOURCE))["warnings"]
    else:
        warnings = agent.put("poll.py", new_source, dry_run=str(route == "dry_run").lower())["warnings"]

    [warning] = warnings
    assert warning.startswith(TRIGGER_WARNING)
