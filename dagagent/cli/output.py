"""Formats the client's results and errors as lines of text. Pass the text through `escape_text` before printing it."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from http import HTTPStatus

from dagagent.client import AgentError, Refused, Unreachable
from dagagent.errors import format_problems
from dagagent.formatting import escape_surrogates, format_list
from dagagent.models import (
    Change,
    Changes,
    DagChange,
    Deleted,
    Deployed,
    Health,
    Page,
    Problem,
    Record,
    State,
    Version,
    Versions,
    WriteResponse,
    Written,
)

CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Control characters except tab and newline, Unicode line separators, and bidirectional formatting characters."""
SYMBOL_BY_OUTCOME = {"created": "+", "updated": "~", "deleted": "-"}
MAX_LISTED_FILES = 10
MAX_LISTED_DAG_CHANGES = 10
MAX_LISTED_TASKS = 20
SHORT_HASH_LENGTH = 12


def escape_text(text: str) -> str:
    """Return `text` with its control characters and surrogates escaped.

    The uploader controls tracebacks and messages, and must not be able to send escape sequences to the terminal.
    """
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], escape_surrogates(text))


def format_result(result: object) -> Iterator[str]:
    """Yield the lines that describe `result`, which is a response model or the text of a diff."""
    match result:
        case Deployed() | Deleted() | Written():
            yield from _format_write(result)
        case Record():
            yield from _format_record(result)
            yield from _indent_lines(_format_warnings(result.warnings))
        case Page():
            yield from map(_format_file_row, result.files)
        case Changes():
            for change in result.changes:
                yield from _format_change(change)
        case Versions(versions=[]):
            yield "no earlier versions"
        case Versions():
            yield from map(_format_version, result.versions)
        case Health():
            yield _append_detail(result.status, result.problem)
            yield _append_detail(f"Airflow connection: {result.airflow.link}", result.airflow.problem)
            yield f"checker: {result.checker}"
        case _:
            yield str(result)


def format_erased_versions(result: Versions) -> Iterator[str]:
    """Yield a line for each version in `result`, which `history --forget` has erased, and then their count."""
    yield from map(_format_version, result.versions)
    yield f"{_format_count(len(result.versions), 'version')} erased"


def format_error(error: AgentError, *, is_write: bool) -> Iterator[str]:
    """Yield the lines that describe `error`. With `is_write`, the last line states whether the change is applied."""
    if isinstance(error, Refused):
        yield from _format_rejection(error)
    else:
        yield f"dagagent: {error}"
    if isinstance(error, Unreachable):
        yield "Check that the agent is running, and that DAGAGENT_URL or --url is its URL."
    if is_write:
        yield _format_error_summary(error)


def _format_write(result: Deployed | Deleted | Written) -> Iterator[str]:
    records: list[Record | Written] = [*result.affected]
    if isinstance(result, Deployed):
        yield from _format_deployed_files(result)
        records = [*result.files, *records]
    elif isinstance(result, Deleted):
        yield f"{'would delete' if result.dry_run else 'deleted'} {result.path}"
    else:
        records.insert(0, result)

    yield from map(_format_dag_change, result.dag_changes)
    if result.removed_dags:
        yield f"{'would remove' if result.dry_run else 'removes'} DAGs: {', '.join(result.removed_dags)}"
    if result.dry_run:
        yield from (f"affects {record.path}" for record in result.affected if not record.error)

    for record in records:
        if record is result or _has_informative_state(record):
            yield from _format_record(record)
    for record in records:
        yield from (f"{record.path}: {line}" for line in _format_warnings(record.warnings))
    if not isinstance(result, Written):  # A `Written` is in `records`, so the loop has yielded its warnings.
        yield from _format_warnings(result.warnings)
    yield _format_write_summary(result)


def _format_deployed_files(result: Deployed) -> Iterator[str]:
    """Yield a line for each file that `result` has changed, and then the number of files with each outcome."""
    paths_by_outcome = {
        "created": result.created,
        "updated": result.updated,
        "deleted": result.deleted,
        "unchanged": result.unchanged,
        "left out": result.left_out,
    }
    for outcome, symbol in SYMBOL_BY_OUTCOME.items():
        yield from (f"{symbol} {path}" for path in paths_by_outcome[outcome])
    counts = [f"{len(paths)} {outcome}" for outcome, paths in paths_by_outcome.items() if paths]
    yield ", ".join(counts) or "no files"


def _has_informative_state(record: Record | Written) -> bool:
    """Return whether to list `record` after a write. Unknown files and data files would all repeat the same reason."""
    if record.state is State.SKIPPED:
        return record.path.endswith((".py", ".zip"))
    return record.state is not State.UNKNOWN or bool(record.error)


