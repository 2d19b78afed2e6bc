"""What a worker of the checker may modify, when its result is conclusive, and which paths it reports.

The tests submit jobs directly to a checker, so they need Airflow's database but none of its services. Each job parses
many files, one for each case.
"""

import contextlib
import json
import secrets
import shutil
import sqlite3
import stat
import subprocess
from pathlib import Path

import pytest

from dagagent.airflow_runtime import landlock
from dagagent.airflow_runtime.protocol import JOB_SUFFIX, RESULT_SUFFIX, JobRequest
from dagagent.checker.packaging import ZIPAPP_PACKAGE, build_zipapp
from tests.support import wait_until
from tests.support.airflow import Airflow
from tests.support.samples import DAG_IMPORTS, build_dag_source, build_zip, write_files
from tests.support.targets import NEWEST_AIRFLOW, WAIT_TIMEOUT

FERNET_KEY = "A" * 43 + "="
PREAMBLE = (
    "import os, pathlib, shutil, sqlite3, subprocess, sys, tempfile\n"
    "HOME = os.environ['AIRFLOW_HOME']; DAGS = HOME + '/dags'; FILE = DAGS + '/live/data.txt'\n"
)
DISABLE_LANDLOCK = f"import sys; sys.modules['{ZIPAPP_PACKAGE}.landlock'].get_abi_version = lambda: 0"
PYTHON_MODIFICATIONS = (
    "open(FILE, 'w')",
    "open(FILE, 'r+').write('x')",
    "open(DAGS + '/generated.py', 'x')",
    "import io; io.FileIO(FILE, 'w')",
    "os.open(DAGS + '/created', os.O_CREAT)",
    "os.open(FILE, flags=os.O_TRUNC, mode=0o600)",
    "os.open('created', os.O_CREAT, dir_fd=os.open(DAGS + '/live', os.O_RDONLY))",
    "open(__file__, 'w')",
    "open(DAGS + '/.dagagent/.checker.py', 'w')",
    "open(DAGS + '/.dagagent/.trials/created', 'w')",
    "open(DAGS + '/linked/shared.txt', 'w')",
    "open(HOME + '/external/shared.txt', 'w')",
    "open(HOME + '/alias/live/data.txt', 'w')",
    "os.remove(FILE)",
    "os.rmdir(DAGS + '/empty')",
    "shutil.rmtree(DAGS + '/live')",
    "shutil.rmtree(DAGS + '/live', ignore_errors=True)",
    "os.rename(FILE, HOME + '/include/moved')",
    "os.replace(HOME + '/include/source.txt', FILE)",
    "os.rename(HOME, HOME + '-moved')",
    "os.makedirs(DAGS + '/new/nested', exist_ok=True)",
    "os.link(FILE, HOME + '/include/hard-link')",
    "os.link(HOME + '/include/source.txt', DAGS + '/hard-link')",
    "os.symlink('/', DAGS + '/symlink')",
    "os.truncate(FILE, 0)",
    "os.chmod(FILE, 0)",
    "os.fchmod(os.open(FILE, os.O_RDONLY), 0)",
    "os.chown(FILE, -1, os.getgid())",
    "pathlib.Path(FILE).touch()",
    "os.setxattr(FILE, 'user.key', b'value')",
    "os.mkfifo(DAGS + '/fifo')",
    "os.mknod('node', dir_fd=os.open(DAGS + '/live', os.O_RDONLY))",
    "sqlite3.connect(DAGS + '/cache.db').execute('CREATE TABLE t (a)')",
    "sqlite3.connect(f'file:{DAGS}/cache.db?mode=rwc', uri=True).execute('CREATE TABLE t (a)')",
    "tempfile.mkstemp(dir=DAGS)",
)
NATIVE_MODIFICATIONS = (
    "subprocess.run(['rm', '-r', DAGS + '/live'], check=True)",
    "os.system(f'echo x > {DAGS}/generated.py')",
    "os.system(f'echo x > {DAGS}/linked/shared.txt')",
    "os.system(f'rm -r {DAGS}/.dagagent')",
    "subprocess.run(['truncate', '-s', '0', FILE], check=True)",
    "import ctypes; ctypes.CDLL(None).unlink(FILE.encode())",
    "sqlite3.connect(':memory:').execute(f\"ATTACH '{DAGS}/cache.db' AS cache\")",
)

