"""The change log: one JSON file for each change, whose file name encodes the phase of the change.

    .open/7.applying ──► .open/7.waiting ──► .changes/7
            │                   │
            └───────────────────┴──► .open/7.undoing ──► .changes/7.undone

A record has four roles. It is the write-ahead log while its change is applied. It stores the undo policy while the
change waits for Airflow's parse status. It informs other agents of the files that were written. Finally, it is an entry
of the change log. A phase transition is a rename, so it is atomic and needs no free space.
"""

import os
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from dagagent.filesystem import operations
from dagagent.models import ChangeOutcome, DagChange, Outcome, Problem, TrialResult
from dagagent.paths import ROOT, DagPath, get_parent, join

type Phase = Literal["applying", "waiting", "undoing", "applied", "undone"]

_PATH_TEMPLATES: dict[Phase, str] = {
    "applying": ".open/{}.applying",
    "waiting": ".open/{}.waiting",
    "undoing": ".open/{}.undoing",
    "applied": ".changes/{}",
    "undone": ".changes/{}.undone",
}
"""The path of a record in each phase, relative to `.dagagent/`.

The order is that of the transitions, so a reader without the lock cannot miss a record that is renamed concurrently.
"""


class FileOperation(Struct, frozen=True, omit_defaults=True):
    """The creation, update or deletion of one file by a change.

    The JSON keys are part of the on-disk format, so `msgspec.field(name=...)` preserves those that differ from the
    attribute names. Decoding ignores unknown keys: with another key, existing records would silently lose the value.
    """

    path: DagPath
    old_sha256: str | None = msgspec.field(default=None, name="before")
    """The hash of the previous content, or None if the file is created."""
    new_sha256: str | None = msgspec.field(default=None, name="after")
    """The hash of the new content, or None if the file is deleted."""
    was_executable: bool = False
    staged_name: str | None = msgspec.field(default=None, name="staged")
    """The staged file with the new content, relative to `.dagagent/`. It exists until the operation is applied."""
    version_name: str | None = msgspec.field(default=None, name="version")
    """The name under which the previous content is stored, relative to the history directory."""
    size: int = 0
    """The size of the new content, in bytes."""
    is_executable: bool | None = None
    """Whether the new content is executable. None for a deletion, and in a record of release 0.2.0."""

    @property
    def outcome(self) -> Outcome:
        """Whether the operation creates, updates or deletes its file."""
        if self.new_sha256 is None:
            return "deleted"
        return "created" if self.old_sha256 is None else "updated"


class DependencyHold(Struct, frozen=True):
    """The files of a waiting change that a later write depends on, and that an undo must therefore retain.

    `change_id` has the JSON key `by`, because the on-disk format requires it. With another key, existing records
    could not be decoded.
    """

    change_id: int | None = msgspec.field(name="by")
    """The id of the later change, or None if the later write was a no-op."""
    paths: list[DagPath]


class UndoPolicy(Struct, frozen=True, omit_defaults=True):
    """The data that any agent needs to wait for the parse status of a change, and to confirm or undo the change.

    The JSON keys are part of the on-disk format, so `msgspec.field(name=...)` preserves those that differ from the
    attribute names. Decoding ignores unknown keys: with another key, existing records would silently lose the value.
    """

    deadline: float
    """The Unix time until which the change can be undone. Unlike a monotonic time, it is valid in another process."""
    undo_trigger_paths: list[DagPath] = msgspec.field(default_factory=list, name="blamable")
    """The files whose failure undoes the change."""
    dags_before: dict[DagPath, list[str]] = {}
    """The DAG ids that Airflow reported, before the change, for each file that the change writes or affects."""
    unknown_baselines: list[DagPath] = []
    """The files for which `dags_before` may still contain DAGs that an earlier change removed."""
    old_failures: list[DagPath] = []
    """The files that were already failing before the change."""
    baseline_errors: dict[DagPath, list[str]] = {}
    """The signatures of the error that each unchanged file had in the trial without the change."""
    timed_out_paths: list[DagPath] = []
    """The files that had DAGs before the change, and whose parse did not end in the trial."""
    principal_prefix: DagPath = msgspec.field(default=ROOT, name="visible")
    """The prefix to which the principal that made the change is restricted."""
    allows_duplicate_dag_ids: bool = msgspec.field(default=False, name="may_share_ids")
    allows_mass_removal: bool = msgspec.field(default=False, name="may_remove_most")
    unpause_paths: list[DagPath] = msgspec.field(default_factory=list, name="unpause")
    """The files whose new DAGs have not been unpaused yet."""


