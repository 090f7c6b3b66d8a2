"""A `tf.train.Saver` whose checkpoints have their tables with them."""

from __future__ import annotations

import functools
import os
from typing import Any, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.dense import state_file
from mxrec.checkpoint.dense.variables import check_prefix
from mxrec.checkpoint.manager import CheckpointManager, check_tables
from mxrec.compat import savers
from mxrec.config import checks
from mxrec.embedding.table.registry import get_existing_tables
from mxrec.embedding.table.table import StaticEmbTable
from mxrec.io import paths
from mxrec.session import coverage
from mxrec.session.pairs import Pairs, check_save_path, leave_unloaded


class Saver(tf.train.Saver):
    """Saves and restores ordinary variables and tables together, as one checkpoint.

    A stock `tf.train.Saver` does the same with the defaults below. This one adds options, and goes
    on pruning the checkpoints of an earlier run. The checkpoint that `tf.train.latest_checkpoint`
    names always has both halves, and `max_to_keep` removes both. With several ranks, every rank
    makes the same calls, and rank 0's variables are stored. A prefix may be a URL, whether or not
    TensorFlow can reach it.

    Args:
      var_list: as for `tf.train.Saver`.
      emb_tables: by default all tables of the graph, or none if `var_list` leaves out a trainable
        variable.
      full_every: of this many saves, one is whole and the rest are deltas.
      evict: whether a save first drops cold rows, from the tables that have been trained since
        they were restored.
      missing: with `"empty"`, a table that a checkpoint lacks starts as a new one.
      rename: from a table's name to the one to look for in a checkpoint that lacks that name.
      optimizer_state: with `"reset"`, a table whose checkpoint has the state of another kind of
        optimizer starts its own anew. By default that is an error.
      on_overflow: with `"lru"` or `"lfu"`, a table that is too small for its stored rows takes the
        most recently or the most often used. By default that is an error.
      **arguments: those of `tf.train.Saver`.

    Raises:
      ValueError: an argument is wrong.
      RuntimeError: it is made in eager code.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     table, saver = mxrec.get_embedding_table("item", 8, 1000), mxrec.Saver(max_to_keep=3)
    ...     _ = sess.run(mxrec.get_init_hashtable_op())
    ...     prefix = saver.save(sess, "run/model", 10)
    ...     saver.restore(sess, saver.latest_checkpoint("run"))
    >>> prefix
    'run/model-10'
    """

    def __init__(
        self,
        var_list: Any = None,
        *,
        emb_tables: Sequence[StaticEmbTable] | None = None,
        full_every: int = 1,
        evict: bool = True,
        missing: str = "error",
        rename: Mapping[str, str] | None = None,
        optimizer_state: str = "load",
        on_overflow: str = "error",
        **arguments: Any,
    ) -> None:
        if tf.executing_eagerly():
            raise RuntimeError(
                "mxrec.Saver is for session graphs; in eager code use tf.train.Checkpoint with "
                "Keras layers, or mxrec.EmbeddingTableSaver"
            )
        if arguments.get("write_version", tf.train.SaverDef.V2) != tf.train.SaverDef.V2:
            raise checks.refuse("write_version", "SaverDef.V2", arguments["write_version"])
        self._given = None if emb_tables is None else check_tables(emb_tables)
        self._options: dict[str, Any] = {
            "full_every": full_every,
            "evict": evict,
            "missing": missing,
            "rename": rename,
            "optimizer_state": optimizer_state,
            "on_overflow": on_overflow,
        }
        self._pairs = Pairs(CheckpointManager(**self._options), prunes_earlier_runs=True)
        self._filler: Any = None
        self._takes_all = var_list is None
        self._needs_filler = var_list is None and "saver_def" not in arguments
        if var_list is not None and not var_list:
            var_list = self._fill()
        super().__init__(var_list, **arguments)
        graph = tf.get_default_graph()
        if self._given or self._takes_all or coverage.Coverage(self, graph).is_whole:
            coverage.claim(graph, self._given, self)

    def build(self) -> None:
        """Builds the ops of a saver that was made with `defer_build=True`."""
        if self._needs_filler and not savers.all_saveables():
            savers.set_saved_variables(self, self._fill())
        self._needs_filler = False
        super().build()

    def _tables(self, sess: Any) -> Sequence[StaticEmbTable]:
        if not isinstance(getattr(sess, "graph", None), tf.Graph):
            raise checks.refuse("sess", "a session", sess)
        if self._given:
            return self._given
        with sess.graph.as_default():
            get_existing_tables()  # It refuses an imported graph, whose tables cannot be reached.
        if self._takes_all:
            return coverage.tables_in(sess.graph)
        return coverage.Coverage(self, sess.graph).tables

    def _fill(self) -> dict[str, Any]:
        """TensorFlow writes no checkpoint without a variable, and a model may have only tables."""
        self._filler = tf.Variable(0, trainable=False, collections=[], name="mxrec_no_variables")
        return {"mxrec_no_variables": self._filler}

    def save(
        self,
        sess: tf.Session,
        save_path: str | os.PathLike[str],
        global_step: Any = None,
        latest_filename: str | None = None,
        meta_graph_suffix: str = "meta",
        write_meta_graph: bool = True,
        write_state: bool = True,
        strip_default_attrs: bool = False,
        save_debug_info: bool = False,
    ) -> str:
        """Stores the variables and the tables, and returns the checkpoint's prefix.

        The arguments are those of `tf.train.Saver.save`. The folder is made if need be. Without
        `global_step`, the tables are stored as of the graph's global step, or as step 0.
        """
        tables = self._tables(sess)
        if self.saver_def is None:
            raise RuntimeError("a saver with defer_build=True needs build() before it saves")
        if self._filler is not None:
            sess.run(self._filler.initializer)
        coverage.claim(sess.graph, tables)
        return self._pairs.save(
            *(super().save, self, tables, sess, save_path, global_step, latest_filename),
            *(meta_graph_suffix, write_meta_graph, write_state, strip_default_attrs),
            save_debug_info,
        )

    @staticmethod
    def latest_checkpoint(
        checkpoint_dir: str | os.PathLike[str], latest_filename: str | None = None
    ) -> str | None:
        """As `tf.train.latest_checkpoint`, but also for a URL that TensorFlow cannot reach.

        Args:
          checkpoint_dir: the folder of the prefixes, as a path or a URL.
          latest_filename: as it was given to `save`.

        Returns:
          The latest checkpoint's prefix, or None if there is none.

        Raises:
          OSError: the server failed, so that it cannot be told.

        >>> mxrec.Saver.latest_checkpoint("new-run") is None
        True
        """
        folder = check_prefix("checkpoint_dir", checkpoint_dir)
        if paths.file_system(folder).is_local:
            return tf.train.latest_checkpoint(folder, latest_filename)
        state = state_file.read(folder, latest_filename)
        return state and state.model_checkpoint_path

    @property
    def last_checkpoints(self) -> list[str]:
        """The prefixes that count towards `max_to_keep`, oldest first."""
        return super().last_checkpoints or list(self._pairs.remote.listed)

    def recover_last_checkpoints(self, checkpoint_paths: Sequence[str]) -> None:
        """Makes the checkpoints of an earlier run count towards `max_to_keep`."""
        self._pairs.remote.recover(
            [check_save_path(p) for p in checkpoint_paths if paths.is_url(p)]
        )
        super().recover_last_checkpoints([p for p in checkpoint_paths if not paths.is_url(p)])

    def restore(
        self,
        sess: tf.Session,
        save_path: str | os.PathLike[str],
        *,
        missing: str | None = None,
        rename: Mapping[str, str] | None = None,
        optimizer_state: str | None = None,
        on_overflow: str | None = None,
    ) -> None:
        """Restores the variables and the tables of one checkpoint, initializing the tables.

        Args:
          sess: a session of the saver's graph.
          save_path: a prefix that `save` or `tf.train.latest_checkpoint` gave.
          missing, rename, optimizer_state, on_overflow: as for `EmbeddingTableSaver.load`, in place
            of the saver's own.

        Raises:
          ValueError: the tables are missing, damaged or do not fit. Nothing has changed.
        """
        tables, stock = self._tables(sess), super().restore
        matching = functools.partial(
            self._pairs.manager.matching.in_call, missing, rename, optimizer_state, on_overflow
        )

        def restore_variables(prefix: str) -> None:
            if self._filler is None:
                stock(sess, prefix)

        self._pairs.restore(restore_variables, tables, sess, save_path, matching)
        if self._given and matching().missing != "empty":
            others = [t for t in coverage.Coverage(self, sess.graph).tables if t not in tables]
            leave_unloaded(others, sess, os.fsdecode(save_path))


def options_of(saver: Saver) -> dict[str, Any]:
    """The arguments for tables that it was made with."""
    return saver._options
