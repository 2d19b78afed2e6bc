"""The commands of the CLI. The docstring of each callback is its `--help` text, and its result is the exit code."""

from typing import Unpack

import click

from dagagent import __version__
from dagagent.cli import output
from dagagent.cli.options import add_client_options, add_json_option, add_wait_options, add_write_options
from dagagent.cli.parsing import StrictCommand
from dagagent.cli.runner import CommandRunner, ExitCode, show_progress
from dagagent.client import Client
from dagagent.client.client import WriteOptions
from dagagent.models import Changes, Deployed, Page, State, Versions

# A line with only `\b` keeps click from rewrapping the paragraph that follows.
EPILOG = """\
\b
Environment variables:
  DAGAGENT_URL                The agent's URL. Default: http://127.0.0.1:1323,
                              or derived from DAGAGENT_SERVER_ADDRESS.
  DAGAGENT_TOKEN              A bearer token.
  _AIRFLOW_WWW_USER_USERNAME  The Basic auth username. Default: airflow.
  _AIRFLOW_WWW_USER_PASSWORD  The Basic auth password, used without a token.
                              Default for a loopback URL: the password that
                              the local agent generated.
  SSL_CERT_FILE               A private CA certificate to trust.

\b
Exit codes:
  0    Success.
  1    The request was rejected, a file failed in Airflow, or the agent is
       unhealthy.
  2    Invalid usage, setting or local file, or the output cannot be written.
  3    The parse status is pending, unconfirmed or unknown; a write has been
       applied nevertheless. Or the trial of a dry run is inconclusive.
  4    The agent is unreachable. healthcheck exits with 1, as Docker requires.
  130  The command was interrupted with Ctrl-C.
  141  The output pipe was closed.
"""
PATH_HELP = "A file's path, relative to the dags directory."
CHANGE_ID_HELP = "A change's id, as shown by `dagagent log`."


