"""Runs PostgreSQL and Redis from Debian's packages, each on a free loopback port."""

import contextlib
import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support import find_free_port, wait_until

DEBIAN_PACKAGES = {"postgres": "postgresql", "redis-server": "redis-server"}


def find_program(name):
    """Return the path of the program `name`, or None. Debian installs PostgreSQL's programs outside of PATH."""
    directories = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(directories))


def find_missing_packages():
    """Return the Debian packages whose server programs are not installed."""
    return [package for program, package in DEBIAN_PACKAGES.items() if not find_program(program)]


@contextlib.contextmanager
def run_server(command, log_path, ready_message, **options):
    """Run `command` for the duration of the block, which starts when its log contains `ready_message`."""
    with (
        open(log_path, "wb") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, **options) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or ready_message in log_path.read_text(), timeout=60)
            assert process.poll() is None, log_path.read_text()
            yield
        finally:
            process.send_signal(signal.SIGINT)  # PostgreSQL's fast shutdown, which does not wait for clients.


@contextlib.contextmanager
def run_postgresql(log_directory):
    """Run a new PostgreSQL cluster that logs to `log_directory`, and yield the SQLAlchemy URL of its database."""
    port, password = find_free_port(), secrets.token_hex(12)
    # PostgreSQL does not run as root, and another user cannot enter pytest's temporary directory.
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "env": os.environ | {"LC_ALL": "C"}}
        if os.geteuid() == 0:
            shutil.chown(directory, "nobody")
            options["user"] = "nobody"
        Path(directory, "password").write_text(password)
        Path(directory, "password").chmod(0o644)
        initdb_command = [find_program("initdb"), "-D", "data", "-U", "airflow", "-E", "UTF8", "--no-sync"]
        initdb_command += ["--auth=scram-sha-256", "--pwfile=password"]
        result = subprocess.run(initdb_command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        command = [find_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with run_server(command, log_directory / "postgresql.log", "ready to accept connections", **options):
            yield f"postgresql+psycopg://airflow:{password}@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def connect_postgresql(database_url):
    """Yield a function that runs SQL in one `psql` session on `database_url`, and returns the lines of the output."""
    url = database_url.replace("+psycopg", "")
    command = [find_program("psql"), "--no-psqlrc", "--quiet", "-At", "-v", "ON_ERROR_STOP=1", url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run_sql(sql):
            print(f"{sql};\n\\echo END", file=process.stdin, flush=True)
            lines = []
            while (line := process.stdout.readline()) != "END\n":
                assert line, f"psql exited during {sql!r}"
                lines.append(line.rstrip("\n"))
            return lines

        yield run_sql


@contextlib.contextmanager
def run_redis(log_directory):
    """Run a Redis server without persistence that logs to `log_directory`, and yield its URL."""
    port, password = find_free_port(), secrets.token_hex(12)
    command = [find_program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    command += ["--requirepass", password]
    with run_server(command, log_directory / "redis.log", "Ready to accept connections", cwd=log_directory):
        yield f"redis://:{password}@127.0.0.1:{port}/0"
