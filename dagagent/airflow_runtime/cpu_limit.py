"""Determines how many CPUs this process can use, from its affinity mask and the quotas of its cgroups."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def read_cpu_limit(process_directory: str = "/proc/self") -> float:
    """Return the number of usable CPUs, which can be fractional. `process_directory` describes the cgroups."""
    limit: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        for directory in _list_cgroup_directories(process_directory):
            limit = min(limit, _read_quota(directory) or limit)
    return limit


def _list_cgroup_directories(process_directory: str) -> Iterator[str]:
    """Yield the directory of the process's CPU cgroup and of each visible ancestor, since all their quotas apply."""
    cgroup_by_type = {}
    for line in _read_text(f"{process_directory}/cgroup").splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroup_by_type["cgroup" if controllers else "cgroup2"] = cgroup
    for line in _read_text(f"{process_directory}/mountinfo").splitlines():  # See proc_pid_mountinfo(5).
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system_type = file_system_fields.partition(" ")[0]
        if file_system_type not in cgroup_by_type:
            continue
        # A container without a cgroup namespace sees its full cgroup path, but only that subtree is mounted.
        mount_root, directory = mount_fields.split()[3:5]
        yield directory
        for name in os.path.relpath(cgroup_by_type[file_system_type], mount_root).split("/"):
            if name in (".", ".."):
                break
            directory = f"{directory}/{name}"
            yield directory


def _read_quota(directory: str) -> float | None:
    """Return the quota of the cgroup at `directory` in CPUs, or None if it has none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # The files of cgroup v2 and of v1.
        with contextlib.suppress(OSError, ValueError):  # An unlimited quota is `max` in v2, and -1 in v1.
            quota, period = map(int, " ".join(_read_text(f"{directory}/{name}") for name in names).split())
            if quota > 0:
                return quota / period
    return None


def _read_text(file_path: str) -> str:
    with open(file_path, errors="surrogateescape") as file:
        return file.read()
