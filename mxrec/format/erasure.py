"""The mark by which `mxrec erase` tells a job that saves into the same folder that it is at work.

An erase may take longer than a save would wait, so it writes its files without the folder's lock.
While the mark is there, saves collect no garbage, which would take those files for leftovers.

On a disk the mark counts for as long as its process holds a lock on it. At a URL it counts for an
hour after it was last written, and a later erase takes it over.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from typing import Iterator

from mxrec.format.folder import Folder
from mxrec.io import connection
from mxrec.io.failures import or_warn

MARK = "mxrec.erasing"
_STALE_SECS = 3600
_COPYING, _REPLACING = "copying", "replacing"


def _read(folder: Folder) -> list[str]:
    """The mark's owner, time and phase. One that is being written may have none of them yet."""
    return folder.fs.read(os.path.join(folder.path, MARK), 128).decode("latin-1").split()


def _phase(folder: Folder) -> str | None:
    try:
        words = _read(folder)
        if folder.fs.is_local:
            with folder.fs.unread(os.path.join(folder.path, MARK)) as is_left_behind:
                return None if is_left_behind else "".join(words[2:]) or _REPLACING
    except FileNotFoundError:
        return None
    with contextlib.suppress(ValueError):
        _, written, phase = words
        return phase if time.time() - float(written) < _STALE_SECS else None
    return None


def is_under_way(folder: Folder) -> bool:
    return _phase(folder) is not None


def is_replacing(folder: Folder) -> bool:
    """Whether the latest step is about to be replaced, so that no delta can count on it."""
    return _phase(folder) == _REPLACING


class Mark:
    """This process's mark."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._owner, self._phase = folder, secrets.token_hex(8), _COPYING
        self.path = os.path.join(folder.path, MARK)
        self._write()

    def _write(self) -> None:
        self._folder.fs.write(self.path, f"{self._owner} {time.time():.0f} {self._phase}".encode())

    def is_own(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return _read(self._folder)[:1] == [self._owner]
        return False

    def check(self) -> None:
        if not self.is_own():
            raise ValueError(
                f"another erase has begun in {self._folder.path}, and a URL has no lock to take "
                "turns by; run this one again once that has ended"
            )

    def renew(self, replacing: bool | None = None) -> None:
        """Says that the erase goes on and, if given, whether it is replacing the latest step."""
        phase = self._phase if replacing is None else _REPLACING if replacing else _COPYING
        if phase != self._phase or not self._folder.fs.is_local:
            self.check()
            self._phase = phase
            self._write()


@contextlib.contextmanager
def marked(folder: Folder, timeout_secs: float) -> Iterator[Mark]:
    """A scope in which saves collect no garbage, and no other erase works in the folder."""
    with folder.fs.locked(os.path.join(folder.path, MARK), timeout_secs) as is_held:
        if not is_held:
            raise ValueError(
                f"another erase has held {folder.path} for over {timeout_secs:g} s; run this one "
                "again once that has ended, or raise --timeout-secs"
            )
        mark = Mark(folder)
        try:
            yield mark
        finally:
            with or_warn(f"remove {mark.path}"), connection.impatient():
                if not folder.fs.is_local and mark.is_own():
                    folder.fs.remove(mark.path)
