"""Tests of static analysis: DAG ids, module roles and the dependencies between files."""

import pytest

from dagagent.analysis import file_analysis
from dagagent.analysis.dependency_graph import DependencyGraph, list_read_keys

SDK_IMPORT = "from airflow.sdk import DAG, asset, dag, task\n"
HELPER_SOURCES = {
    "lib/__init__.py": "from .factory import make",
    "lib/factory.py": SDK_IMPORT + "def make(name):\n    return DAG(name)",
    "lib/defaults.py": "def args():\n    return dict()",
    "lib/wrap.py": "from . import factory\ndef wrapped():\n    return factory.make('x')",
    "lib/config.py": "import json\ndef load():\n    return json.load(open('/etc/x/config.json'))",
}
DATA_PATHS = ["sql/q.sql", "conf/config.json", "specs/one.yml"]


def summarize_source(source):
    return file_analysis.analyze_source(source.encode()).summary


def build_graph(sources_by_path):
    graph = DependencyGraph()
    for path, source in sources_by_path.items():
        graph.set_module(path, summarize_source(source))
    return graph


def list_dependencies(graph, dependent_path, candidate_paths):
    """Return the `candidate_paths` on which `dependent_path` depends in `graph`."""
    return [path for path in candidate_paths if dependent_path in graph.find_dependents([path])]


@pytest.mark.parametrize(
    ("source", "expected_dag_ids"),
    [
        ("with DAG('x'): pass", ["x"]),
        ("ID = 'x'\nd = DAG(dag_id=ID)", ["x"]),
        ("A = 'x'\nd = DAG(f'{A}_' + 'y')", ["x_y"]),
        ("import airflow.models as m\nd: m.DAG = m.DAG('x')", ["x"]),
        ("from airflow import DAG as Flow\nd = Flow('x')", ["x"]),
        ("@dag\ndef x(): pass\nx()", ["x"]),
        ("@dag(dag_id='y')\ndef x(): pass\nd = x()", ["y"]),
        ("@dag()\ndef x(): pass", []),
        ("@dag(**options)\ndef x(): pass\nx()", []),
        ("if flag:\n    d = DAG('x')", []),
        ("try:\n    d = DAG('x')\nexcept Exception: pass", []),
        ("with suppress(Exception):\n    d = DAG('x')", []),
        ("def make():\n    return DAG('x')", []),
        ("ID = 'x'\nID += suffix\nd = DAG(ID)", []),
        ("ID = 'x'\ndef f():\n    global ID\nd = DAG(ID)", []),
        ("d = DAG('x')\nd = DAG('y')", []),
        ("if __name__ == '__main__':\n    d = DAG('x')", []),
        ("from graphs import DAG\nd = DAG('x')", []),
        ("ExternalTaskSensor(external_dag_id='x')\nDagRun.find(dag_id='x')\nT(trigger_dag_id='x')", []),
    ],
)
def test_unconditional_dag_ids(source, expected_dag_ids):
    summary = summarize_source(SDK_IMPORT + source)

    assert [dag_id for dag_id, _ in summary.unconditional_dag_ids] == expected_dag_ids


@pytest.mark.parametrize(
    ("source", "expected_role"),
    [
        ("class Op(BaseOperator):\n    def execute(self, context): return context['dag']", "helper"),
        ("def make():\n    return DAG('x')", "helper"),
        ("@dag\ndef x(): pass", "helper"),
        ("from lib.defaults import args\nARGS = args()", "helper"),
        ("import logging, pendulum\nlog = logging.getLogger()\nZONE = pendulum.timezone('UTC')", "helper"),
        ("from lib.defaults import args\nd = DAG('x', default_args=args())", "static"),
        ("def make():\n    return DAG('x')\nd = make()", "static"),
        ("@asset(schedule=None)\ndef x(): pass", "static"),
        ("import acme\n@dag\ndef x():\n    @task\n    def t(): acme.work()\nx()", "static"),
        ("for n in 'ab':\n    with DAG(n): pass", "computed"),
        ("def make(n):\n    @dag(dag_id=n)\n    def f(): pass\n    f()\nmake('x')", "computed"),
        ("from lib.wrap import wrapped\nd = wrapped()", "computed"),
        ("from lib import make\nd = make('x')", "computed"),
        ("import acme\nflow = acme.pipeline('x')", "computed"),
        ("from acme import *\npipeline('x')", "computed"),
        ("import acme\n@acme.flow\ndef x(): pass", "computed"),
        ("import importlib\nimportlib.import_module(name)", "computed"),
    ],
)
def test_module_role(source, expected_role):
    graph = build_graph(HELPER_SOURCES | {"a.py": SDK_IMPORT + source})

    classifications = graph.classify_modules(["a.py"], is_parsed=lambda path: False)

    assert classifications["a.py"].role == expected_role


