"""Decides whether the result of a parse may have been caused by the trial and not by the file.

Native code and subprocesses do not call Python's file functions, so they read the dags directory without the change,
and the kernel denies their writes. Neither can be observed. The heuristics here infer them from the error, and prefer
an inconclusive trial to a false rejection.
"""

from __future__ import annotations

import ast
import errno
import linecache
import os
import re
import sys
from collections.abc import Set

from .locations import DAGS_DIRECTORY, ZIPAPP_PATH
from .native_denials import DENIAL_MESSAGE, DENIAL_REASON
from .overlay import Overlay, is_third_party_extension

_OUT_OF_MEMORY_MESSAGES = ("MemoryError", "Cannot allocate memory", "can't start new thread")
_RESOURCE_ERRNOS = (errno.EAGAIN, errno.EIO, errno.ENFILE, errno.ESTALE)
"""A limit of the checker's container, or a transient fault of the volume."""
_ZIPAPP_MEMBER_ERROR = re.compile(rf"Not a directory: '[^']*{re.escape(os.path.basename(ZIPAPP_PATH))}/")
"""`__main__.__file__` and the checker's stack frames name members of the zipapp. The DAG processor's are real files."""
_SUBPROCESS_REASON = "the file starts a subprocess, which sees the dags directory without the change"
_FRAME_LOCATION = re.compile(r'^ *File "([^"]+)", line (\d+), in ', re.MULTILINE)
_PYTHON_COMMAND = re.compile(r"\b(python[\d.]*|airflow)( |$)|\.py\b")


def find_inconclusive_reason(error: str, overlay: Overlay, warm_modules: Set[str]) -> str | None:
    """Return why the DAG processor might get a different result, or None if the result is conclusive.

    `error` is the import error, or empty. `overlay` is the one that the parse used. `warm_modules` are the modules that
    were loaded after the warm-up.
    """
    if reason := overlay.write_guard.denial_reason or overlay.inconclusive_reason:
        return reason
    # A success never proves that a subprocess was unaffected: its output can determine the DAGs and their tasks.
    if overlay.subprocesses and not (error and _is_independent_of_subprocesses(error, overlay)):
        return _SUBPROCESS_REASON
    return _find_error_cause(error, overlay, warm_modules) if error else None


def _is_independent_of_subprocesses(error: str, overlay: Overlay) -> bool:
    """Return whether the parse would also fail if its subprocesses had seen the change and had been able to write."""
    is_covered = overlay.resolve_covered_path
    statement = _find_unconditional_statement(error, overlay)
    if isinstance(statement, ast.Raise) or _is_undefined_name_error(error, overlay):
        return True
    if any(process.may_have_failed_to_write(is_covered) for process in overlay.subprocesses):
        return False  # The write might have created the missing module or file.
    if isinstance(statement, (ast.Import, ast.ImportFrom)) and re.search(
        r"\b(ModuleNotFound|Import|Syntax)Error", error
    ):
        return True
    # Any other error can depend on the output. A program can read a data file by a path that is not in its command,
    # whereas a module matters only to Python or to a command that names it. The entries of a directory that the parse
    # listed can reach the program as symlinks, as a dbt project does.
    has_data_files = any(not resolved_path.endswith(".py") for resolved_path in overlay.staged_paths)
    has_listings = any(path.endswith("/") for path in overlay.read_paths)
    return not (has_data_files or has_listings) and not any(
        process.refers_to(is_covered) or _PYTHON_COMMAND.search(process.command) for process in overlay.subprocesses
    )


def _parse_failing_module(error: str, overlay: Overlay) -> tuple[ast.Module, int] | None:
    """Return the syntax tree and the line number of the last frame of `error` in the dags directory, or None."""
    for file_path, line_number in reversed(_FRAME_LOCATION.findall(error)):
        if os.path.isabs(file_path) and overlay.resolve_covered_path(file_path):
            try:
                return ast.parse("".join(linecache.getlines(file_path))), int(line_number)
            except (SyntaxError, ValueError):
                break
    return None


def _find_unconditional_statement(error: str, overlay: Overlay) -> ast.stmt | None:
    """Return the statement that raised `error`, if its module executes it whatever the values of its variables."""
    module, line_number = _parse_failing_module(error, overlay) or (ast.Module([], []), 0)
    statements = module.body
    while True:
        matches = [node for node in statements if node.lineno <= line_number <= (node.end_lineno or 0)]
        if len(matches) == 1 and isinstance(matches[0], ast.With):
            statements = matches[0].body
        else:
            # In `a(); import b`, the line number does not identify the statement, but the type of the error does.
            imports = [node for node in matches if isinstance(node, (ast.Import, ast.ImportFrom))]
            return matches[0] if len(matches) == 1 else next(iter(imports), None)