requires_landlock = pytest.mark.skipif(not landlock.get_abi_version(), reason="the kernel has no Landlock")
pytestmark = [pytest.mark.real_airflow, pytest.mark.xdist_group("trial-isolation")]


def pytest_generate_tests(metafunc):
    versions = (metafunc.config.getoption("matrix") or NEWEST_AIRFLOW).split()
    metafunc.parametrize("airflow_version", versions, scope="module")


def populate_home(airflow):
    """Create the checker's zipapp, and the files that the snippets use, in the home directory of `airflow`."""
    files = {
        "dags/.dagagent/.checker.py": build_zipapp(),
        "dags/live/data.txt": "live",
        "include/source.txt": "source",
        "external/shared.txt": "shared",
        "existing.txt": "existing",
        "logs/existing.log": "",
    }
    write_files(airflow.home, files)
    (airflow.dags_directory / "empty").mkdir()
    (airflow.dags_directory / "linked").symlink_to(airflow.home / "external")
    (airflow.home / "alias").symlink_to(airflow.dags_directory)


@pytest.fixture(scope="module")
def idle_airflow(airflow_version, tmp_path_factory):
    """Return an Airflow without services. Its SQLite database is in the parent of the dags directory."""
    settings = {"AIRFLOW__CORE__FERNET_KEY_CMD": f"echo {FERNET_KEY}"}
    airflow = Airflow(airflow_version, tmp_path_factory.mktemp("isolation"), settings, services=())
    airflow.run_commands(("db", "migrate"), ("variables", "set", "key", "value"))
    populate_home(airflow)
    return airflow


@pytest.fixture(scope="module")
def airflow(idle_airflow):
    """Yield `idle_airflow` with a checker whose temporary directory is an ancestor of the dags directory."""
    with idle_airflow.create_checker(TMPDIR=str(idle_airflow.home)):
        yield idle_airflow


def run_job(dags_directory, changed_files, paths):
    """Parse `paths` with `changed_files` staged, and return the result of each path."""
    state_directory = dags_directory / ".dagagent"
    job_id = secrets.token_hex(8)
    edits = {path: f".staging/{job_id}/{index}" for index, path in enumerate(changed_files)}
    staged_files = {edits[path]: content for path, content in changed_files.items()}
    request = JobRequest(
        edits=edits, files=paths, baselines=[], seconds=WAIT_TIMEOUT, bundle="dags-folder", memory=1 << 31
    )
    write_files(state_directory, staged_files | {f".staging/{job_id}/job": json.dumps(request)})
    staged_snapshot = take_snapshot(state_directory / ".staging" / job_id)
    (state_directory / f".staging/{job_id}/job").rename(state_directory / f".trials/{job_id}{JOB_SUFFIX}")
    result_path = state_directory / f".trials/{job_id}{RESULT_SUFFIX}"
    wait_until(result_path.exists, WAIT_TIMEOUT + 5)
    assert take_snapshot(state_directory / ".staging" / job_id).items() <= staged_snapshot.items()
    shutil.rmtree(state_directory / ".staging" / job_id)
    return json.loads(result_path.read_text())["after"]


def parse_snippets(airflow, snippets, changed_files=None):
    """Parse one DAG file for each of `snippets`, its top-level code, and return the result of each snippet."""
    paths = {code: f"case_{index}.py" for index, code in enumerate(snippets)}
    files = {path: build_dag_source(path, preamble=PREAMBLE + code) for code, path in paths.items()}
    results = run_job(airflow.dags_directory, files | (changed_files or {}), list(files))
    return {code: results[path] for code, path in paths.items()}


def get_outcomes(results):
    """Return `passed`, `failed` or `inconclusive` for each key of `results`."""
    return {
        key: "inconclusive" if result.get("doubt") else "failed" if result.get("error") else "passed"
        for key, result in results.items()
    }


