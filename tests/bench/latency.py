"""Benchmarks of the time from an upload to its parse status, on a real Airflow 3.4 with a checker.

The baseline is the lowest latency that Airflow allows: a direct write to the dags directory and a parse request.
"""

import contextlib
import itertools
import random
import shutil
import signal
import subprocess
import time
from functools import partial
from statistics import median

from dagagent.client import ImportFailed
from tests.bench.generated_dags import generate_dag_files, generate_dag_source, get_dag_path, write_dag_files
from tests.bench.measurement import (
    get_private_memory_of_children,
    get_resident_memory,
    measure_cpu_percent,
    measure_duration,
    print_result,
)
from tests.support import PROJECT_DIRECTORY, wait_until
from tests.support.airflow import FAST_SETTINGS, Airflow, get_executable_path
from tests.support.samples import (
    DAG_IMPORTS,
    FACTORY_LOADERS,
    build_dag_factory_spec,
    build_dag_source,
    build_tar,
    write_files,
)

ROUND_COUNT = 4
SAMPLES_PER_ROUND = 5
DEPLOY_FILE_COUNT = 200
BULK_SETTINGS = {
    "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "8",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "600",
}
DAG_BAG_SCRIPT = (
    "import sys, airflow.dag_processing.dagbag as m; b = m.DagBag(sys.argv[1]); assert b.dags or b.import_errors"
)

random_generator = random.Random(1)
revisions = itertools.count(1)
new_dag_indexes = itertools.count(1000)


def allocate_dag_index():
    """Return the index of a DAG that does not exist yet."""
    return next(new_dag_indexes)


def choose_existing_dag_index():
    """Return the index of one of the 500 initial DAGs, other than `bench_0`."""
    return random_generator.randrange(1, 500)


def take_sample(measure):
    """Return the result of `measure()` after a random delay, which keeps samples out of phase with Airflow's loop."""
    time.sleep(random_generator.uniform(0.5, 1.5))
    return measure()


def measure_median(measure, sample_count):
    """Return the median of `sample_count` samples of `measure()`."""
    return median(take_sample(measure) for _ in range(sample_count))


def build_uploaders(agent, temporary_directory, expected_state="live"):
    """Return a function `upload_file(path, source)` for each interface of `agent`, by interface name.

    Each function waits for the parse status, which should be `expected_state`.
    """

    def upload_with_http(path, source):
        assert agent.put(path, source, wait=60)["state"] == expected_state

    def upload_with_client(path, source):
        try:
            state = agent.create_client().put(path, source).state
        except ImportFailed as error:
            state = error.failure.state
        assert state == expected_state

    def upload_with_cli(path, source):
        prefix, file_name = path.split("/")
        source_directory = write_files(temporary_directory / "source", {file_name: source})
        result = agent.run_cli("push", source_directory / file_name, "--prefix", prefix)
        assert result.returncode == (0 if expected_state == "live" else 1), result

    return {"HTTP": upload_with_http, "client": upload_with_client, "CLI": upload_with_cli}


def measure_upload(airflow, upload_file, select_dag_index):
    """Return the seconds that `upload_file` takes for a new revision of the DAG that `select_dag_index()` selects."""
    dag_index = select_dag_index()
    revision = next(revisions)
    duration = measure_duration(upload_file, get_dag_path(dag_index), generate_dag_source(dag_index, revision))
    assert f"revision_{revision}" in airflow.get_task_ids(f"bench_{dag_index}")
    return duration


def measure_direct_write(airflow, dag_index):
    """Return the baseline for `measure_upload`, in seconds.

    Write a new revision of DAG `dag_index` directly, request a parse, and wait until Airflow's API reports a parse.
    """
    files = generate_dag_files([dag_index], next(revisions))
    route = f"/dags/bench_{dag_index}"
    previous_dag = airflow.request_api("GET", route).json
    # A new file has no token yet. A parse request for any other file makes Airflow rescan the dags directory.
    file_token = previous_dag.get("file_token") or airflow.request_api("GET", "/dags/bench_0")["file_token"]

    def is_parsed():
        return airflow.request_api("GET", route).json.get("last_parsed_time") != previous_dag.get("last_parsed_time")

    start_time = time.perf_counter()
    write_files(airflow.dags_directory, files)
    airflow.request_api("PUT", f"/parseDagFile/{file_token}")
    wait_until(is_parsed, 60, 0.03)
    return time.perf_counter() - start_time


