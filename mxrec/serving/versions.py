"""Keeps the newest export of a folder loaded, and hands requests over to each new one.

A new export is loaded beside the present one, and brought to the trainer's step. Only then do
requests go to it. The old one is closed once its last request has ended.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import threading
import time
from typing import Any, Iterator, Mapping

from mxrec.config import checks
from mxrec.io import connection, paths
from mxrec.io.exports import GRAPH_FILES
from mxrec.serving.follower import NoStep, followed_path
from mxrec.serving.loaded import LoadedExport
from mxrec.serving.polling import Failures

_LOG = logging.getLogger("mxrec")
# After a move has failed, the thread waits this many times as long as that took, so that rows are
# not held up by one failing load after another.
_PATIENCE = 10


class Versions:
    """The exports at `path`, which is a single one or a folder of numbered ones.

    Attributes:
      sample: a recent request's inputs, with which to warm a new export up.
    """

    def __init__(self, path: str, save_path: Any, dense: bool) -> None:
        self._fs, self.closed = paths.file_system(path), threading.Event()
        self._path, save_path = self._fs.absolute(path), followed_path(save_path)
        self._load = functools.partial(
            LoadedExport, save_path=save_path, dense=dense, closed=self.closed
        )
        self.sample: Mapping[str, Any] | None = None
        self.is_numbered = not self._is_export(self._path)
        self._failures = Failures(f"the model {self._path} does not move to its newest export")
        self._next: LoadedExport | None = None
        self._retry_at = 0.0
        self._earlier_reads: dict[str, dict[str, int]] = {}
        # A thread that takes several of these takes them in this order.
        self._refreshing, self._counting = threading.Lock(), threading.Lock()
        self._users = threading.Condition()
        self.current = self._first() if self.is_numbered else self._load(self._path)

    def _is_export(self, path: str) -> bool:
        return any(self._fs.is_file(os.path.join(path, name)) for name in GRAPH_FILES)

    def _complete(self) -> Iterator[str]:
        """The numbered exports, the highest first."""
        names = [name for name in self._fs.names_in(self._path) if re.fullmatch("[0-9]+", name)]
        listed = (os.path.join(self._path, name) for name in sorted(names, key=int, reverse=True))
        return filter(self._is_export, listed)

    def _first(self) -> LoadedExport:
        """A server that restarts must get past a bad export, as one that is running does."""
        errors: list[ValueError] = []
        for path in self._complete():
            try:
                loaded = self._load(path)
            except ValueError as error:
                errors.append(error)
                continue
            if errors:
                _LOG.warning("the model %s is served in place of a newer one: %s", path, errors[0])
            return loaded
        wanted = "the folder of a SavedModel, or a folder of numbered ones"
        raise errors[0] if errors else checks.refuse("export_dir", wanted, self._path)

    @contextlib.contextmanager
    def using(self) -> Iterator[LoadedExport]:
        """The present export, which stays open while the scope lasts."""
        with self._users:
            export = self.current
            export.users += 1
        try:
            yield export
        finally:
            with self._users:
                export.users -= 1
                self._users.notify_all()

    def refresh(self) -> int | None:
        """Gives None if the folder has no step. Rows follow even if the newest export fails."""
        with self._refreshing:
            try:
                self._move()
            except (ValueError, OSError):
                self.current.follower.try_refresh(self.closed)
                raise
            try:
                return self.current.follower.refresh()
            except NoStep:  # This warns, as the path may be misspelt.
                return self.current.follower.try_refresh(self.closed)

    def try_refresh(self, stopped: threading.Event) -> int | None:
        with self._refreshing:
            start = time.monotonic()
            if start >= self._retry_at and self._failures.attempt(self._move, stopped) is None:
                self._retry_at = start + _PATIENCE * (time.monotonic() - start)
            return self.current.follower.try_refresh(stopped)

    def _move(self) -> bool:
        """Says whether there was another export to move to."""
        if not self.is_numbered:
            return False
        with connection.impatient():
            path = next(self._complete(), self.current.path)
        if self._next is not None and self._next.path != path:
            self._next.close()
            self._next = None
        if path == self.current.path:
            return False
        self._next = self._next or self._load(path)
        with contextlib.suppress(NoStep):
            self._next.follower.refresh()
        self._next.warm_up_updates()
        if self.sample is not None:
            self._next.warm_up(self.sample)
        self._hand_over(self._next)
        return True

    def _hand_over(self, new: LoadedExport) -> None:
        with self._counting:
            with self._users:
                old, self.current, self._next = self.current, new, None
                self._users.wait_for(lambda: not old.users)
            with contextlib.closing(old):
                self._earlier_reads = _added(self._earlier_reads, old.reads())
        _LOG.info("the model %s has taken the place of %s", new.path, old.path)

    def reads(self) -> dict[str, dict[str, int]]:
        """For each table of the present export, the counts of all exports so far."""
        with self._counting:
            own = self.current.reads()
            if not own:
                raise ValueError(
                    f"the export {self.current.path} was made by an older mxrec, and counts "
                    "nothing; export the model again"
                )
            total = _added(self._earlier_reads, own)
            return {name: total[name] for name in own}

    def close(self) -> None:
        self.closed.set()
        for export in filter(None, (self.current, self._next)):
            export.close()


def _added(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    both = {
        name: {key: count + first.get(name, {}).get(key, 0) for key, count in counts.items()}
        for name, counts in second.items()
    }
    return {**first, **both}