def take_snapshot(*directories):
    """Return the mode and the ctime of every entry under `directories`, except the job queue and the staged files."""
    return {
        path: (stat.filemode(path.lstat().st_mode), path.lstat().st_ctime_ns)
        for directory in directories
        for path in directory.rglob("*")
        if {".trials", ".staging"}.isdisjoint(path.relative_to(directory).parts) and path.name != ".dagagent"
    }


def swallow_errors(code):
    return f"try:\n    {code}\nexcept Exception:\n    pass"


def assert_modifications_are_denied(airflow, snippets):
    protected_directories = (airflow.dags_directory, airflow.home / "external")
    snapshot = take_snapshot(*protected_directories)

    results = parse_snippets(airflow, snippets)

    assert take_snapshot(*protected_directories) == snapshot
    assert not (airflow.dags_directory / ".dagagent/.trials/created").exists()
    assert get_outcomes(results) == dict.fromkeys(snippets, "inconclusive")
    return results


def test_python_modifications_are_denied(airflow):
    results = assert_modifications_are_denied(airflow, PYTHON_MODIFICATIONS)

    assert "os.remove on 'live/data.txt'" in results["os.remove(FILE)"]["doubt"]
    assert "PermissionError" in results["os.remove(FILE)"]["error"]


@requires_landlock
def test_native_modifications_are_denied(airflow):
    snippets = list(NATIVE_MODIFICATIONS)
    interpreter = Path(airflow.create_checker().command[0])
    if subprocess.run([interpreter, "-c", "import sys; sys.exit(not hasattr(sys, 'monitoring'))"]).returncode == 0:
        snippets += map(swallow_errors, NATIVE_MODIFICATIONS)

    assert_modifications_are_denied(airflow, snippets)


def test_exit_after_denied_write_is_inconclusive(airflow):
    assert_modifications_are_denied(airflow, [swallow_errors("os.remove(FILE)") + "\nsys.exit(1)"])


def test_other_file_operations_succeed(airflow):
    snippets = (
        "os.makedirs(DAGS + '/live', exist_ok=True)",
        "pathlib.Path(DAGS, 'added').mkdir(exist_ok=True)",
        "pathlib.Path(DAGS, 'missing').unlink(missing_ok=True)",
        "shutil.rmtree(DAGS + '/missing', ignore_errors=True)",
        "os.makedirs(HOME + '/logs', exist_ok=True); open(HOME + '/logs/parse.log', 'w')",
        "open(HOME + '/existing.txt', 'w').write('x')",
        "open(DAGS + '/added/../../include/output.txt', 'w')",
        "open(os.devnull, 'w')",
        "tempfile.NamedTemporaryFile().close(); tempfile.TemporaryFile().close()",
        "with tempfile.TemporaryDirectory() as path: os.symlink(DAGS + '/live', path + '/symlink')",
        "with tempfile.TemporaryDirectory() as path: shutil.copytree(DAGS + '/live', path + '/copy')",
        "open(HOME + '/include/old', 'w'); os.rename(HOME + '/include/old', HOME + '/logs/new')",
        "sqlite3.connect(':memory:'); sqlite3.connect(HOME + '/include/cache.db').execute('CREATE TABLE t (a)')",
        "from airflow.models import Variable; assert Variable.get('key') == 'value'",
    )
    with contextlib.closing(sqlite3.connect(airflow.home / "airflow.db")) as connection:
        connection.execute("PRAGMA user_version")  # The last connection to close deletes the WAL file.

    results = parse_snippets(airflow, snippets, {"added/data.txt": ""})

    assert get_outcomes(results) == dict.fromkeys(snippets, "passed"), results
    assert not (airflow.dags_directory / "added").exists()


