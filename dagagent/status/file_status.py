"""The immutable status of one file, and the mutable reference through which the tracker publishes it."""

from dataclasses import dataclass

from dagagent.clock import NEVER
from dagagent.models import State
from dagagent.status.evaluator import ParseStatus, Pending, Unconfirmed, UnconfirmedCause
from dagagent.status.progress import ParseProgress
from dagagent.status.revision import FileRevision, TaskIdsByDag

# All files share these initial values, instead of allocating their own.
NO_PROGRESS = ParseProgress()
NO_DROPPED_DAGS: frozenset[tuple[str, float]] = frozenset()
INITIAL_STATUS = Pending("waiting for Airflow to parse the file", min_parse_timestamp=NEVER)


@dataclass(frozen=True, eq=False, slots=True)
class FileStatus:
    """A revision with its progress and parse status at one time, and the values inherited from earlier revisions."""

    revision: FileRevision
    progress: ParseProgress = NO_PROGRESS
    parse_status: ParseStatus = INITIAL_STATUS
    serialized_fingerprint: int | None = None
    """The fingerprint of the dags directory when Airflow last serialized the file's DAGs, or None if it is unknown."""
    previous_state: State | None = None
    """The latest state other than `pending` of an earlier revision."""
    dropped_dags: frozenset[tuple[str, float]] = NO_DROPPED_DAGS
    """The id and parse timestamp of each DAG that an earlier revision removed. Airflow keeps it active for minutes."""

    @property
    def is_parsed(self) -> bool:
        """Whether the file exists, and Airflow parses it."""
        return self.revision.entry is not None and self.revision.skip_reason is None

    @property
    def dag_ids(self) -> set[str]:
        """The ids of the DAGs that the file defines. If `has_unknown_dags`, those that it was last known to define."""
        revision = self.revision
        if self.parse_status.dags:
            return {dag.dag_id for dag in self.parse_status.dags}
        results = (dag.result for dag in self.progress.dags)
        dag_ids = {result.key for result in results if (result.key, result.timestamp) not in self.dropped_dags}
        if revision.role != "computed" and not revision.existed_at_startup:
            dag_ids.intersection_update(revision.dag_ids)
        if self.parse_status.state is State.PENDING and not dag_ids:
            return set(revision.dag_ids)
        return dag_ids

    @property
    def has_unknown_dags(self) -> bool:
        """Whether this revision may have removed DAGs, and neither its source nor a parse has shown which."""
        is_unparsed = self.parse_status.state is State.PENDING and not self.parse_status.dags
        return is_unparsed and self.revision.role == "computed" and bool(self.progress.dags)

    @property
    def unmatched_task_ids(self) -> TaskIdsByDag | None:
        """The task ids of the trial, or None if there was no trial or Airflow has served them."""
        return None if self.progress.has_matched_trial else self.revision.trial_task_ids

    @property
    def has_task_mismatch(self) -> bool:
        """Whether the latest status of this content other than `pending` is a difference from the trial."""
        if isinstance(self.parse_status, Unconfirmed):
            return self.parse_status.cause is UnconfirmedCause.TASK_MISMATCH
        return self.parse_status.state is State.PENDING and self.revision.had_task_mismatch

    @property
    def last_state(self) -> State | None:
        """The latest state other than `pending` of any revision of the file, or None if there is none."""
        return self.previous_state if self.parse_status.state is State.PENDING else self.parse_status.state


@dataclass(eq=False, slots=True, weakref_slot=True)
class TrackedFile:
    """The identity of one revision over time. Only the tracker assigns `status`."""

    status: FileStatus

    @property
    def revision(self) -> FileRevision:
        """The revision in the current status."""
        return self.status.revision

    @property
    def progress(self) -> ParseProgress:
        """The progress in the current status."""
        return self.status.progress

    @property
    def parse_status(self) -> ParseStatus:
        """The parse status in the current status."""
        return self.status.parse_status
