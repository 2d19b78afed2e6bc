"""Formats the warnings of a trial, without the errors and DAGs of the files that the caller may not access."""

from collections.abc import Iterable, Mapping

from dagagent.access import Principal
from dagagent.changes.import_errors import summarize_traceback
from dagagent.models import Problem
from dagagent.paths import DagPath

MAX_WARNING_COUNT = 10
"""For each kind of warning."""


def list_warnings(
    principal: Principal,
    *,
    accepted_failures: Iterable[Problem],
    inconclusive_reasons: Mapping[DagPath, str],
    inconclusive_errors: Mapping[DagPath, str],
    parse_warnings: Mapping[DagPath, list[str]],
) -> list[str]:
    """Return the warnings for `principal`.

    `accepted_failures` do not reject the change because it has no `wait`. `inconclusive_errors` are the import errors
    of the files in `inconclusive_reasons`. `parse_warnings` are the checker's own.
    """

    def format_error(path: DagPath, error: str | None, prefix: str) -> str:
        return prefix + summarize_traceback(error) if error and principal.can_access(path) else ""

    def format_reason(path: DagPath) -> str:
        # A reason from the checker can name a DAG, or a path that does not exist, which redaction cannot recognize.
        return f": {inconclusive_reasons[path]}" if principal.can_access(path) else ""

    failure_warnings = [
        f"{principal.describe_path(DagPath(problem.path))} failed its trial, and is accepted because the write has no "
        f"`wait` and breaks no working DAG{format_error(DagPath(problem.path), problem.message, ': ')}"
        for problem in accepted_failures
    ]
    inconclusive_warnings = [
        f"the trial was inconclusive for {principal.describe_path(path)}{format_reason(path)}"
        f"{format_error(path, inconclusive_errors.get(path), '; it saw ')}"
        for path in sorted(inconclusive_reasons, key=lambda path: path not in inconclusive_errors)
    ]
    checker_warnings = [
        f"{path}: {warning}"
        for path, warnings in parse_warnings.items()
        if principal.can_access(path)
        for warning in warnings
    ]
    return [*_truncate(failure_warnings), *_truncate(inconclusive_warnings), *_truncate(checker_warnings)]


def _truncate(warnings: list[str]) -> list[str]:
    omitted_count = len(warnings) - MAX_WARNING_COUNT
    if omitted_count <= 0:
        return warnings
    return [*warnings[:MAX_WARNING_COUNT], f"{omitted_count} more warnings of that kind are omitted"]
