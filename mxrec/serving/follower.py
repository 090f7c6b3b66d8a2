"""Keeps a server at a checkpoint folder's latest step. It needs no TensorFlow.

The server alone knows where it stands, so either side may be killed at any time. If the latest
save rests on what a table has, the deltas between them are sent, and otherwise the whole table.
Dense weights are always sent whole.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from typing import Any, Callable

import numpy as np

from mxrec.config import checks
from mxrec.format.manifest import Save, StoredTable
from mxrec.format.offline import changes, reading
from mxrec.format.opening import Opened, Place
from mxrec.io import connection, paths
from mxrec.serving import protocol, stored_weights
from mxrec.serving.dense_layout import VARIABLES
from mxrec.serving.layouts import Layout
from mxrec.serving.polling import Failures
from mxrec.serving.protocol import ServedTable, Status, Target

_LOG = logging.getLogger("mxrec")
_ATTEMPTS = 4

# What an entry of TensorFlow's hash table takes besides its line, with the allocator's share.
_ENTRY_BYTES = 72
_LEAST_OVERLAY_BYTES = 1 << 20


def followed_path(save_path: Any) -> str:
    path = paths.check("save_path", save_path)
    fs = paths.file_system(path)
    # A store that is down must not keep a server from starting, so it is not asked yet.
    return fs.absolute(Place(path).path if fs.is_local else path)


class NoStep(ValueError):
    """The folder has no complete step yet."""


class _Outrun(ValueError):
    """A later save may have removed the step's variables. No lock holds those, as it does rows."""


class Follower:
    """Follows a folder for one server, which `call` reaches and `label` names in messages."""

    # The followers of several servers share what they are sending whole.
    _arranged: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
    _arranging = threading.Lock()

    def __init__(self, call: protocol.Call, label: str, save_path: Any, dense: bool = True) -> None:
        self._path, self._takes_dense = followed_path(save_path), dense
        self._call, self.label = call, label
        self._ordering = threading.Lock()
        self._failures = Failures(f"{label} is not brought up to date, and keeps its rows")
        self._has_warned = False

    def refresh(self) -> int:
        """Brings the server to the latest step, and gives that."""
        with self._ordering, connection.impatient():  # The next look comes soon enough.
            for _ in range(_ATTEMPTS - 1):
                try:
                    return self._attempt()
                except (protocol.Overtaken, _Outrun):
                    continue
            return self._attempt()

    def try_refresh(self, stopped: threading.Event) -> int | None:
        """As `refresh`, but gives None for a failure, and warns once of each."""
        return self._failures.attempt(self.refresh, stopped)

    def _attempt(self) -> int:
        status, place = protocol.status_of(self._call), Place(self._path)
        try:
            return place.read(None, lambda opened: self._follow(place, opened, status))
        except ValueError as error:
            if place.steps():
                raise
            raise NoStep(str(error)) from None

    def _follow(self, place: Place, opened: Opened, status: Status) -> int:
        save, tables = opened.manifest.save, status.tables
        for table in tables:
            _check_match(opened, table.layout)
        plans = {table: _deltas_for(opened, table) for table in tables if not table.has(save)}
        # Check everything first, so that a bad step changes nothing.
        weights = None
        if self._takes_dense and status.dense:
            try:
                weights = self._new_weights(place, opened, status.dense)
            except (ValueError, FileNotFoundError) as error:
                if place.is_prefix or place.folder.newest() == opened.step:
                    raise
                raise _Outrun(str(error)) from None
        elif self._takes_dense and plans:
            self._warn_of_old_export(place, opened)
        links = [link for deltas in plans.values() for link in deltas or ()]
        with opened.folder.fs.listing(opened.folder.path):
            for table in (table for table, deltas in plans.items() if not deltas):
                links += opened.folder.chain(opened.manifest, table.layout.name)
        reading.verify_files([file for link in links for file in link.files()], "", shown=False)
        # The server's step is that of its tables, so they come last.
        if status.dense and weights:
            status.dense.replace(*weights)
        del weights
        for table, deltas in plans.items():
            if deltas:
                table.change(*changes.net_changes(deltas, table.layout.dim), save)
            else:
                self._replace(opened, table)
        # This can wait until the new rows are served.
        for table in tables:
            if table.overlaid > _most_overlaid(opened, table.layout):
                self._replace(opened, table)
        return save.step

    def _new_weights(
        self, place: Place, opened: Opened, dense: Target
    ) -> tuple[np.ndarray, Save] | None:
        """The lines of the step's dense weights and their save, unless the server needs none."""
        if dense.layout.is_empty or dense.has(opened.manifest.save):
            return None
        stored = stored_weights.find(place, opened, dense.layout.kind)
        if stored is None:
            self._warn_once(
                f"{opened.folder.describe(opened.step)} has none. Save with mxrec.Saver or "
                "mxrec.keras.callbacks.Checkpoint"
            )
        if stored is None or dense.has(stored.save):
            return None
        read = functools.partial(stored.lines, dense.layout)
        return self._shared(stored.save, dense, read), stored.save

    def _warn_of_old_export(self, place: Place, opened: Opened) -> None:
        with contextlib.suppress(ValueError):  # Its rows do not depend on those files.
            if not self._has_warned and stored_weights.find(place, opened, VARIABLES):
                self._warn_once("it was exported by an older mxrec. Export it again")

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = stored_weights.ROWS_ALONE
            _LOG.warning("%s takes rows but no dense weights: %s. %s", self.label, reason, advice)

    def _replace(self, opened: Opened, table: ServedTable) -> None:
        def arrange() -> np.ndarray:
            with opened.folder.fs.listing(opened.folder.path):
                rows, _ = reading.stored_rows(opened, table.layout.name)
                return table.layout.lines(rows.chunks)

        save = opened.manifest.save
        table.replace(self._shared(save, table, arrange), save)

    def _shared(self, save: Save, target: Target, arrange: Callable[[], np.ndarray]) -> np.ndarray:
        key = save, protocol.describe(target.layout)
        with self._arranging:
            lines = self._arranged.get(key)
            if lines is None:
                lines = self._arranged[key] = arrange()
            return lines


def _check_match(opened: Opened, layout: Layout) -> None:
    advice = "; follow the folder of the job that made the export"
    stored = opened.folder.table(opened.manifest, layout.name, advice)
    if stored.dim != layout.dim:
        raise ValueError(
            f"{checks.about(layout.name)}it has dimension {layout.dim} in the export, and "
            f"{stored.dim} in {opened.folder.describe(opened.step)}{advice}"
        )


def _most_overlaid(opened: Opened, layout: Layout) -> int:
    """How many changed rows take a third of the table's memory. With more, it is sent whole."""
    line_bytes = 8 * layout.line_words
    allowed = max(opened.manifest.tables[layout.name].size * line_bytes // 3, _LEAST_OVERLAY_BYTES)
    return allowed // (line_bytes + _ENTRY_BYTES)


def _deltas_for(opened: Opened, table: ServedTable) -> list[StoredTable] | None:
    """The deltas, newest first, that cover every difference between the table and this save."""
    _, at, toward = table.state
    if at is None or toward is None or at.step >= opened.step:
        return None
    deltas, passed, room = [], {opened.manifest.save}, _most_overlaid(opened, table.layout)
    for base, delta in changes.deltas_before(opened, table.layout.name):
        deltas.append(delta)
        passed.add(base)
        room -= sum(
            s.header.lengths["rows"] + s.header.lengths["removed_rows"] for s in delta.shards
        )
        if room < 0 or base.step <= at.step:
            return deltas if room >= 0 and {at, toward} <= passed else None
    return None
