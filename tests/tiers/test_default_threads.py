import os
import subprocess
import sys

import pytest

from intattn import tiers
from tests.platforms import on_linux

lib = pytest.importorskip("intattn.tiers.binding").lib
UNLIMITED = lib.INTATTN_MAX_THREADS
OTHER_MOUNTS = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n36 22 0:32 / /sys/fs/cgroup rw shared:9 - tmpfs tmpfs rw,cpu\n"


def mount(folder, controllers=None, top="/"):
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
    return f"37 36 0:33 {top} {folder} rw,relatime shared:4 - {kind}\n"


def v1(folder, quota, period=100000):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": f"{period}\n"}


def v2(folder, quota, period=100000):
    return {f"{folder}/cpu.max": f"{quota} {period}\n"}


# /proc/self/cgroup, the cgroup mounts, the files in them, and the cores that they allow.
TREES = {
    "v2, a container's root": ("0::/\n", mount("/cg"), v2("cg", 300000), 3),
    "v2, its own group": ("0::/a/b\n", mount("/cg"), v2("cg/a", "max") | v2("cg/a/b", 200000), 2),
    "v2, a parent": ("0::/a/b/c\n", mount("/cg"), v2("cg/a", 400000) | v2("cg/a/b/c", "max"), 4),
    "v2, a tighter parent": ("0::/a/b\n", mount("/cg"), v2("cg/a", 200000) | v2("cg/a/b", 800000), 2),
    "v2, a tighter child": ("0::/a/b\n", mount("/cg"), v2("cg/a", 800000) | v2("cg/a/b", 150000, 50000), 3),
    "v2, only other groups": ("0::/a\n", mount("/cg"), v2("cg/b", 100000) | v2("cg/a/c", 100000), UNLIMITED),
    "v2, outside the namespace": ("0::/../b\n", mount("/cg"), v2("cg", 100000) | v2("b", 100000), UNLIMITED),
    "a part of a core": ("0::/\n", mount("/cg"), v2("cg", 1000), 1),
    "rounded up": ("0::/\n", mount("/cg"), v2("cg", 250000), 3),
    "more than the pool holds": ("0::/\n", mount("/cg"), v2("cg", 10**12, 1000), UNLIMITED),
    "v1, a parent": (
        "5:cpuset:/x\n4:cpu,cpuacct:/a/b\n",
        mount("/set", "cpuset") + mount("/cg", "cpu,cpuacct"),
        v1("cg", -1) | v1("cg/a", 100000, 20000) | v1("cg/a/b", -1) | v1("cg/x", 1000) | v1("set/a", 1000),
        5,
    ),
    "v1, below a container's top": (
        "4:cpuacct,cpu:/docker/1/job\n",
        mount("/cg", "cpuacct,cpu", top="/docker/1"),
        v1("cg", 800000) | v1("cg/job", 200000),
        2,
    ),
    "v1, another container's mount": (
        "4:cpu:/docker/12\n",
        mount("/other", "cpu", top="/docker/1") + mount("/cg", "cpu", top="/docker/12"),
        v1("other", 100000) | v1("cg", 600000),
        6,
    ),
    "v1 beside v2": ("1:cpu:/a\n0::/b\n", mount("/unified") + mount("/cg", "cpu"), v1("cg/a", 700000), 7),
    "odd names": (
        "0::/a\\x2db.slice/pod:1 x\n",
        mount(r"/my\040groups", top=r"/a\134x2db.slice"),
        v2("my groups/pod:1 x", 200000),
        2,
    ),
    "a zero period": ("0::/\n", mount("/cg"), v2("cg", 100000, 0), UNLIMITED),
    "broken lines": ("\nnoise\n0::/a", " - cgroup2\nx - cgroup\n" + mount("/cg"), v2("cg/a", 200000), 2),
    "a path too long to open": (f"0::/a{'/b' * 3000}\n", mount("/cg"), v2("cg/a", 200000), 2),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "cores"), TREES.values(), ids=TREES)
@on_linux
def test_the_tightest_quota_over_the_process_counts(groups, mounts, files, cores, tmp_path):
    for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": OTHER_MOUNTS + mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert lib.intattn_quota_cores(bytes(tmp_path)) == cores


def test_a_system_without_proc_has_no_quota(tmp_path):
    assert lib.intattn_quota_cores(bytes(tmp_path)) == UNLIMITED


@pytest.fixture
def allowed(monkeypatch):
    monkeypatch.delenv("INTATTN_THREADS", raising=False)
    if not hasattr(os, "sched_setaffinity") or tiers.thread_count(None) < 2:
        pytest.skip("needs affinity and two cores")
    cores = os.sched_getaffinity(0)
    yield cores
    os.sched_setaffinity(0, cores)


def test_affinity_is_followed_at_once(allowed):
    os.sched_setaffinity(0, {min(allowed)})
    assert tiers.thread_count(None) == 1
    os.sched_setaffinity(0, allowed)
    assert tiers.thread_count(None) == min(len(allowed), lib.intattn_quota_cores(b""))


def test_a_forked_child_follows_its_own_affinity(allowed):
    program = f"""
import os
from intattn.tiers import thread_count
from tests.platforms import on_linux
thread_count(None)
if not os.fork():
    os.sched_setaffinity(0, [{min(allowed)}])
    os._exit(thread_count(None))
print(os.waitstatus_to_exitcode(os.wait()[1]), thread_count(None))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["1", str(tiers.thread_count(None))]
