"""The behaviour of Airflow's triggerer that the warning about an updated trigger class describes."""

import subprocess

from tests.support.agent import build_clean_environment
from tests.support.airflow import get_executable_path
from tests.support.samples import write_files
from tests.support.targets import NEWEST_AIRFLOW, airflow_versions

TRIGGER_SOURCE = "from airflow.triggers.base import BaseTrigger\nclass Poll(BaseTrigger):\n    revision = 'old'\n"
LOAD_TRIGGER_SCRIPT = """\
import importlib, pathlib, sys
from airflow.jobs.triggerer_job_runner import TriggerRunner

runner = TriggerRunner()
try:
    runner.get_trigger_by_classpath("poll_trigger.Poll")
    is_importable = True
except ModuleNotFoundError:
    is_importable = False
    sys.path.append("dags")  # This has the effect of PYTHONPATH.
    importlib.invalidate_caches()
    runner.get_trigger_by_classpath("poll_trigger.Poll")
module_path = pathlib.Path("dags/poll_trigger.py")
module_path.write_text(module_path.read_text().replace("old", "updated"))
print(is_importable, runner.get_trigger_by_classpath("poll_trigger.Poll").revision)
"""


@airflow_versions(NEWEST_AIRFLOW, "2.11")
def test_triggerer_retains_class_from_dags_directory(target, tmp_path):
    write_files(tmp_path, {"dags/poll_trigger.py": TRIGGER_SOURCE})
    command = [get_executable_path(target, "python"), "-c", LOAD_TRIGGER_SCRIPT]
    environment = build_clean_environment() | {"AIRFLOW_HOME": str(tmp_path)}

    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    is_importable, revision = result.stdout.split()[-2:]
    assert is_importable == str(target.startswith("2"))
    assert revision == "old"
