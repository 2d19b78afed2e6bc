"""The immutable values that the file index stores and publishes. They can be shared between threads."""

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from dagagent import hashing
from dagagent.analysis.dependency_graph import ModuleClassification
from dagagent.analysis.discovery import SkipReason
from dagagent.analysis.file_analysis import FileAnalysis
from dagagent.paths import DagPath


class IndexEntry(Struct, frozen=True, array_like=True, gc=False):
    """The hash, metadata and static analysis of a file at the time when it was last read."""

    sha256: str | None
    """None if the file is unreadable."""
    size: int
    modified_at: float
    """The mtime, limited to the ctime because an mtime can be in the future."""
    changed_at: float
    """The ctime when this content was first read, which is an upper bound on the time when it was written."""
    is_executable: bool
    inode: int
    stat_signature: int
    target: DagPath
    """The path of the file with all symlinks resolved."""
    analysis: FileAnalysis

    @classmethod
    def from_stat(
        cls, sha256: str | None, stat_result: os.stat_result, target: DagPath, analysis: FileAnalysis
    ) -> IndexEntry:
        """Return an entry with `sha256`, `target`, `analysis` and the metadata in `stat_result`."""
        return cls(
            sha256=sha256,
            size=stat_result.st_size,
            modified_at=min(stat_result.st_mtime, stat_result.st_ctime),
            changed_at=stat_result.st_ctime,
            is_executable=hashing.is_executable(stat_result),
            inode=stat_result.st_ino,
            stat_signature=compute_stat_signature(stat_result),
            target=target,
            analysis=analysis,
        )

    def is_current(self, stat_result: os.stat_result, target: DagPath) -> bool:
        """Return whether `stat_result` and `target` match this entry. After a read error, an entry is never current."""
        if self.sha256 is None:
            return False
        return self.stat_signature == compute_stat_signature(stat_result) and self.target == target


type EntryChanges = Mapping[DagPath, IndexEntry | None]
"""The new entry of each changed path, or None for a deleted file."""


def get_sha256(entry: IndexEntry | None) -> str | None:
    """Return the content hash of `entry`, or None if the file is missing or unreadable."""
    return entry.sha256 if entry else None


def compute_stat_signature(stat_result: os.stat_result) -> int:
    """Return a hash of the inode, size, mtime and ctime in `stat_result`, to detect a change without a read."""
    return hash((stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns))


class AffectedFile(NamedTuple):
    """The state of a file after a change that may alter its parse result."""

    entry: IndexEntry | None
    """None if the file was deleted."""
    skip_reason: SkipReason | None
    classification: ModuleClassification

    @property
    def is_parsed(self) -> bool:
        """Whether the file exists, and Airflow parses it."""
        return self.entry is not None and self.skip_reason is None


class IndexModification(NamedTuple):
    """One change to the index, in the form in which a trial compares it with its read sets."""

    read_set_keys: set[str]
    """The changed files and directories and, with a trailing slash, the directories whose listing has changed."""
    affected_paths: Collection[DagPath]
    """The files whose parse result may have changed, according to the dependency graph."""


class TrialFileResult(NamedTuple):
    """The DAGs that one file defined in a trial."""

    task_ids: Mapping[str, tuple[str, ...]]
    """The sorted task ids of each DAG, by DAG id."""
    grants_access: bool
    """Whether any of the DAGs has an `access_control`."""

    @property
    def dag_ids(self) -> tuple[str, ...]:
        """The sorted ids of the DAGs."""
        return tuple(sorted(self.task_ids))


@dataclass(frozen=True)
class IndexEvent:
    """Notifies the listener of the index that the parse results of `affected_files` may have changed."""

    affected_files: Mapping[DagPath, AffectedFile]
    changed_paths: Collection[DagPath] = ()
    """The affected files that were created, modified or deleted themselves."""
    written_paths: Collection[DagPath] = ()
    """The subset of `changed_paths` that this agent has just written."""
    created_paths: Collection[DagPath] = ()
    """The subset of `written_paths` that is new, so that Airflow cannot have parsed it before the change."""
    fingerprints: tuple[int, int] | None = None
    """A hash of the paths and content of all indexed files, before and after the change."""
    trial_results: Mapping[DagPath, TrialFileResult] = field(default_factory=dict)
    occurred_at: float = field(default_factory=time.monotonic)