@click.group(epilog=EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@add_json_option
@click.version_option(__version__, message="dagagent %(version)s")
def command_group() -> None:
    """Upload DAGs to Apache Airflow and get their parse status in the same call."""


command_group.command_class = StrictCommand


@command_group.command("serve")
def run_server() -> ExitCode:
    """Run the agent. Environment variables configure it."""
    from dagagent.web.server import serve_api  # aiohttp and pydantic take too long to import for the other commands.

    serve_api()
    return ExitCode.SUCCESS


@command_group.command("push")
@click.argument("source", metavar="FILE|DIRECTORY", help="The local file or directory to send.")
@click.option("--prefix", default="", metavar="PREFIX", help="The target directory. Default: the dags directory.")
@click.option("--prune", is_flag=True, help="Delete the files under --prefix that are not in DIRECTORY.")
@click.option(
    "--exclude",
    multiple=True,
    metavar="PATTERN",
    help="Neither send nor prune the files that match this gitignore pattern. Can be repeated.",
)
@click.option("--include-ignored", is_flag=True, help="Send git-ignored files instead of rejecting the push.")
@add_write_options
@add_client_options
def push_source(
    runner: CommandRunner,
    source: str,
    prefix: str,
    prune: bool,
    exclude: tuple[str, ...],
    include_ignored: bool,
    **options: Unpack[WriteOptions],
) -> ExitCode:
    """Send the files that differ, as one change."""

    def send_files(client: Client) -> Deployed:
        return client.push(
            source,
            prefix=prefix,
            prune=prune,
            exclude=exclude,
            include_ignored=include_ignored,
            progress=show_progress,
            **options,
        )

    return runner.run_write(send_files, options)


@command_group.command("ls")
@click.argument("prefix", default="", help="List only the files under this directory.")
@click.option(
    "--state",
    type=click.Choice([state.value for state in State]),
    metavar="STATE",
    help=f"List only the files in this state: {', '.join(State)}.",
)
@click.option("--dag-id", metavar="DAG_ID", help="List only the files that define this DAG.")
@add_client_options
def list_files(runner: CommandRunner, prefix: str, state: str | None, dag_id: str | None) -> ExitCode:
    """List files and their parse states."""

    def fetch_files(client: Client) -> Page:
        records = client.files(prefix, state=State(state) if state else None, dag_id=dag_id)
        return Page(files=list(records), next=None)

    return runner.run_request(fetch_files)


@command_group.command("status")
@click.argument("path", help=PATH_HELP)
@add_wait_options(default=0)
@add_client_options
def show_status(runner: CommandRunner, path: str, wait: float) -> ExitCode:
    """Show a file's parse status."""
    return runner.run_request(lambda client: client.status(path, wait=wait), wait=wait)


@command_group.command("rm")
@click.argument("path", help=PATH_HELP)
@add_write_options
@add_client_options
def delete_file(runner: CommandRunner, path: str, **options: Unpack[WriteOptions]) -> ExitCode:
    """Delete a file. Its content stays in the history."""
    return runner.run_write(lambda client: client.delete(path, **options), options)


@command_group.command("log")
@click.argument("path", default="", help="List only the changes to this file or directory.")
@click.option("-n", "--limit", default=20, metavar="COUNT", help="The maximum number of changes. Default: 20.")
@add_client_options
def list_changes(runner: CommandRunner, path: str, limit: int) -> ExitCode:
    """List changes, newest first."""
    return runner.run_request(lambda client: Changes(changes=list(client.log(path, limit=limit)), next=None))


@command_group.command("diff")
@click.argument("change_id", type=int, metavar="ID", help=CHANGE_ID_HELP)
@add_client_options
def show_diff(runner: CommandRunner, change_id: int) -> ExitCode:
    """Show a change as a unified diff."""
    return runner.run_request(lambda client: client.diff(change_id))


@command_group.command("revert")
@click.argument("change_id", type=int, metavar="ID", help=CHANGE_ID_HELP)
@click.option("--later", is_flag=True, help="Also revert every later change under --prefix.")
@click.option("--prefix", metavar="PREFIX", help="The directory for --later. Default: that of the change's files.")
@add_write_options
@add_client_options
def revert_change(
    runner: CommandRunner, change_id: int, later: bool, prefix: str | None, **options: Unpack[WriteOptions]
) -> ExitCode:
    """Revert a whole change."""
    return runner.run_write(lambda client: client.revert(change_id, later=later, prefix=prefix, **options), options)


@command_group.command("history")
@click.argument("path", help=PATH_HELP)
@click.option("--forget", is_flag=True, help="Permanently erase the versions, for example after a secret has leaked.")
@add_client_options
def show_history(runner: CommandRunner, path: str, forget: bool) -> ExitCode:
    """List or erase a file's earlier versions."""
    if forget:
        return runner.run_request(lambda client: Versions(client.forget(path)), formatter=output.format_erased_versions)
    return runner.run_request(lambda client: Versions(client.history(path)))


@command_group.command("rollback")
@click.argument("path", help=PATH_HELP)
@click.option(
    "--to",
    metavar="SHA256",
    help="The version's hash, or a prefix of it. Default: the newest earlier version that is not known to fail.",
)
@add_write_options
@add_client_options
def roll_back_file(runner: CommandRunner, path: str, to: str | None, **options: Unpack[WriteOptions]) -> ExitCode:
    """Restore an earlier version of one file."""
    return runner.run_write(lambda client: client.rollback(path, to, **options), options)


@command_group.command("reparse")
@click.argument("path", help=PATH_HELP)
@add_wait_options()
@add_client_options
def reparse_file(runner: CommandRunner, path: str, wait: float | None) -> ExitCode:
    """Make Airflow parse a file and its dependents again."""
    return runner.run_request(lambda client: client.reparse(path, wait=wait), wait=wait)


@command_group.command("healthcheck")
@add_client_options
def check_health(runner: CommandRunner) -> ExitCode:
    """Exit with 0 if the agent is healthy, and with 1 otherwise."""
    return runner.run_healthcheck()
