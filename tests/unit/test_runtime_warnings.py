"""The warnings about deleted modules that tasks import, updated trigger classes, and removed DAGs with runs."""

import asyncio

import pytest

from dagagent.access import OUTSIDE_PREFIX, Principal
from dagagent.airflow.dag_runs import DagRun, DagRunPage
from dagagent.analysis.dependency_graph import DependencyGraph
from dagagent.changes import planner, runtime_warnings
from dagagent.changes.runtime_warnings import MAX_WARNING_COUNT
from tests.support.planning import PlanningEnvironment
from tests.support.samples import build_zip

ADMIN = Principal("ci")
TEAM = Principal("team", "a")
LIBRARY = {"lib/__init__.py": "", "lib/util.py": "def run(): pass", "lib/other.py": ""}
BASE_TRIGGER_IMPORT = "from airflow.triggers.base import BaseTrigger\n"
TRIGGER_SOURCE = BASE_TRIGGER_IMPORT + "class Poll(BaseTrigger): pass\n"


def build_task_source(*statements, preamble=""):
    """Return the source of a DAG file with a task that runs `statements`."""
    body = "".join(f"        {statement}\n" for statement in statements)
    return f"from airflow.sdk import DAG, task\n{preamble}\nwith DAG('x'):\n    @task\n    def load():\n{body}"


@pytest.fixture
def list_warnings(tmp_path):
    """Return a function that indexes `files`, and returns the warnings for `changes`, in which None is a deletion."""
    (tmp_path / "dags").mkdir()
    environment = PlanningEnvironment(tmp_path / "dags", tmp_path / "staging")

    def list_warnings(files, changes, principal=ADMIN):
        environment.add_files(files)
        written_files = {path: content for path, content in changes.items() if content is not None}
        request = environment.build_policy(written_files, principal).request
        request.contents |= dict.fromkeys(changes.keys() - written_files.keys())
        plan = planner.plan_change(request, environment.index)
        graph = DependencyGraph()
        for path, entry in (environment.index.entries | plan.changed_entries).items():
            graph.set_module(path, entry and entry.analysis.summary)
        return runtime_warnings.list_module_warnings(plan, principal, environment.index, graph)

    return list_warnings


@pytest.mark.parametrize(
    ("importer", "source"),
    [
        ("etl.py", build_task_source("import lib.util")),
        ("etl.py", build_task_source("import lib.util as util")),
        ("etl.py", build_task_source("from lib import other, util")),
        ("etl.py", build_task_source("from lib.util import run")),
        ("etl.py", build_task_source("importlib.import_module('lib.util')", preamble="import importlib")),
        ("etl.py", build_task_source("try: import lib.util", "except ImportError: raise RuntimeError")),
        ("etl.py", build_task_source("try: import fast", "except ImportError: import lib.util")),
        ("etl.py", "call = lambda: __import__('lib.util')"),
        ("lib/jobs.py", "def run():\n    from . import util"),
        ("lib/__init__.py", "def run():\n    from . import util"),
        ("lib/sub/jobs.py", "class Load(Base):\n    async def execute(self):\n        from ..util import run"),
        ("lib/jobs.py", "def run():\n    import util"),
        ("etl.py", build_task_source("import util", preamble="import sys\nsys.path.append(directory)")),
        ("etl.zip", build_zip({"etl.py": build_task_source("import lib.util")})),
    ],
    ids=lambda value: "zip" if isinstance(value, bytes) else None,
)
def test_deleted_module_that_function_imports(list_warnings, importer, source):
    [warning] = list_warnings(LIBRARY | {importer: source}, {"lib/util.py": None})

    assert f"deletes the module lib.util (lib/util.py), which is still imported by {importer}. " in warning


@pytest.mark.parametrize(
    "source",
    [
        build_task_source("import lib.other"),
        build_task_source("import lib.utilities"),
        build_task_source("import util"),
        build_task_source("try: import lib.util", "except (OSError, ImportError): pass"),
        build_task_source("if TYPE_CHECKING: import lib.util"),
        build_task_source("pass", preamble="import lib.util"),
        "if __name__ == '__main__':\n    def main():\n        import lib.util",
    ],
)
def test_deleted_module_that_no_function_requires(list_warnings, source):
    assert list_warnings(LIBRARY | {"etl.py": source}, {"lib/util.py": None}) == []