@pytest.mark.parametrize(
    ("source", "may_grant_access"),
    [
        ("d = DAG('x', access_control={})", True),
        ("d = DAG('x', **json.load(open('x.json')))", True),
        ("@dag(**options)\ndef x(): pass\nx()", True),
        ("from lib import protect\nprotect(DAG('x'))", True),
        ("with DAG('x'): Operator(**options)", False),
    ],
)
def test_access_control_detection(source, may_grant_access):
    graph = build_graph(
        {
            "a.py": f"from airflow.sdk import DAG, dag\n{source}",
            "lib/__init__.py": "from .rules import protect",
            "lib/rules.py": "def protect(d): d.access_control = {}",
        }
    )

    classifications = graph.classify_modules(["a.py"], is_parsed=lambda path: True)

    assert classifications["a.py"].may_grant_access is may_grant_access


@pytest.mark.parametrize(
    ("module_path", "expected_importers"),
    [
        pytest.param("lib/wrap.py", {"a.py"}, id="package-in-root"),
        pytest.param("t/sibling.py", {"t/b.py"}, id="same-directory"),
        pytest.param("x/y/nested.py", {"c.py"}, id="unrelated-directory"),
        pytest.param("x/json.py", set(), id="standard-library-name"),
    ],
)
def test_import_resolution(module_path, expected_importers):
    sources_by_path = {
        "a.py": "import lib.wrap",
        "t/b.py": "import sibling",
        "t/sibling.py": "",
        "u/b.py": "import sibling",
        "u/sibling.py": "",
        "c.py": "import nested, json",
        "x/y/nested.py": "",
        "x/json.py": "",
    }
    graph = build_graph(HELPER_SOURCES | sources_by_path)

    assert graph.find_dependents([module_path]) == {module_path, *expected_importers}


@pytest.mark.parametrize(
    ("source", "expected_paths"),
    [
        ("BashOperator(task_id='a', bash_command='echo 1')", []),
        ("def work(): open(name)\nPythonOperator(python_callable=work)", []),
        ("@task\ndef work(): open(name)\nwork()", []),
        ("class Op(Base):\n    def execute(self, context): open(name)\nOp()", []),
        ("import lib.config", []),
        ("Operator(sql='sql/q.sql')", ["sql/q.sql"]),
        ("Operator(sql=f'{name}.sql')", ["sql/q.sql"]),
        ("Operator(sql=name)", ["sql/q.sql"]),
        ("Operator(sql='other.sql')", []),
        ("(HERE / 'sql' / 'q.sql').read_text()", ["sql/q.sql"]),
        ("from lib.config import load\nload()", ["conf/config.json"]),
        ("HERE.glob('*.yml')", ["specs/one.yml"]),
        ("open(name)", DATA_PATHS),
        ("import os\nos.listdir(HERE)", DATA_PATHS),
        ("import subprocess\nsubprocess.run(command)", DATA_PATHS),
        ("import acme\nacme.load()", DATA_PATHS),
        ("environment.get_template('dag.j2')", DATA_PATHS),
    ],
)
def test_data_file_dependencies(source, expected_paths):
    graph = build_graph(HELPER_SOURCES | {"a.py": SDK_IMPORT + source})

    assert list_dependencies(graph, "a.py", DATA_PATHS) == expected_paths


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("list(map(open, ['c.yml']))", "c.yml"),
        ("parser.read(filenames=name)", "c.ini"),
        ("import toml\ntoml.load(name)", "c.toml"),
        ("from ruamel.yaml import YAML\nYAML().load(file)", "c.yml"),
        ("from importlib.resources import read_binary\nread_binary(package, name)", "c.bin"),
        ("Model.from_path(f'{HERE}/{name}_daily.json')", "orders_daily.json"),
        ("Model.from_path(name + '_daily.json')", "orders_daily.json"),
        ("Operator(query='q/{}.sql'.format(name))", "q/c.sql"),
        ("Operator(query='q/%s.sql' % name)", "q/c.sql"),
        ("Operator(sql=config.get('file'))", "q/c.sql"),
        ("def make(script): return Operator(bash_command=script)\nmake('scripts/run.sh')", "scripts/run.sh"),
        ("(HERE / 'extras').is_dir()", "extras/c.yml"),
        ("def text(name): return (HERE / name).read_text()\ntext('job.py')", "job.py"),
        ("[name for name in listdir(HERE) if name.endswith('.py')]", "jobs/job.py"),
        ("[file.stem for file in (HERE / 'jobs').iterdir()]", "jobs/job.py"),
        ("__import__('jobs', fromlist=[name])", "jobs/job.py"),
        ("import pydoc\npydoc.locate(name)", "jobs/job.py"),
    ],
)
def test_indirect_read_creates_dependency(source, path):
    graph = build_graph({"a.py": source})

    assert "a.py" in graph.find_dependents([path])


@pytest.mark.parametrize(
    "source", ["Operator(application=f'jobs/{name}.py')", "[name for name in listdir(HERE) if name.endswith('.yml')]"]
)
def test_unread_helper_has_no_dependents(source):
    graph = build_graph({"a.py": source})

    assert graph.find_dependents(["jobs/job.py"]) == {"jobs/job.py"}


