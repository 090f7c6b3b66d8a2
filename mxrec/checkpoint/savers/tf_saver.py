"""A `tf.train.Saver` whose checkpoints have their tables with them."""

from __future__ import annotations

import contextlib
import numbers
import os
from typing import Any, Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.ascend import scaffolding
from mxrec.checkpoint.load.matching import Matching
from mxrec.checkpoint.save.variables import Variables, check_restorable
from mxrec.checkpoint.savers.with_variables import Pairs
from mxrec.checkpoint.storage import files, prefixes
from mxrec.runtime import checks, compat
from mxrec.table.table import StaticEmbTable, inner_of


class Saver(tf.train.Saver):
    """Saves and restores ordinary variables and tables together, as one checkpoint.

        scaffold = tf.train.Scaffold(saver=mxrec.Saver(max_to_keep=3))
        with tf.train.MonitoredTrainingSession(checkpoint_dir="run", scaffold=scaffold) as sess:
            ...

    The checkpoint that `tf.train.latest_checkpoint` names always has both halves, and `max_to_keep`
    removes both. With several ranks, every rank makes the same calls, and rank 0's variables are
    stored.

    Args:
      var_list: as for `tf.train.Saver`.
      emb_tables: by default, all tables that the graph has when it is saved or restored.
      full_every: of this many saves, one is whole and the rest are deltas.
      evict: whether a save first drops cold rows, from the tables that have been trained since
        they were restored.
      missing: with `"empty"`, a table that a checkpoint lacks starts as a new one.
      rename: from a table's name to the one to look for in a checkpoint that lacks that name.
      **arguments: those of `tf.train.Saver`.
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
        **arguments: Any,
    ) -> None:
        if tf.executing_eagerly():
            raise RuntimeError(
                "mxrec.Saver is for session graphs; in eager code use tf.train.Checkpoint with "
                "Keras layers, or mxrec.EmbeddingTableSaver"
            )
        if arguments.get("write_version", tf.train.SaverDef.V2) != tf.train.SaverDef.V2:
            raise checks.refuse("write_version", "SaverDef.V2", arguments["write_version"])
        self._pairs = Pairs(emb_tables, full_every, evict, missing, rename)
        self._filler: Any = None
        self._needs_filler = var_list is None and "saver_def" not in arguments
        if var_list is not None and not var_list:
            var_list = self._fill()
        super().__init__(var_list, **arguments)

    def build(self) -> None:
        """Builds the ops of a saver that was made with `defer_build=True`."""
        if self._needs_filler and not compat.all_saveables():
            compat.set_saved_variables(self, self._fill())
        self._needs_filler = False
        super().build()
        tables = self._pairs.tables(tf.get_default_graph())
        scaffolding.initialize_only_when_fresh(inner_of(t).store.initializer for t in tables)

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
        if not isinstance(getattr(sess, "graph", None), tf.Graph):
            raise checks.refuse("sess", "a session", sess)
        plain_save = super().save

        def describe() -> tuple[int, Variables]:
            path, step = check_restorable("save_path", save_path), _step(sess, global_step)

            def keep_books(**options: Any) -> str:
                idle, numbered = compat.IdleSession(sess.graph), global_step is not None
                return plain_save(
                    idle, path, step if numbered else None, latest_filename, **options
                )

            def record() -> None:
                self._put_abandoned_first()
                keep_books(
                    meta_graph_suffix=meta_graph_suffix,
                    write_meta_graph=write_meta_graph,
                    write_state=write_state,
                    strip_default_attrs=strip_default_attrs,
                    save_debug_info=save_debug_info,
                )

            prefix = keep_books(write_meta_graph=False, write_state=False)
            state_name = (latest_filename or "checkpoint") if write_state else None
            return step, _Variables(prefix, state_name, lambda to: self._write(sess, to), record)

        with sess.graph.as_default():
            return self._pairs.save(sess, describe, spare_just_loaded=True).prefix

    def _write(self, sess: tf.Session, prefix: str) -> None:
        if self._filler is not None:
            sess.run(self._filler.initializer)
        sess.run(self.saver_def.save_tensor_name, {self.saver_def.filename_tensor_name: prefix})

    def _put_abandoned_first(self) -> None:
        """`max_to_keep` removes checkpoints from the front of the list."""
        listed = self.last_checkpoints
        reordered = sorted(listed, key=lambda prefix: not _is_abandoned(prefix))
        if reordered != listed:
            self.recover_last_checkpoints(reordered)

    def restore(
        self,
        sess: tf.Session,
        save_path: str | os.PathLike[str],
        *,
        missing: str | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> None:
        """Restores the variables and the tables of one checkpoint, initializing the tables.

        Args:
          sess: a session of the saver's graph.
          save_path: a prefix that `save` or `tf.train.latest_checkpoint` gave.
          missing, rename: as for `EmbeddingTableSaver.load`, in place of the saver's own.

        Raises:
          ValueError: the tables are missing, damaged or do not fit. Nothing has changed.
        """
        if not isinstance(getattr(sess, "graph", None), tf.Graph):
            raise checks.refuse("sess", "a session", sess)
        plain_restore = super().restore

        def describe() -> tuple[str, Matching]:
            own = self._pairs.matching
            chosen = own.missing if missing is None else missing
            matching = Matching.checked(chosen, rename, own.formerly)
            return check_restorable("save_path", save_path), matching

        def restore_variables(prefix: str) -> None:
            if self._filler is None:
                plain_restore(sess, prefix)

        with sess.graph.as_default():
            self._pairs.restore(sess, describe, restore_variables)


def matching_of(saver: Saver) -> Matching:
    return saver._pairs.matching


class _Variables(Variables):
    own_their_steps = True

    def __init__(
        self,
        prefix: str,
        state_name: str | None,
        write: Callable[[str], None],
        record: Callable[[], None],
    ) -> None:
        super().__init__(prefix, state_name)
        self._write, self._record = write, record

    def write(self, prefix: str) -> None:
        self._write(prefix)

    def record(self) -> None:
        self._record()
        if self.state_path:
            files.sync(self.state_path)


def _step(sess: tf.Session, global_step: Any) -> Any:
    if isinstance(global_step, numbers.Integral):
        return int(global_step)
    if global_step is not None:
        return int(sess.run(global_step))
    of_graph = tf.train.get_global_step(sess.graph)
    with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return 0 if of_graph is None else int(sess.run(of_graph))
    return 0


def _is_abandoned(prefix: str) -> bool:
    abandoned = prefixes.folder_of(prefix).abandoned_steps()
    with contextlib.suppress(ValueError, OSError):
        found = prefixes.tables_of(prefix) if abandoned else None
        return found is not None and found[0] in abandoned
    return False
