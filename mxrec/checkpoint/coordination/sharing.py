"""Waits for what rank 0 or a parameter server has written to show on this host."""

from __future__ import annotations

import os
import time
from typing import Callable

from mxrec.io import paths
from mxrec.runtime.ranks import lockstep

# How long a network file system is given to show a new file to another host.
SHARING_SECS = 5.0


def require(path: str, what: str = "", shows: Callable[[], bool] | None = None) -> None:
    """Returns once `path` exists, or `shows()`. Otherwise the ranks do not share its folder."""
    if not _shows(path, shows):
        raise lockstep.not_shared(os.path.dirname(path), what or path)


def require_from_servers(path: str) -> None:
    """The same for a file of a sharded `tf.train.Saver`, which each server writes for itself."""
    if not _shows(path, None):
        raise ValueError(
            f"the parameter servers have written the variables to {os.path.dirname(path)}, but "
            "this task does not see them. Use a folder that all tasks have mounted or, as for a "
            "URL, a saver with sharded=False that is made on the chief's device"
        )


def _shows(path: str, shows: Callable[[], bool] | None) -> bool:
    deadline = time.monotonic() + SHARING_SECS
    fs, looked = paths.file_system(path), False
    while not (fs.exists(path) if shows is None else shows()):
        if looked and time.monotonic() > deadline:
            return False
        time.sleep(0.05 * looked)
        fs.refresh(path)
        looked = True
    return True
