"""What the search needs to know of memory: when it has run out, and how much to leave alone."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

# A host that runs out of memory kills the process, so there the search stops by itself: at this
# budget, or once a trial has taken this share of the memory that the process had left.
HOST_CEILING_SECONDS = 600.0
_HOST_SHARE = 0.25
# Of a GPU's memory, this much is held during the trials, for fragmentation and communication.
_RESERVED_SHARE = 0.05
# cuDNN, cuBLAS, cuFFT, Apple's GPUs and the host's allocator raise a plain RuntimeError.
_SIGNS = re.compile("out of memory|_ALLOC_FAILED|can't allocate memory")
# What CUDA's libraries say of a tensor beyond their indices or workspace, and of other faults too.
_SIGNS_OF_SIZE = re.compile(
    "CUDNN_STATUS_NOT_SUPPORTED|CUFFT_INTERNAL_ERROR|32BitIndexMath|32-bit index"
    "|unable to find an engine|Unable to find a valid cuDNN algorithm|invalid configuration arg"
)


def is_out_of_memory(error: BaseException, smaller_passed: bool) -> bool:
    """Whether this error says so, or one that was being handled when it was raised.

    Once a smaller batch has passed, an error that may be about size is taken to be.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    text = str(error) if isinstance(error, RuntimeError) else ""
    if _SIGNS.search(text) or (smaller_passed and _SIGNS_OF_SIZE.search(text)):
        return True
    earlier = error.__cause__ or error.__context__
    return earlier is not None and is_out_of_memory(earlier, smaller_passed)


def reserve(device: torch.device) -> torch.Tensor | None:
    """Memory that no trial can have while the result is kept."""
    if device.type != "cuda":
        return None
    total = torch.cuda.get_device_properties(device).total_memory
    size = total * torch.cuda.get_per_process_memory_fraction(device) * _RESERVED_SHARE
    return torch.empty(int(size), dtype=torch.uint8, device=device)


class HostCeiling:
    """The most seconds that may be tried next, for one of so many processes on a machine."""

    def __init__(self, processes: int) -> None:
        self._resident = _stated_bytes("self/status", "VmRSS") or _peak_bytes()
        room = _host_bytes() / processes - self._resident
        free = (_stated_bytes("meminfo", "MemAvailable") or math.inf) / processes
        self._most = _HOST_SHARE * min(room, free)
        if not self():
            # An earlier peak would hide those of the trials. Linux can forget it.
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def __call__(self) -> float:
        return 0.0 if _peak_bytes() - self._resident > self._most else HOST_CEILING_SECONDS


def _stated_bytes(file: str, name: str) -> int | None:
    """One of the figures that Linux gives in /proc."""
    with suppress(OSError):
        if found := re.search(rf"{name}:\s*(\d+) kB", Path("/proc", file).read_text()):
            return int(found[1]) * 1024
    return None


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    # VmHWM first, since `ru_maxrss` may be inherited from the parent process.
    peak = _stated_bytes("self/status", "VmHWM")
    unit = 1 if sys.platform == "darwin" else 1024
    return peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _host_bytes() -> int:
    """The machine's memory, or the limit of a container or a cluster job if that is lower."""
    if sys.platform == "win32":
        return 0
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, kind, group in groups:
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(kind)
        for folder in (Path(group), *Path(group).parents) if name else ():
            with suppress(OSError, ValueError):  # It says "max" where there is no limit.
                limits.append(int(Path(f"/sys/fs/cgroup/{kind}/{folder}/{name}").read_text()))
    return min(limits)
