"""The in-memory index of the dags directory, with the dependency graph of its files.

Worker threads modify the index under its lock. The event loop never queries the dependency graph: it receives
everything that it needs about a change in an immutable `IndexEvent`.
"""

import bisect
import contextlib
import os
import stat
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import batched

from msgspec import structs

from dagagent import hashing, paths
from dagagent.analysis.analyzer import AnalysisResult, FileAnalyzer, ReadFailure
from dagagent.analysis.dependency_graph import DependencyGraph, ModuleClassification
from dagagent.analysis.discovery import UNREADABLE, DiscoveryConfig, DiscoveryFilter, SkipReason
from dagagent.analysis.file_analysis import DATA_FILE_ANALYSIS, FileAnalysis
from dagagent.errors import ApiError
from dagagent.filesystem import bytecode, operations
from dagagent.filesystem.dags_directory import DagsDirectory
from dagagent.filesystem.entries import (
    AffectedFile,
    EntryChanges,
    IndexEntry,
    IndexEvent,
    IndexModification,
    TrialFileResult,
    compute_stat_signature,
    get_sha256,
)
from dagagent.hashing import HashedFile
from dagagent.paths import DagPath

SCAN_BATCH_SIZE = 1000
"""The number of files that a scan refreshes between two checks of `FileIndex.is_closing`."""
MAX_REHASH_SIZE = 256 << 10
"""A refresh hashes a file of up to this many bytes even if its metadata is unchanged.

The resolution of file timestamps is too coarse to reveal every edit.
"""


