"""The options that several commands share. Each public function is or returns a decorator for a command's callback."""

from collections.abc import Callable
from typing import Any

import click

from dagagent.cli.parsing import parse_seconds
from dagagent.cli.runner import CommandRunner
from dagagent.client.client import DEFAULT_WAIT

type Callback = Callable[..., Any]
type Decorator = Callable[[Callback], Callback]


def _combine_decorators(*decorators: Decorator) -> Decorator:
    """Return a decorator that is equivalent to `decorators`, written from top to bottom."""

    def apply_decorators(callback: Callback) -> Callback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return apply_decorators


def _store_json_flag(context: click.Context, _parameter: click.Parameter, is_set: bool) -> None:
    if is_set:  # The absence of the flag after the command must not override its presence before the command.
        context.ensure_object(CommandRunner).use_json = True


def _store_url(context: click.Context, _parameter: click.Parameter, url: str | None) -> None:
    context.ensure_object(CommandRunner).url = url


def _store_inconclusive_flag(context: click.Context, _parameter: click.Parameter, is_set: bool) -> None:
    context.ensure_object(CommandRunner).allows_inconclusive = is_set


def add_json_option(callback: Callback) -> Callback:
    """Add `--json` to `callback`. Its value is stored in the `CommandRunner`."""
    help_text = "Print the result or the error as JSON."
    return click.option("--json", is_flag=True, expose_value=False, callback=_store_json_flag, help=help_text)(callback)


def add_client_options(callback: Callback) -> Callback:
    """Add `--json` and `--url` to `callback`, and pass it a `CommandRunner` with their values as its first argument."""
    url_help = "The agent's URL. Default: DAGAGENT_URL."
    return _combine_decorators(
        add_json_option,
        click.option("--url", metavar="URL", expose_value=False, callback=_store_url, help=url_help),
        click.make_pass_decorator(CommandRunner, ensure=True),
    )(callback)


def add_wait_options(*, default: float | None = None) -> Decorator:
    """Return a decorator that adds `--wait` and `--no-wait`. A `default` of None selects the client's default.

    Both options set the parameter `wait`, so the last one on the command line takes effect.
    """
    default_text = (
        f"{DEFAULT_WAIT:g}, or the agent's DAGAGENT_MAX_WAIT if that is lower" if default is None else default
    )
    wait_help = f"The maximum time to wait for the parse status. Default: {default_text}."
    # Click converts the shared value once for each option, so both need the same type.
    return _combine_decorators(
        click.option("--wait", type=parse_seconds, default=default, metavar="SECONDS", help=wait_help),
        click.option("--no-wait", "wait", type=parse_seconds, flag_value="0", help="The same as --wait 0."),
    )


def add_write_options(callback: Callback) -> Callback:
    """Add an option to `callback` for each key of `WriteOptions`, and `--allow-inconclusive`."""
    return _combine_decorators(
        add_wait_options(),
        click.option("-m", "--message", help="A message for the change log."),
        click.option("--dry-run", is_flag=True, help="Run the checks and the trial and show the plan. Write nothing."),
        click.option(
            "--allow-inconclusive",
            is_flag=True,
            expose_value=False,
            callback=_store_inconclusive_flag,
            help="With --dry-run: exit with 0 instead of 3 if the trial is inconclusive.",
        ),
        click.option("--keep", is_flag=True, help="Keep the change even if Airflow cannot import it."),
        click.option("--unpause", is_flag=True, help="Unpause new DAGs once they are live."),
        click.option("--force", is_flag=True, help="Override safeguards, such as the one against removing most DAGs."),
        click.option("--new-failures-only", is_flag=True, help="Ignore the files that were failing before the change."),
        click.option("--no-check", "check", flag_value=False, default=True, help="Skip content checks and the trial."),
    )(callback)