def _is_undefined_name_error(error: str, overlay: Overlay) -> bool:
    """Return whether `error` is a NameError of a top-level statement, for a name that occurs once in its module."""
    match = re.search(r"^NameError: name '(\w+)' is not defined", error, re.MULTILINE)
    failing_module = match and _parse_failing_module(error, overlay)
    if not match or not failing_module:
        return False
    source = ast.unparse(failing_module[0])
    is_simple = isinstance(_find_unconditional_statement(error, overlay), (ast.Expr, ast.Assign, ast.AnnAssign))
    has_dynamic_names = re.search(r"\b(exec|globals|locals|vars)\(|import \*", source)
    return is_simple and not has_dynamic_names and len(re.findall(rf"\b{match[1]}\b", source)) == 1


def _find_error_cause(error: str, overlay: Overlay, warm_modules: Set[str]) -> str | None:
    """Return the property of the trial that may have caused `error`, or None."""
    if overlay.write_guard.uses_landlock and DENIAL_MESSAGE.search(error):
        return DENIAL_REASON
    temporary_directory = overlay.write_guard.substitute_temporary_directory
    if temporary_directory and temporary_directory in error:
        return (
            f"the trial uses {temporary_directory} for temporary files, since the default contains the dags directory"
        )
    if any(message in error for message in _OUT_OF_MEMORY_MESSAGES):
        return "the checker ran out of memory"
    for error_number in _RESOURCE_ERRNOS:
        if f"[Errno {error_number}]" in error:
            return f"a system call failed in the checker: {os.strerror(error_number)}"
    if _ZIPAPP_MEMBER_ERROR.search(error):
        return "the file accesses the source of the main module or of a caller, which is inside the checker's zipapp"
    if re.search(r"\b(ModuleNotFound|Import|Name|Syntax)Error\b", error):
        return None
    if _is_false_file_not_found(error, overlay):
        return "native code may have looked for a file of the change on disk, where it does not exist yet"
    path = _find_natively_read_path(error, overlay, warm_modules)
    if path:
        return f"native code may have read '{path}' from disk, without the change"
    return None


def _is_false_file_not_found(error: str, overlay: Overlay) -> bool:
    """Return whether `error` reports a missing file that exists in `overlay`.

    An error that names no file counts if the change includes a data file.
    """
    has_data_files = any(not resolved_path.endswith(".py") for resolved_path in overlay.staged_paths)
    missing_paths = re.findall(r"No such file or directory(?:: '([^']*)')?", error)
    return any(os.path.exists(os.path.realpath(path)) if path else has_data_files for path in missing_paths)


def _find_natively_read_path(error: str, overlay: Overlay, warm_modules: Set[str]) -> str | None:
    """Return a data file of the change that Python did not open but that seems to be involved in `error`, or None."""
    unopened_paths = [
        overlay.get_relative_path(resolved_path)
        for resolved_path, staged_path in overlay.staged_paths.items()
        if staged_path and resolved_path not in overlay.opened_paths and not resolved_path.endswith((".py", ".zip"))
    ]
    for path in unopened_paths:
        if os.path.basename(path) in error:
            return path
    if not _has_new_native_module(warm_modules):
        return None

    # The native module may have received the name of the file, a glob for its extension, or its directory.
    opened_extensions = {os.path.splitext(resolved_path)[1] for resolved_path in overlay.opened_paths}
    search_text = _build_search_text(error, overlay)
    for path in unopened_paths:
        directory, name = os.path.split(path)
        extension = os.path.splitext(name)[1]
        search_terms = [name] if extension in opened_extensions else [name, extension, os.path.basename(directory)]
        if any(term in search_text for term in search_terms if term):
            return path
    return None


def _has_new_native_module(warm_modules: Set[str]) -> bool:
    """Return whether an extension module is loaded that is neither in `warm_modules` nor in the standard library."""
    new_modules = [sys.modules[module_name] for module_name in set(sys.modules) - warm_modules]
    return any(is_third_party_extension(getattr(module, "__file__", None)) for module in new_modules)


def _build_search_text(error: str, overlay: Overlay) -> str:
    """Return `error`, the paths that the parse read and the source that it executed, as one string."""
    executed_paths = list(overlay.executed_paths)
    source_lines = [line for path in executed_paths for line in linecache.getlines(f"{DAGS_DIRECTORY}/{path}")]
    search_text = " ".join([error, *overlay.read_paths, *source_lines]).replace(DAGS_DIRECTORY, "")
    for path in executed_paths:  # The location of a module does not indicate that its directory was read.
        search_text = search_text.replace(path, "")
    return search_text
