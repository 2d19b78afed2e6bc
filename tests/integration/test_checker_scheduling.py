"""How the checker shares its forks, and how it survives faults. The tests need no Airflow server and no agent process.

The checkers are restricted to one CPU, so that contention does not depend on the machine.
"""

import asyncio
import contextlib
import errno
import os
import secrets
import signal
import subprocess
import time
from pathlib import Path

import pytest

from dagagent.airflow_runtime.scheduler import MAX_WORKERS
from dagagent.checker.client import CheckerClient
from dagagent.settings import Settings
from tests.support import wait_until
from tests.support.airflow import Airflow
from tests.support.samples import RAISE_ERROR_SOURCE, build_barrier_source, build_dag_source, write_files
from tests.support.targets import NEWEST_AIRFLOW, WAIT_TIMEOUT

pytestmark = [pytest.mark.real_airflow, pytest.mark.xdist_group("checker-scheduling")]

SITE_CUSTOMIZE_SOURCE = """\
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

def inject_fault(event, arguments, checker_pid=os.getpid(), home=os.environ["AIRFLOW_HOME"]):
    if os.getpid() != checker_pid or not (event == "open" or event.startswith("os.")):
        return
    if event == "os.fork" or (arguments and "/.dagagent/.trials" in str(arguments[0])):
        try:
            number = int(os.readlink(f"{home}/fault-{event}"))
        except FileNotFoundError:
            return
        os.write(2, f"injected into {event}\\n".encode())
        raise OSError(number, os.strerror(number), *arguments[:1])

sys.addaudithook(inject_fault)
"""
"""Makes the audit event EVENT fail in the checker's own process while the symlink `fault-EVENT` names an errno."""
LOCAL_SETTINGS_SOURCE = "def get_dagbag_import_timeout(path): return 1.0 if 'short_timeout' in path else 100.0"
BLOCKING_CODE = "import time; time.sleep(100)"
SPINNING_CODE = "while True: pass"


class Environment:
    """An Airflow installation in `home` with a migrated database, and a client of its checkers."""

    def __init__(self, home):
        self.home = home
        self.airflow = Airflow(NEWEST_AIRFLOW, home)
        self.state_directory = self.airflow.dags_directory / ".dagagent"
        self.state_directory.mkdir()
        settings = Settings(AIRFLOW__CORE__DAGS_FOLDER=self.airflow.dags_directory)
        self.client = CheckerClient(str(self.state_directory), settings, self.allocate_path)
        self.client.install_runtime(replace=True)
        self.airflow.run_command("db", "migrate")
        files = {
            "site/sitecustomize.py": SITE_CUSTOMIZE_SOURCE,
            "config/airflow_local_settings.py": LOCAL_SETTINGS_SOURCE,
        }
        write_files(home, files)

    def allocate_path(self):
        return f"{self.state_directory}/.{secrets.token_hex(8)}"

    def create_checker(self, **settings):
        return self.airflow.create_checker(PYTHONPATH=str(self.home / "site"), **settings)

    def list_registrations(self):
        return list(self.state_directory.glob(".trials/*.checker"))

    def start_job(self, code_by_name, timeout=WAIT_TIMEOUT, baseline_paths=()):
        """Return the task of a job with a DAG file NAME.py for each of `code_by_name`, its top-level code."""
        overlay = {f"{name}.py": self.allocate_path() for name in code_by_name}
        for name, code in code_by_name.items():
            Path(overlay[f"{name}.py"]).write_bytes(build_dag_source(name, preamble=code))
        self.client.refresh_status()
        return asyncio.create_task(self.client.run_job(overlay, list(overlay), list(baseline_paths), timeout))

    @contextlib.contextmanager
    def inject_faults(self, error_number, *events):
        links = [self.home / f"fault-{event}" for event in events]
        for link in links:
            link.symlink_to(str(error_number))
        try:
            yield
        finally:
            for link in links:
                link.unlink()


class ParseLog:
    """The file `file_path`, to which `code` appends the pid of the worker and that of its checker."""

    def __init__(self, file_path):
        self.file_path = file_path
        file_path.touch()
        self.code = f"import os\nwith open('{file_path}', 'a') as log: print(os.getpid(), os.getppid(), file=log)\n"

    def read_entries(self):
        return [tuple(map(int, line.split())) for line in self.file_path.read_text().splitlines()]

    def list_running_workers(self):
        return [pid for pid, _ in self.read_entries() if get_process_state(pid) not in (None, "Z")]

    async def wait_for_entries(self, entry_count):
        await wait_until_async(lambda: len(self.read_entries()) >= entry_count)