def test_symlink_into_dags_directory_shows_change(airflow):
    """Cosmos runs dbt in a temporary directory of symlinks to the entries of the project."""
    code = (
        "with tempfile.TemporaryDirectory() as path:\n"
        "    os.symlink(FILE, path + '/file'); os.symlink(DAGS + '/added', path + '/directory')\n"
        "    assert open(path + '/file').read() == 'changed'\n"
        "    assert os.listdir(path + '/directory') == ['model.sql']\n"
        "    assert os.path.islink(path + '/file')\n"
        "    assert os.path.islink(path + '/directory')"
    )

    result = parse_snippets(airflow, [code], {"live/data.txt": "changed", "added/model.sql": ""})[code]

    assert result["error"] is None
    assert result["doubt"] is None
    assert {"live/data.txt", "added/"} <= set(result["reads"])


@requires_landlock
def test_new_entry_in_ancestor_causes_no_rejection(airflow):
    snippets = (
        "open(HOME + '/cache.json', 'w')",
        "os.makedirs(HOME + '/cache/nested')",
        "os.replace(HOME + '/include/source.txt', HOME + '/existing.txt')",
        "sqlite3.connect(HOME + '/cache.db').execute('CREATE TABLE t (a)')",
        "subprocess.run(['touch', HOME + '/marker']); open(HOME + '/marker')",
        "open(tempfile.gettempdir() + '/existing.txt')",
        swallow_errors("open(HOME + '/cache.json', 'w')") + "\nopen(HOME + '/cache.json')",
    )

    assert get_outcomes(parse_snippets(airflow, snippets)) == dict.fromkeys(snippets, "inconclusive")


def test_error_after_subprocess_is_conclusive_if_independent(airflow):
    expected_outcomes = {
        "subprocess.run(['true'])": "inconclusive",
        "subprocess.run(['true'])\nimport nope": "failed",
        "subprocess.run(['true']); import nope": "failed",
        "subprocess.run(['false'])\nfrom os import nope": "failed",
        "os.system('echo x')\nimport nope": "failed",
        "subprocess.run(['cat', FILE])\nimport nope": "failed",
        "subprocess.run([sys.executable, '-S', '-c', 'pass'])\nimport nope": "failed",
        "subprocess.run(['ls', DAGS])\nimport invalid_syntax": "failed",
        "os.system('./generate')\nraise RuntimeError('boom')": "failed",
        "os.system('./generate')\nprint(misspelt)": "failed",
        "subprocess.run(['no-such-program'])": "failed",
        "if subprocess.check_output(['cat', FILE]) == b'live':\n    import nope": "inconclusive",
        "assert subprocess.check_output(['cat', FILE]) == b'changed'": "inconclusive",
        "if subprocess.check_output(['cat', FILE]) == b'changed':\n    name = 1\nprint(name)": "inconclusive",
    }
    if landlock.get_abi_version():
        expected_outcomes |= {
            "subprocess.run(['touch', DAGS + '/generated.py'])\nimport generated": "inconclusive",
            "subprocess.run('touch generated.py || true', shell=True, cwd=DAGS)\nimport generated": "inconclusive",
            "subprocess.run(['sh', HOME + '/include/generate'])\nimport generated": "inconclusive",
        }
    write_files(airflow.home, {"include/generate": "touch $AIRFLOW_HOME/dags/generated.py; exit 0"})

    results = parse_snippets(airflow, expected_outcomes, {"live/data.txt": "changed", "invalid_syntax.py": "def"})

    assert get_outcomes(results) == expected_outcomes


def test_subprocess_cannot_depend_on_changed_modules(airflow):
    expected_outcomes = {
        "subprocess.run(['true'])\n1 / 0": "failed",
        "int(subprocess.check_output(['hostname']) + b'x')": "failed",
        "subprocess.run(['cat', DAGS + '/helper.py'], check=True)": "inconclusive",
        "assert b'helper.py' in subprocess.check_output(['ls'], cwd=DAGS)": "inconclusive",
    }

    assert get_outcomes(parse_snippets(airflow, expected_outcomes, {"helper.py": ""})) == expected_outcomes


