"""Checkpoints for `MonitoredTrainingSession`."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import time
from typing import Any, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.dense.variables import VariablesReader, VariablesWriter, check_prefix
from mxrec.checkpoint.manager import CheckpointManager, LoadRequest, SaveRequest, check_tables
from mxrec.config import checks
from mxrec.embedding.table.registry import get_existing_tables
from mxrec.embedding.table.shards import initialized_contents
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.format import manifest, writing
from mxrec.format.folder import Folder
from mxrec.format.opening import Place
from mxrec.io.failures import or_warn
from mxrec.runtime.ranks import lockstep
from mxrec.runtime.ranks.stopping import stop_requested
from mxrec.session import coverage, stock_savers, warm_start
from mxrec.session.pairs import leave_unloaded
from mxrec.sharding.servers.store import ServerStore

_LOG = logging.getLogger("mxrec")

_DEFAULT_SECS = 600
# What `tf.train.Saver` writes for the prefix `mxrec-dense-STEP`, finished or not.
_DENSE_FILE = re.compile(
    r"mxrec-dense-([0-9]+)\.(index|data-[0-9]{5}-of-[0-9]{5})(\.tempstate[0-9]+)?"
)


class CheckpointHook(tf.train.SessionRunHook):
    """Saves the tables and the ordinary variables at the same step, and restores them together.

    A new session goes on from the step that was saved last, if there is one, and a session that
    ends well saves its last step. The graph needs a global step. Put this hook before any that
    reads it. On parameter servers it acts on the chief alone.

    Args:
      checkpoint_dir: the folder, as a path or a URL.
      emb_tables: by default, all tables of the graph.
      save_steps, save_secs: how often to save. Give at most one; the default is every 600 s.
      max_to_keep: as for `EmbeddingTableSaver`.
      full_every, evict, missing, rename, optimizer_state, on_overflow: as for `mxrec.Saver`.
      save_on_sigterm: once any rank has had SIGTERM, save and ask the session to stop.

    Raises:
      ValueError: an argument is wrong, or both `save_steps` and `save_secs` are given.

    >>> with tf.Graph().as_default():
    ...     rows = mxrec.embedding_lookup(mxrec.get_embedding_table("item", 8, 1000), [3, -7])
    ...     step = tf.train.get_or_create_global_step()
    ...     train = mxrec.SGDOptimizer(0.1).minimize(tf.reduce_sum(rows), step)
    ...     hook = mxrec.CheckpointHook("ckpt", save_steps=1000)
    ...     with tf.train.MonitoredTrainingSession(hooks=[hook]) as sess:
    ...         _ = sess.run(train)
    >>> mxrec.latest_step("ckpt")
    1
    """

    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str],
        emb_tables: Sequence[StaticEmbTable] | None = None,
        *,
        save_steps: int | None = None,
        save_secs: float | None = None,
        max_to_keep: int | None = 5,
        full_every: int = 1,
        evict: bool = True,
        missing: str = "error",
        rename: Mapping[str, str] | None = None,
        save_on_sigterm: bool = False,
        optimizer_state: str = "load",
        on_overflow: str = "error",
    ) -> None:
        self._path = Folder(check_prefix("checkpoint_dir", checkpoint_dir), "checkpoint_dir").path
        if save_steps is not None and save_secs is not None:
            raise ValueError(f"give save_steps or save_secs, got {save_steps} and {save_secs}")
        if save_steps is not None:
            save_steps = checks.integer("save_steps", save_steps, 1, manifest.MOST_STEP)
        self._save_steps = save_steps
        self._save_secs = checks.number(
            "save_secs", _DEFAULT_SECS if save_secs is None else save_secs, 0
        )
        self._save_on_sigterm = checks.boolean("save_on_sigterm", save_on_sigterm)
        self._given = None if emb_tables is None else check_tables(emb_tables)
        self._manager = CheckpointManager(
            max_to_keep=max_to_keep,
            full_every=full_every,
            evict=evict,
            missing=missing,
            rename=rename,
            optimizer_state=optimizer_state,
            on_overflow=on_overflow,
        )

    def begin(self) -> None:
        self._global_step = tf.train.get_global_step()
        if self._global_step is None:
            raise RuntimeError(
                "CheckpointHook needs a global step; make one with "
                "tf.train.get_or_create_global_step() and pass it to the optimizer"
            )
        tables = self._given or get_existing_tables()
        if not tables:
            raise RuntimeError("CheckpointHook found no table in the graph; make the tables first")
        self._tables = check_tables(tables)
        coverage.claim(tf.get_default_graph(), tables)
        self._trains = bool(tf.get_collection(tf.GraphKeys.TRAIN_OP)) or any(
            inner_of(table).rule is not None for table in tables
        )
        stores = [inner_of(table).store for table in self._tables]
        self._on_servers = [store for store in stores if isinstance(store, ServerStore)]
        # On the task that made the tables, as the files for a URL pass through its own disk.
        with tf.device(self._on_servers[0].locator.device if self._on_servers else ""):
            self._dense_saver = tf.train.Saver(max_to_keep=None)
        # Workers must wait until this hook has restored the tables, so it opens them itself.
        self._openers = [store.opener for store in self._on_servers]
        listed = tf.get_collection_ref(tf.GraphKeys.TABLE_INITIALIZERS)
        listed[:] = [op for op in listed if not any(op is each for each in self._openers)]

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._is_chief = all(store.contents(session).is_chief() for store in self._on_servers[:1])
        if not self._is_chief:
            return
        if self._save_on_sigterm:
            stop_requested()  # From here on, SIGTERM does not end the process.
        found = self._step(session)
        with contextlib.ExitStack() as reading:
            step = lockstep.on_first("hook: finding the step", lambda: self._hold(found, reading))
            if step is not None:
                self._restore(session, step, found)
        if step is None:
            self._start(session, found)
        if self._openers:
            session.run(self._openers)
        self._seen_step = self._saved_step = self._step(session)
        self._saved_time = time.monotonic()

    def _start(self, session: tf.Session, found: int) -> None:
        """For a folder with no step, although the session may have restored variables."""
        if self._manager.matching.missing == "empty":
            for contents in initialized_contents([inner_of(t) for t in self._tables], session):
                contents.require_load("")
        elif found:
            leave_unloaded(self._tables, session, f"a checkpoint of step {found}")
        # If the job dies before its first save, it would find those variables and no tables.
        if self._trains and lockstep.on_first(
            "hook: looking for other savers", lambda: stock_savers.has_left_tables(session.graph)
        ):
            self._save(session, found)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if not self._is_chief:
            return
        # Fetched with the run itself, the step could be the one before or after its increment.
        step = self._step(run_context.session)
        stopping = self._save_on_sigterm and stop_requested()
        if step != self._saved_step and (
            stopping or (step != self._seen_step and self._is_due(step))
        ):
            self._save(run_context.session, step)
        if stopping:
            run_context.request_stop()
        self._seen_step = step

    def end(self, session: tf.Session) -> None:
        if self._is_chief and self._step(session) != self._saved_step:
            self._save(session, self._step(session))

    def _step(self, session: tf.Session) -> int:
        return int(session.run(self._global_step))

    def _is_due(self, step: int) -> bool:
        if self._save_steps is not None:
            return step // self._save_steps != self._saved_step // self._save_steps
        return lockstep.on_first(
            "hook: reading the time", lambda: time.monotonic() - self._saved_time >= self._save_secs
        )

    def _prefix(self, step: int) -> str:
        return os.path.join(self._path, f"mxrec-dense-{step}")

    def _hold(self, found: int, reading: contextlib.ExitStack) -> int | None:
        """The step to restore, which another job's saves leave alone while `reading` lasts.

        `found` is the step that the session has restored of its own.
        """
        place = Place(self._path)
        if self._trains:
            writing.require_writable(place.folder)
        steps = place.steps()
        if not steps:
            return None
        evaluating = found > 0 and not self._trains  # The checkpoint that it was given.
        step = reading.enter_context(
            place.open(found if evaluating and found in steps else None)
        ).step
        if evaluating and found != step:
            raise ValueError(
                f"the session has the variables of step {found}, but {self._path} has no tables of "
                f"that step; evaluate step {step}, or train without the hook, so that the "
                "session's own saver keeps tables with every checkpoint"
            )
        if found > step and self._has_variables(step):
            _LOG.warning("the variables go back from step %d to the tables' %d", found, step)
        return step

    def _has_variables(self, step: int) -> bool:
        return Folder(self._path).fs.exists(f"{self._prefix(step)}.index")

    def _restore(self, session: tf.Session, step: int, found: int) -> None:
        prefix, matching = self._prefix(step), self._manager.matching
        is_paired = lockstep.on_first("hook: finding variables", lambda: self._has_variables(step))
        if not is_paired and found != step:
            raise ValueError(
                f"{self._path} has the tables of step {step}, but {prefix}.index is missing and "
                f"the session's variables are of step {found}; restore them from step {step}, or "
                "use another folder"
            )

        def request() -> LoadRequest:
            if not is_paired:
                return LoadRequest(self._path, matching, step)
            restore = functools.partial(self._dense_saver.restore, session)
            return LoadRequest(prefix, matching, dense=VariablesReader(prefix, restore))

        self._manager.load(self._tables, session, request)
        warm_start.cancel(session, self._tables)
        if matching.missing != "empty":
            others = [t for t in coverage.tables_in(session.graph) if t not in self._tables]
            leave_unloaded(others, session, prefix)

    def _save(self, session: tf.Session, step: int) -> None:
        variables = VariablesWriter(self._dense_saver, session, self._prefix(step))
        variables.after_pruning = self._remove_old_variables
        self._manager.save(self._tables, session, lambda: SaveRequest(self._path, step, variables))
        self._saved_step, self._saved_time = step, time.monotonic()

    def _remove_old_variables(self) -> None:
        """They stay for as long as their step of the tables does."""
        folder = Folder(self._path)
        with or_warn(f"remove old variables from {folder.path}"):
            steps = set(folder.steps())
            for match in map(_DENSE_FILE.fullmatch, folder.fs.names_in(folder.path)):
                if match and int(match[1]) not in steps:
                    folder.fs.remove(os.path.join(folder.path, match[0]))