def measure_cold_dag_bag(airflow, directory):
    """Return the seconds that a new process takes to import Airflow and load `directory` into a `DagBag`."""
    command = [get_executable_path(airflow.version, "python"), "-c", DAG_BAG_SCRIPT, directory]
    return measure_duration(subprocess.run, command, env=airflow.environment, check=True, capture_output=True)


def count_airflow_requests(agent, function):
    """Return the number of requests that `agent` sends to Airflow while `function` runs."""
    initial_count = agent.get_metric("dagagent_airflow_requests_total")
    function()
    return agent.get_metric("dagagent_airflow_requests_total") - initial_count


@contextlib.contextmanager
def suspend_agent(agent):
    """Suspend `agent` so that it does not react to direct writes, then resume it and wait until no file is pending."""
    agent.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        agent.process.send_signal(signal.SIGCONT)
    time.sleep(3)
    wait_until(lambda: not agent.get_health()["files"]["pending"], 300, 0.5)


@contextlib.contextmanager
def run_stack(airflow_home, file_count, settings=FAST_SETTINGS):
    """Run Airflow, an agent and a checker on `file_count` DAG files, and yield the three once all files are live."""
    airflow = Airflow("3.4", airflow_home, settings, services=())
    write_dag_files(airflow.dags_directory, range(file_count))
    with airflow, airflow.create_agent() as agent, airflow.create_checker() as checker:
        wait_until(lambda: agent.wait_for_airflow().get_health()["files"]["live"] == file_count, 600, 1)
        yield airflow, agent, checker


def benchmark_changes_among_500_files(temporary_directory):
    """Measure uploads and trials in a dags directory of 500 DAG files."""
    with run_stack(temporary_directory / "home", 500) as (airflow, agent, checker):
        report_upload_latency(airflow, agent, temporary_directory)
        report_rejection_latency(airflow, agent, temporary_directory)
        report_dry_run_latency(airflow, agent, temporary_directory)
        report_checker_resources(agent, checker)
        report_dependency_latency(agent)
        report_example_dags_dry_run(agent, temporary_directory)
        report_cold_start_latency(airflow, agent, temporary_directory)


def compare_with_direct_writes(airflow, agent, upload_file, select_dag_index):
    """Return the durations of uploads with `upload_file` and the durations of direct writes, as two lists.

    The two alternate in rounds, because the load from Airflow's periodic parsing varies over time.
    """
    durations, baseline_durations = [], []
    for _ in range(ROUND_COUNT):
        for _ in range(SAMPLES_PER_ROUND):
            durations.append(take_sample(partial(measure_upload, airflow, upload_file, select_dag_index)))
        with suspend_agent(agent):
            dag_indexes = [select_dag_index() for _ in range(SAMPLES_PER_ROUND)]
            for dag_index in dag_indexes:
                baseline_durations.append(take_sample(partial(measure_direct_write, airflow, dag_index)))
    return durations, baseline_durations


