"""A cache of the index and of the parse statuses, so that a restart does not have to compute them again.

The file is in the JSON Lines format: a `StatusCache` without its entries, and then one line for each entry. A single
buffer for all entries would remain in the memory of the process after use.
"""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Callable, Collection
from importlib import resources
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec import Struct

from dagagent import __version__
from dagagent.analysis.file_analysis import PYTHON_VERSION
from dagagent.analysis.module_summary import is_reserved_module_name
from dagagent.clock import Clock, convert_from_unix_time
from dagagent.filesystem import operations
from dagagent.filesystem.entries import IndexEntry, IndexEvent
from dagagent.filesystem.index import FileIndex
from dagagent.models import State
from dagagent.paths import DagPath
from dagagent.settings import Settings
from dagagent.status.file_status import TrackedFile
from dagagent.status.revision import TaskIdsByDag
from dagagent.status.tracker import StatusTracker

CACHE_FILE_NAME = ".cache"
FIRST_SAVE_DELAY = 6.0
SAVE_INTERVAL = 60.0
MISMATCH_CHECK_INTERVAL = 2.0


class StatusCache(Struct):
    """The index entries and the parse statuses at one point in time.

    Without it, the agent verifies every file again, as if it had had no trial.
    """

    cache_key: str = ""
    """The code and the settings that produced the cache. It is valid only while they are unchanged."""
    entry_count: int = 0
    """Detects a cache file that a crash has truncated."""
    entries: dict[DagPath, IndexEntry] = {}
    live_paths: set[DagPath] = set()
    paths_without_dags: set[DagPath] = set()
    """The files in which a trial found no DAG."""
    file_reads: dict[DagPath, list[str]] = {}
    unmatched_task_ids: dict[DagPath, TaskIdsByDag] = {}
    """The task ids of each trial that Airflow has not served yet."""
    mismatched_paths: set[DagPath] = set()
    """The files that are `unconfirmed` for that reason."""


@functools.cache
def _hash_analysis_code() -> str:
    """Return a hash of the package `analysis`. Two installations from git may differ in it at the same version."""
    modules = sorted(resources.files("dagagent.analysis").iterdir(), key=lambda module: module.name)
    return hashlib.sha256(b"".join(module.read_bytes() for module in modules if module.is_file())).hexdigest()


def _compute_cache_key(settings: Settings) -> str:
    """Return a description of everything that the cached results depend on, other than the files."""
    limits = (settings.max_source_size, settings.max_archive_size, settings.max_archive_members)
    code_version = f"{__version__} {_hash_analysis_code()} {PYTHON_VERSION}"
    return f"{code_version} {limits} {settings.max_check_memory} {settings.airflow_url} {settings.bundle}"


def load_cache(state_path: str, settings: Settings) -> StatusCache:
    """Return the cache in the directory `state_path`, or an empty one if it is unreadable or invalid for `settings`."""
    with contextlib.suppress(OSError, ValueError), open(f"{state_path}/{CACHE_FILE_NAME}", "rb") as file:
        cache = msgspec.json.decode(file.readline(), type=StatusCache)
        entry_decoder = msgspec.json.Decoder(tuple[DagPath, IndexEntry])
        cache.entries = dict(map(entry_decoder.decode, file))
        if cache.cache_key == _compute_cache_key(settings) and cache.entry_count == len(cache.entries):
            return cache
    return StatusCache()


def save_cache(state_path: str, settings: Settings, cache: StatusCache, temporary_path: str) -> None:
    """Write `cache` for `settings` to the directory `state_path`, atomically through `temporary_path`.

    Entries with an incomplete analysis are omitted, so that they are analyzed again after a restart.

    Any `OSError` is ignored.
    """
    entries = [(path, entry) for path, entry in cache.entries.items() if not entry.analysis.is_incomplete]
    header = msgspec.structs.replace(
        cache, cache_key=_compute_cache_key(settings), entry_count=len(entries), entries={}
    )
    lines = (msgspec.json.encode(value) + b"\n" for value in chain([header], entries))
    with contextlib.suppress(OSError):
        operations.write_atomically(f"{state_path}/{CACHE_FILE_NAME}", lines, temporary_path, durable=False)


class InitialFiles(NamedTuple):
    """The result of the initial scan, with the cached statuses that are still valid."""

    event: IndexEvent
    written_at: dict[DagPath, float]
    """The latest time at which each file, or a file that it depends on, can have been written."""
    live_paths: set[DagPath]
    paths_without_dags: set[DagPath]
    unmatched_task_ids: dict[DagPath, TaskIdsByDag]
    mismatched_paths: set[DagPath]


