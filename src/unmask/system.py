"""What this machine offers: cores, memory and a place for files."""

import contextlib
import ctypes
import mmap
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from unmask.errors import UnmaskError

_THREAD_ADDRESS_SPACE = 1 << 30  # a stack and a malloc arena each, for the threads that serve and tokenise

# The parameters of glibc's mallopt
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

# For timing our own work on a busy machine: it stands still while other programs run. Windows's is too coarse.
work_clock = time.perf_counter if sys.platform == "win32" else time.thread_time


def home() -> Path:
    """Where the library, packed weights, trained denoisers and training runs are kept."""
    if chosen := os.environ.get("UNMASK_HOME"):
        return Path(chosen).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "unmask"


def default_threads(root: Path = Path("/")) -> int:
    """One thread per physical core that affinity allows, within the cgroup's CPU quota."""
    if sys.platform == "darwin" and (cores := _performance_cores()):
        return cores
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    cores = len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    for group in _control_groups(root, "cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            # Rounded down: a thread that is throttled in mid-task stalls the others.
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def _performance_cores() -> int:
    """A Mac's. Its efficiency cores would hold up every pass. 0 if the system does not say."""
    cores = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(cores))
    ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", ctypes.pointer(cores), ctypes.pointer(size), None, 0)
    return cores.value


def memory_bytes(root: Path = Path("/")) -> int:
    """Physical memory, within UNMASK_MEMORY_GB and the limits of the cgroup and of the address space."""
    return min([_machine_bytes(root), *_memory_allowed()])


def _memory_allowed() -> Iterator[int]:
    if text := os.environ.get("UNMASK_MEMORY_GB", "").strip():
        if not re.fullmatch(r"\d{0,9}\.?\d{1,9}", text) or not float(text):
            raise UnmaskError(f"UNMASK_MEMORY_GB is {text!r}; set it to a positive number, such as 8 or 1.5.")
        yield int(float(text) * 2**30)


def _machine_bytes(root: Path) -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size first, total memory second
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    limits = [
        _read(group / name)
        for group in _control_groups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit()), *_address_space_left(root)])


def memory_holder() -> str:
    """What has those bytes, for a message."""
    if memory_bytes() in _memory_allowed():
        return "this process, under UNMASK_MEMORY_GB,"
    return "this process, under its `ulimit -v`," if [*_address_space_left(Path("/"))] else "this machine"


def _address_space_left(root: Path) -> Iterator[int]:
    """Under `ulimit -v`, mapped weights and reserved cache count in full, and so do threads yet to start."""
    if sys.platform == "linux":
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit != resource.RLIM_INFINITY:
            mapped = int((_read(root / "proc/self/statm") or "0").split()[0]) * mmap.PAGESIZE
            yield max(0, limit - mapped - _THREAD_ADDRESS_SPACE)


def reserve(size: int) -> mmap.mmap:
    """Memory that the system backs only as it is written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return with_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def with_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def discard(memory: mmap.mmap, start: int, size: int) -> None:
    """Lets the system take back the whole pages within a range of reserved memory."""
    first = -(-start // mmap.PAGESIZE)
    end = (start + size) // mmap.PAGESIZE
    if end > first and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)


def release_freed_memory() -> None:
    """Hands back what glibc keeps after large temporary arrays. Other allocators do so by themselves."""
    _call_glibc("malloc_trim", 0)


def keep_freed_memory() -> None:
    """Has glibc reuse large freed blocks. Training would otherwise spend its time faulting the same pages in."""
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2**31 - 1)
    _call_glibc("mallopt", _M_MMAP_MAX, 0)


def keep_little_freed_memory() -> None:
    """Once large blocks have been freed, glibc keeps up to 64 MB for each thread, out of `malloc_trim`'s reach."""
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 4 << 20)
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)  # as high as it would have risen by itself


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (call := getattr(ctypes.CDLL(None), function, None)):
        call(*arguments)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup (version 1 or 2) and its ancestors, any of which may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