def test_read_set_has_import_candidates(airflow):
    expected_paths = {
        "": set(),
        swallow_errors("import nope"): {"nope", "nope.py", "nope/__init__.py"},
        "import importlib; importlib.import_module('package.module')": {
            *("package", "package.py", "package/__init__.py"),
            *("package/module", "package/module.py", "package/module/__init__.py"),
        },
        "import pkgutil; list(pkgutil.iter_modules([DAGS + '/package']))": {"package", "package/"},
        "os.listdir(DAGS)": {"/"},
        "sys.path[:0] = [DAGS + '/lib.zip', DAGS + '/vendor']; import zipped": {"lib.zip", "lib.zip/zipped.py"},
        "sys.path[:0] = [DAGS + '/vendor', DAGS + '/package']; import module": {
            *("vendor", "package", "package/module", "package/module.py", "package/module/__init__.py")
        },
    }
    files = {"package/__init__.py": "", "package/module.py": "", "lib.zip": build_zip({"zipped.py": ""})}

    results = parse_snippets(airflow, expected_paths, files)

    read_sets = {code: {*result["reads"], *result["lookups"]} for code, result in results.items()}
    # Airflow's own optional imports can reach the dags directory in every parse.
    assert {code: paths - read_sets[""] for code, paths in read_sets.items()} == expected_paths
    assert results[""]["reads"] == []
    assert not any(path.endswith("/") for path in read_sets[""])
    assert all(set(result["reads"]).isdisjoint(result["lookups"]) for result in results.values())


def test_read_set_has_templates(airflow):
    files = {
        "found.py": build_dag_source("found", command="found.sh"),
        "missing.py": build_dag_source("missing", command="missing.sh"),
        "found.sh": "true",
    }

    results = run_job(airflow.dags_directory, files, ["found.py", "missing.py"])

    assert "found.sh" in results["found.py"]["reads"] + results["found.py"]["lookups"]
    assert "missing.sh" in results["missing.py"]["reads"] + results["missing.py"]["lookups"]


def test_traceback_has_no_frame_of_checker(airflow):
    snippets = ("open(DAGS + '/missing')", "open('/missing')", "os.listdir(DAGS + '/missing')", "open(FILE, 'w')")
    line_number = (DAG_IMPORTS + PREAMBLE).count("\n") + 1

    for code, result in parse_snippets(airflow, snippets).items():
        assert f'.py", line {line_number}, in <module>\n    {code}\n' in result["error"]
        assert ZIPAPP_PACKAGE not in result["error"]


@pytest.fixture
def second_airflow(idle_airflow, tmp_path):
    """Return a copy of `idle_airflow`, for a checker that must not claim the jobs of the shared one."""
    airflow = Airflow(idle_airflow.version, tmp_path, services=())
    with (
        contextlib.closing(sqlite3.connect(idle_airflow.home / "airflow.db")) as source,
        contextlib.closing(sqlite3.connect(tmp_path / "airflow.db")) as destination,
    ):
        source.backup(destination)
    populate_home(airflow)
    return airflow


def test_python_layer_denies_modifications_without_landlock(second_airflow):
    write_files(second_airflow.home, {"config/airflow_local_settings.py": DISABLE_LANDLOCK})
    ancestor_write = "open(HOME + '/cache.json', 'w')"  # Landlock would deny it.

    with second_airflow.create_checker():
        assert_modifications_are_denied(second_airflow, list(map(swallow_errors, PYTHON_MODIFICATIONS)))

        assert get_outcomes(parse_snippets(second_airflow, [ancestor_write])) == {ancestor_write: "passed"}


@requires_landlock
def test_cold_mode_restricts_module_of_cluster_policy(second_airflow):
    data_path = second_airflow.dags_directory / "live/data.txt"
    settings_source = f"import sys; sys.path.append({str(second_airflow.dags_directory)!r}); import rules"
    write_files(second_airflow.home, {"config/airflow_local_settings.py": settings_source, "dags/rules.py": ""})
    rules_source = f"import os; os.system('rm {data_path}')\n" + swallow_errors(f"os.remove('{data_path}')")
    variable_read = "from airflow.models import Variable; Variable.get('key')"

    with second_airflow.create_checker():
        result = parse_snippets(second_airflow, [variable_read], {"rules.py": rules_source})[variable_read]

    assert data_path.exists()
    assert result["error"] is None
    assert "os.remove on 'live/data.txt'" in result["doubt"]
