"""How many threads there are, and where they run."""

import os

import pytest
from support import run_python

from fusec.targets.cpu import cores

CORES = sorted(getattr(os, "sched_getaffinity", lambda _: ())(0))
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores to bind threads to")
V2 = "30 24 0:26 {root} {top}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "31 24 0:27 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "32 24 0:28 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("groups", "root", "files", "expected"),
    [
        ("0::/", "/", {"unified/cpu.max": "400000 100000"}, 4),
        ("0::/", "/", {"unified/cpu.max": "250000 100000"}, 3),
        ("0::/", "/", {"unified/cpu.max": "1000 100000"}, 1),
        ("0::/", "/", {"unified/cpu.max": "max 100000"}, 16),
        ("0::/", "/", {"unified/cpu.max": "6400000 100000"}, 16),
        ("0::/", "/", {"unified/cpu.max": "100 0"}, 16),
        ("0::/a/b:c", "/", {"unified/a/cpu.max": "2 1", "unified/a/b:c/cpu.max": "max 1"}, 2),
        ("0::/a/b:c", "/", {"unified/a/cpu.max": "5 1", "unified/a/b:c/cpu.max": "3 1"}, 3),
        ("0::/a/b", "/", {"unified/a/sibling/cpu.max": "2 1"}, 16),
        ("0::/pod one/job", r"/pod\040one", {"unified/job/cpu.max": "6 1"}, 6),
        ("0::/elsewhere", "/pod", {"unified/cpu.max": "6 1"}, 16),
        ("0::/../elsewhere", "/", {"unified/cpu.max": "6 1"}, 16),
        ("4:cpu,cpuacct:/docker/1\n0::/", "/docker/1", v1("cpu,cpuacct", "100000"), 2),
        ("4:cpu,cpuacct:/", "/", v1("cpu,cpuacct", "-1"), 16),
        ("4:cpuacct,cpu:/a/b", "/", v1("cpu,cpuacct/a", "350000") | v1("cpu,cpuacct/a/b", "-1"), 7),
        ("5:cpuset:/a\n4:cpu:/b", "/", v1("cpu,cpuacct/a", "1") | v1("cpuset/b", "1"), 16),
        ("", "/", {}, 16),
    ],
)
def test_the_count_is_within_every_quota(groups, root, files, expected, tmp_path, monkeypatch):
    top = tmp_path / "control groups"
    escaped = str(top).replace(" ", r"\040")
    mounts = "\n".join(["22 1 8:1 / / rw - ext4 /dev/sda1 rw", CPUSET, V1, V2])
    own = {"cgroup": groups, "mountinfo": mounts.format(root=root, top=escaped)}
    for name, text in (files | own).items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "PROCESS", top)
    monkeypatch.setattr(cores, "usable_cores", lambda: set(range(16)))
    assert cores.core_count() == expected


def test_a_system_without_cgroups_has_no_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "PROCESS", tmp_path)
    assert cores.core_count() == len(cores.usable_cores())


REPORT = """
import ctypes, importlib.util, os, pathlib, threading
from fusec.targets.cpu import cores
from fusec.runtime.cpu import threads
cores._quotas = list

def load_openmp():
    (folder,) = importlib.util.find_spec("torch").submodule_search_locations
    ctypes.CDLL(next(pathlib.Path(folder).parent.glob("torch*/**/libgomp*")))

def report():
    assert fusec.jit(lambda x: (x + 1).sum())(np.ones(3_000_000, "f4")) == 6_000_000
    workers = [each for each in threading.enumerate() if each.name == "fusec"]
    print([sorted(os.sched_getaffinity(each)) for each in (0, *(x.native_id for x in workers))])
"""


def cores_of_threads(script, **environment):
    """The main thread's, and then each worker's."""
    return eval(run_python(REPORT + script, FUSEC_NUM_THREADS="", **environment))


@needs_two_cores
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}])
def test_workers_use_every_core_when_openmp_has_bound_the_main_thread(binding):
    script = f"os.sched_setaffinity(0, {CORES[:2]}); load_openmp(); report()"
    assert cores_of_threads(script, **binding) == [CORES[:1], CORES[:2]]


@needs_two_cores
@pytest.mark.parametrize("script", ["{pin}; load_openmp()", "load_openmp(); {pin}"])
def test_the_users_own_binding_is_kept(script):
    script = script.format(pin=f"os.sched_setaffinity(0, {CORES[-1:]})") + "; report()"
    assert cores_of_threads(script, OMP_PROC_BIND="close", OMP_PLACES="threads") == [CORES[-1:]]


@needs_two_cores
def test_a_child_that_is_bound_to_one_core_starts_no_workers():
    script = f"""
threads.thread_count()
if not os.fork():
    os.sched_setaffinity(0, {CORES[:1]})
    report()
else:
    os.wait()"""
    assert cores_of_threads(script) == [CORES[:1]]
