"""Threads and memory budgets heed the limits of a container, here on made-up cgroup trees."""

import math
import os

import pytest

from blobflow.runtime.system import cgroups
from blobflow.runtime.system.cgroups import free_bytes
from blobflow.runtime.transforms.sample_context import default_threads
from support.data_sets import saved

MB = 1 << 20


def v2(files, group="/", top="/"):
    mount = f"30 25 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
    return {"proc/self/cgroup": f"0::{group}\n", "proc/self/mountinfo": mount} | _below("sys/fs/cgroup", files)


def v1(controllers, files, group="/", top="/"):
    point = f"mnt/groups/{controllers}"
    mounts = "31 25 0:27 / /mnt/groups/cpuset rw - cgroup cgroup rw,cpuset\n"
    mounts += f"32 25 0:28 {top} /{point} rw - cgroup cgroup rw,{controllers}\n"
    groups = f"3:cpuset:/other\n2:{controllers}:{group}\n0::/\n"
    return {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts} | _below(point, files)


def _below(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


def quota(microseconds, folder="."):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives a function that lays out the files of a machine with 12 cores."""
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    cgroups.cpu_quota.cache_clear()
    yield lambda files: [saved(tmp_path / name, f"{text}".encode()) for name, text in files.items()]
    cgroups.cpu_quota.cache_clear()


QUOTAS = {
    "no cgroups": ({}, 12),
    "v2 without a limit": (v2({"cpu.max": "max 100000\n"}), 12),
    "v2": (v2({"cpu.max": "200000 100000\n"}), 2),
    "part of a core": (v2({"cpu.max": "5000 100000\n"}), 1),
    "rounded up": (v2({"cpu.max": "125000 50000\n"}), 3),
    "above the cores": (v2({"cpu.max": "6400000 100000\n"}), 12),
    "a parent's is tighter": (v2({"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, "/a/b:c"), 3),
    "a sibling's": (v2({"a/other/cpu.max": "100000 100000"}, "/a/b"), 12),
    "no list of mounts": (v2({"a/cpu.max": "200000 100000"}, "/a") | {"proc/self/mountinfo": ""}, 2),
    "v1 without a limit": (v1("cpu,cpuacct", quota(-1)), 12),
    "v1 nested": (v1("cpu,cpuacct", quota(400000, "a") | quota(-1, "a/b"), "/a/b"), 4),
    "v1 in Docker": (v1("cpu,cpuacct", quota(500000), "/docker/7f", "/docker/7f"), 5),
    "v1 nested in Docker": (v1("cpu", quota(500000) | quota(200000, "job"), "/docker/7f/job", "/docker/7f"), 2),
}


@pytest.mark.parametrize(("files", "threads"), QUOTAS.values(), ids=list(QUOTAS))
def test_threads_heed_the_cpu_quota(machine, files, threads):
    machine(files)
    assert (default_threads(), default_threads(processes=2)) == (threads, max(1, threads // 2))


def test_the_kernels_threads_heed_it_too(machine, monkeypatch):
    from blobflow.runtime.native.thread_pool import thread_count

    machine(QUOTAS["v2"][0])
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert thread_count() == 2


def used(folder, limit, current, cache=0, kind="max"):
    """Shared memory counts as a file's, but cannot be reclaimed."""
    stat = f"file {(cache + 5) * MB}\nshmem {5 * MB}\nactive_file {cache * MB // 2}\ninactive_file {cache * MB // 2}\n"
    return _below(folder, {f"memory.{kind}": limit * MB, "memory.current": current * MB, "memory.stat": stat})


V1_MEMORY = {
    "a/memory.limit_in_bytes": 100 * MB,
    "a/memory.usage_in_bytes": 90 * MB,
    "a/memory.stat": f"inactive_file 0\ntotal_active_file {10 * MB}\ntotal_inactive_file {20 * MB}\n",
    "a/b/memory.limit_in_bytes": 9223372036854771712,
}
MEMORY = {
    "in use": (v2(used(".", 100, 70)), 30),
    "page cache": (v2(used(".", 100, 100, cache=60)), 60),
    "over the limit": (v2(used(".", 50, 70, kind="high")), 0),
    "a fuller parent": (v2(used("a", 200, 190) | used("a/b", 100, 20), "/a/b"), 10),
    "only a limit": (v2({"memory.max": 80 * MB}), 80),
    "v1": (v1("memory", V1_MEMORY, "/a/b"), 40),
}


@pytest.mark.parametrize(("files", "megabytes"), MEMORY.values(), ids=list(MEMORY))
def test_budgets_heed_the_memory_in_use(machine, files, megabytes):
    machine(files)
    assert free_bytes() == megabytes * MB


def test_without_a_limit_the_hosts_memory_counts(machine):
    machine(v2({"memory.max": "max\n", "memory.current": MB}))
    assert cgroups.memory_left() == math.inf and 0 < free_bytes() < 1 << 50
