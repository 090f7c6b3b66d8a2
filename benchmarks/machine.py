"""What the machine is, how fast it copies, and how much of its memory this process holds."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable

import numpy as np


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": cores(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }


def seconds_of(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - start


def copy_speed(size: int, repeats: int = 7) -> list[float]:
    """Bytes read plus bytes written per second, as all cores copy `size` bytes between them."""
    sources, targets = (np.array_split(np.ones(size, np.uint8), cores()) for _ in range(2))
    speeds = []
    with ThreadPoolExecutor(cores()) as pool:
        for _ in range(repeats):
            start = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            speeds.append(2 * size / (time.perf_counter() - start))
    return speeds


def resident_bytes() -> int:
    """Memory in use, after giving back what malloc holds on to."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    return _status("VmHWM")


def most_anonymous_bytes(call: Callable[[], Any]) -> int:
    """By how much a call raises the memory that no file backs, as sampled every millisecond."""
    resident_bytes()
    before = most = _status("RssAnon")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        while not running.done():
            most = max(most, _status("RssAnon"))
            time.sleep(0.001)
    running.result()
    return most - before


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))