class FileIndex:
    """The entries of all managed files by path. A file that is reachable through symlinks has an entry for each path.

    `listener` receives every `IndexEvent`, in the thread that caused it and with the lock held. Setting `is_closing`
    makes scans skip their remaining batches.
    """

    def __init__(
        self, dags_directory: DagsDirectory, analyzer: FileAnalyzer, discovery_config: DiscoveryConfig
    ) -> None:
        self.dags_directory = dags_directory
        self.entries: dict[DagPath, IndexEntry] = {}
        self.discovery = DiscoveryFilter(discovery_config)
        self.listener: Callable[[IndexEvent], object] = lambda event: None
        self.is_closing = False
        self._analyzer = analyzer
        self._graph = DependencyGraph()
        self._paths_by_dag_id: dict[str, tuple[DagPath, ...]] = {}
        """The files that define each DAG id unconditionally, according to static analysis."""
        self._symlink_targets: dict[DagPath, DagPath] = {}
        """The target of each symlink to a file or a directory."""
        self._unmanaged_entries: dict[DagPath, IndexEntry] = {}
        """The unmanaged source files, which can define duplicate DAG ids. Their entries have no hash."""
        self._file_counts: Counter[DagPath] = Counter()
        """The number of entries under each directory, at any depth."""
        self._sorted_paths: list[DagPath] | None = None
        """The sorted keys of `entries`, computed on demand."""
        self._fingerprint = 0
        """The XOR of a hash of the path and content of every entry, which can be updated incrementally."""
        self._modification_queues: tuple[deque[IndexModification], ...] = ()
        """Replaced instead of mutated, so that the event loop needs no lock."""
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def record_modifications(self) -> Iterator[deque[IndexModification]]:
        """Yield a queue that receives every change to an entry during the context. Call this on the event loop."""
        queue: deque[IndexModification] = deque()
        self._modification_queues += (queue,)
        try:
            yield queue
        finally:
            self._modification_queues = tuple(other for other in self._modification_queues if other is not queue)

    def list_paths(self, prefix: DagPath, after: str = "") -> list[DagPath]:
        """Return the sorted paths of the files under the directory `prefix` that are greater than `after`."""
        with self._lock:
            self._sorted_paths = sorted_paths = self._sorted_paths or sorted(self.entries)
        start = bisect.bisect_right(sorted_paths, max(paths.join(prefix, ""), after))
        end = bisect.bisect_left(sorted_paths, prefix + "0") if prefix else None  # `0` is the character after `/`.
        return sorted_paths[start:end]

    def list_aliases(self, resolved_path: DagPath) -> list[DagPath]:
        """Return `resolved_path`, followed by the paths that resolve to it through a symlink."""
        aliases = [resolved_path]
        with self._lock:
            for symlink_path, target in self._symlink_targets.items():
                if paths.is_under(f"{resolved_path}/", target):
                    aliases.append(DagPath(symlink_path + resolved_path.removeprefix(target)))
        return aliases

    def find_static_definitions(self, dag_id: str, discovery: DiscoveryFilter) -> dict[DagPath, IndexEntry]:
        """Return the entries of the files that define `dag_id` unconditionally, and that `discovery` does not skip."""
        definitions = {}
        for path in self._paths_by_dag_id.get(dag_id, ()):
            entry = self.entries.get(path)
            if entry and not discovery.get_skip_reason(path, entry.analysis):
                definitions[path] = entry
        return definitions

    def find_unmanaged_definitions(self, dag_id: str) -> list[DagPath]:
        """Return the unmanaged files that define `dag_id` unconditionally, and that Airflow parses."""
        return [
            path
            for path, entry in self._unmanaged_entries.items()
            if dag_id in _get_unconditional_dag_ids(entry) and not self.discovery.get_skip_reason(path, entry.analysis)
        ]

    def find_import_closure(self, importer_paths: Iterable[DagPath]) -> set[DagPath]:
        """Return `importer_paths` and the modules that they import, directly or transitively."""
        with self._lock:
            return self._graph.find_import_closure(importer_paths)

    def classify_module(self, path: DagPath) -> ModuleClassification:
        """Return the classification of `path`, as a helper or a DAG file, in the current dependency graph."""
        with self._lock:
            return self._build_affected_files([path], {}, self.discovery)[path].classification

    def find_dependents(self, changed_paths: Collection[DagPath]) -> set[DagPath]:
        """Return `changed_paths` and the files whose parse results may depend on them."""
        with self._lock:
            return self._graph.find_dependents(changed_paths)

    def find_read_keys(self, reader_paths: Iterable[DagPath]) -> set[str]:
        """Return the keys of the files that a parse of `reader_paths` may read, as `DependencyGraph` defines them."""
        with self._lock:
            return self._graph.find_read_keys(reader_paths)

    def record_file_reads(self, file_reads: Mapping[DagPath, list[str]]) -> None:
        """Add `file_reads`, the paths that each file read during a trial, to the dependency graph."""
        with self._lock:
            for reader_path, read_paths in file_reads.items():
                self._graph.record_file_reads(reader_path, read_paths)

    def get_file_reads(self) -> dict[DagPath, list[str]]:
        """Return the reads that `record_file_reads` has recorded, by the path of the reading file."""
        with self._lock:
            return self._graph.get_file_reads()

    def scan_directory(self, directory: DagPath = paths.ROOT) -> None:
        """Synchronize the entries under `directory` with the disk. Files with unchanged metadata are not read."""
        missing_paths = set(self.list_paths(directory))
        stale_paths = []
        directory_symlinks = {}
        unmanaged_files = {}
        for path, target, stat_result in self.dags_directory.walk(directory):
            if target is None:
                unmanaged_files[path] = stat_result
            elif stat.S_ISDIR(stat_result.st_mode):
                directory_symlinks[path] = target
            else:
                missing_paths.discard(path)
                entry = self.entries.get(path)
                if entry is None or not entry.is_current(stat_result, target):
                    stale_paths.append(path)

        with self._lock:
            self._replace_directory_symlinks(directory, directory_symlinks)
        for batch in batched([*stale_paths, *missing_paths], SCAN_BATCH_SIZE, strict=False):
            if not self.is_closing:
                self.refresh_paths(batch)
        with self._lock:
            self._update_unmanaged_entries(unmanaged_files)

    def _replace_directory_symlinks(self, directory: DagPath, directory_symlinks: dict[DagPath, DagPath]) -> None:
        """Replace the symlinks to directories under `directory`. `_set_entry` maintains the symlinks to files."""
        retained_symlinks = {
            path: target
            for path, target in self._symlink_targets.items()
            if path in self.entries or not paths.is_under(path, directory)
        }
        self._symlink_targets = retained_symlinks | directory_symlinks

    def _update_unmanaged_entries(self, scanned_files: Mapping[DagPath, os.stat_result]) -> None:
        """Index the unmanaged `scanned_files`, and invalidate managed files that share a DAG id with a changed one."""
        # An existing file stays indexed even if this scan missed it: a later scan or one of another directory found it.
        entries = {
            path: entry for path, entry in self._unmanaged_entries.items() if os.path.isfile(self.dags_directory / path)
        }
        for path, stat_result in scanned_files.items():
            entry = self._unmanaged_entries.get(path)
            if entry is None or entry.stat_signature != compute_stat_signature(stat_result):
                entry = self._read_unmanaged_entry(path, stat_result)
            if entry is not None:
                entries[path] = entry

        changed_items = set(entries.items()) ^ set(self._unmanaged_entries.items())
        self._unmanaged_entries = entries
        dag_ids = {dag_id for _, entry in changed_items for dag_id in entry.analysis.summary.dag_ids}
        affected_paths = {path for dag_id in dag_ids for path in self._paths_by_dag_id.get(dag_id, ())}
        if affected_paths:
            self.invalidate_files(affected_paths)

    def _read_unmanaged_entry(self, path: DagPath, stat_result: os.stat_result) -> IndexEntry | None:
        """Analyze the unmanaged file `path` without hashing it, and return its entry, or None after a read error."""
        content = HashedFile(
            file_path=self.dags_directory / path, sha256="", size=stat_result.st_size, is_executable=None, is_zip=False
        )
        analysis = self._analyzer.analyze_files({path: content})[path]
        if isinstance(analysis, ReadFailure):
            return None
        return IndexEntry.from_stat(None, stat_result, path, analysis)

    def refresh_paths(self, stale_paths: Iterable[DagPath]) -> None:
        """Synchronize the entries of `stale_paths` with the disk, and notify the listener of any changes.

        The files are read and analyzed before the lock is acquired.
        """
        old_entries = {path: self.entries.get(path) for path in stale_paths}
        new_entries: dict[DagPath, IndexEntry | None] = {}
        contents = {}
        for path, old_entry in old_entries.items():
            new_entries[path], content = self._read_entry(path, old_entry)
            if content:
                contents[path] = content
        analyses = self.analyze_files(contents)

        with self._lock:
            changes: dict[DagPath, IndexEntry | None] = {}
            for path, entry in new_entries.items():
                old_entry = old_entries[path]
                # If another thread has replaced the entry in the meantime, its result is more recent.
                if entry is old_entry or self.entries.get(path) is not old_entry:
                    continue
                if entry and path in analyses:
                    entry = _attach_analysis(entry, analyses[path])
                if entry and old_entry and _is_same_file(entry, old_entry):
                    # Only metadata has changed, so the parse status remains valid and the listener is not notified.
                    self.entries[path] = structs.replace(
                        old_entry, stat_signature=entry.stat_signature, is_executable=entry.is_executable
                    )
                else:
                    changes[path] = entry
            self._remove_stale_bytecode(changes)
            self.apply_changes(changes)

    def _remove_stale_bytecode(self, changes: EntryChanges) -> None:
        """Delete the bytecode of the source files in `changes` whose size is unchanged.

        A manual edit may preserve both the size and the mtime, and Python would then continue to run the old code.
        """
        for path, new_entry in changes.items():
            old_entry = self.entries.get(path)
            if old_entry and new_entry and old_entry.size == new_entry.size and paths.is_source(path):
                bytecode.remove_cached_bytecode(self.dags_directory / new_entry.target)

    def _read_entry(self, path: DagPath, old_entry: IndexEntry | None) -> tuple[IndexEntry | None, HashedFile | None]:
        """Return the current entry of `path`, and the content that must be analyzed to complete it, if any.

        The entry is `old_entry` itself if the file is unchanged, None if it is missing, and has no hash if it is
        unreadable.
        """
        file_path = self.dags_directory / path
        try:
            target = self.dags_directory.resolve_path(path).target
            with hashing.open_regular_file(file_path) as file:
                stat_result = os.fstat(file.fileno())
                has_same_metadata = old_entry is not None and old_entry.is_current(stat_result, target)
                if has_same_metadata and stat_result.st_size > MAX_REHASH_SIZE:
                    return old_entry, None
                content = hashing.hash_file(file_path, file)
        except ApiError:
            return None, None
        except OSError as error:
            if error.errno in operations.NOT_FOUND_ERRNOS or not os.path.isfile(file_path):
                return None, None
            return IndexEntry.from_stat(None, os.stat(file_path), target, DATA_FILE_ANALYSIS), None
        if has_same_metadata and get_sha256(old_entry) == content.sha256:
            return old_entry, None
        return IndexEntry.from_stat(content.sha256, stat_result, target, DATA_FILE_ANALYSIS), content

    def analyze_files(self, contents: Mapping[DagPath, HashedFile]) -> dict[DagPath, AnalysisResult]:
        """Return the analysis of each of `contents` by path, reusing that of an entry with the same path and hash."""
        cached_analyses: dict[DagPath, FileAnalysis] = {}
        new_contents = {}
        for path, content in contents.items():
            entry = self.entries.get(path)
            if entry and entry.sha256 == content.sha256:
                cached_analyses[path] = entry.analysis
            else:
                new_contents[path] = content
        return cached_analyses | self._analyzer.analyze_files(new_contents)

    def preview_changes(self, changes: EntryChanges) -> tuple[dict[DagPath, AffectedFile], DiscoveryFilter]:
        """Return the affected files and the discovery filter that `changes` would produce, without applying them."""
        with self._lock:
            discovery = self.discovery.with_rules(_extract_ignore_rules(changes))
            directories = self._find_changed_directories(changes)
            changed_paths = {*changes, *directories}
            old_dependents = self._graph.find_dependents(changed_paths)
            with self._update_graph_temporarily(changes):
                new_dependents = self._graph.find_dependents(changed_paths)
                dependents = (old_dependents | new_dependents) - directories
                affected_paths = dependents | self._find_reclassified_paths(changes, discovery)
                return self._build_affected_files(affected_paths, changes, discovery), discovery

    @contextlib.contextmanager
    def preview_graph(self, changes: EntryChanges) -> Iterator[DependencyGraph]:
        """Yield the dependency graph that `changes` would produce. It is valid only in the `with` block."""
        with self._lock, self._update_graph_temporarily(changes):
            yield self._graph

    def _find_changed_directories(self, changes: EntryChanges) -> set[DagPath]:
        """Return the directories that get their first file or lose their last one, each with a trailing slash."""
        deltas: Counter[DagPath] = Counter()
        for path, entry in changes.items():
            if delta := (entry is not None) - (path in self.entries):
                deltas.update(dict.fromkeys(paths.iter_parents(path), delta))
        return {
            paths.join(directory, "")
            for directory, delta in deltas.items()
            if (self._file_counts[directory] == 0) != (self._file_counts[directory] + delta == 0)
        }

    @contextlib.contextmanager
    def _update_graph_temporarily(self, changes: EntryChanges) -> Iterator[None]:
        """Apply `changes` to the dependency graph, but not to `entries`, for the duration of the `with` block."""
        try:
            self._update_graph(changes)
            yield
        finally:
            self._update_graph({path: self.entries.get(path) for path in changes})

    def _update_graph(self, changes: EntryChanges) -> None:
        for path, entry in changes.items():
            summary = entry.analysis.summary if entry and _is_graph_node(path, entry.analysis) else None
            self._graph.set_module(path, summary)

    def _find_reclassified_paths(self, changes: EntryChanges, discovery: DiscoveryFilter) -> set[DagPath]:
        """Return the indexed files whose skip reason differs between `discovery` and the current filter.

        If `changes` contains ignore files, only their directories are searched. Otherwise the discovery configuration
        has changed, which can affect any file.
        """
        if discovery is self.discovery:
            return set()
        directories = {paths.get_parent(path) for path in _extract_ignore_rules(changes)} or {paths.ROOT}
        candidate_paths = {path for directory in directories for path in self.list_paths(directory)}
        reclassified_paths = set()
        for path in candidate_paths:
            analysis = self.entries[path].analysis
            if discovery.get_skip_reason(path, analysis) != self.discovery.get_skip_reason(path, analysis):
                reclassified_paths.add(path)
        return reclassified_paths

    def _build_affected_files(
        self, affected_paths: Collection[DagPath], changes: EntryChanges, discovery: DiscoveryFilter
    ) -> dict[DagPath, AffectedFile]:
        """Return the state of `affected_paths` after `changes`, which the dependency graph must already include."""

        def get_entry(path: DagPath) -> IndexEntry | None:
            return changes[path] if path in changes else self.entries.get(path)

        def get_skip_reason(path: DagPath) -> SkipReason | None:
            entry = get_entry(path)
            if entry is None:
                return None
            return discovery.get_skip_reason(path, entry.analysis) if entry.sha256 else UNREADABLE

        classifications = self._graph.classify_modules(affected_paths, lambda path: not get_skip_reason(path))
        return {
            path: AffectedFile(get_entry(path), get_skip_reason(path), classifications[path]) for path in affected_paths
        }

    def apply_changes(
        self,
        changes: EntryChanges,
        *,
        is_own_write: bool = False,
        trial_results: Mapping[DagPath, TrialFileResult] | None = None,
    ) -> None:
        """Apply `changes` to the index, and notify the listener with an event that includes `trial_results`.

        `is_own_write` means that this agent has just written the files, as opposed to detecting them on disk.
        """
        if not changes:
            return
        with self._lock:
            affected_files, self.discovery = self.preview_changes(changes)
            deleted_paths = [path for path, entry in changes.items() if entry is None]
            created_paths = {path for path in changes if is_own_write and path not in self.entries}
            old_fingerprint = self._fingerprint
            modification = IndexModification(self._list_read_set_keys(changes), affected_files.keys())

            self._update_graph({path: entry for path, entry in changes.items() if entry})
            # A commit deletes files last, so Airflow may have parsed a new file while its helper still existed.
            created_paths -= self._graph.find_dependents(deleted_paths)
            self._update_graph(dict.fromkeys(deleted_paths))
            for path, entry in changes.items():
                self._set_entry(path, entry)

            event = IndexEvent(
                affected_files=affected_files,
                changed_paths=set(changes),
                written_paths=set(changes) if is_own_write else (),
                created_paths=created_paths,
                fingerprints=(old_fingerprint, self._fingerprint),
                trial_results=trial_results or {},
            )
            for queue in self._modification_queues:
                queue.append(modification)
            self.listener(event)

    def _list_read_set_keys(self, changes: EntryChanges) -> set[str]:
        """Return the keys of `IndexModification` for `changes`, which have not been applied yet."""
        listed_directories = self._find_changed_directories(changes)
        directories = {DagPath(directory.removesuffix("/")) for directory in listed_directories}
        added_or_deleted = [path for path, entry in changes.items() if (entry is None) == (path in self.entries)]
        parents = {f"{paths.get_parent(path)}/" for path in (*added_or_deleted, *directories)}
        return {*changes, *directories, *listed_directories, *parents}

    def _set_entry(self, path: DagPath, new_entry: IndexEntry | None) -> None:
        """Replace or delete the entry of `path`, and update all derived data except the dependency graph."""
        old_entry = self.entries.get(path)
        if old_entry:
            self._fingerprint ^= hash((path, old_entry.sha256))
            self._symlink_targets.pop(path, None)
            for dag_id in _get_unconditional_dag_ids(old_entry):
                defining_paths = self._paths_by_dag_id.pop(dag_id)
                remaining_paths = tuple(defining_path for defining_path in defining_paths if defining_path != path)
                if remaining_paths:
                    self._paths_by_dag_id[dag_id] = remaining_paths
        if new_entry:
            self.entries[path] = new_entry
            self._fingerprint ^= hash((path, new_entry.sha256))
            if new_entry.target != path and os.path.islink(self.dags_directory / path):
                self._symlink_targets[path] = new_entry.target
            for dag_id in _get_unconditional_dag_ids(new_entry):
                self._paths_by_dag_id[dag_id] = (*self._paths_by_dag_id.get(dag_id, ()), path)
        elif old_entry:
            del self.entries[path]
        if bool(old_entry) != bool(new_entry):
            self._sorted_paths = None
            self._update_file_counts(path, 1 if new_entry else -1)

    def _update_file_counts(self, path: DagPath, delta: int) -> None:
        for directory in paths.iter_parents(path):
            self._file_counts[directory] += delta
            if not self._file_counts[directory]:
                del self._file_counts[directory]

    def set_discovery_config(self, config: DiscoveryConfig) -> None:
        """Use `config` to decide which files Airflow parses, and notify the listener of those that it reclassifies."""
        with self._lock:
            if config != self.discovery.config:
                discovery = replace(self.discovery, config=config)
                reclassified_paths = self._find_reclassified_paths({}, discovery)
                affected_files = self._build_affected_files(reclassified_paths, {}, discovery)
                self.discovery = discovery
                self.listener(IndexEvent(affected_files))

    def invalidate_files(
        self, stale_paths: Collection[DagPath], trial_results: Mapping[DagPath, TrialFileResult] | None = None
    ) -> None:
        """Notify the listener that `stale_paths` need a new parse, although no indexed file has changed.

        The event includes `trial_results`. Paths that are not in the index are ignored.
        """
        with self._lock:
            indexed_paths = [path for path in stale_paths if path in self.entries]
            affected_files = self._build_affected_files(indexed_paths, {}, self.discovery)
            self.listener(IndexEvent(affected_files, trial_results=trial_results or {}))