def _format_write_summary(result: WriteResponse) -> str:
    """Return the last line for `result`, which states the parse state and whether the change is applied."""
    if result.dry_run:
        return f"=> dry run, nothing written; trial: {result.trial or 'none'}"

    if result.old_failures and result.new_state.good:
        status = f"{result.new_state}, apart from {_format_count(len(result.old_failures), 'old failure')}"
    elif result.new_state.good and not result.state.good:
        status = f"{result.new_state}, apart from an old failure outside your prefix"
    else:
        status = _append_detail(result.state, None if result.state.good else result.reason)

    if result.change is None:
        return f"=> {status}; no changes{', but an earlier one may still be undone' if result.waiting else ''}"
    suffix = ", but may still be undone" if result.waiting else ""
    return f"=> {status}; change {result.change} is applied{suffix}"


def _format_dag_change(dag_change: DagChange) -> str:
    details = []
    added_tasks = [f"+{task_id}" for task_id in dag_change.tasks_added]
    removed_tasks = [f"-{task_id}" for task_id in dag_change.tasks_removed]
    if added_tasks or removed_tasks:
        details.append(f"tasks {format_list(added_tasks + removed_tasks, MAX_LISTED_TASKS)}")
    if dag_change.schedule:
        details.append(f"schedule {dag_change.schedule.old or 'none'} -> {dag_change.schedule.new or 'none'}")
    return _append_detail(f"DAG {dag_change.dag_id} {dag_change.change}", "; ".join(details))


def _format_file_row(record: Record | Written) -> str:
    dag_labels = [f"{dag.dag_id} (paused)" if dag.paused else dag.dag_id for dag in record.dags]
    return f"{record.state:<11} {record.path}  {', '.join(dag_labels)}".rstrip()


def _format_record(record: Record | Written) -> Iterator[str]:
    yield _format_file_row(record)
    yield from _indent_lines([record.reason, record.error])


def _format_version(version: Version) -> str:
    suffix = "  failed" if version.failed else ""
    return f"{version.sha256[:SHORT_HASH_LENGTH]}  {_format_time(version.modified)}  {version.size:>9} bytes{suffix}"


def _format_change(change: Change) -> Iterator[str]:
    action = f"revert of {change.reverts}" if change.reverts else change.action
    message = (change.message or "").replace("\n", "\\n")
    yield f"{change.id:<4} {_format_time(change.time)}  {change.outcome:<7}  {change.who}  {action}  {message}".rstrip()

    details = []
    for changed_file in change.files[:MAX_LISTED_FILES]:
        details.append(f"{SYMBOL_BY_OUTCOME[changed_file.outcome]} {changed_file.path}")
    if len(change.files) > MAX_LISTED_FILES:
        details.append(f"and {len(change.files) - MAX_LISTED_FILES} more files")
    details += map(_format_dag_change, change.dag_changes[:MAX_LISTED_DAG_CHANGES])
    yield from _indent_lines([*details, change.error])


def _format_rejection(error: Refused) -> Iterator[str]:
    if error.code != "mass_removal":  # That error has a problem for each removed DAG, and its detail lists the DAGs.
        yield from map(_format_problem, error.problems)
    yield from _format_warnings(error.failure.warnings)
    yield f"dagagent: rejected ({error.code})" if _repeats_first_problem(error) else f"dagagent: {error}"
    if error.status == HTTPStatus.UNAUTHORIZED:
        yield "Set DAGAGENT_TOKEN, or _AIRFLOW_WWW_USER_USERNAME and _AIRFLOW_WWW_USER_PASSWORD."


def _repeats_first_problem(error: Refused) -> bool:
    """Return whether the detail of `error` starts with its first problem.

    No field of the response indicates this, so the detail is compared with the text from which the agent builds it.
    """
    return bool(error.problems) and error.failure.detail.startswith(format_problems(error.problems[:1]))


def _format_problem(problem: Problem) -> str:
    location = f"{problem.path}:{problem.line}" if problem.line else problem.path
    separator = "\n" if "\n" in problem.message else " "
    return f"{location}:{separator}{problem.message.rstrip()}"


def _format_error_summary(error: AgentError) -> str:
    """Return the last line for a write that raised `error`, which states whether the change is applied."""
    if isinstance(error, Unreachable) or (isinstance(error, Refused) and error.code == "internal"):
        return "=> unknown whether the change is applied; check with `dagagent log`"
    if isinstance(error, Refused) and error.change:
        return f"=> not applied: change {error.change} was undone"
    return "=> not applied: nothing was written"


def _format_warnings(warnings: Iterable[str]) -> list[str]:
    return [f"warning: {warning}" for warning in warnings]


def _format_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _append_detail(summary: str, detail: str | None) -> str:
    return f"{summary}: {detail}" if detail else summary


def _indent_lines(texts: Iterable[str | None]) -> Iterator[str]:
    """Yield each line of `texts`, indented. An element that is None or empty is skipped."""
    for text in texts:
        if text:
            yield from (f"    {line}" for line in text.rstrip().split("\n"))
