"""The zipapp of the checker, and the rules for the modules in it."""

import ast
import io
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from dagagent.checker.packaging import ZIPAPP_PACKAGE, build_zipapp
from tests.support import PROJECT_DIRECTORY

MODULE_PATHS = sorted((PROJECT_DIRECTORY / "dagagent/airflow_runtime").rglob("*.py"))
AIRFLOW_PACKAGES = {"airflow", "sqlalchemy", "structlog"}
OLDEST_PYTHON_VERSION = (3, 9)

all_modules = pytest.mark.parametrize("module_path", MODULE_PATHS, ids=lambda module_path: module_path.name)


@pytest.fixture
def zipapp_path(tmp_path):
    zipapp_path = tmp_path / ".dagagent/.checker.py"
    zipapp_path.parent.mkdir()
    zipapp_path.write_bytes(build_zipapp())
    return zipapp_path


def run_with_zipapp(zipapp_path, code):
    """Run `code` after the imports of the checker's startup, and return its output. `entry_point` is the module."""
    setup = (
        "import sys; sys.argv[0] = sys.argv[1]; sys.path.insert(0, sys.argv[0])\n"
        f"import {ZIPAPP_PACKAGE}.__main__ as entry_point\n"
    )
    return subprocess.check_output([sys.executable, "-I", "-S", "-c", setup + code, zipapp_path], text=True)


def find_nodes(tree, node_type):
    return [node for node in ast.walk(tree) if isinstance(node, node_type)]


def test_zipapp_ignores_file_metadata(tmp_path):
    shutil.copytree(PROJECT_DIRECTORY / "dagagent", tmp_path / "dagagent", ignore=shutil.ignore_patterns("__pycache__"))
    for module_path in (tmp_path / "dagagent/airflow_runtime").iterdir():
        module_path.chmod(0o700)
        os.utime(module_path, (1_000_000_000, 1_000_000_000))
    code = "import sys; from dagagent.checker.packaging import build_zipapp; sys.stdout.buffer.write(build_zipapp())"

    rebuilt_zipapp = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, umask=0o077)

    assert rebuilt_zipapp == build_zipapp()


def test_members_have_fixed_metadata():
    members = zipfile.ZipFile(io.BytesIO(build_zipapp())).infolist()

    assert {member.date_time for member in members} == {(1980, 1, 1, 0, 0, 0)}
    assert {member.compress_type for member in members} == {zipfile.ZIP_STORED}


def test_zipapp_contains_every_module():
    expected_sources = {f"{ZIPAPP_PACKAGE}/{path.name}": path.read_bytes() for path in MODULE_PATHS}

    archive = zipfile.ZipFile(io.BytesIO(build_zipapp()))

    assert archive.namelist() == sorted(["__main__.py", *expected_sources])
    assert {name: archive.read(name) for name in expected_sources} == expected_sources


def test_zipapp_reports_missing_airflow(zipapp_path):
    process = subprocess.run([sys.executable, "-I", "-S", zipapp_path], capture_output=True, text=True)

    assert process.returncode == 1
    assert "cannot load Airflow" in process.stderr
    assert "No module named 'airflow'" in process.stderr


def test_zipapp_replaced_during_import_is_restarted(zipapp_path, tmp_path):
    replacement_path = tmp_path / "replacement"
    with zipfile.ZipFile(replacement_path, "w") as archive:
        archive.writestr("__main__.py", "print('restarted')")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def replace_zipapp(event, arguments):\n"
        f"    if event == 'import' and arguments[0] == '{ZIPAPP_PACKAGE}.locations':\n"
        f"        os.rename({str(replacement_path)!r}, {str(zipapp_path)!r})\n"
        "sys.addaudithook(replace_zipapp)\n"
    )

    output = subprocess.check_output([sys.executable, zipapp_path], env={"PYTHONPATH": str(tmp_path)}, text=True)

    assert output == "restarted\n"


def test_startup_imports_every_module(zipapp_path):
    expected_modules = {f"{ZIPAPP_PACKAGE}.{path.stem}".removesuffix(".__init__") for path in MODULE_PATHS}

    loaded_modules = set(run_with_zipapp(zipapp_path, "print(*sys.modules)").split())

    assert expected_modules <= loaded_modules


def test_startup_does_not_import_pathlib(zipapp_path):
    """On Python 3.9 and 3.10, `pathlib` stores the file functions in a class, where they cannot be patched."""
    assert "pathlib" not in run_with_zipapp(zipapp_path, "print(*sys.modules)").split()


def test_zipapp_is_removed_from_sys_path(zipapp_path):
    sys_path = run_with_zipapp(zipapp_path, "entry_point.detach_from_zipapp(); print(sys.path)")

    assert ".dagagent" not in sys_path


def test_traceback_survives_zipapp_replacement(zipapp_path):
    code = (
        "import traceback\n"
        "entry_point.detach_from_zipapp()\n"
        "open(sys.argv[0], 'w').close()\n"
        "try: entry_point.airflow_adapter.import_airflow()\n"
        "except ImportError: print(traceback.format_exc())\n"
    )

    assert 'import_module("airflow.configuration")' in run_with_zipapp(zipapp_path, code)


@all_modules
def test_module_has_python_39_syntax(module_path):
    assert ast.parse(module_path.read_text(), feature_version=OLDEST_PYTHON_VERSION)


@all_modules
def test_module_imports_only_allowed_packages(module_path):
    tree = ast.parse(module_path.read_text())
    from_imports = find_nodes(tree, ast.ImportFrom)
    static_imports = [alias.name for node in find_nodes(tree, ast.Import) for alias in node.names]
    static_imports += [node.module for node in from_imports if node.level == 0]
    dynamic_imports = [
        call.args[0].value
        for call in find_nodes(tree, ast.Call)
        if ast.unparse(call.func).endswith("import_module") and isinstance(call.args[0], ast.Constant)
    ]

    assert {name.partition(".")[0] for name in static_imports} <= sys.stdlib_module_names
    assert {name.partition(".")[0] for name in dynamic_imports} <= AIRFLOW_PACKAGES
    assert {node.level for node in from_imports} <= {0, 1}
