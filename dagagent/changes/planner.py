"""Computes the effect of a change request on the current content of the dags directory, without writing to it."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from dagagent import paths
from dagagent.analysis.discovery import DiscoveryFilter
from dagagent.changes.request import Action, ChangeRequest
from dagagent.errors import ApiError
from dagagent.filesystem import operations
from dagagent.filesystem.dags_directory import DagsDirectory, ResolvedPath
from dagagent.filesystem.entries import AffectedFile, IndexEntry, get_sha256
from dagagent.filesystem.index import FileIndex
from dagagent.formatting import format_list
from dagagent.hashing import HashedFile
from dagagent.models import Outcome
from dagagent.paths import DagPath


class FileChange(NamedTuple):
    """The planned change to one directory entry."""

    path: DagPath
    """The path of the entry, with the symlinks in its parent directories resolved."""
    old_entry: IndexEntry | None
    """None if the file does not exist before the change."""
    new_entry: IndexEntry | None
    """None for a deletion."""
    content: HashedFile | None
    """The staged file, or None for a deletion."""


@dataclass(frozen=True)
class ChangePlan:
    """The effect that a request will have if it is committed.

    Through symlinks, a file can have several paths, which are called its aliases.
    """

    file_changes: list[FileChange]
    """The entries that change, in the order in which the commit applies them."""
    outcomes: dict[DagPath, Outcome]
    """The outcome for each file, by the path that the request uses for it."""
    changed_entries: dict[DagPath, IndexEntry | None]
    """The new index entry of each changed file, under each of its aliases. None for a deletion."""
    affected_files: dict[DagPath, AffectedFile]
    """The changed files, and the other files whose parse result may change."""
    discovery: DiscoveryFilter
    """The discovery filter with the `.airflowignore` rules that apply after the change."""
    unchanged_paths: set[DagPath]
    """The existing files that the request sends with their current content, or lists as unchanged."""
    validation_errors: list[ApiError]
    warnings: list[str]
    entry_paths: dict[DagPath, DagPath]
    """The directory entry that each path to write or delete resolves to."""
    removed_directories: list[DagPath]
    """The directories that the deletions leave empty, children before parents."""

    @property
    def covered_paths(self) -> set[DagPath]:
        """The affected files, and the unchanged files that the request names."""
        return {*self.affected_files, *self.unchanged_paths}

    @property
    def parsed_paths(self) -> list[DagPath]:
        """The affected files that Airflow parses after the change."""
        return [path for path, affected_file in self.affected_files.items() if affected_file.is_parsed]

    @property
    def staged_paths(self) -> dict[DagPath, str]:
        """The staged file that has the new content of each written path."""
        return {change.path: change.content.file_path for change in self.file_changes if change.content}

    @property
    def replaced_size(self) -> int:
        """The total size of the content that the change overwrites or deletes, which the history must store."""
        return sum(
            change.old_entry.size
            for change in self.file_changes
            if change.old_entry and change.old_entry.sha256 != get_sha256(change.new_entry)
        )

    @property
    def dependent_paths(self) -> list[DagPath]:
        """The affected files that do not change, sorted, except the data and ignored files that nothing imports."""
        dependent_paths = []
        for path, affected_file in self.affected_files.items():
            if path in self.changed_entries:
                continue
            is_ignored_or_data = affected_file.skip_reason and affected_file.skip_reason.cause in ("ignored", "data")
            if not is_ignored_or_data or affected_file.classification.is_imported:
                dependent_paths.append(path)
        return sorted(dependent_paths)


class _CommitOrder(IntEnum):
    """The order of the file changes in a commit, which writes a helper before the DAG files that import it."""

    OBSTRUCTING_DELETION = auto()
    """A file that is replaced by a directory, or that is in a directory that is replaced by a file."""
    IGNORE_FILE = auto()
    SKIPPED_FILE = auto()
    IMPORTED_FILE = auto()
    DAG_FILE = auto()
    OTHER_DELETION = auto()


def plan_change(request: ChangeRequest, index: FileIndex) -> ChangePlan:
    """Refresh the paths of `request` in `index`, and return the plan for the request. Requires the state lock.

    The errors of individual paths are collected in the plan's `validation_errors` instead of being raised.
    """
    resolved_paths, path_errors = _resolve_paths(request, index.dags_directory)
    index.refresh_paths({alias for path, resolved_path in resolved_paths.items() for alias in (path, *resolved_path)})

    contents = {path: content for path, content in request.contents.items() if path in resolved_paths}
    warnings = list(request.warnings)
    if request.action is Action.DEPLOY:
        contents = {path: content for path, content in contents.items() if content}
        deletions, symlinked_paths = _select_deploy_deletions(request, index, resolved_paths)
        resolved_paths |= deletions
        contents |= dict.fromkeys(deletions)
        if symlinked_paths:
            warnings.append(f"not deleted, because the path resolves through a symlink: {format_list(symlinked_paths)}")
    entry_paths = {path: resolved_paths[path].entry_path for path in contents}

    changes_by_entry_path: dict[DagPath, FileChange] = {}
    outcomes: dict[DagPath, Outcome] = {}
    for path, content in sorted(contents.items()):
        change = _build_file_change(entry_paths[path], content, request, index)
        outcomes[path] = _get_outcome(change)
        first_change = changes_by_entry_path.setdefault(change.path, change)
        if get_sha256(first_change.new_entry) != get_sha256(change.new_entry):
            message = "another path in the change resolves to the same file and has different content; send only one"
            path_errors.append(ApiError.for_path("path_conflict", path, message))
    file_changes = [change for change in changes_by_entry_path.values() if _get_outcome(change) != "unchanged"]

    # Where paths coincide, a requested path overrides an alias, and an entry path overrides both.
    changed_entries = {alias: change.new_entry for change in file_changes for alias in index.list_aliases(change.path)}
    for path, outcome in outcomes.items():
        if outcome != "unchanged":
            changed_entries[path] = changes_by_entry_path[entry_paths[path]].new_entry
    changed_entries |= {change.path: change.new_entry for change in file_changes}
    affected_files, discovery = index.preview_changes(changed_entries)

    outcomes |= dict.fromkeys(sorted(request.unchanged_hashes.keys() - contents.keys()), "unchanged")
    unchanged_paths = {path for path, outcome in outcomes.items() if outcome == "unchanged" and path in index.entries}
    return ChangePlan(
        file_changes=_sort_file_changes(file_changes, affected_files),
        outcomes=outcomes,
        changed_entries=changed_entries,
        affected_files=affected_files,
        discovery=discovery,
        unchanged_paths=unchanged_paths,
        validation_errors=[*request.validation_errors, *path_errors],
        warnings=warnings,
        entry_paths=entry_paths,
        removed_directories=_find_emptied_directories(file_changes, index.dags_directory),
    )


def _resolve_paths(
    request: ChangeRequest, dags_directory: DagsDirectory
) -> tuple[dict[DagPath, ResolvedPath], list[ApiError]]:
    """Resolve all paths of `request`. Return the results, and the errors for the invalid and forbidden paths."""
    resolved_paths = {}
    errors = []
    precondition_paths = (path for path, _ in request.preconditions)
    for path in {*request.contents, *request.unchanged_hashes, *precondition_paths}:
        try:
            resolved_paths[path] = request.principal.resolve_path(path, dags_directory)
        except ApiError as error:
            # A deploy never deletes through a symlink, so the target of that symlink is irrelevant.
            if not (_is_deploy_deletion(request, path) and request.principal.can_access(path)):
                errors.append(error)
    return resolved_paths, errors


def _is_deploy_deletion(request: ChangeRequest, path: DagPath) -> bool:
    return request.action is Action.DEPLOY and path in request.contents and request.contents[path] is None


def _select_deploy_deletions(
    request: ChangeRequest, index: FileIndex, resolved_paths: Mapping[DagPath, ResolvedPath]
) -> tuple[dict[DagPath, ResolvedPath], list[DagPath]]:
    """Return the files that the deploy `request` deletes, and the sorted paths that it skips because of a symlink.

    The candidates are its explicit deletions and, with `prune`, the files under its prefix that it does not name. A
    deploy never deletes through a symlink, and never deletes a file that it retains under another path.
    """
    sent_paths = (path for path, content in request.contents.items() if content and path in resolved_paths)
    retained_paths = {*request.unchanged_hashes, *sent_paths}
    retained_targets = {target for path in retained_paths for target in resolved_paths.get(path, ())}
    candidate_paths = {path for path, content in request.contents.items() if content is None}
    if request.prune:
        index.scan_directory(request.prefix)
        candidate_paths |= set(index.list_paths(request.prefix)) - retained_paths
    deletions = {}
    symlinked_paths = []
    for path in candidate_paths:
        resolved_path = resolved_paths.get(path) or index.dags_directory.resolve_path(path)
        if resolved_path.entry_path != path or not request.principal.can_access(*resolved_path):
            symlinked_paths.append(path)
        elif path not in retained_targets:
            deletions[path] = resolved_path
    return deletions, sorted(symlinked_paths)


def _build_file_change(
    entry_path: DagPath, content: HashedFile | None, request: ChangeRequest, index: FileIndex
) -> FileChange:
    new_entry = None
    if content:
        analysis = request.analyses[content.file_path]
        new_entry = IndexEntry.from_stat(content.sha256, os.stat(content.file_path), entry_path, analysis)
    return FileChange(path=entry_path, old_entry=index.entries.get(entry_path), new_entry=new_entry, content=content)


def _get_outcome(change: FileChange) -> Outcome:
    if change.old_entry is None:
        return "created" if change.new_entry else "unchanged"
    if change.new_entry is None or change.content is None:
        return "deleted"
    # Compare the staged file's actual mode, not the requested one, because some mounts give all files the same mode.
    is_mode_requested = change.content.is_executable is not None
    is_mode_changed = is_mode_requested and change.new_entry.is_executable != change.old_entry.is_executable
    return "updated" if is_mode_changed or change.new_entry.sha256 != change.old_entry.sha256 else "unchanged"


def _sort_file_changes(
    file_changes: list[FileChange], affected_files: Mapping[DagPath, AffectedFile]
) -> list[FileChange]:
    """Return `file_changes` sorted by `_CommitOrder`."""
    written_paths = {change.path for change in file_changes if change.new_entry}
    required_directories = {directory for path in written_paths for directory in paths.iter_parents(path)}

    def get_commit_order(change: FileChange) -> _CommitOrder:
        if change.new_entry is None:
            if change.path in required_directories or not written_paths.isdisjoint(paths.iter_parents(change.path)):
                return _CommitOrder.OBSTRUCTING_DELETION
            return _CommitOrder.OTHER_DELETION
        affected_file = affected_files[change.path]
        if paths.is_ignore_file(change.path):
            return _CommitOrder.IGNORE_FILE
        if affected_file.skip_reason:
            return _CommitOrder.SKIPPED_FILE
        return _CommitOrder.IMPORTED_FILE if affected_file.classification.is_imported else _CommitOrder.DAG_FILE

    return sorted(file_changes, key=get_commit_order)


def _find_emptied_directories(file_changes: list[FileChange], dags_directory: DagsDirectory) -> list[DagPath]:
    """Return the removable directories that contain only bytecode after `file_changes`, children before parents."""
    deleted_paths = [change.path for change in file_changes if not change.new_entry]
    candidate_directories = {directory for path in deleted_paths for directory in paths.iter_parents(path)}
    if not candidate_directories:
        return []
    written_paths = [change.path for change in file_changes if change.new_entry]
    # The trailing slash excludes the written path itself too: a file that replaces a directory has already removed it.
    occupied_directories = {directory for path in written_paths for directory in paths.iter_parents(f"{path}/")}
    removed_names: defaultdict[DagPath, set[str]] = defaultdict(set)
    for path in deleted_paths:
        removed_names[paths.get_parent(path)].add(paths.get_basename(path))
    emptied_directories = []
    for directory in sorted(candidate_directories - occupied_directories, reverse=True):
        parent = paths.get_parent(directory)
        is_emptied = operations.is_empty(dags_directory / directory, removed_names[directory])
        if is_emptied and os.access(dags_directory / parent, os.W_OK):
            emptied_directories.append(directory)
            removed_names[parent].add(paths.get_basename(directory))
    return emptied_directories
