"""How many cores this rank may use."""

from __future__ import annotations

import math
import os
from pathlib import Path

from mxrec.runtime.native import core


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
    quota = math.ceil(core.cpu_quota(str(root)) or len(job))
    allowed = min(len(job), granted or len(job), quota)
    return max(1, min(len(own), allowed // local_size))
