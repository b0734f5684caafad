"""The cores that this process may run on, and how many of them its CPU quota can keep busy."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fusec.dialects.errors import FusecError

MAX_THREADS = 1024
PROCESS = Path("/proc/self")
_OPENMP_LIBRARY = re.compile(r"/.*/lib[gi]?omp[^/\n]*\.so[\d.]*$", re.MULTILINE)


def _read(path: Path) -> str:
    """Returns the file's text, or an empty string if this system lacks it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _cgroup_folders() -> Iterator[Path]:
    """Yields the folders of the process's cgroups, v1 and v2, and of their mounted ancestors."""
    groups = {
        controller: Path(path)
        for names, path in re.findall(r"^\d+:(.*?):(.*)", _read(PROCESS / "cgroup"), re.MULTILINE)
        for controller in names.split(",")
    }
    mount = r"^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)"
    for root, point, is_v2, options in re.findall(
        mount, _read(PROCESS / "mountinfo"), re.MULTILINE
    ):
        group = groups.get("" if is_v2 else "cpu")
        if not is_v2 and "cpu" not in options.split(","):
            continue
        if group and ".." not in group.parts and group.is_relative_to(_unescaped(root)):
            below = group.relative_to(_unescaped(root))
            yield from (Path(_unescaped(point), each) for each in (below, *below.parents))


def _quotas() -> Iterator[int]:
    """Yields each cgroup's limit in cores, rounded up. One with no limit says "max" or -1."""
    for folder in _cgroup_folders():
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = " ".join(_read(folder / name) for name in files).split()
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def _places(library: str) -> list[set[int]]:
    """Returns the sets of cores that a loaded OpenMP runtime binds its threads to."""
    places = []
    with suppress(OSError, AttributeError):  # A runtime before OpenMP 4.5 cannot be asked.
        openmp = ctypes.CDLL(library, os.RTLD_NOLOAD)
        for place in range(openmp.omp_get_num_places()):
            cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cores)
            places.append(set(cores))
    return places


def usable_cores() -> set[int]:
    """Returns the main thread's cores, from before any OpenMP runtime bound it to its first place.

    A runtime draws its places from the cores that it found allowed, so they honour a `taskset`.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    bound, own = os.sched_getaffinity(os.getpid()), os.sched_getaffinity(0)
    if len(cores := set(bound)) == os.cpu_count():
        return cores
    for library in set(_OPENMP_LIBRARY.findall(_read(PROCESS / "maps"))):
        if (places := _places(library)) and places[0] == bound:
            cores.update(*places)
    if os.sched_getaffinity(0) != own:  # LLVM's runtime binds the first thread that asks it.
        run_on(own)
    return cores


def core_count() -> int:
    return min([len(usable_cores()), *_quotas()])


def wanted_threads() -> int:
    """Returns how many cores fusec may keep busy."""
    if not (chosen := os.environ.get("FUSEC_NUM_THREADS")):
        return min(core_count(), MAX_THREADS)
    if not chosen.strip().isdecimal() or not 1 <= int(chosen) <= MAX_THREADS:
        raise FusecError(f"FUSEC_NUM_THREADS must be from 1 to {MAX_THREADS}, not '{chosen}'")
    return int(chosen)


def run_on(cores: set[int], thread: int = 0) -> None:
    """Sets the affinity of the thread with this native id, or else of the calling one."""
    with suppress(AttributeError, OSError):  # Not every system or sandbox allows it.
        os.sched_setaffinity(thread, cores)
