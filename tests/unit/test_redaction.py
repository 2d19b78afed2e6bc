"""Redaction of error text for a token that is restricted to the prefix `a`."""

import configparser
from types import SimpleNamespace

import pytest

from dagagent.access import Principal
from dagagent.airflow_runtime.protocol import MAX_ERROR_LENGTH, truncate_error
from dagagent.web.redaction import PLACEHOLDER, redact_text

FAKE_INDEX = SimpleNamespace(
    dags_directory=SimpleNamespace(path="/agent/dags"),
    entries=dict.fromkeys(["a/etl.py", "b/etl.py", "b/a/etl.py", "b/my lib.py", "top.py", ".airflowignore"]),
)
REDACTED_FRAME = f'  File "{PLACEHOLDER}"\n'


def redact_for_team(text):
    return redact_text(text, Principal("team", "a"), FAKE_INDEX)


def build_frame(path, source="call()"):
    return f'  File "{path}", line 3, in function\n    {source}\n    ^^^^^^\n'


@pytest.mark.parametrize("mount_point", ["/agent/dags", "/opt/airflow/dags"])
@pytest.mark.parametrize("path", ["b/etl.py", "b/a/etl.py", "b/my lib.py", "b/deleted.py", "top.py", "a/../b/etl.py"])
def test_inaccessible_frame_is_redacted(mount_point, path):
    accessible_frame = build_frame(f"{mount_point}/a/etl.py")
    inaccessible_frame = build_frame(f"{mount_point}/{path}", "secret()")
    traceback = f"{accessible_frame}{inaccessible_frame}KeyError: 'x'"

    assert redact_for_team(traceback) == f"{accessible_frame}{REDACTED_FRAME}KeyError: 'x'"


@pytest.mark.parametrize(
    "text",
    [
        build_frame("/opt/airflow/dags/a/new.py"),
        build_frame("/venv/lib/python3.14/site-packages/airflow/top.py"),
        build_frame("<frozen importlib._bootstrap>"),
        "FileNotFoundError: [Errno 2] No such file or directory: '/agent/dags/a'",
        "FileNotFoundError: [Errno 2] No such file or directory: '/etc/app/config.json'",
        "list it in .airflowignore; see https://example.invalid/a/b",
    ],
)
def test_accessible_text_is_unchanged(text):
    assert redact_for_team(text) == text


@pytest.mark.parametrize(
    ("template", "path"),
    [
        ("ImportError: cannot import name 'x' from 'module' ({})", "/opt/airflow/dags/b/my lib.py"),
        ("FileNotFoundError: [Errno 2] No such file or directory: '{}'", "/agent/dags/b/absent.json"),
        ("the dag_id 'x' is also defined by {}; rename one", "top.py"),
        ("the dag_id 'x' is also defined by '{}'; rename one", "b/my lib.py"),
        ("It's invalid (see {} and more).", "b/etl.py"),
    ],
)
def test_inaccessible_path_in_message_is_redacted(template, path):
    assert redact_for_team(template.format(path)) == template.format(PLACEHOLDER)


def test_yaml_snippet_is_removed():
    error = 'ParserError: while parsing\n  in "/agent/dags/b/spec.yml", line 1:\n    secret: [\n    ^\nexpected a node'

    assert redact_for_team(error) == f'ParserError: while parsing\n  in "{PLACEHOLDER}", line 1:'


@pytest.mark.parametrize("source", ["[section]\nsecret", "secret = 1", "[section]\nsecret\n\nsecret 2"])
def test_ini_snippet_is_removed(source):
    with pytest.raises(configparser.Error) as exception_info:
        configparser.ConfigParser().read_string(source, "/agent/dags/b/settings.ini")
    accessible_traceback = f"Traceback (most recent call last):\n{build_frame('/agent/dags/a/etl.py')}KeyError: 'x'"

    redacted = redact_for_team(f"{accessible_traceback}\n{exception_info.value}\n\n{accessible_traceback}")

    assert "secret" not in redacted
    assert redacted.count(accessible_traceback) == 2


def test_redacting_source_line_retains_message():
    template = build_frame("/agent/dags/a/etl.py", "load('{}')") + "ValueError: first line\nsecond line"

    assert redact_for_team(template.format("b/etl.py")) == template.format(PLACEHOLDER)


def test_yaml_snippet_of_unknown_file_is_removed():
    location = '  in "<unicode string>", line 1, column 11:'
    error = f"ParserError\n{location}\n    secret: [\n    ^\nexpected"

    assert redact_for_team(error) == f"ParserError\n{location}\nexpected"


def test_exception_group_frame_is_redacted():
    error = '    |   File "/agent/dags/b/etl.py", line 1, in f\n    |     secret()\n    | ValueError: x'

    assert redact_for_team(error) == f'    |   File "{PLACEHOLDER}"\n    | ValueError: x'


@pytest.mark.parametrize("message_length", range(0, 80, 7))
def test_truncated_traceback_is_fully_redacted(message_length):
    """Redaction could not attribute a source line to a file if truncation removed the preceding `File` line."""
    traceback = build_frame("/agent/dags/b/etl.py", "secret()") * 1000 + "ValueError: " + "x" * message_length

    truncated = truncate_error(traceback)

    assert len(truncated) <= MAX_ERROR_LENGTH
    assert truncated.endswith("ValueError: " + "x" * message_length)
    assert "secret" not in redact_for_team(truncated)


@pytest.mark.parametrize("heading", ["a/etl.py: ", "the trial was inconclusive for a/etl.py: it timed out; it saw "])
@pytest.mark.parametrize("mount_point", ["/agent/dags", "/opt/airflow/dags"])
@pytest.mark.parametrize(
    ("template", "path"),
    [
        ("ImportError: cannot import name 'x' from 'module' ({})", "b/my lib.py"),
        ("FileNotFoundError: [Errno 2] No such file or directory: '{}'", "b/absent.json"),
        ("IsADirectoryError: [Errno 21] Is a directory: '{}'", "b"),
        ("ValueError: cannot read {}", "b/trunca…"),
        ("ValueError: path={} is invalid", "b/etl.py"),
        ("ValueError: [{}] is invalid", "a/../b/absent.json"),
    ],
)
def test_warning_without_frames_is_redacted(heading, mount_point, template, path):
    warning = heading + template.format(f"{mount_point}/{path}")

    assert redact_for_team(warning) == heading + template.format(PLACEHOLDER)


@pytest.mark.parametrize(
    "path", ["/opt/airflow/dags/a/absent.sh", "/opt/airflow/dags/a", "https://example.invalid/b/c"]
)
def test_warning_retains_accessible_path(path):
    warning = f"a/etl.py: 'run.sh' not found in search path: '{path}', or in {path}"

    assert redact_for_team(warning) == warning


def test_warning_omits_quoted_lines_of_inaccessible_file():
    warning = "a/etl.py: parsing errors: '/opt/airflow/dags/b/absent.ini'\n\t[line 2]: 'secret'"

    assert redact_for_team(warning) == f"a/etl.py: parsing errors: '{PLACEHOLDER}'"
