"""A fake Airflow 3.4 that parses a file in about 0.1 s, for tests of the agent's own logic.

Every integration test that runs on the fake Airflow also runs on the real Airflow 3.4.
"""

import json
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from pathspec import GitIgnoreSpec

from tests.support.agent import build_clean_environment
from tests.support.airflow import FAST_SETTINGS
from tests.support.airflow_api import AirflowApi

BUNDLE_FIELDS = {"bundle_name": "dags-folder"}
PAGE_SIZE = 100
PARSE_SCRIPT = f"""\
import sys
sys.path.append({str(Path(__file__).parent)!r})
import airflow
airflow.parse_file(*sys.argv[1:])
"""


class FakeAirflow(AirflowApi):
    """An in-memory REST API and a DAG processor for `home/dags`. A context manager starts and stops their threads."""

    version = "fake"
    is_airflow_2 = False
    password = "any"
    settings = FAST_SETTINGS

    def __init__(self, home):
        self.dags_directory = home / "dags"
        self.dags_directory.mkdir()
        self._dags_by_id = {}
        self._import_errors_by_path = {}
        self._event_logs = []
        self._dag_runs = []
        self._mtime_by_path = {}
        self._requested_paths = set()
        self._paths_being_parsed = set()
        self._lock = threading.RLock()
        self._scan_requested = threading.Event()
        self._is_stopped = False

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _ApiHandler)
        self._server.airflow = self
        self._server.handle_error = lambda *_: None  # A killed agent resets its connections.
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self._threads = [
            threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.02}),
            threading.Thread(target=self._run_dag_processor),
        ]
        for thread in self._threads:
            thread.start()
        self._scan_requested.set()
        return self

    def __exit__(self, *_):
        self._is_stopped = True
        self._scan_requested.set()
        self._server.shutdown()
        self._server.server_close()
        for thread in self._threads:
            thread.join()

    def _run_dag_processor(self):
        """Scan the dags directory at startup and after each parse request, as Airflow 3 does between refreshes."""
        while self._scan_requested.wait() and not self._is_stopped:
            self._scan_requested.clear()
            with self._lock:
                mtime_by_path = self._scan_dags_directory()
                self._deactivate_missing_files(existing_paths=mtime_by_path.keys())
                self._start_parses(mtime_by_path)

    def _scan_dags_directory(self):
        """Return the modification time of each file that Airflow's safe mode would discover, by relative path."""
        ignore_file = self.dags_directory / ".airflowignore"
        ignore_patterns = ignore_file.read_text().splitlines() if ignore_file.exists() else []
        ignore_spec = GitIgnoreSpec.from_lines([".dagagent", *ignore_patterns])
        mtime_by_path = {}
        for file_path in self.dags_directory.rglob("*.py"):
            path = str(file_path.relative_to(self.dags_directory))
            try:
                content = file_path.read_bytes().lower()
                mtime = file_path.stat().st_mtime_ns
            except FileNotFoundError:
                continue
            if b"airflow" in content and b"dag" in content and not ignore_spec.match_file(path):
                mtime_by_path[path] = mtime
        return mtime_by_path

    def _deactivate_missing_files(self, existing_paths):
        """Mark the DAGs of the files outside `existing_paths` as stale, and delete those files' import errors."""
        for dag in self._dags_by_id.values():
            if dag["relative_fileloc"] not in existing_paths:
                dag["is_stale"] = True
        for path in self._import_errors_by_path.keys() - existing_paths:
            del self._import_errors_by_path[path]

    def _start_parses(self, mtime_by_path):
        """Start a parse of each file in `mtime_by_path` that is new, is modified or has a parse request."""
        for path, mtime in mtime_by_path.items():
            needs_parse = path in self._requested_paths or mtime != self._mtime_by_path.get(path)
            # A parse request for a file that is already being parsed is dropped.
            if needs_parse and path not in self._paths_being_parsed:
                self._paths_being_parsed.add(path)
                threading.Thread(target=self._parse_file, args=[path], daemon=True).start()
        self._mtime_by_path = mtime_by_path
        self._requested_paths = set()

    def _parse_file(self, path):
        """Parse the file `path` in a subprocess, and store the result unless the file was deleted."""
        file_path = self.dags_directory / path
        start_time = time.monotonic()
        command = [sys.executable, "-S", "-c", PARSE_SCRIPT, file_path, self.dags_directory]
        output = subprocess.run(command, env=build_clean_environment(), capture_output=True).stdout
        result = json.loads(output.splitlines()[-1]) if output else {}
        dag_fields = {"last_parse_duration": time.monotonic() - start_time, "last_parsed_time": _get_timestamp()}
        with self._lock:
            self._paths_being_parsed.remove(path)
            if not file_path.exists():
                return
            dag_fields |= {"source": file_path.read_text(), "fileloc": str(file_path)}
            if "error" in result:
                self._store_import_error(path, result["error"])
            elif "dags" in result:
                self._store_dags(path, result["dags"], dag_fields)

    def _store_import_error(self, path, stack_trace):
        self._import_errors_by_path[path] = {
            "filename": path,
            "timestamp": _get_timestamp(),
            "stack_trace": stack_trace,
            "file_token": path,
        }
        for dag in self._dags_by_id.values():
            if dag["relative_fileloc"] == path:
                dag |= {"is_stale": True, "has_import_errors": True}

    def _store_dags(self, path, parsed_dags, dag_fields):
        self._import_errors_by_path.pop(path, None)
        for dag_id, parsed_dag in parsed_dags.items():
            new_dag = {"dag_id": dag_id, "is_paused": parsed_dag["paused"]} | BUNDLE_FIELDS
            dag = self._dags_by_id.setdefault(dag_id, new_dag)
            dag |= dag_fields | {"relative_fileloc": path, "file_token": path, "tasks": parsed_dag["tasks"]}
            dag |= {"is_stale": False, "has_import_errors": False}

    def handle_request(self, method, path_segments, query, body):
        """Return the HTTP status and the JSON body of the response to a REST API request."""
        with self._lock:
            match method, *path_segments:
                case "POST", "auth", "token":
                    return 201, {"access_token": "any"}
                case "GET", "version":
                    return 200, {"version": "3.4.1"}
                case "GET", "monitor", "health":
                    return 200, {"dag_processor": {"status": "healthy"}}
                case "GET", "dags":
                    return 200, _build_page("dags", list(self._dags_by_id.values()), query)
                case "GET", "importErrors":
                    import_errors = [error | BUNDLE_FIELDS for error in self._import_errors_by_path.values()]
                    return 200, _build_page("import_errors", import_errors, query)
                case "GET", "eventLogs":
                    event_logs = [event for event in self._event_logs if event["dag_id"] == query["dag_id"]]
                    return 200, _build_page("event_logs", event_logs, query)
                case "POST", "dags", dag_id, "dagRuns", *_:
                    return 200, self._handle_run_request(dag_id, body)
                case "PUT", "parseDagFile", file_token:
                    self._requested_paths.add(file_token)
                    self._scan_requested.set()
                    return 201, None
                case _, "dags" | "dagSources", dag_id, *_ if dag_id in self._dags_by_id:
                    return self._handle_dag_request(method, self._dags_by_id[dag_id], body)
            return (403 if path_segments[0] == "config" else 404), {}

    def _handle_run_request(self, dag_id, body):
        """List the runs that `body` selects if `dag_id` is `~`, or else create a run, which remains queued."""
        if dag_id == "~":
            return _build_page("dag_runs", [run for run in self._dag_runs if run["dag_id"] in body["dag_ids"]], {})
        self._dag_runs.append({"dag_id": dag_id, "dag_run_id": body["dag_run_id"], "state": "queued"})
        return self._dag_runs[-1]

    def _handle_dag_request(self, method, dag, body):
        """Handle a request for `dag` or one of its subresources. One response body has the fields of all of them."""
        if method == "DELETE":
            del self._dags_by_id[dag["dag_id"]]
            return 204, None
        if method == "PATCH":
            dag |= body
            self._event_logs.append({"dag_id": dag["dag_id"], "event": "patch_dag"})
        tasks = [{"task_id": task_id} for task_id in dag["tasks"]]
        return 200, dag | {"content": dag["source"], "last_parsed": _get_timestamp(), "tasks": tasks}


def _get_timestamp():
    return datetime.now(UTC).isoformat()


def _build_page(key, rows, query):
    """Return the response body with the page of `rows` that starts at the `offset` in `query`."""
    offset = int(query.get("offset", 0))
    page_rows = [row | {"tasks": []} for row in rows[offset : offset + PAGE_SIZE]]
    return {key: page_rows, "total_entries": len(rows)}


class _ApiHandler(BaseHTTPRequestHandler):
    def dispatch_request(self):
        """Decode the request, pass it to `FakeAirflow.handle_request`, and send the response."""
        url = urlsplit(self.path)
        path_segments = [unquote(segment) for segment in url.path.removeprefix("/api/v2").split("/")[1:]]
        query = dict(parse_qsl(url.query))
        content_length = int(self.headers.get("Content-Length", 0))
        request_body = json.loads(self.rfile.read(content_length) or "null")

        status, response_body = self.server.airflow.handle_request(self.command, path_segments, query, request_body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b"" if status == 204 else json.dumps(response_body).encode())

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = dispatch_request  # noqa: N815 (http.server requires these names)

    def log_message(self, *_):
        """Disable the access log."""