class ChangeRecord(Struct, omit_defaults=True):
    """The persistent record of one change.

    Copies of a record share their lists and dicts, so assign a field instead of mutating its value.

    The JSON keys are part of the on-disk format, so `msgspec.field(name=...)` preserves those that differ from the
    attribute names. Decoding ignores unknown keys: with another key, existing records would silently lose the value,
    or fail to decode if the field is required.
    """

    id: int
    time: float
    """The Unix time of the commit."""
    principal_name: str = msgspec.field(name="who")
    action: str
    owner: str
    """The `StagingArea.owner` of the agent that waits for the parse status."""
    operations: list[FileOperation] = msgspec.field(name="steps")
    prefix: DagPath = ROOT
    message: str | None = None
    reverted_id: int | None = msgspec.field(default=None, name="reverts")
    """The id of the change that this change reverts."""
    idempotency_key: str | None = msgspec.field(default=None, name="key")
    """The method, raw path and `Idempotency-Key` header of the request, separated by spaces."""
    request_digest: str | None = None
    """A hash of the remainder of the request, if `idempotency_key` is set."""
    undo_policy: UndoPolicy | None = msgspec.field(default=None, name="terms")
    created_directories: list[DagPath] = msgspec.field(default_factory=list, name="made_folders")
    """The directories that the change creates, parents before children."""
    removed_directories: list[DagPath] = []
    """The directories that the deletions leave empty, children before parents."""
    trial: TrialResult | None = None
    dag_changes: list[DagChange] = []
    removed_dags: list[str] = []
    dag_files: dict[str, list[DagPath]] = {}
    """The files that define or defined each DAG in `dag_changes`, `removed_dags` and `exposed_dags`."""
    file_reads: dict[DagPath, list[str]] = msgspec.field(default_factory=dict, name="reads")
    """The read set of each file that the trial parsed."""
    holds: list[DependencyHold] = msgspec.field(default_factory=list, name="pins")
    undo_cause: str | None = msgspec.field(default=None, name="cause")
    """The error code of the failure that requires an undo."""
    problems: list[Problem] = []
    exposed_dags: list[str] = []
    retained_paths: list[DagPath] = msgspec.field(default_factory=list, name="spared")
    """The files that the undo does not restore, because a later write depends on them."""
    phase: Phase = "applying"
    """Derived from the name of the record file, and not stored in its content."""

    @property
    def outcome(self) -> ChangeOutcome:
        """The phase if it is final, and `waiting` otherwise."""
        return self.phase if self.phase in ("applied", "undone") else "waiting"

    @property
    def is_aborted(self) -> bool:
        """Whether the change was undone because a file operation failed, and so never took effect."""
        return self.phase == "undone" and not self.undo_cause

    @property
    def paths(self) -> list[DagPath]:
        """The path of each operation, in the order of application."""
        return [operation.path for operation in self.operations]

    def get_dag_files(self) -> dict[str, list[DagPath]]:
        """Return the files of each DAG that this change names, by DAG id.

        Release 0.2.0 did not store `dag_files`. The fallback is the common parent directory of all affected files.
        """
        dag_ids = {*self.removed_dags, *self.exposed_dags, *(change.dag_id for change in self.dag_changes)}
        if dag_ids <= self.dag_files.keys():
            return self.dag_files
        affected_paths = self.paths
        if self.undo_policy:
            affected_paths = [*affected_paths, *self.undo_policy.undo_trigger_paths, *self.undo_policy.dags_before]
        common_directory = join(os.path.commonpath(map(get_parent, affected_paths)), "")
        return {dag_id: self.dag_files.get(dag_id, [common_directory]) for dag_id in dag_ids}


_decode_record = msgspec.json.Decoder(ChangeRecord).decode


class ChangeLog:
    """Reads and writes the record files. Only the methods that modify a file require the state lock."""

    def __init__(self, state_path: str, allocate_path: Callable[[], str]) -> None:
        self.open_directory = f"{state_path}/.open"
        self.final_directory = f"{state_path}/.changes"
        self._state_path = state_path
        self._allocate_path = allocate_path
        self._waiting_cache: dict[int, tuple[bytes, ChangeRecord]] = {}
        """The JSON and the decoded record of each waiting change. Every write request reads all of these records."""

    def read_record(self, change_id: int) -> ChangeRecord | None:
        """Return the record of `change_id` in its current phase, or None if it does not exist."""
        for phase in _PATH_TEMPLATES:
            data = operations.read_file(self._get_record_path(change_id, phase))
            if data is None:
                continue
            cached_data, record = self._waiting_cache.pop(change_id, (None, None))
            if record is None or data != cached_data:
                record = _decode_record(data)
            if phase == "waiting":
                self._waiting_cache[change_id] = (data, record)
            return msgspec.structs.replace(record, phase=phase)
        return None

    def iter_newest_first(self, newest_id: int, oldest_id: int = 1) -> Iterator[ChangeRecord]:
        """Iterate over the existing records from `newest_id` down to `oldest_id`, both inclusive."""
        change_ids = range(newest_id, max(oldest_id, 1) - 1, -1)
        return filter(None, map(self.read_record, change_ids))

    def write_record(self, record: ChangeRecord) -> None:
        """Write `record` atomically to the file for its phase."""
        # The default phase is omitted from the JSON.
        data = msgspec.json.encode(msgspec.structs.replace(record, phase="applying"))
        record_path = self._get_record_path(record.id, record.phase)
        operations.write_atomically(record_path, data, self._allocate_path())

    def set_phase(self, record: ChangeRecord, phase: Phase) -> None:
        """Rename the file of `record` to its name in `phase`, and update `record.phase`."""
        os.rename(self._get_record_path(record.id, record.phase), self._get_record_path(record.id, phase))
        record.phase = phase

    def remove_record(self, change_id: int) -> None:
        """Delete the record of `change_id` if it is in a final phase. Errors are ignored."""
        for phase in ("applied", "undone"):
            operations.discard_file(self._get_record_path(change_id, phase))

    def list_ids(self, directory: str) -> set[int]:
        """Return the change ids that have a file in `directory`, which is `open_directory` or `final_directory`.

        On NFS, the directory listing may be stale.
        """
        stems = (name.partition(".")[0] for name in operations.list_directory(directory))
        return {int(stem) for stem in stems if stem.isdecimal()}

    def _get_record_path(self, change_id: int, phase: Phase) -> str:
        return f"{self._state_path}/{_PATH_TEMPLATES[phase].format(change_id)}"
