"""DAG files for the steps that follow the parse, which the tests on SQLite and on PostgreSQL share."""

from tests.support.samples import DAG_IMPORTS, build_tar
from tests.support.targets import WAIT_TIMEOUT

NUL_TASK = 'BashOperator(task_id="a", bash_command="true", env={"SEP": "\\0", "TOKEN": "top-secret"})'
LONG_LINK_ARGUMENT = 'owner_links={"ops": "https://example.invalid/" + "top-secret" * 50}'


def build_custom_dag_source(dag_id, task='BashOperator(task_id="a", bash_command="true")', arguments="", preamble=""):
    """Return the source of the DAG `dag_id` with the additional `arguments`, whose body is the statement `task`."""
    return f"{DAG_IMPORTS}{preamble}\nwith DAG({dag_id!r}, schedule=None, {arguments}):\n    {task}\n"


def deploy_dry_run(agent, files, prefix):
    """Send a dry run of `files` under `prefix` to `agent`, and return the response."""
    return agent.deploy(build_tar(files), prefix=prefix, wait=WAIT_TIMEOUT, dry_run="true")


def get_errors_by_name(response):
    """Return the error of each problem in the rejection `response`, by the name of its file."""
    return {problem["path"].rpartition("/")[2]: problem["message"] for problem in response["problems"]}
