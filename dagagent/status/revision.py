"""The revision of a file, which is the unit that has a parse status."""

from collections.abc import Mapping
from dataclasses import dataclass

from dagagent.analysis.dependency_graph import ModuleClassification, Role
from dagagent.analysis.discovery import SkipReason
from dagagent.clock import NEVER
from dagagent.filesystem.entries import IndexEntry
from dagagent.paths import DagPath
from dagagent.status.snapshot import ParseObservation

type TaskIdsByDag = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True, eq=False, slots=True)
class FileRevision:
    """One version of a file and of all its dependencies. A write to any of them starts a new revision."""

    path: DagPath
    entry: IndexEntry | None
    """The file's index entry, or None if this revision is the file's removal."""
    classification: ModuleClassification
    written_at: float
    """An upper bound on the time of the last write to the file or a dependency, on the agent's monotonic clock."""
    role: Role = "helper"
    """The role in `classification`, unless a trial or Airflow's results have shown another."""
    dag_ids: tuple[str, ...] = ()
    """The DAG ids that the file is expected to define. For a removed file, those that it may have defined."""
    skip_reason: SkipReason | None = None
    """Why Airflow does not parse the file, or None if it does."""
    skipped_since: float = NEVER
    """The time since which `skip_reason` applies. Only a parse that started later contradicts it."""
    overridden_skip_reason: SkipReason | None = None
    """The skip reason that the agent assumed until Airflow reported a DAG or an import error for the file."""
    path_was_new: bool = False
    """Whether Airflow had no earlier content at `path` to parse, so that every new result is for this revision."""
    has_fresh_mtime: bool = False
    """Whether the agent has just written the file itself, so that its mtime gives it priority in Airflow's queue."""
    existed_at_startup: bool = False
    """Whether the revision was already in the dags directory when the agent started."""
    was_live_before_restart: bool = False
    """Whether the status cache of the previous agent process lists the revision as `live`."""
    is_already_serialized: bool = False
    """Whether the dags directory is again as it was when the file was last `live`, with nothing serialized since."""
    has_no_dag: bool = False
    """Whether a trial has shown that the file defines no DAG."""
    passed_trial: bool = False
    granted_access_in_trial: bool = False
    """Whether a DAG had an `access_control` in the trial."""
    trial_task_ids: TaskIdsByDag | None = None
    """The task ids of each DAG in the trial of this content, which Airflow must serve. None if there was no trial."""
    had_task_mismatch: bool = False
    """Whether the same content was already `unconfirmed` because Airflow's tasks differed from the trial's."""
    is_fallible_helper: bool = False
    """For a helper: whether Airflow parses it, and that parse can produce an import error."""
    was_unconfirmed: bool = False
    """Whether the same source has already timed out, or has produced no DAG in a trial."""
    new_task_ids: frozenset[str] = frozenset()
    """The task ids that the file certainly defines, and that the previous revision did not."""

    @property
    def may_grant_access(self) -> bool:
        """Whether a DAG of the file may have an `access_control`."""
        if self.passed_trial:
            return self.granted_access_in_trial
        return self.classification.role != "static" or self.classification.may_grant_access

    def was_parsed_in(self, observation: ParseObservation) -> bool:
        """Return whether the parse of `observation` certainly read this revision: the first condition for `live`."""
        if self.was_live_before_restart or observation.started_after >= self.written_at:
            return True
        return self.path_was_new and observation.first_seen_at >= self.written_at
