"""Functions that measure time, CPU and memory, and print the results. CPU and memory come from Linux's /proc."""

import os
import time
from pathlib import Path


def measure_duration(function, *args, **kwargs):
    """Call `function` with `args` and `kwargs`, and return the elapsed time in seconds."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def get_cpu_seconds(process):
    """Return the user and system CPU time of `process`, including that of the children that it has waited for."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    clock_ticks = sum(map(int, fields[11:15]))  # utime, stime, cutime and cstime.
    return clock_ticks / os.sysconf("SC_CLK_TCK")


def measure_cpu_percent(process, duration):
    """Return the CPU usage of `process` over the next `duration` seconds, as a percentage of one core."""
    initial_cpu_seconds = get_cpu_seconds(process)
    time.sleep(duration)
    return (get_cpu_seconds(process) - initial_cpu_seconds) / duration * 100


def get_resident_memory(process):
    """Return the resident memory of `process` in MiB."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) / 1024


def get_private_memory_of_children(process):
    """Return the memory, in MiB, that the children of `process` share with no other process."""
    pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    summaries = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(summary.split("Private_Dirty:")[1].split()[0]) for summary in summaries) / 1024


def print_result(label, value, unit="", *, at_most=None, at_least=None):
    """Print `label`, `value` and `unit`, and whether `value` meets the target `at_most` or `at_least`, if any."""
    if at_most is not None:
        target = f"<= {at_most:g}"
        outcome = "met" if value <= at_most else "MISSED"
    elif at_least is not None:
        target = f">= {at_least:g}"
        outcome = "met" if value >= at_least else "MISSED"
    else:
        target = outcome = ""
    formatted_value = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    print(f"  {label:<72}{formatted_value:>9} {unit:<8}{target:<9}{outcome}", flush=True)