@pytest.mark.parametrize(
    ("value", "expected_paths"),
    [
        ("{$f: sql/q.sql}", ["sql/q.sql"]),
        ("\r\n  $t:\r\n    '$file': 'config.json'  # A note\r\n", ["conf/config.json"]),
        ("{$f: my file.sql}", ["sql/q.sql", "conf/config.json", "lib/factory.py", "lib/config.py"]),
        ("lib.config.load", ["lib/factory.py", "lib/config.py"]),
        ("lib.make", ["lib/factory.py"]),
        ("/opt/airflow/dags/lib/config.py", ["lib/config.py"]),
        ("airflow.config.Thing", []),
        ("for f in *; do cat $f; done", []),
    ],
)
def test_yaml_spec_dependencies(value, expected_paths):
    graph = build_graph(HELPER_SOURCES)
    graph.set_module("spec.yml", file_analysis.analyze_yaml(f"key: {value}".encode()).summary)
    candidate_paths = ["sql/q.sql", "conf/config.json", "lib/factory.py", "lib/config.py"]

    assert list_dependencies(graph, "spec.yml", candidate_paths) == expected_paths


@pytest.mark.parametrize(
    ("source", "has_fallible_statement"),
    [
        ("LIMIT = 1\ndef f(dag: DAG, n: int = LIMIT): return undefined", False),
        ("class Own(DAG):\n    def f(self): pass", False),
        ("class Own(Misspelt): pass", True),
        ("def f(n=MISSPELT): pass", True),
        ("def f(dag: Misspelt): pass", True),
        ("@task\ndef f(): pass", True),
    ],
)
def test_fallible_statement_detection(source, has_fallible_statement):
    summary = summarize_source(SDK_IMPORT + source)

    assert (summary.fallible_imports is None) is has_fallible_statement


def test_long_dotted_name_is_truncated():
    [dotted_name] = summarize_source("import a" + ".a" * 90).imports

    assert len(dotted_name) < 100


@pytest.mark.parametrize(
    ("source", "is_dependent"),
    [
        ("import os\n[name for name in os.listdir(HERE) if name.endswith('.sql')]", True),
        ("import glob\nglob.glob(HERE + '/clients/*')", True),
        ("(HERE / 'tables').exists()", True),
        ("import os\nos.path.exists(os.path.join(HERE, 'conf.d'))", True),
        ("import os\nos.stat(os.path.join(HERE, 'tables'))", True),
        ("(HERE / 'tables').resolve(strict=True)", True),
        ("import os\nos.chdir(HERE + '/tables')", True),
        ("import tables", True),
        ("HERE.resolve()", False),
        ("import glob\nglob.glob(HERE + '/*.sql')", False),
        ("import acme\nacme.load()", False),
        ("HERE.glob('*.d')", True),
        ("exists(f'{HERE}/{ENVIRONMENT}.d')", True),
        ("import os\nos.access(HERE / 'tables', os.R_OK)", True),
        ("import os\nos.path.lexists(HERE / 'tables')", True),
        ("(HERE / 'tables').lstat()", True),
        ("(HERE / 'tables').resolve(True)", True),
        ("(HERE / 'tables').resolve()", False),
    ],
)
def test_directory_dependents(source, is_dependent):
    dependents = build_graph({"a.py": source}).find_dependents(["tables/", "x/conf.d/"])

    assert ("a.py" in dependents) is is_dependent


@pytest.mark.parametrize(
    ("source", "directory", "is_dependent"),
    [
        ("import team.data", "team/data/", True),
        ("import sys\nsys.path.insert(0, HERE)\nimport data", "team/data/", True),
        ("import data.tables", "team/data/tables/", True),
        ("import json", "team/json/", False),
        ("import helper", "team/helper/", False),
    ],
)
def test_namespace_package_dependents(source, directory, is_dependent):
    dependents = build_graph({"a.py": source, "helper.py": ""}).find_dependents([directory])

    assert ("a.py" in dependents) is is_dependent


@pytest.mark.parametrize(
    "source",
    [
        "import lib.config",
        "from lib.config import load\nload()",
        "from lib.config import load\ndef task(): load()",
        "open(f'{name}.sql')",
        "import acme\nacme.load()",
        "import acme\ndef task(): acme.load()",
    ],
)
@pytest.mark.parametrize("trial_reads", [[], ["conf/"], [DATA_PATHS[0]]])
def test_read_keys_agree_with_dependents(source, trial_reads):
    graph = build_graph(HELPER_SOURCES | {"a.py": source, "other.py": "open(name)"})
    graph.record_file_reads("a.py", trial_reads)

    read_keys = graph.find_read_keys(["a.py"])

    matching_paths = [path for path in DATA_PATHS if read_keys.intersection(list_read_keys(path))]
    assert matching_paths == list_dependencies(graph, "a.py", DATA_PATHS)


def test_import_call_in_task_is_no_parse_dependency():
    source = SDK_IMPORT + "import importlib\n@task\ndef load():\n    importlib.import_module('lib.defaults')"
    graph = build_graph(HELPER_SOURCES | {"etl.py": source})

    assert "etl.py" in graph.find_importers_of_name("lib/defaults")
    assert "etl.py" not in graph.find_dependents(["lib/defaults.py"])