@pytest.mark.parametrize(
    ("statement", "changes", "expected_modules"),
    [
        ("import lib.util", {"etl.py": None}, []),
        ("import lib.util", {"etl.py": build_task_source("pass")}, []),
        ("import lib.util", {"lib/tools.py": "def run(): pass"}, ["lib.util"]),
        ("import lib.util", {"archive/lib/util.py": "def run(): pass"}, ["lib.util"]),
        ("from lib.util import run", {"lib/util/__init__.py": "def run(): pass"}, []),
        ("from lib.util import run", {"lib/util/run.py": ""}, []),
        ("from lib.util import run", {"lib/util/different.py": ""}, ["lib.util"]),
        ("from lib import util", {"lib/__init__.py": "from . import other as util"}, []),
        ("import lib.util", {"lib/__init__.py": "from . import other as util"}, ["lib.util"]),
        ("import lib.other", {"lib/__init__.py": None}, []),
        ("import lib", {"lib/__init__.py": None}, []),
        ("from lib import other", {"lib/__init__.py": None}, []),
        ("from lib import VERSION", {"lib/__init__.py": None}, ["lib"]),
        ("import lib", dict.fromkeys(LIBRARY), ["lib"]),
        ("import lib.util", dict.fromkeys(LIBRARY), ["lib.util"]),
    ],
)
def test_import_is_resolved_after_whole_change(list_warnings, statement, changes, expected_modules):
    warnings = list_warnings(LIBRARY | {"etl.py": build_task_source(statement)}, {"lib/util.py": None} | changes)

    assert [warning.partition("the module ")[2].split()[0] for warning in warnings] == expected_modules


def test_indirect_import_names_both_files(list_warnings):
    files = {
        "etl.py": build_task_source("from lib.first import run"),
        "lib/first.py": "from . import second",
        "lib/second.py": "from . import first\nfrom .util import run",
    }

    [warning] = list_warnings(LIBRARY | files, {"lib/util.py": None})

    assert "imported by lib/second.py, and indirectly by etl.py. " in warning


def test_other_team_module_with_same_name_is_not_imported(list_warnings):
    source = build_task_source("import util", preamble="import sys\nsys.path.append(directory)")

    assert list_warnings({"a/etl.py": source, "a/lib/util.py": "", "b/util.py": ""}, {"b/util.py": None}) == []


def test_standard_library_takes_precedence(list_warnings):
    assert list_warnings({"etl.py": build_task_source("import json"), "json.py": ""}, {"json.py": None}) == []


def test_importers_outside_prefix_are_not_named(list_warnings):
    source = build_task_source("import a.util")
    files = {"a/util.py": "", "a/etl.py": source, "b/one.py": source, "b/two.py": source}

    [warning] = list_warnings(files, {"a/util.py": None}, TEAM)

    assert f"imported by {OUTSIDE_PREFIX}, a/etl.py. " in warning


def test_warning_count_is_limited(list_warnings):
    names = [f"module_{index}" for index in range(MAX_WARNING_COUNT + 5)]
    modules = {f"{name}.py": "" for name in names}

    warnings = list_warnings(
        modules | {"etl.py": build_task_source(f"import {', '.join(names)}")}, dict.fromkeys(modules)
    )

    assert warnings[MAX_WARNING_COUNT:] == ["only the first 20 deleted modules that tasks import are listed"]


