"""The checker's messages, as validated structs. `dagagent.airflow_runtime.protocol` defines their JSON keys."""

from msgspec import Struct, field

from dagagent.paths import DagPath


class Registration(Struct):
    """The announcement of a running checker, with its protocol version and its Airflow's options."""

    protocol: int
    settings: dict[str, str]


class DagSummary(Struct, frozen=True):
    """One parsed DAG. `digest` is a hash of everything that Airflow would store."""

    tasks: list[str]
    schedule: str | None
    digest: str
    grants_access: bool
    """Whether the DAG sets `access_control`."""


class FileParseResult(Struct, frozen=True):
    """The result of parsing one file."""

    dags: dict[str, DagSummary] = {}
    error: str | None = None
    is_unstorable: bool = field(default=False, name="unstorable")
    """Whether `error` is from a step after the import, so that the file would harm the DAG processor or scheduler."""
    foreign_dags: dict[str, str] = {}
    """The name of the other bundle that has an active DAG with the same id, by DAG id."""
    warnings: list[str] = []
    """The reasons why a DAG may be unable to run, although it parses."""
    inconclusive_reason: str | None = field(default=None, name="doubt")
    """Why the DAG processor might get a different result."""
    read_paths: list[str] = field(default_factory=list, name="reads")
    """The paths that the file's code accessed. A directory that it listed ends with a slash."""
    lookup_paths: list[str] | None = field(default=None, name="lookups")
    """The rest of the read set, from the import system and Airflow. None if the parse ended without reporting it."""
    logged_errors: list[str] = field(default_factory=list, name="logged")
    """The exceptions that the file's code caught and logged."""


class JobResult(Struct):
    """The results with the change (`after`) and without it (`before`). A file is missing if the job timed out."""

    after: dict[DagPath, FileParseResult] = {}
    before: dict[DagPath, FileParseResult] = {}
    blocked_baselines: list[DagPath] = []
    """The files whose parse without the change had run for over a second when the job timed out."""
