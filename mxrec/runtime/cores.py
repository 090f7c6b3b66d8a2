"""How many cores this rank may use."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Iterator


def share(local_size: int, root: Path = Path("/"), granted: int | None = None) -> int:
    """This rank's share of the cores that affinity and cgroup allow its host's `local_size` ranks.

    A launcher may have bound each rank to cores of its own, which must not be divided again. So
    what is divided is the cores of the parent process, and the rank's own are an upper bound.
    `granted` is how many a scheduler gave those ranks, which it does not always enforce.
    """
    own = os.sched_getaffinity(0)
    try:
        job = own | os.sched_getaffinity(os.getppid())
    except OSError:
        job = own
    allowed = min([len(job), granted or len(job), *map(math.ceil, _quotas(root))])
    return max(1, min(len(own), allowed // local_size))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limit, in cores, of this process's cgroups and of each of their ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container the group's own folder is often absent, and the mount stands for it.
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            words = " ".join(_read(mount / folder / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() for word in words):  # Not "max" or "-1".
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
