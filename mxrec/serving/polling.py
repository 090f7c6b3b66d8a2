"""The loop that keeps a server up to date, whatever fails. It needs no TensorFlow."""

from __future__ import annotations

import logging
import threading
import time
from typing import Any, Callable, TypeVar

from mxrec.config import checks

T = TypeVar("T")

_LOG = logging.getLogger("mxrec")
_LONGEST_PAUSE_SECS = 30.0


def check_poll_secs(what: str, value: Any) -> float:
    return checks.number(what, value, 0, 86_400, open_low=True)


class Failures:
    """Warns once of each failure, as a thread that ended would leave a server stale."""

    def __init__(self, consequence: str) -> None:
        self._consequence, self._reported = consequence, ""

    def attempt(self, action: Callable[[], T], stopped: threading.Event) -> T | None:
        """None if it fails."""
        try:
            result = action()
        except Exception as error:
            if str(error) != self._reported and not stopped.is_set():
                self._reported = str(error)
                _LOG.warning("%s: %s", self._consequence, error)
            return None
        self._reported = ""
        return result


def poll(
    try_refresh: Callable[[threading.Event], int | None],
    secs: float,
    stopped: threading.Event,
    tell: Callable[[int], Any],
) -> None:
    """Refreshes until it is stopped, and tells of each step that it reaches."""
    told, pause = None, 0.0
    while not stopped.wait(pause):
        start = time.monotonic()
        step = try_refresh(stopped)
        taken = time.monotonic() - start
        if step is None:  # Finding a large step damaged again and again would hog the disk.
            pause = max(secs, min(3 * taken, _LONGEST_PAUSE_SECS))
        else:
            pause = max(secs - taken, 0.0)
            if step != told:
                tell(step)
        told = step
