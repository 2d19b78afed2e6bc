"""The file-based protocol between the agent and the checker. It is the only module here that the agent may import.

The two exchange JSON files in `.dagagent/.trials/`. Every state transition is a rename, so any number of agents and
checkers can share a volume, even over NFS:

    ID.job ──► ID.running ──► ID.result    An agent writes a `JobRequest`. The checker whose rename succeeds has claimed
                                           the job, and replaces the content with a `JobResult`.
    NAME.checker                           A `Registration`. The checker holds a lock on it for as long as it runs.

While a job runs, its checker regularly overwrites the start of `ID.running` with a heartbeat: a line with the name of
its registration, a space and a changing number. The agent cancels a job by deleting that file. If the checker exits or
its heartbeat stops, the agent submits the job again under a new id.

Paths are relative to the dags directory unless stated otherwise.
"""

from __future__ import annotations

import re
from typing import Literal, TypedDict

PROTOCOL = 1
"""The version of the protocol. The agent ignores a checker that registers with another version.

Renaming a JSON key requires a new version, and agents then get no trials until every checker has restarted.
"""

JOB_SUFFIX = ".job"
RUNNING_SUFFIX = ".running"
RESULT_SUFFIX = ".result"
REGISTRATION_SUFFIX = ".checker"

MAX_ERROR_LENGTH = 20_000
"""In characters. Airflow's tracebacks have a few hundred, but the message of an exception can have any length."""

Side = Literal["after", "before"]
"""Whether a file is parsed with the change applied, or without it. These are the keys of `JobResult`."""
AFTER: Side = "after"
BEFORE: Side = "before"


class Registration(TypedDict):
    """The announcement of a running checker."""

    protocol: int
    settings: dict[str, str]
    """The values of Airflow's options, by `section.key`."""


class JobRequest(TypedDict):
    """The request for one trial."""

    edits: dict[str, str | None]
    """The staged file of each changed path, relative to the state directory. None removes a file or a directory."""
    files: list[str]
    """The files to parse with the change applied."""
    baselines: list[str]
    """The files to parse without the change."""
    seconds: float
    """The timeout of the whole job."""
    bundle: str
    """The name of the DAG bundle."""
    memory: int
    """The limit on the resident memory of one parse, in bytes."""


class DagSummary(TypedDict):
    """The properties of a serialized DAG that the agent compares."""

    tasks: list[str]
    schedule: str | None
    digest: str
    """A hash of everything that Airflow would store."""
    grants_access: bool
    """Whether the DAG sets `access_control`."""


class FileResult(TypedDict, total=False):
    """The result of one parse. A worker that did not finish has only an error or an inconclusive reason."""

    dags: dict[str, DagSummary]
    """By DAG id."""
    error: str | None
    """The import error."""
    unstorable: bool
    """Whether `error` is from a step after the import, so that the file would harm the DAG processor or scheduler."""
    foreign_dags: dict[str, str]
    """The name of the other bundle that has an active DAG with the same id, by DAG id."""
    warnings: list[str]
    """The reasons why a DAG may be unable to run, although it parses."""
    doubt: str | None
    """The inconclusive reason: why the DAG processor might get a different result."""
    reads: list[str]
    """The paths that the file's code accessed. A directory that it listed ends with a slash."""
    lookups: list[str]
    """The rest of the read set: the paths that the import system or Airflow opened, or looked for without success."""
    logged: list[str]
    """The exceptions that the file's code caught and logged."""
    modules: list[str]
    """The modules of Airflow that the parse imported. The checker preloads them; the agent ignores them."""


class JobResult(TypedDict):
    """The result of each parse of a job, by path. A file is missing if the job timed out before its parse ended."""

    after: dict[str, FileResult]
    before: dict[str, FileResult]
    blocked_baselines: list[str]
    """The files whose parse without the change had run for over a second when the job timed out."""


def build_error_result(error: str) -> FileResult:
    """Return the result of a parse that failed with `error`."""
    return FileResult(error=error)


def build_inconclusive_result(reason: str) -> FileResult:
    """Return the result of a parse that is inconclusive for `reason`."""
    return FileResult(doubt=reason)


def get_failure_message(result: FileResult) -> str | None:
    """Return the inconclusive reason of `result`, or else its error."""
    return result.get("doubt") or result.get("error")


def truncate_error(text: str) -> str:
    """Return `text`, or its start and end within `MAX_ERROR_LENGTH`. The agent applies this to Airflow's errors too."""
    if len(text) <= MAX_ERROR_LENGTH:
        return text
    marker = f"\n[truncated: the error has {len(text)} characters, and the limit is {MAX_ERROR_LENGTH}]\n"
    part_length = (MAX_ERROR_LENGTH - len(marker)) // 2
    # The end starts at a whole line that is not source code, since only its frame shows which file such a line is from.
    end = re.sub(r"\A.*\n?(?: {4}.*\n?)*", "", text[-part_length:])
    return text[:part_length] + marker + end