@pytest.mark.parametrize(
    "source",
    [
        TRIGGER_SOURCE,
        "from airflow.triggers.base import BaseEventTrigger as Base\nclass Poll(Mixin, Base): pass",
        "import airflow.triggers.base as base\nclass Poll(base.BaseTrigger): pass",
        "import airflow.triggers.base\nBase = airflow.triggers.base.BaseTrigger\nclass Poll(Base): pass",
        "from airflow.triggers.base import *\nclass Poll(BaseTrigger): pass",
        "from airflow.providers.amazon.aws.triggers.s3 import S3KeyTrigger\nclass Poll(S3KeyTrigger): pass",
        "try:\n    from airflow.triggers.base import BaseEventTrigger as B\nexcept ImportError:\n    B = object\n"
        "if B:\n    class Poll(B): pass",
        "from .base import Common\nclass Poll(Common[int]): pass",
        "from . import base\nclass Poll(base.Common): pass",
        "from lib import Exported\nclass Poll(Exported): pass",
        "import lib\nclass Poll(lib.Exported): pass",
        "from lib.base import *\nclass Poll(Common): pass",
        TRIGGER_SOURCE + "from airflow import DAG\ndag = DAG('x')",
    ],
)
def test_updated_trigger_class(list_warnings, source):
    files = {
        "lib/__init__.py": "from .base import Common as Exported",
        "lib/base.py": BASE_TRIGGER_IMPORT + "class Root(BaseTrigger): pass\nclass Common(Root): pass",
        "lib/poll.py": source,
    }

    [warning] = list_warnings(files, {"lib/poll.py": source + "\nINTERVAL = 2"})

    assert warning.startswith("lib/poll.py defines the trigger class Poll. ")


@pytest.mark.parametrize(
    "source",
    [
        BASE_TRIGGER_IMPORT + "class Wait(BaseOperator): pass",
        "from airflow.timetables.trigger import CronTriggerTimetable\nclass Daily(CronTriggerTimetable): pass",
        "from airflow.triggers.base import TriggerEvent\nclass Event(TriggerEvent): pass",
        "from apscheduler.triggers.base import BaseTrigger\nclass Poll(BaseTrigger): pass",
        "class BaseTrigger: pass\nclass Poll(BaseTrigger): pass",
        "first = second.a\nsecond = first.b\nfirst = second.c\nclass Poll(first, Poll): pass",
    ],
)
def test_updated_class_that_is_no_trigger(list_warnings, source):
    assert list_warnings({"poll.py": source}, {"poll.py": source + "\nINTERVAL = 2"}) == []


@pytest.mark.parametrize(
    ("files", "new_source", "expected_count"),
    [
        ({}, TRIGGER_SOURCE, 0),
        ({"poll.py": TRIGGER_SOURCE}, TRIGGER_SOURCE, 0),
        ({"poll.py": TRIGGER_SOURCE}, "", 1),
        ({"poll.py": ""}, TRIGGER_SOURCE, 1),
    ],
    ids=["created", "unchanged", "class_removed", "class_added"],
)
def test_trigger_warning_requires_update(list_warnings, files, new_source, expected_count):
    assert len(list_warnings(files, {"poll.py": new_source})) == expected_count


def list_run_warnings(removed_dags, page):
    """Return the warnings for `TEAM` if Airflow responds with `page`, and the DAG ids of each query."""
    queries = []

    async def fetch_active_runs(dag_ids):
        queries.append(dag_ids)
        return page

    dags_before = {"a/etl.py": ["own", "retained"], "b/etl.py": ["other"]}
    return asyncio.run(runtime_warnings.list_run_warnings(removed_dags, dags_before, TEAM, fetch_active_runs)), queries


@pytest.mark.parametrize(
    ("removed_dags", "expected_queries"), [([], []), (["other"], []), (["other", "own"], [["own"]])]
)
def test_only_removed_dags_within_prefix_are_queried(removed_dags, expected_queries):
    assert list_run_warnings(removed_dags, DagRunPage([], 0)) == ([], expected_queries)


def test_run_list_is_limited():
    runs = [DagRun("own", f"run_{index}", "queued") for index in range(100)]

    warnings, _ = list_run_warnings(["own"], DagRunPage(runs, total_entries=130))

    assert "run_9 (queued) and 90 more. " in warnings[0]
    assert warnings[1:] == ["the removed DAGs have 30 more runs in progress"]
