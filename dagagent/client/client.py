"""The `Client` class, which has a method for each operation of the agent's HTTP API."""

import contextlib
import io
import math
import os
import secrets
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TypedDict, Unpack

import msgspec

from dagagent import __version__, environment, paths
from dagagent.client import git
from dagagent.client.deploy import DeployPlan, create_archive, plan_deploy
from dagagent.client.errors import AgentError, NotFound, Refused, Unreachable
from dagagent.client.source_tree import LocalFile, Source, reject_ignored_files, scan_source
from dagagent.client.transport import HttpRequest, ProgressCallback, Transport, build_authorization, ignore_progress
from dagagent.errors import ApiError
from dagagent.models import (
    Change,
    Changes,
    Deleted,
    Deployed,
    DeployManifest,
    Health,
    Page,
    Record,
    State,
    Version,
    Versions,
    WriteResponse,
    Written,
)

DEFAULT_WAIT = 120.0
MAX_INDIVIDUAL_LOOKUPS = 3
"""A push of at most this many files requests the record of each one, instead of listing the whole prefix."""
FILES_PAGE_SIZE = 5000
CHANGES_PAGE_SIZE = 200
RESTART_DELAY = 0.3
"""The seconds to wait before repeating a write that a stopping agent has left unfinished."""
SHA256_HEX_LENGTH = 64


class WriteOptions(TypedDict, total=False):
    """The keyword arguments that every write method of `Client` accepts."""

    wait: float | None
    """The maximum seconds to wait for the parse status; 0 does not wait. Default: 120, or the agent's lower limit."""
    keep: bool
    """Keep the change even if Airflow cannot import it."""
    unpause: bool
    """Unpause new DAGs once they are live."""
    dry_run: bool
    """Run the checks and the trial and return the result, but write nothing."""
    check: bool
    """False skips the content checks and the trial."""
    force: bool
    """Override safeguards, such as the one against removing most DAGs."""
    new_failures_only: bool
    """Do not reject or undo the change because of a file that was failing before it."""
    message: str | None
    """A message for the change log."""


