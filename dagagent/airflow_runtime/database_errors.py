"""Classifies and describes the error of a SQL statement, without its parameters, which can contain secrets.

`context` is the `ExceptionContext` of SQLAlchemy's `handle_error` event.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from importlib import import_module
from typing import Any

_MAX_MESSAGE_LENGTH = 300
_FRAME_COUNT = 2
_VALUE_SQLSTATE_CLASSES = ("22", "54")
"""PostgreSQL's "data exception" and "program limit exceeded"."""
_MYSQL_VALUE_ERRORS = (1292, 1366, 3140, 3157)
"""An incorrect datetime, an incorrect string or number, invalid JSON, and JSON that is nested too deeply."""


def is_transient_error(context: Any) -> bool:
    """Return whether the error in `context` is due to the state of the database or the connection, and not a value."""
    error = context.original_exception
    if _is_value_sqlstate(error) or (error.args and error.args[0] in _MYSQL_VALUE_ERRORS):
        return False
    exceptions = import_module("sqlalchemy.exc")
    transient_types = (exceptions.OperationalError, exceptions.InternalError)
    return bool(context.is_disconnect) or isinstance(context.sqlalchemy_exception, transient_types)


def describe_exception(error: BaseException) -> str:
    """Return the type and the first line of `error`, or of the driver's exception that it wraps."""
    error = getattr(error, "orig", None) or error
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_MAX_MESSAGE_LENGTH]}"


def describe_exception_with_frames(error: BaseException) -> str:
    """Return `error`, the function that raised it, which often has the name of a field, and the last frames."""
    frames = traceback.extract_tb(error.__traceback__)
    function_names = [frame.name for frame in frames if not frame.name.startswith("<")]
    frame_lines = "".join(traceback.format_list(frames[-_FRAME_COUNT:]))
    return f"{describe_exception(error)} (in the function '{function_names[-1]}')\n{frame_lines}"


def describe_database_error(context: Any) -> str:
    """Return the error in `context`, with the table and the values that probably caused it."""
    error = context.original_exception
    sentences = [describe_exception(error)]
    if _is_value_sqlstate(error) and error.diag.message_detail:  # The detail of a constraint would list the whole row.
        sentences[0] += f" ({error.diag.message_detail[:_MAX_MESSAGE_LENGTH]})"
    statement = getattr(getattr(context.execution_context, "compiled", None), "statement", None)
    table = getattr(statement, "table", None)
    if table is not None:
        sentences.append(f"The statement writes to the table '{table.name}'.")
        for row in getattr(context.execution_context, "compiled_parameters", ()):
            sentences += _describe_invalid_values(table, row)
    return " ".join(dict.fromkeys([f"{sentences[0]}.", *sentences[1:]]))


def _is_value_sqlstate(error: Any) -> bool:
    sqlstate = getattr(getattr(error, "diag", None), "sqlstate", None) or ""
    return sqlstate.startswith(_VALUE_SQLSTATE_CLASSES)


def _describe_invalid_values(table: Any, row: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each value in `row` that exceeds its column of `table` or contains a NUL character."""
    for column in table.columns:
        value = row.get(column.key)
        max_length = getattr(column.type, "length", None)
        if isinstance(value, str) and max_length and len(value) > max_length:
            yield f"The value for '{column.name}' has {len(value)} characters, and the limit is {max_length}."
        location = next(_find_nul_characters(value, column.name), None)
        if location:
            yield f"The value at {location} contains a NUL character."


def _find_nul_characters(value: Any, location: str) -> Iterator[str]:
    """Yield the location of each string with a NUL character in the JSON `value`, which is at `location`."""
    if isinstance(value, str) and "\0" in value:
        yield location
    elif isinstance(value, dict):
        if isinstance(value.get("task_id"), str):
            location = f"task '{value['task_id']}'"
        for key, item in value.items():
            is_wrapper = key in ("__var", "partial_kwargs")
            yield from _find_nul_characters(item, location if is_wrapper else f"{location}[{key!r}]")
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _find_nul_characters(item, f"{location}[{index}]")