class StatusCacheManager:
    """Restores the index and the statuses from the cache at startup, and saves them when they change."""

    def __init__(
        self,
        index: FileIndex,
        tracker: StatusTracker,
        settings: Settings,
        allocate_path: Callable[[], str],
        clock: Clock,
    ) -> None:
        self._index = index
        self._tracker = tracker
        self._settings = settings
        self._allocate_path = allocate_path
        self._clock = clock
        self._state_path = index.dags_directory.state_path
        self._saved_cache: StatusCache | None = None

    def load_initial_files(self, volume_clock_lag: float) -> InitialFiles:
        """Fill the index from the cache and a scan, and return its files.

        The volume's clock is `volume_clock_lag` seconds behind the agent's.
        """
        index, cache = self._index, load_cache(self._state_path, self._settings)
        index.apply_changes(cache.entries)
        index.record_file_reads(cache.file_reads)
        events: list[IndexEvent] = []
        index.listener = events.append
        index.scan_directory()
        outdated_paths = {path for event in events for path in event.affected_files}
        index.invalidate_files(list(index.entries))  # This emits one event that covers every file.
        initial_event = events[-1]
        return InitialFiles(
            event=initial_event,
            written_at=self._estimate_write_times(initial_event, cache.entries.keys(), volume_clock_lag),
            live_paths=cache.live_paths - outdated_paths,
            paths_without_dags=cache.paths_without_dags - outdated_paths,
            unmatched_task_ids={
                path: task_ids for path, task_ids in cache.unmatched_task_ids.items() if path not in outdated_paths
            },
            mismatched_paths=cache.mismatched_paths - outdated_paths,
        )

    def _estimate_write_times(
        self, event: IndexEvent, cached_paths: Collection[DagPath], volume_clock_lag: float
    ) -> dict[DagPath, float]:
        """Return for each indexed file an upper bound on the time of its last change.

        A file that is skipped or depends on other files gets the time of the last change in the whole directory. The
        time of a deletion is unknown, so that is the current time if one of `cached_paths` is missing.
        """
        entries, now = self._index.entries, self._clock()
        offset = convert_from_unix_time(volume_clock_lag, self._clock)
        changed_at = {path: min(now, entry.changed_at + offset) for path, entry in entries.items()}
        has_deletion = any(path not in changed_at for path in cached_paths)
        last_change_at = now if has_deletion else max(changed_at.values(), default=now)
        skipped_paths = {path for path, affected_file in event.affected_files.items() if affected_file.skip_reason}
        return {
            path: changed_at[path] if _is_self_contained(entry) and path not in skipped_paths else last_change_at
            for path, entry in entries.items()
        }

    async def save_periodically(self) -> None:
        """Call `save_if_changed` every `SAVE_INTERVAL` seconds, until the task is cancelled.

        A new difference from a trial is saved earlier, because its loss in a crash would cause a false `live`.
        """
        await asyncio.sleep(FIRST_SAVE_DELAY)
        while True:
            saved_files, due_at = self._find_mismatched_files(), self._clock() + SAVE_INTERVAL
            await self.save_if_changed()
            while self._clock() < due_at and self._find_mismatched_files() <= saved_files:
                await asyncio.sleep(MISMATCH_CHECK_INTERVAL)

    def _find_mismatched_files(self) -> set[TrackedFile]:
        """Return the files in which a comparison has found DAGs or tasks that differ from those of the trial."""
        return {
            tracked_file
            for tracked_file in (*self._tracker.pending_files, *self._tracker.monitored_files)
            if tracked_file.progress.task_mismatch or tracked_file.status.has_task_mismatch
        }

    async def save_if_changed(self) -> None:
        """Write the cache, unless its content is the same as at the last call."""
        # The entries come from the tracker, and not from the index, so that they are consistent with the statuses.
        cache = StatusCache()
        for path, tracked_file in self._tracker.files.items():
            revision = tracked_file.revision
            if revision.entry:
                cache.entries[path] = revision.entry
            if tracked_file.parse_status.state is State.LIVE:
                cache.live_paths.add(path)
            if revision.has_no_dag:
                cache.paths_without_dags.add(path)
            if (task_ids := tracked_file.status.unmatched_task_ids) is not None:
                cache.unmatched_task_ids[path] = task_ids
            if tracked_file.status.has_task_mismatch:
                cache.mismatched_paths.add(path)
        cache.file_reads = await asyncio.to_thread(self._index.get_file_reads)
        if cache != self._saved_cache:
            self._saved_cache = cache
            await asyncio.to_thread(save_cache, self._state_path, self._settings, cache, self._allocate_path())


def _is_self_contained(entry: IndexEntry) -> bool:
    """Return whether the file of `entry` neither imports nor reads another file of the dags directory."""
    summary = entry.analysis.summary
    has_only_reserved_imports = all(is_reserved_module_name(name.partition(".")[0]) for name in summary.imports)
    return has_only_reserved_imports and not summary.on_import.read_patterns
