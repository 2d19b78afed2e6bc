"""Builds the `import_failed` error from the tracebacks of files that Airflow cannot import."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from dagagent import paths
from dagagent.access import OUTSIDE_PREFIX
from dagagent.changes.planner import ChangePlan
from dagagent.changes.request import ChangeRequest
from dagagent.errors import ApiError
from dagagent.filesystem.dags_directory import STATE_DIRECTORY_NAME
from dagagent.models import Failure, Problem, State
from dagagent.paths import DagPath
from dagagent.status.evaluator import ParseStatus

MAX_SUMMARY_LENGTH = 500
_EXCEPTION_LINE_PATTERN = re.compile(
    r"^(?:[\w.<>]+\.)?(\w*(?:Error|Exception|Timeout|Violation|Exit|Interrupt)\w*(?::.*)?)$", re.MULTILINE
)
"""Captures an exception's class name, without its module, and the first line of its message."""
_MISSING_MODULE_PATTERN = re.compile(r"No module named '(\w+)")
_FRAME_PATTERN = re.compile(r'^  File "(?:[^"]*/)?([^"]*)", line \d+, in (.*(?:\n    .*)?)', re.MULTILINE)
"""Captures the file name, the function and the source line of a frame."""
_NUMBER_PATTERN = re.compile(r"\b(0x)?[0-9a-f]*\d[0-9a-f]*\b")
_SIGNATURE_LENGTH = 16
TIMEOUT_SIGNATURE = "timeout"
"""The signature of a parse that does not end, wherever it is interrupted."""
_TIMEOUT_PATTERN = re.compile(r"AirflowTaskTimeout|The parse timed out")


def build_problem(path: DagPath, traceback: str) -> Problem:
    """Return a problem for `path` with `traceback` as its message, and the line number of its last frame in `path`."""
    frames = re.findall(rf'File "([^"]*/)?{re.escape(path)}", line (\d+)', traceback)
    # A module in the checker's zipapp can have the same name as a top-level DAG file.
    line_numbers = [line_number for directory, line_number in frames if f"/{STATE_DIRECTORY_NAME}/" not in directory]
    return Problem(path, int(line_numbers[-1]) if line_numbers else None, traceback)


def summarize_traceback(traceback: str) -> str:
    """Return the line of `traceback` that names the last exception, truncated to `MAX_SUMMARY_LENGTH`.

    The exception's message can have many more lines, with URLs and a process id. If no exception is recognized, the
    result is the first line that is not indented.
    """
    last_traceback = traceback.rpartition("Traceback (most recent call last):")[2]
    if match := _EXCEPTION_LINE_PATTERN.search(last_traceback):
        summary = match[1]
    else:
        unindented_lines = (line for line in last_traceback.splitlines() if line.strip() and not line.startswith(" "))
        summary = next(unindented_lines, "")
    summary = summary.rstrip(". ")
    return summary if len(summary) <= MAX_SUMMARY_LENGTH else summary[:MAX_SUMMARY_LENGTH] + "…"


def compute_signatures(traceback: str) -> list[str]:
    """Return hashes that identify the cause of `traceback`. Two errors with a common signature have the same cause.

    One covers the message without its numbers, such as process ids and times. The other covers the exception's class
    and the frames, for a message that varies in other ways.
    """
    summary = summarize_traceback(traceback)
    texts = [_NUMBER_PATTERN.sub("0", summary)]
    if frames := _FRAME_PATTERN.findall(traceback):
        texts.append(f"{summary.partition(':')[0]} {frames}")
    signatures = [hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_SIGNATURE_LENGTH] for text in texts]
    return [*signatures, TIMEOUT_SIGNATURE] if _TIMEOUT_PATTERN.match(summary) else signatures


def matches_signatures(traceback: str, signatures: Collection[str]) -> bool:
    """Return whether `traceback` has one of `signatures`."""
    return bool(signatures) and any(signature in signatures for signature in compute_signatures(traceback))


def format_hint(problems: list[Problem], request: ChangeRequest, plan: ChangePlan) -> str:
    """Return the remedy for the first of `problems`, with a leading space, or an empty string if there is none.

    Two common causes are recognized in `request` and `plan`: a prefix that changes the name of a module, and a test or
    helper that Airflow parses as a DAG file.
    """
    if not problems:
        return ""
    problem = problems[0]
    if request.prefix and (match := _MISSING_MODULE_PATTERN.search(problem.message)):
        module_name = match[1]
        module_path = paths.join(request.prefix, module_name)
        if _contains_module(plan, module_path):
            return (
                f" The prefix has moved {module_name} to {module_path}, and Airflow resolves imports from the root of "
                "the dags directory. Import the module by its full name, or push without --prefix."
            )
    affected_file = plan.affected_files.get(DagPath(problem.path))
    is_parsed_helper = affected_file and not affected_file.skip_reason and affected_file.classification.role == "helper"
    if _is_test_file(problem.path) or is_parsed_helper:
        return " If this is not a DAG file, list it in .airflowignore, so that Airflow does not parse it."
    return ""


def _contains_module(plan: ChangePlan, module_path: DagPath) -> bool:
    """Return whether a written or unchanged file of `plan` belongs to the module or package at `module_path`."""
    written_paths = [path for path, entry in plan.changed_entries.items() if entry]
    return any(
        path == f"{module_path}.py" or paths.is_under(path, module_path)
        for path in (*plan.unchanged_paths, *written_paths)
    )


def _is_test_file(path: str) -> bool:
    return paths.get_basename(path).startswith(("test_", "conftest")) or "tests" in path.split("/")


def list_problems(dag_paths: Iterable[DagPath], statuses: Mapping[DagPath, ParseStatus]) -> list[Problem]:
    """Return a problem for each of `dag_paths` that has an import error in `statuses`."""
    errors = {path: statuses[path].error for path in dag_paths if path in statuses}
    return [build_problem(path, error) for path, error in errors.items() if error]


def format_import_detail(
    outcome: str, problem_count: int, request: ChangeRequest, plan: ChangePlan, failure: Failure
) -> str:
    """Return the detail of `failure`: its first problem, the sentence `outcome`, and a hint from `request` and `plan`.

    `problem_count` includes the problems that the response filter has removed from `failure`.
    """
    problems = failure.problems
    summary = f"{problems[0].path}: {summarize_traceback(problems[0].message)}" if problems else OUTSIDE_PREFIX
    suffix = f" ({problem_count - 1} more failed)" if problem_count > 1 else ""
    return f"Airflow could not import {summary}{suffix}. {outcome}{format_hint(problems, request, plan)}"


def build_import_error(
    problems: list[Problem], outcome: str, request: ChangeRequest, plan: ChangePlan, **fields: Any
) -> ApiError:
    """Return the `import_failed` error for `problems`, with a hint from `request` and `plan`.

    `outcome` is a sentence that states what happened to the change. `fields` sets further fields of the `Failure`.
    """
    format_detail = partial(format_import_detail, outcome, len(problems), request, plan)
    return ApiError("import_failed", format_detail, problems, state=State.FAILED, error=problems[0].message, **fields)