def report_upload_latency(airflow, agent, temporary_directory):
    """Print the time until an upload or a revert is live, and the number of requests to Airflow per upload."""
    uploaders = build_uploaders(agent, temporary_directory)
    median_durations = {}
    for kind, select_dag_index in {"new": allocate_dag_index, "modified": choose_existing_dag_index}.items():
        durations, baseline_durations = compare_with_direct_writes(airflow, agent, uploaders["HTTP"], select_dag_index)
        median_durations[kind] = median(durations)
        print_result(f"{kind} file until live, HTTP", median(durations), "s")
        print_result("  maximum", max(durations), "s")
        print_result("  baseline", median(baseline_durations), "s")
        print_result("  baseline maximum", max(baseline_durations), "s")
        print_result("  ratio to the baseline", median(durations) / median(baseline_durations), "x", at_most=1.2)

    for interface in ("client", "CLI"):
        duration = measure_median(partial(measure_upload, airflow, uploaders[interface], choose_existing_dag_index), 9)
        print_result(f"modified file until live, {interface}", duration, "s")

    modify_file = partial(measure_upload, airflow, uploaders["HTTP"], choose_existing_dag_index)
    request_count = measure_median(partial(count_airflow_requests, agent, modify_file), 9)
    print_result("requests to Airflow per upload", request_count, at_most=10)

    def measure_revert():
        [latest_change] = agent.list_changes(limit=1)
        return measure_duration(agent.revert, latest_change["id"], wait=60)

    revert_ratio = measure_median(measure_revert, 9) / median_durations["modified"]
    print_result("revert until live, ratio to a modified file", revert_ratio, "x", at_most=1.1)


def report_rejection_latency(airflow, agent, temporary_directory):
    """Print the time until a trial rejects a file with an import error, and compare it with a cold `DagBag`."""
    broken_source = generate_dag_source(7) + b"import absent\n"
    broken_directory = write_files(temporary_directory / "broken", {"x.py": broken_source})
    dag_bag_duration = median(measure_cold_dag_bag(airflow, broken_directory) for _ in range(3))
    print_result("cold DagBag on a broken file", dag_bag_duration, "s")

    for interface, upload_file in build_uploaders(agent, temporary_directory, expected_state="failed").items():
        duration = measure_median(partial(measure_duration, upload_file, get_dag_path(7), broken_source), 9)
        max_duration, min_speedup = (0.15, 10) if interface == "HTTP" else (None, None)
        print_result(f"broken file until rejected, {interface}", duration, "s", at_most=max_duration)
        print_result("  speedup over the cold DagBag", dag_bag_duration / duration, "x", at_least=min_speedup)


def report_dry_run_latency(airflow, agent, temporary_directory):
    """Print the overhead of a trial for one valid file, and the duration of a dry run of 200 modified files."""

    def measure_dry_run(check):
        source = generate_dag_source(allocate_dag_index())
        return measure_duration(agent.put, "new.py", source, wait=60, dry_run="true", check=check)

    def measure_overhead():
        return measure_dry_run(check="true") - measure_dry_run(check="false")

    task_read_duration = measure_median(partial(measure_duration, airflow.get_task_ids, "bench_0"), 15)
    print_result("request that verifies the tasks of a DAG", task_read_duration * 1000, "ms")
    overheads = {
        "trial overhead for a valid file": measure_median(measure_overhead, 15),
        "the same without a pause, and so without a spare worker": median(measure_overhead() for _ in range(15)),
    }
    for label, overhead in overheads.items():
        print_result(label, overhead * 1000, "ms")
        # 40 ms for the parse, and 30 ms for the checks of the storage and of the tasks.
        print_result("  with that request", (overhead + task_read_duration) * 1000, "ms", at_most=70)

    source_directory = temporary_directory / "changed"
    for ordinal in ("first", "second"):
        write_dag_files(source_directory, range(200), next(revisions))
        duration = measure_duration(agent.create_client().push, source_directory, dry_run=True)
        print_result(f"{ordinal} dry run of 200 modified files", duration, "s")
    dag_bag_duration = measure_cold_dag_bag(airflow, source_directory)
    print_result("  ratio to a cold DagBag on the same files", duration / dag_bag_duration, "x", at_most=1)


def report_checker_resources(agent, checker):
    """Print the idle CPU usage and the memory of `checker` after 2,000 trials."""
    initial_memory = get_resident_memory(checker.process)
    for _ in range(2000):
        assert agent.put("t.py", build_dag_source("t"), wait=60, dry_run="true")["trial"] == "passed"
    print_result("checker, idle CPU usage", measure_cpu_percent(checker.process, 20), "%", at_most=1)
    memory = get_resident_memory(checker.process)
    print_result("checker, resident memory", memory, "MiB", at_most=150)
    print_result("  private memory of its spare worker", get_private_memory_of_children(checker.process), "MiB")
    print_result("  increase over 2,000 trials", memory - initial_memory, "MiB", at_most=1)


