"""One load, on all ranks: checks every table, and only then changes any."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.coordination import collective, sharing
from mxrec.checkpoint.dense.interface import DenseReader
from mxrec.checkpoint.load.matching import Matching, State
from mxrec.checkpoint.load.restoration import Restoration, check_dimension
from mxrec.checkpoint.load.unloaded import require_load
from mxrec.config import checks
from mxrec.embedding.table.shards import initialized_contents, shard_numbers, shard_of
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.format import opening, prefixes
from mxrec.format.contents import Contents
from mxrec.format.folder import Folder
from mxrec.format.manifest import Manifest, Save
from mxrec.format.merging import needed_shards
from mxrec.format.offline.reading import verify_files
from mxrec.format.opening import Opened, Place
from mxrec.io import paths, progress
from mxrec.runtime.ranks import lockstep, world

_LOG = logging.getLogger("mxrec")

_SERVER_GONE = (tf.errors.AbortedError, tf.errors.UnavailableError)
# What a checkpoint of variables alone has.
_NO_TABLES = Manifest(Save(0, ""), {})


@dataclasses.dataclass(frozen=True)
class Loading:
    """What a load was asked to do: see `LoadRequest`."""

    tables: Sequence[StaticEmbTable]
    sess: tf.Session | None
    path: Any
    step: int | None
    matching: Matching
    dense: DenseReader
    resuming: bool

    def run(self) -> int:
        """Gives the step. It is collective, and needs the ordering lock."""
        change, attempts, step = _Change(), itertools.count(1), None
        try:
            while step is None:
                step = self._attempt(change, may_retry=next(attempts) < opening.ATTEMPTS)
        except BaseException as error:
            # A monitored session must see that a server has gone, in order to load again.
            on_servers = any(inner_of(table).servers for table in self.tables)
            if not (on_servers and isinstance(error, _SERVER_GONE)):
                change.give_up(error)
            raise
        return step

    def _attempt(self, change: _Change, may_retry: bool) -> int | None:
        """None if a save has taken the step away, as it can where there are no locks."""
        with contextlib.ExitStack() as stack:
            opened: list[Opened] = []

            def choose() -> tuple[bool, Save]:
                place = Place(self.path)
                if place.is_prefix and self._goes_without_tables(place):
                    return True, _NO_TABLES.save
                opened.append(stack.enter_context(place.open(self.step)))
                return place.is_prefix, opened[0].manifest.save

            def has_gone() -> bool:
                return any(each.has_gone() for each in opened)

            is_prefix, chosen = collective.on_first("load: choosing the step", choose)
            path, this = paths.check("save_path", self.path), Save(*chosen)
            folder = prefixes.folder_of(path) if is_prefix else Folder(path)
            try:
                self._load(opened[0].folder if opened else folder, this, change, stack)
            except (ValueError, OSError):
                if may_retry and collective.on_first("load: looking again", has_gone):
                    return None
                raise
            return this.step

    def _goes_without_tables(self, place: Place) -> bool:
        """Whether only the variables of one of TensorFlow's checkpoints are to be restored."""
        if not self.tables:
            return True
        if self.matching.missing == "error" or place.steps():
            return False
        if self.matching.missing == "empty":
            _LOG.warning(
                'the checkpoint %s has no tables at all, so with missing="empty" they all start '
                "anew; if it was copied, copy PREFIX.* and the folders mxrec-STEP",
                place.path,
            )
        return True

    def _load(
        self, folder: Folder, this: Save, change: _Change, stack: contextlib.ExitStack
    ) -> None:
        readers: list[_Reader] = []

        def check() -> None:
            stored = _shared_manifest(folder, this)
            names = [table.name for table in self.tables]
            self.dense.check(folder, stored)
            with folder.fs.listing(folder.path):
                for table in self.tables:
                    name = self.matching.stored_name(table.name, folder, stored, names)
                    readers.append(_Reader(folder, stored, table, name))
            # The files at a URL are fetched once, and before any table is held.
            sizes = {file.path: file.nbytes for reader in readers for file in reader.files}
            with progress.bar("fetching", sum(sizes.values()), lockstep.is_first()) as advance:
                stack.enter_context(folder.fs.fetched(sizes, advance))
            for reader in readers:
                reader.check(self.matching)

        collective.together("load: checking the files", check)
        inner = [inner_of(table) for table in self.tables]
        live: list[Contents] = []
        collective.together(
            "load: initializing the tables",
            lambda: live.extend(initialized_contents(inner, self.sess)),
        )
        for contents in live:
            contents.reserve()
        change.begin(folder.describe(this.step), list(zip(readers, live)))
        change.began |= any(collective.together("load: restoring variables", self.dense.restore))
        for reader, contents in zip(readers, live):
            change.current = reader
            if reader.is_absent and self.matching.missing == "unloaded":
                require_load(inner_of(reader.table), contents, str(self.path))
            else:
                collective.together(
                    f'load: reading table "{reader.name}"',
                    functools.partial(reader.restore, contents, self.resuming),
                )
                contents.release()
            change.done.append(reader.name)


