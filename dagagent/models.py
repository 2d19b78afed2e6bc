"""The request and response bodies of the HTTP API, shared by the handlers, the client and the OpenAPI document.

The class names and fields are public. The class docstrings are the schema descriptions in the OpenAPI document.
"""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

MANIFEST_MEMBER = ".dagagent/change.json"
"""The name of the archive member that contains a `DeployManifest`."""
MAX_MESSAGE_LENGTH = 500
"""In characters. A message of this length in any alphabet fits in the request line after percent-encoding."""

Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Outcome = Literal["created", "updated", "unchanged", "deleted"]
ChangeOutcome = Literal["waiting", "applied", "undone"]
TrialResult = Literal["passed", "failed", "inconclusive"]
CheckerStatus = Literal["up", "down", "none"]


class State(StrEnum):
    """The parse state of a file's current content in Airflow.

    From best to worst, the states are:

    - `skipped`: Airflow does not parse the file as a DAG file.
    - `live`: Airflow has parsed the content and serialized its DAGs.
    - `pending`: the agent is waiting for Airflow's result.
    - `unknown`: the connection to Airflow is down or not configured.
    - `unconfirmed`: Airflow reported no result within the timeout, another file defines one of the same DAG ids, or
      Airflow's tasks differ from those of the trial.
    - `failed`: Airflow could not import the file.
    """

    SKIPPED = "skipped"
    LIVE = "live"
    PENDING = "pending"
    UNKNOWN = "unknown"
    UNCONFIRMED = "unconfirmed"
    FAILED = "failed"

    @property
    def good(self) -> bool:
        """Whether the state is `live` or `skipped`."""
        return self in (State.LIVE, State.SKIPPED)

    @classmethod
    def worst(cls, states: Iterable[State]) -> State:
        """Return the worst of `states`, or `skipped` if there are none."""
        return max(set(states), key=list(cls).index, default=cls.SKIPPED)


class Dag(Struct, frozen=True):
    """A DAG that Airflow has loaded from a file."""

    dag_id: str
    paused: bool


class Record(Struct):
    """A file's metadata and parse status. `sha256` is null if the agent has no permission to read the file."""

    path: str
    size: int
    sha256: str | None
    modified: datetime
    state: State
    reason: str | None
    dags: tuple[Dag, ...]
    error: str | None
    warnings: list[str]
    executable: bool


class ScheduleChange(Struct, frozen=True):
    """A DAG's schedule before and after a change. Null means that the DAG has no schedule."""

    old: str | None
    new: str | None


class DagChange(Struct, frozen=True, omit_defaults=True):
    """The effect of a change on one DAG, according to the trial."""

    dag_id: str
    change: Literal["added", "removed", "changed"]
    tasks_added: list[str]
    tasks_removed: list[str]
    schedule: ScheduleChange | None = None


class WriteResponse(Struct, kw_only=True):
    """The fields that all write responses share."""

    state: State
    reason: str | None
    change: int | None
    """The id of the change, or null if nothing changed."""
    dry_run: bool
    trial: TrialResult | None
    dag_changes: list[DagChange]
    removed_dags: list[str]
    affected: list[Record]
    """The records of the other files that `state` covers."""
    warnings: list[str]
    old_failures: list[str]
    """The files that fail with and without the write. One that the request names needs `new_failures_only`."""
    new_state: State
    """The value of `state` if the files in `old_failures` are excluded."""
    waiting: bool
    """Whether the agent still monitors the change, and undoes it if Airflow reports a failure."""


class Written(WriteResponse):
    """The response to a write of one file, including its metadata and parse status."""

    path: str
    size: int
    sha256: str | None
    modified: datetime
    dags: tuple[Dag, ...]
    error: str | None
    executable: bool
    outcome: Outcome


class Deleted(WriteResponse):
    """The response to the deletion of a file. The file's state is `skipped` once its DAGs are inactive."""

    path: str


class Deployed(WriteResponse):
    """The response to a deploy or a revert. `files` contains the records of the written files."""

    created: list[str]
    updated: list[str]
    unchanged: list[str]
    deleted: list[str]
    left_out: list[str]
    files: list[Record]


class Uploaded(Struct, omit_defaults=True):
    """The response to `POST /upload`. All values are strings, for compatibility with clients of the Go program."""

    fileloc: str
    path: str
    sha256: str
    state: State
    reason: str = ""
    warning: str = ""
    change: str = ""
    trial: str = ""
    removed_dags: str = ""


class Page(Struct):
    """A page of file records, sorted by path. To get the next page, pass `next` as the `after` parameter."""

    files: list[Record]
    next: str | None


class Version(Struct):
    """An earlier version of a file. `failed` is whether it had a known import error when it was replaced."""

    sha256: str
    size: int
    modified: datetime
    failed: bool


class Versions(Struct):
    """The earlier versions of a file, newest first."""

    versions: list[Version]


class ChangedFile(Struct):
    """One file of a change. `before` and `after` are its sha256 hashes, or null where the file does not exist."""

    path: str
    outcome: Outcome
    before: str | None
    after: str | None


class Change(Struct):
    """An entry of the change log. If the change was undone, `spared` lists the files that the undo did not restore."""

    id: int
    time: datetime
    who: str
    action: str
    message: str | None
    outcome: ChangeOutcome
    reverts: int | None
    files: list[ChangedFile]
    error: str | None
    spared: list[str]
    trial: TrialResult | None
    dag_changes: list[DagChange]
    removed_dags: list[str]


class Changes(Struct):
    """A page of the change log, newest first. To get the next page, pass `next` as the `after` parameter."""

    changes: list[Change]
    next: int | None


class DeployManifest(Struct, forbid_unknown_fields=True):
    """The archive member `.dagagent/change.json`. Like the names of members, its paths are relative to `prefix`."""

    delete: list[str] = []
    expect: dict[str, Sha256 | None] = {}
    unchanged: dict[str, Sha256] = {}


class Problem(Struct, frozen=True):
    """An error in one file. `line` is the line number, or null if it is unknown or does not apply."""

    path: str
    line: int | None
    message: str


class Failure(Struct, omit_defaults=True):
    """An error response in the format of RFC 9457.

    `error` is Airflow's import error, and `restored` is the parse state of the restored files after an undo.
    """

    title: str
    status: int
    code: str
    detail: str
    problems: list[Problem] = []
    state: State | None = None
    error: str | None = None
    restored: State | None = None
    change: int | None = None
    trial: TrialResult | None = None
    removed_dags: list[str] = []
    exposed_dags: list[str] = []
    """The DAGs that Airflow had loaded from the change before it was undone."""
    later_changes: list[int] = []
    warnings: list[str] = []
    max_wait: float | None = None


class Link(Struct, frozen=True):
    """The status of the agent's connection to Airflow. `problem` can be set even if `link` is `up`."""

    link: Literal["up", "down", "connecting", "none"]
    version: str | None = None
    dag_processor: str | None = None
    problem: str | None = None


class Health(Struct):
    """The health of the agent.

    `status` depends only on whether the dags directory is writable. `files` is the number of files in each parse state,
    or null during the initial scan.
    """

    status: Literal["healthy", "unhealthy"]
    problem: str | None
    version: str
    airflow: Link
    checker: CheckerStatus
    files: dict[str, int] | None