def report_dependency_latency(agent):
    """Print the upload latency of a dag-factory spec, a data file, helpers and a DAG with slow imports."""
    client = agent.create_client()
    initial_files = {
        "reader.py": build_dag_source("reader", "=TASK", preamble="TASK = open(__file__[:-2] + 'sql').read()"),
        "reader.sql": "a",
        "loader.py": FACTORY_LOADERS["glob"],
        "one.yml": build_dag_factory_spec("y", "a"),
    }
    client.push(initial_files, prefix="real")

    def measure_edit(path, build_content, **options):
        return measure_median(lambda: measure_duration(client.put, path, build_content(next(revisions)), **options), 5)

    duration = measure_edit("real/one.yml", lambda revision: build_dag_factory_spec("y", f"t{revision}"))
    print_result("dag-factory spec until live", duration, "s")
    client.push({"loader.py": None, "one.yml": None}, prefix="real")

    duration = measure_edit("real/reader.sql", lambda revision: f"t{revision}")
    print_result("SQL file that one DAG reads, until live", duration, "s", at_most=2)

    duration = measure_edit("real/plain.py", lambda revision: f"X = {revision}")
    print_result("helper that Airflow does not parse", duration, "s")
    for label_suffix, check in (("", True), (", without a trial", False)):
        duration = measure_edit("real/parsed.py", lambda revision: f"{DAG_IMPORTS}X = str({revision})", check=check)
        print_result(f"helper that Airflow parses{label_suffix}", duration, "s", at_most=5)

    slow_imports = "import dagfactory, fastapi, flask; from airflow.providers.http.operators.http import HttpOperator"
    duration = measure_edit(
        "real/heavy.py", lambda revision: build_dag_source("heavy", f"t{revision}", preamble=slow_imports)
    )
    print_result("DAG with slow imports until live", duration, "s")


def report_example_dags_dry_run(agent, temporary_directory):
    """Print the duration of a dry run of Airflow's example DAGs with the CLI."""
    [examples_directory] = (PROJECT_DIRECTORY / ".airflow/3.4").glob("lib/*/site-packages/airflow/example_dags")
    source_directory = temporary_directory / "examples"
    # The timetable and priority weight examples need plugins, which are not installed.
    exclusions = shutil.ignore_patterns("standard", "plugins", "*timetable*", "example_custom_weight.py")
    shutil.copytree(examples_directory, source_directory, ignore=exclusions)

    def run_dry_run():
        result = agent.run_cli("push", source_directory, "--prefix", "examples", "--dry-run")
        assert result.returncode == 0, result

    duration = measure_duration(run_dry_run)
    print_result("dry run of Airflow's example DAGs, CLI", duration, "s")


def report_cold_start_latency(airflow, agent, temporary_directory):
    """Restart `agent` without its cache, and print the time until a new file is live."""
    agent.stop()
    (airflow.dags_directory / ".dagagent/.cache").unlink()
    agent.start().wait_for_airflow()
    upload_file = build_uploaders(agent, temporary_directory)["HTTP"]
    duration = measure_median(partial(measure_upload, airflow, upload_file, allocate_dag_index), 9)
    print_result("new file until live, in the first 15 s after startup without a cache", duration, "s", at_most=0.5)


