"""Runs a command's request against the agent, prints the result or the error, and determines the exit code.

The output bypasses `click.echo`, which strips ANSI sequences: a redirected diff must keep every byte.
"""

import contextlib
import ssl
import sys
from collections.abc import Callable, Iterable
from enum import IntEnum

import msgspec

from dagagent import environment
from dagagent.cli import output
from dagagent.client import AgentError, Client, Refused, Unreachable
from dagagent.client.client import WriteOptions
from dagagent.formatting import escape_surrogates
from dagagent.models import Record, State, WriteResponse

HEALTHCHECK_TIMEOUT = 4
"""Seconds. This is less than the 5 s timeout of the Dockerfile's `HEALTHCHECK`."""
CLEAR_LINE = "\r\x1b[K"

type Formatter[T] = Callable[[T], Iterable[str]]


class ExitCode(IntEnum):
    """The exit codes of the CLI, which `dagagent --help` and `docs/client.md` describe."""

    SUCCESS = 0
    FAILURE = 1
    USAGE = 2
    NO_RESULT = 3
    UNREACHABLE = 4
    # A shell reports a process that a signal has terminated as 128 plus the signal's number.
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class CommandRunner:
    """Runs one command. The options `--url`, `--json` and `--allow-inconclusive` set its attributes."""

    def __init__(self) -> None:
        self.url: str | None = None
        self.use_json = False
        self.allows_inconclusive = False

    def run_request[T](
        self,
        request: Callable[[Client], T],
        *,
        wait: float | None = None,
        is_write: bool = False,
        formatter: Formatter[T] = output.format_result,
    ) -> ExitCode:
        """Call `request` with a client, print its result with `formatter` or as JSON, and return the exit code.

        `wait` is the value of `--wait`. With `is_write`, an error message also states whether the change is applied.
        """
        try:
            client = Client(self.url)
            try:
                result = request(client)
            finally:
                show_progress("")
        except AgentError as error:
            self._print_error(error, is_write=is_write)
            return _get_error_exit_code(error)
        self._print_result(result, formatter)
        if isinstance(result, WriteResponse) and result.dry_run:
            return self._get_dry_run_exit_code(result)
        return _determine_exit_code(result, client, wait)

    def _get_dry_run_exit_code(self, result: WriteResponse) -> ExitCode:
        if result.trial == "inconclusive" and not self.allows_inconclusive:
            return ExitCode.NO_RESULT
        return ExitCode.FAILURE if result.trial == "failed" else ExitCode.SUCCESS

    def run_write(self, request: Callable[[Client], WriteResponse], options: WriteOptions) -> ExitCode:
        """Run the write `request`, which uses `options`, and return the exit code."""
        return self.run_request(request, wait=options["wait"], is_write=True)

    def run_healthcheck(self) -> ExitCode:
        """Print the agent's health, and return `SUCCESS` or `FAILURE`, the only exit codes that Docker allows."""
        try:
            health = self._create_healthcheck_client().health()
        except AgentError as error:
            self._print_error(error, is_write=False)
            return ExitCode.FAILURE
        self._print_result(health, output.format_result)
        return ExitCode.SUCCESS if health.status == "healthy" else ExitCode.FAILURE

    def _create_healthcheck_client(self) -> Client:
        """Return a client that does not retry, and that sends a placeholder token instead of the credentials."""
        ssl_context = None
        if not (self.url or environment.read_variable("DAGAGENT_URL")):
            # The local agent's certificate is for its public host name. Without credentials, verification can be off.
            ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            ssl_context.check_hostname = False
            ssl_context.verify_mode = ssl.CERT_NONE
        return Client(self.url, token="none", ssl_context=ssl_context, timeout=HEALTHCHECK_TIMEOUT, retries=0)

    def _print_result[T](self, result: T, formatter: Formatter[T]) -> None:
        """Print `result`, which is a model or the text of a diff, to stdout."""
        if self.use_json:
            _print_json({"diff": result} if isinstance(result, str) else result)
        elif isinstance(result, str) and not sys.stdout.isatty():
            sys.stdout.buffer.write(result.encode())  # `patch` needs the diff without any escaping.
        elif text := output.escape_text("\n".join(formatter(result))):
            print(text.removesuffix("\n"))

    def _print_error(self, error: AgentError, *, is_write: bool) -> None:
        """Print `error` to stderr, or to stdout as JSON."""
        if not self.use_json:
            lines = output.format_error(error, is_write=is_write)
            print(output.escape_text("\n".join(lines)), file=sys.stderr)
        elif isinstance(error, Refused):
            _print_json(error.failure)
        else:
            code = "unreachable" if isinstance(error, Unreachable) else "usage"
            _print_json({"code": code, "detail": escape_surrogates(str(error))})


def show_progress(text: str) -> None:
    """Replace the current line of stderr with `text`, if stderr is a terminal."""
    if sys.stderr.isatty():
        print(CLEAR_LINE + output.escape_text(text), end="", file=sys.stderr, flush=True)


def _print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def _get_error_exit_code(error: AgentError) -> ExitCode:
    if isinstance(error, Refused):
        return ExitCode.FAILURE
    return ExitCode.UNREACHABLE if isinstance(error, Unreachable) else ExitCode.USAGE


def _determine_exit_code(result: object, client: Client, wait: float | None) -> ExitCode:
    """Return the exit code for the parse state in `result`, if it has one. This may send a request with `client`."""
    if isinstance(result, WriteResponse):
        state = result.new_state
    elif isinstance(result, Record):
        state = result.state
    else:
        return ExitCode.SUCCESS

    if state is State.FAILED:
        return ExitCode.FAILURE
    if state.good or wait == 0:
        return ExitCode.SUCCESS
    # If the agent has no Airflow connection configured, `unknown` is the expected state.
    with contextlib.suppress(AgentError):
        if state is State.UNKNOWN and client.health().airflow.link == "none":
            return ExitCode.SUCCESS
    return ExitCode.NO_RESULT