def _attach_analysis(entry: IndexEntry, analysis: AnalysisResult) -> IndexEntry:
    """Return `entry` with `analysis`. Analyses are reused by hash, so after a read error the entry gets no hash."""
    if isinstance(analysis, ReadFailure):
        return structs.replace(entry, sha256=None, analysis=DATA_FILE_ANALYSIS)
    return structs.replace(entry, analysis=analysis)


def _is_same_file(entry: IndexEntry, old_entry: IndexEntry) -> bool:
    """Return whether `entry` and `old_entry` have the same hash, inode and resolved path."""
    return (entry.sha256, entry.inode, entry.target) == (old_entry.sha256, old_entry.inode, old_entry.target)


def _is_graph_node(path: DagPath, analysis: FileAnalysis) -> bool:
    """Return whether `path` can depend on other files: a source file, a packaged DAG or a spec that names files."""
    return bool(paths.is_source(path) or analysis.is_packaged or analysis.summary.on_import.read_patterns)


def _get_unconditional_dag_ids(entry: IndexEntry) -> Collection[str]:
    """Return the distinct DAG ids that the file of `entry` defines unconditionally."""
    return dict(entry.analysis.summary.unconditional_dag_ids).keys()


def _extract_ignore_rules(changes: EntryChanges) -> dict[DagPath, str]:
    """Return the new rules of each `.airflowignore` file in `changes`. A deleted file has empty rules."""
    rules_by_path = {}
    for path, entry in changes.items():
        if paths.is_ignore_file(path):
            rules_by_path[path] = entry.analysis.ignore_rules if entry else ""
    return rules_by_path