def benchmark_idle_airflow(temporary_directory):
    """Measure uploads to a dags directory of one DAG file, where Airflow is otherwise idle."""
    for label, settings in {"default intervals": {}, "fast settings": FAST_SETTINGS}.items():
        with run_stack(temporary_directory / label.split()[0], 1, settings) as (airflow, agent, _):
            upload_file = build_uploaders(agent, temporary_directory)["HTTP"]
            measure_new_file = partial(measure_upload, airflow, upload_file, allocate_dag_index)
            print_result(f"{label}: new file until live", measure_median(measure_new_file, 11), "s")
            request_count = measure_median(partial(count_airflow_requests, agent, measure_new_file), 9)
            print_result("  requests to Airflow per upload", request_count, at_most=10)

    with run_stack(temporary_directory / "no-checker", 1) as (airflow, agent, checker):
        checker.stop()
        upload_file = build_uploaders(agent, temporary_directory, expected_state="failed")["HTTP"]
        broken_source = generate_dag_source(0) + b"import absent\n"
        duration = measure_median(partial(measure_duration, upload_file, get_dag_path(0), broken_source), 5)
        print_result("no checker: broken file until undone and the previous version is live", duration, "s")
        request_count = count_airflow_requests(agent, lambda: time.sleep(60))
        print_result("requests to Airflow from an idle agent", request_count, "per min")


def generate_deploy_files():
    """Return the sources of `DEPLOY_FILE_COUNT` new DAG files, by relative path."""
    return generate_dag_files(itertools.islice(new_dag_indexes, DEPLOY_FILE_COUNT))


def deploy_with_agent(agent):
    """Deploy new DAG files through `agent` as one archive, and wait until all are live."""
    assert agent.deploy(build_tar(generate_deploy_files()), wait=300)["state"] == "live"


def deploy_directly(airflow, expected_dag_count):
    """Write new DAG files directly, request a parse, and wait until Airflow lists `expected_dag_count` DAGs."""

    def count_dags():
        return airflow.request_api("GET", "/dags?limit=1&exclude_stale=false")["total_entries"]

    file_token = airflow.request_api("GET", "/dags/bench_0")["file_token"]
    write_files(airflow.dags_directory, generate_deploy_files())
    airflow.request_api("PUT", f"/parseDagFile/{file_token}")
    wait_until(lambda: count_dags() >= expected_dag_count, 300, 0.3)


def remove_deployed_files(airflow, agent, initial_file_count):
    """Remove all but the first `initial_file_count` DAG files, and wait until `agent` has detected the removal."""
    deployed_directories = set()
    for file_path in airflow.dags_directory.glob("team*/*.py"):
        if int(file_path.stem.removeprefix("dag_")) >= initial_file_count:
            deployed_directories.add(file_path.parent)
    for directory in deployed_directories:
        shutil.rmtree(directory)
    time.sleep(2)
    wait_until(lambda: agent.get_health()["files"]["live"] == initial_file_count, 300, 0.5)


def benchmark_large_deploys(temporary_directory):
    """Measure the time until a deploy of 200 new DAG files is live."""
    scenarios = [
        ("1 existing file", 1, FAST_SETTINGS),
        ("500 existing files", 500, FAST_SETTINGS),
        ("500 existing files, bulk settings", 500, FAST_SETTINGS | BULK_SETTINGS),
    ]
    for scenario_index, (label, file_count, settings) in enumerate(scenarios):
        with run_stack(temporary_directory / str(scenario_index), file_count, settings) as (airflow, agent, _):
            duration = measure_duration(deploy_with_agent, agent)
            remove_deployed_files(airflow, agent, file_count)

            agent.process.send_signal(signal.SIGSTOP)
            # Airflow still lists the DAGs of the first deploy, as stale.
            expected_dag_count = file_count + 2 * DEPLOY_FILE_COUNT
            baseline = measure_duration(deploy_directly, airflow, expected_dag_count)
            print_result(f"{label}: deploy until live", duration, "s")
            print_result("  baseline", baseline, "s")
            print_result("  ratio to the baseline", duration / baseline, "x", at_most=1.15)

            airflow.stop_services("dag-processor")
            reserialize_duration = measure_duration(airflow.run_command, "dags", "reserialize")
            print_result("  `airflow dags reserialize` on the same dags directory", reserialize_duration, "s")
            agent.process.send_signal(signal.SIGCONT)