def _shared_manifest(folder: Folder, this: Save) -> Manifest:
    if this == _NO_TABLES.save:
        return _NO_TABLES
    if not lockstep.is_first():
        sharing.require(
            folder.manifest_path(this.step),
            f"this save of step {this.step}",
            lambda: Folder(folder.path).find(this) is not None,
        )
    stored = folder.find(this)
    if stored is None:
        raise ValueError(f"{folder.describe(this.step)} was removed while it was being loaded")
    return stored


class _Change:
    """How far a load has come in replacing tables, in case it gets no further."""

    def __init__(self) -> None:
        self._source = ""
        self._tables: list[tuple[_Reader, Contents]] = []
        self.began = False  # With the variables, or in an earlier attempt.
        self.current: _Reader | None = None
        self.done: list[str] = []

    def begin(self, source: str, tables: list[tuple[_Reader, Contents]]) -> None:
        self.began = self._has_changed_any()
        self._source, self._tables, self.done = source, tables, []

    def _has_changed_any(self) -> bool:
        return self.began or any(reader.began for reader, _ in self._tables)

    def give_up(self, error: BaseException) -> None:
        """Keeps a mix of old, new and empty tables from being saved, and says what is left."""
        if self.current is None or len(self.done) == len(self._tables):
            return
        fate, refusal = "is as it was", ""
        alone = world.communicator().size == 1
        if self._has_changed_any() or not alone:
            for reader, contents in self._tables[len(self.done) :]:
                emptied = reader is self.current and (reader.began or not alone)
                contents.mark_interrupted(empty=emptied)
                fate = "is left empty" if emptied else fate
            refusal = " Saves refuse what is not loaded until it is loaded, cleared or trained."
        others = f"; already loaded: {', '.join(self.done)}" if self.done else ""
        start = f"{checks.about(self.current.name)}loading {self._source}"
        left = f"and the table {fate}{others}.{refusal}"
        if not isinstance(error, Exception):
            _LOG.warning("%s was interrupted, %s", start, left)
            return
        raise RuntimeError(f"{start} failed after its checks, {left} The cause: {error}") from error


class _Reader:
    """Loads this rank's shard of one table. Making one does the checks that read no array."""

    def __init__(
        self, folder: Folder, stored: Manifest, table: StaticEmbTable, name: str | None
    ) -> None:
        """`name` is that of the stored table, or None for a table that starts anew."""
        self.name, self.table, inner = table.name, table, inner_of(table)
        self.is_absent = name is None
        self._source = folder.describe(stored.save.step)
        # A delta finds its base by the table's name.
        self._base = stored.save.base_name() if name == table.name else ""
        self._chain = [link.shards for link in folder.chain(stored, name)] if name else []
        check_dimension(inner, self._chain, self._source)
        count = shard_of(inner)[1]
        shards: list[Any] = [
            shard for n in shard_numbers(inner) for shard in needed_shards(self._chain, n, count)
        ]
        self.files = list({f.path: f for shard in shards for f in shard.arrays.values()}.values())
        for file in self.files:
            file.check_size()

    def check(self, matching: Matching) -> None:
        self._keep_state = matching.state is not State.RESET
        self._restoration = Restoration(
            self.table, self._chain, self._source, matching.state, matching.on_overflow
        )
        verify_files(self.files, f"checking {self.name}", lockstep.is_first())

    @property
    def began(self) -> bool:
        return self._restoration.began

    def restore(self, contents: Contents, resuming: bool) -> None:
        if not self._chain and contents.keep_weights():
            return
        action, total = f"loading {self.name}", self._restoration.row_count
        base = self._base if resuming else ""
        with progress.bar(action, total, lockstep.is_first(), unit=" rows") as advance:
            self._restoration.apply(contents, base, advance)
        if self._chain and self._keep_state and lockstep.is_first():
            self._warn_of_first_state()

    def _warn_of_first_state(self) -> None:
        """A shard keeps the stored state of a new row, whatever its optimizer was given."""
        rule, header = inner_of(self.table).rule, self._chain[-1][0].header
        if rule is not None and rule.name == header.progress.rule:
            stored, own = header.progress.first_state[:1], rule.first_state(header.dim)[:1]
            if stored and not math.isclose(stored[0], own[0], rel_tol=1e-2):
                _LOG.warning(
                    "%sthe accumulators of new rows start at %g as in %s, and not at the "
                    "optimizer's %g; give the optimizer that initial_accumulator_value or, if the "
                    "checkpoint was imported, import it with --initial-accumulator-value",
                    *(checks.about(self.name), stored[0], self._source, own[0]),
                )
