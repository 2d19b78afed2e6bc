"""The checker's CPU limit, from copies of the kernel's cgroup files."""

import os

import pytest

from dagagent.airflow_runtime.cpu_limit import read_cpu_limit
from tests.support.samples import write_files

CPU_COUNT = 64


def build_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": f"{quota}\n", f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("cgroup", "mount_root", "files", "expected_limit"),
    [
        ("0::/", "/", {"v2/cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", "/", {"v2/cpu.max": "max 100000\n"}, CPU_COUNT),
        ("0::/", "/", {"v2/cpu.max": "9900000 100000\n"}, CPU_COUNT),
        ("0::/pod/app", "/", {"v2/pod/cpu.max": "50000 100000\n", "v2/pod/app/cpu.max": "200000 100000\n"}, 0.5),
        ("0::/pod/app", "/", {"v2/pod/cpu.max": "max 100000\n", "v2/pod/app/cpu.max": "200000 100000\n"}, 2),
        ("0::/pod/app", "/", {"v2/other/cpu.max": "100000 100000\n"}, CPU_COUNT),
        ("2:cpu,cpuacct:/docker/id\n0::/", "/docker/id", build_v1_files("v1", 300000), 3),
        ("3:cpuset:/\n2:cpu:/a/b", "/", build_v1_files("v1/a", 200000) | build_v1_files("v1/a/b", -1), 2),
        ("malformed", "/", {}, CPU_COUNT),
    ],
)
def test_limit_is_smallest_quota(tmp_path, monkeypatch, cgroup, mount_root, files, expected_limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(CPU_COUNT)))
    mountinfo = (
        f"39 38 0:35 {mount_root} {tmp_path}/v1 rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
        f"48 38 0:44 {mount_root} {tmp_path}/v2 rw - cgroup2 cgroup2 rw\n"
    )
    write_files(tmp_path, {"cgroup": cgroup, "mountinfo": mountinfo} | files)

    assert read_cpu_limit(str(tmp_path)) == expected_limit