def get_process_state(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


async def wait_until_async(condition):
    return await asyncio.to_thread(wait_until, condition, WAIT_TIMEOUT)


async def cancel_jobs(*jobs):
    for job in jobs:
        job.cancel()
    await asyncio.gather(*jobs, return_exceptions=True)


def assert_parsed(job_result, *names):
    for name in names:
        file_result = job_result.after[f"{name}.py"]
        assert file_result.error is None
        assert list(file_result.dags) == [name], file_result


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("airflow"))


@pytest.fixture(scope="class")
def checker(environment):
    with environment.create_checker() as checker:
        yield checker


@pytest.fixture
def parse_log(tmp_path):
    return ParseLog(tmp_path / "parses")


@pytest.mark.usefixtures("checker")
class TestOneChecker:
    @pytest.mark.parametrize(
        "code",
        [
            SPINNING_CODE,
            "import subprocess; subprocess.run(['sh', '-c', 'while :; do :; done'], start_new_session=True)",
            "import threading; t = threading.Thread(target=exec, args=['while True: pass']); t.start(); t.join()",
        ],
        ids=["worker", "descendant", "thread"],
    )
    async def test_cpu_bound_job_is_limited_to_cpu_count(self, environment, parse_log, code):
        job = environment.start_job(dict.fromkeys("abc", parse_log.code + code))
        await parse_log.wait_for_entries(1)

        assert_parsed(await environment.start_job({"other": "import time; time.sleep(1.1)"}), "other")

        assert len(parse_log.read_entries()) == 1
        await cancel_jobs(job)
        await wait_until_async(lambda: not parse_log.list_running_workers())

    async def test_starved_timeout_is_repeated_and_hang_is_conclusive(self, environment, parse_log):
        hang_once_code = f"{parse_log.code}while len(open(log.name).readlines()) == 1: pass"

        starved_result, hang_result = await asyncio.gather(
            environment.start_job({"short_timeout_starved": hang_once_code}),
            environment.start_job({"short_timeout_hang": SPINNING_CODE}),
        )

        assert_parsed(starved_result, "short_timeout_starved")
        assert len(parse_log.read_entries()) == 2
        assert "DagBag import timeout" in hang_result.after["short_timeout_hang.py"].error
        assert hang_result.after["short_timeout_hang.py"].inconclusive_reason is None

    async def test_timeout_under_lasting_contention_is_inconclusive(self, environment, parse_log):
        busy_job = environment.start_job({"busy": parse_log.code + SPINNING_CODE})
        await parse_log.wait_for_entries(1)

        job_result = await environment.start_job({"short_timeout": SPINNING_CODE}, timeout=3)

        await cancel_jobs(busy_job)
        assert job_result.after["short_timeout.py"].error is None
        assert "competed" in job_result.after["short_timeout.py"].inconclusive_reason

    async def test_blocked_jobs_do_not_starve_another(self, environment, parse_log):
        code = parse_log.code + BLOCKING_CODE
        jobs = [environment.start_job({f"blocked{index}": code for index in range(200)})]
        await parse_log.wait_for_entries(4)
        jobs += [environment.start_job({"blocked": code}) for _ in range(MAX_WORKERS)]
        await parse_log.wait_for_entries(MAX_WORKERS)  # A few more may be preempted before they log.

        assert_parsed(await environment.start_job({"other": ""}), "other")

        assert len(parse_log.list_running_workers()) <= MAX_WORKERS
        assert not any(job.done() for job in jobs)
        await cancel_jobs(*jobs)
        await wait_until_async(lambda: not parse_log.list_running_workers())

    async def test_timed_out_job_has_error_and_baseline(self, environment):
        write_files(environment.airflow.dags_directory, {"failing.py": build_dag_source("failing")})
        code_by_name = {"failing": RAISE_ERROR_SOURCE} | {f"blocked{index}": BLOCKING_CODE for index in range(200)}

        job_result = await environment.start_job(code_by_name, timeout=3, baseline_paths=["failing.py"])

        assert list(job_result.after) == ["failing.py"]
        assert "boom" in job_result.after["failing.py"].error
        assert list(job_result.before["failing.py"].dags) == ["failing"]

    async def test_processes_are_reaped_during_job(self, environment, parse_log):
        command = f"setsid sh -c 'echo $$ 0 >>{parse_log.file_path}' &"
        orphan_code = f"import os; os.system({command!r})"
        job = environment.start_job(
            {"blocked": f"{orphan_code}\n{BLOCKING_CODE}"} | dict.fromkeys("abc", parse_log.code)
        )
        await parse_log.wait_for_entries(4)

        await wait_until_async(lambda: not any(get_process_state(pid) for pid, _ in parse_log.read_entries()))

        assert not job.done()
        await cancel_jobs(job)

    async def test_fork_failure_is_retried_and_then_inconclusive(self, environment, checker):
        with environment.inject_faults(errno.EAGAIN, "os.fork"):
            job_result = await environment.start_job({"a": ""})
            log_size = checker.log_path.stat().st_size
            job = environment.start_job({"a": ""})
            await wait_until_async(lambda: checker.log_path.stat().st_size > log_size)

        assert "cannot start a process" in job_result.after["a.py"].inconclusive_reason
        assert_parsed(await job, "a")

    async def test_result_is_published_after_volume_fault(self, environment, checker, parse_log, tmp_path):
        job = environment.start_job({"a": parse_log.code + build_barrier_source(tmp_path / "barrier")})
        await parse_log.wait_for_entries(1)

        with environment.inject_faults(errno.EROFS, "open", "os.rename", "os.utime", "os.listdir"):
            (tmp_path / "barrier").touch()
            await wait_until_async(lambda: not parse_log.list_running_workers())
            await wait_until_async(lambda: "cannot renew the registration" in checker.log_path.read_text())

        assert_parsed(await job, "a")

    async def test_malformed_job_and_lost_registration_are_survived(self, environment):
        write_files(environment.state_directory, {".trials/empty.job": "{}", ".trials/list.job": "[]"})
        environment.list_registrations()[0].unlink()

        await wait_until_async(lambda: environment.client.refresh_status() == "up")

        assert_parsed(await environment.start_job({"a": ""}), "a")