class Client:
    """A synchronous client for one agent. Threads can share an instance.

    Paths are relative to the dags directory. A method raises a subclass of `Refused` if the agent returns an error,
    and `Unreachable` if no response arrives.

    The write methods (`put`, `push`, `delete`, `rename`, `rollback`, `revert`) accept the `options` `wait`, `message`,
    `keep`, `unpause`, `dry_run`, `check`, `force` and `new_failures_only`. By default, they wait up to 120 s for
    Airflow to parse the change, and raise `Refused` if it was rejected or undone. Otherwise the result's `state` is
    its parse state, which can be `pending` or `unknown`, and `waiting` is whether the change can still be undone.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        username: str | None = None,
        password: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
        timeout: float = 120,
        retries: int = 3,
    ) -> None:
        """Create a client for the agent at `url`, which defaults to `DAGAGENT_URL` and then to the local agent.

        The credentials are `token`, or `username` and `password`. They default to `DAGAGENT_TOKEN`, then to
        `_AIRFLOW_WWW_USER_USERNAME` and `_AIRFLOW_WWW_USER_PASSWORD`, and for a loopback `url` to the password that the
        local agent generated. `ssl_context` configures HTTPS. `timeout` is the socket timeout in seconds, to which a
        request's `wait` is added. `retries` is the number of retries after a transient error.
        """
        self.url = url or environment.read_variable("DAGAGENT_URL") or environment.get_local_url()
        authorization = build_authorization(self.url, token=token, username=username, password=password)
        self._transport = Transport(
            self.url, authorization=authorization, ssl_context=ssl_context, timeout=timeout, retries=retries
        )
        self._default_wait = DEFAULT_WAIT

    def put(
        self,
        path: str,
        content: bytes | str,
        *,
        if_match: str | None = None,
        create_only: bool = False,
        **options: Unpack[WriteOptions],
    ) -> Written:
        """Write `content` to the file `path`, and return the file's record with its parse status.

        A `str` is encoded as UTF-8. Raises `PreconditionFailed` if `if_match` is set and is not the file's current
        SHA-256 hash, or if `create_only` is set and the file exists. Raises `InvalidContent` if a content check fails,
        and `ImportFailed` if Airflow cannot import the change. `WriteOptions` describes `options`.
        """
        body = io.BytesIO(content.encode() if isinstance(content, str) else content)
        headers = _build_precondition_headers(if_match, create_only=create_only)
        return self._send_write(Written, HttpRequest("PUT", f"/dags/{path}", body=body, headers=headers), options)

    def get(self, path: str, sha256: str | None = None) -> bytes:
        """Return the current content of the file `path`, or that of its version with the hash `sha256`."""
        return self._transport.fetch_body(HttpRequest("GET", f"/dags/{path}", query={"sha256": sha256}))

    def delete(self, path: str, *, if_match: str | None = None, **options: Unpack[WriteOptions]) -> Deleted:
        """Delete the file `path`, and return the result, which lists the removed DAGs.

        The content stays in the history. Raises `PreconditionFailed` if `if_match` is set and is not the file's current
        SHA-256 hash. `WriteOptions` describes `options`.
        """
        request = HttpRequest("DELETE", f"/dags/{path}", headers=_build_precondition_headers(if_match))
        return self._send_write(Deleted, request, options)

    def rename(self, old: str, new: str, **options: Unpack[WriteOptions]) -> Deployed:
        """Move the file at the path `old` to the path `new`, and return the result.

        This is one change, so the file's DAGs keep their ids. Raises `PreconditionFailed` if `new` exists.
        `WriteOptions` describes `options`.
        """
        record = self.status(old)
        content = self.get(old, record.sha256)
        plan = DeployPlan(
            changed_files={new: LocalFile(origin=content, sha256=str(record.sha256), is_executable=record.executable)},
            manifest=DeployManifest(delete=[old], expect={old: record.sha256, new: None}),
        )
        with create_archive(plan) as body:
            return self._send_write(Deployed, HttpRequest("POST", "/deploy", body=body), options)

    def push(
        self,
        source: Source,
        *,
        prefix: str = "",
        prune: bool = False,
        exclude: Iterable[str] = (),
        include_ignored: bool = False,
        progress: ProgressCallback | None = None,
        **options: Unpack[WriteOptions],
    ) -> Deployed:
        """Send the files of `source` that differ from those under `prefix` as one change, and return the result.

        `source` is a local file, a local directory, or a mapping from paths to contents, in which None deletes the
        path. `prune` also deletes the files under `prefix` that are not in `source`. Files that match the gitignore
        patterns in `exclude` or in a `.dagagentignore` file are neither sent nor pruned. `progress` is called with
        short status messages. In a git checkout, `message` defaults to the hash and subject of the last commit.

        The result's `state` includes the unchanged files. If one of the files is modified on the agent after the
        comparison, the whole push raises `PreconditionFailed`. Unless `include_ignored` is set, a directory that
        contains git-ignored files raises `AgentError` before anything is sent. `WriteOptions` describes `options`.
        """
        report_progress = progress or ignore_progress
        tree = scan_source(source, [exclude] if isinstance(exclude, str) else exclude)
        source_path = None if isinstance(source, Mapping) else os.fspath(source)
        is_directory = source_path is not None and os.path.isdir(source_path)
        is_single_file = source_path is not None and not is_directory
        if prune and (is_single_file or not tree.files or not prefix):
            raise AgentError(
                "--prune (prune=True) requires a source directory that contains files, and a prefix; "
                "use the prefix / for the whole dags directory"
            )
        if source_path and is_directory and not include_ignored:
            reject_ignored_files(source_path, tree)

        report_progress(f"comparing {len(tree.files)} files")
        base_path = paths.join(prefix.strip("/"), "")
        required_paths = None if prune else [*tree.files, *tree.deleted_paths]
        plan = plan_deploy(tree, self._fetch_records(base_path, required_paths), prune=prune)
        if source_path and (plan.changed_files or plan.manifest.delete) and not options.get("message"):
            directory = source_path if is_directory else os.path.dirname(os.path.abspath(source_path))
            options["message"] = git.get_last_commit(directory)

        with create_archive(plan) as body:
            request = HttpRequest("POST", "/deploy", {"prefix": prefix}, body=body, report_progress=report_progress)
            result = self._send_write(Deployed, request, options)
        result.left_out += sorted(base_path + path for path in tree.excluded_paths)
        return result

    def status(self, path: str, *, wait: float = 0) -> Record:
        """Return the record of the file `path`, after waiting up to `wait` seconds for its parse status."""
        return self._send_with_wait(Record, HttpRequest("GET", f"/status/{path}"), wait)

    def files(self, prefix: str = "", *, state: State | None = None, dag_id: str | None = None) -> Iterator[Record]:
        """Yield the record of each file under the directory `prefix`, ordered by path.

        `state` selects only the files in that parse state, and `dag_id` only those that define that DAG.
        """
        cursor: str | None = ""
        while cursor is not None:
            query = {"prefix": prefix, "state": state, "dag_id": dag_id, "after": cursor, "limit": FILES_PAGE_SIZE}
            page = self._fetch_model(Page, HttpRequest("GET", "/dags", query))
            yield from page.files
            cursor = page.next

    def history(self, path: str) -> list[Version]:
        """Return the earlier versions of the file `path`, newest first."""
        return self._fetch_model(Versions, HttpRequest("GET", f"/history/{path}")).versions

    def forget(self, path: str) -> list[Version]:
        """Permanently erase the earlier versions of the file `path`, and return the erased versions."""
        return self._fetch_model(Versions, HttpRequest("DELETE", f"/history/{path}")).versions

    def rollback(self, path: str, to: str | None = None, **options: Unpack[WriteOptions]) -> Written:
        """Restore the version of the file `path` whose SHA-256 hash starts with `to`, and return the file's record.

        Without `to`, this restores the newest earlier version that is not known to fail. Raises `NotFound` if no
        version matches `to`, and `AgentError` if several do. `WriteOptions` describes `options`.
        """
        if to and len(to) < SHA256_HEX_LENGTH:
            to = self._expand_hash(path, to)
        return self._send_write(Written, HttpRequest("POST", f"/rollback/{path}", query={"to": to or None}), options)

    def log(self, prefix: str = "", *, limit: int | None = None) -> Iterator[Change]:
        """Yield the changes to the directory or file `prefix`, newest first, and at most `limit` of them."""
        cursor = None
        remaining_count = math.inf if limit is None else limit
        while remaining_count > 0:
            query = {"prefix": prefix, "after": cursor, "limit": min(remaining_count, CHANGES_PAGE_SIZE)}
            page = self._fetch_model(Changes, HttpRequest("GET", "/changes", query))
            yield from page.changes
            if not page.next:
                return
            cursor = page.next
            remaining_count -= len(page.changes)

    def change(self, number: int, *, wait: float = 0) -> Change:
        """Return the change with the id `number`, after waiting up to `wait` seconds for it to be applied or undone."""
        return self._send_with_wait(Change, HttpRequest("GET", f"/changes/{number}"), wait)

    def diff(self, number: int) -> str:
        """Return the unified diff of the change with the id `number`."""
        return self._transport.fetch_body(HttpRequest("GET", f"/changes/{number}/diff")).decode()

    def revert(
        self, number: int, *, later: bool = False, prefix: str | None = None, **options: Unpack[WriteOptions]
    ) -> Deployed:
        """Revert the whole change with the id `number`, and return the result.

        With `later`, this also reverts every later change under the directory `prefix`, which defaults to that of the
        change's files. Raises `Conflict` if a file has changed since, or if its old content is not in the history.
        `WriteOptions` describes `options`.
        """
        request = HttpRequest("POST", f"/changes/{number}/revert", query={"later": later, "prefix": prefix})
        return self._send_write(Deployed, request, options)

    def reparse(self, path: str, *, wait: float | None = None) -> Written:
        """Make Airflow parse the file `path` and its dependents again, and return the file's record.

        This waits up to `wait` seconds for the parse status. The default is 120, or the agent's lower limit.
        """
        return self._send_with_wait(Written, HttpRequest("POST", f"/reparse/{path}"), wait)

    def health(self) -> Health:
        """Return the health of the agent and of its Airflow connection. An unhealthy agent raises no error."""
        return self._fetch_model(Health, HttpRequest("GET", "/health"))

    def _fetch_model[T](self, model_type: type[T], request: HttpRequest, retry_deadline: float | None = None) -> T:
        """Send `request`, and return the response body decoded as `model_type`."""
        body = self._transport.fetch_body(request, retry_deadline)
        try:
            return msgspec.json.decode(body, type=model_type)
        except msgspec.DecodeError:
            raise Unreachable(f"the response from {self.url} is not that of dagagent {__version__}") from None

    def _send_with_wait[T](self, model_type: type[T], request: HttpRequest, wait: float | None) -> T:
        """Send `request` with the query parameter `wait`, and return the response body decoded as `model_type`.

        A `wait` of None selects the default. If the agent rejects that, its limit becomes this client's default.
        """
        if wait is not None and not (math.isfinite(wait) and wait >= 0):
            raise AgentError(f"`wait` must be a finite number of seconds, 0 or greater, not {wait!r}")
        seconds = self._default_wait if wait is None else wait
        waiting_request = request._replace(query={**request.query, "wait": seconds})
        try:
            return self._fetch_model(model_type, waiting_request, retry_deadline=time.monotonic() + seconds)
        except Refused as error:
            if wait is not None or error.failure.max_wait is None:
                raise
            self._default_wait = error.failure.max_wait
            return self._send_with_wait(model_type, request, self._default_wait)

    def _send_write[T: WriteResponse](self, model_type: type[T], request: HttpRequest, options: WriteOptions) -> T:
        """Send the write `request` with `options`, and return the response body decoded as `model_type`.

        All attempts have the same `Idempotency-Key`, by which any agent finds the change that an earlier attempt made.
        """
        headers = {**request.headers, "Idempotency-Key": secrets.token_hex(16)}
        request = request._replace(query={**request.query, **options}, headers=headers)
        wait = options.get("wait")
        started_at = time.monotonic()
        response = self._send_with_wait(model_type, request, wait)
        deadline = started_at + (self._default_wait if wait is None else wait)

        # An agent that is stopping responds early, with `waiting` set. The next agent finishes the wait.
        while _is_interrupted(response) and (remaining_time := deadline - time.monotonic()) > RESTART_DELAY:
            time.sleep(RESTART_DELAY)
            repeated_request = request._replace(was_delivered=True)
            try:
                response = self._send_with_wait(model_type, repeated_request, round(remaining_time, 1))
            except Refused as error:
                if error.change:  # The change was undone. After any other error, it is still applied.
                    raise
            except Unreachable:
                break
        return response

    def _expand_hash(self, path: str, hash_prefix: str) -> str:
        """Return the full hash of the only version of `path` whose hash starts with `hash_prefix`."""
        matches = {version.sha256 for version in self.history(path) if version.sha256.startswith(hash_prefix)}
        if len(matches) > 1:
            raise AgentError(f"{hash_prefix} matches {len(matches)} versions of {path}; use more digits of the hash")
        if not matches:
            raise NotFound(ApiError("not_found", f"The history has no version {hash_prefix} of {path}.").failure)
        return matches.pop()

    def _fetch_records(self, base_path: str, required_paths: list[str] | None) -> dict[str, Record]:
        """Return the records of the files under `base_path`, which is empty or ends in a slash, by relative path.

        Unless `required_paths` is None, the result may be limited to those relative paths.
        """
        if required_paths is not None and len(required_paths) <= MAX_INDIVIDUAL_LOOKUPS:
            records = []
            for path in required_paths:
                with contextlib.suppress(NotFound):
                    records.append(self._fetch_model(Record, HttpRequest("GET", f"/status/{base_path}{path}")))
        else:
            records = list(self.files(base_path))
        # The agent may return `base_path` in another Unicode normalization, so it is removed by its segment count.
        segment_count = base_path.count("/")
        return {record.path.split("/", segment_count)[-1]: record for record in records}


def _is_interrupted(response: WriteResponse) -> bool:
    """Return whether the change of `response` is waiting for a result that is expected soon."""
    return response.waiting and response.new_state in (State.PENDING, State.FAILED)


def _build_precondition_headers(if_match: str | None, *, create_only: bool = False) -> dict[str, str]:
    headers = {}
    if if_match:
        headers["If-Match"] = f'"{if_match}"'
    if create_only:
        headers["If-None-Match"] = "*"
    return headers