async def test_job_fails_over_to_other_checker(environment, tmp_path):
    """Each job's checker receives one of the signals, and the last checker then remains down until it is retired."""
    checkers = [environment.create_checker() for _ in range(3)]
    with contextlib.ExitStack() as stack:
        checker_by_pid = {stack.enter_context(checker).process.pid: checker for checker in checkers}
        for signal_number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGKILL):
            parse_log = ParseLog(tmp_path / signal_number.name)
            block_once_code = f"{parse_log.code}if len(open(log.name).readlines()) == 1:\n    {BLOCKING_CODE}"
            job = environment.start_job({"fast": "", "slow": block_once_code})
            await parse_log.wait_for_entries(1)
            process = checker_by_pid[parse_log.read_entries()[0][1]].process
            await wait_until_async(lambda: has_heartbeat(environment))

            process.send_signal(signal_number)

            assert_parsed(await job, "fast", "slow")
            process.send_signal(signal.SIGCONT)
            await wait_until_async(lambda: not parse_log.list_running_workers())  # noqa: B023
        await wait_until_async(lambda: len(environment.list_registrations()) == 1)

    (registration_path,) = environment.list_registrations()
    last_year = time.time() - 365 * 86_400
    os.utime(registration_path, (last_year, last_year))
    assert environment.client.refresh_status() == "down"
    subprocess.run("rm .dagagent/.trials/*.checker", shell=True, check=True, cwd=environment.airflow.dags_directory)
    assert environment.client.refresh_status() == "none"


def has_heartbeat(environment):
    return any(b".checker " in path.read_bytes() for path in environment.state_directory.glob(".trials/*.running"))


async def test_startup_waits_for_volume_and_processor_timeout_is_repeated(environment, parse_log):
    checker = environment.create_checker(AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT="2")
    checker.log_path.touch()
    with contextlib.ExitStack() as stack:
        with environment.inject_faults(errno.ENOSPC, "open"):
            startup = asyncio.create_task(asyncio.to_thread(stack.enter_context, checker))
            await wait_until_async(lambda: "cannot write to the volume" in checker.log_path.read_text())
        await startup
        hang_once_code = f"{parse_log.code}while len(open(log.name).readlines()) == 1: pass"

        starved_result, hang_result = await asyncio.gather(
            environment.start_job({"starved": hang_once_code}), environment.start_job({"hang": SPINNING_CODE})
        )

    assert_parsed(starved_result, "starved")
    assert "dag_file_processor_timeout" in hang_result.after["hang.py"].error


async def test_spare_worker_is_used_once_and_may_die(environment, parse_log):
    def find_sleeping_child():
        for stat_path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if stat_path.read_text().rpartition(")")[2].split()[:2] == ["S", str(checker.process.pid)]:
                    return int(stat_path.parent.name)
        return None

    async def wait_for_spare():
        await wait_until_async(find_sleeping_child)
        await asyncio.sleep(0.5)  # It can also sleep briefly before it is ready.
        return await wait_until_async(find_sleeping_child)

    with environment.create_checker() as checker:
        spare_pid = await wait_for_spare()
        assert_parsed(await environment.start_job(dict.fromkeys("ab", parse_log.code)), "a", "b")
        assert [pid for pid, _ in parse_log.read_entries()].count(spare_pid) == 1

        spare_pid = await wait_for_spare()
        os.kill(spare_pid, signal.SIGKILL)
        await wait_until_async(lambda: get_process_state(spare_pid) is None)
        assert_parsed(await environment.start_job({"c": ""}), "c")
