"""The saver for tables alone."""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.manager import CheckpointManager, LoadRequest, SaveRequest, check_tables
from mxrec.config import checks
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.session import coverage, warm_start


class EmbeddingTableSaver:
    """Saves and loads tables, with all that training needs to go on bit for bit.

    Neither call adds ops to the graph. With several ranks, every rank makes the same calls. A stock
    `tf.train.Saver` leaves its tables out for as long as it exists, and for good once it has saved.

    Args:
      emb_tables: a non-empty list of tables, which are stored by name.
      max_to_keep: after a save, keep only this many of the newest steps in its folder, and the
        steps that their deltas rest on. By default all are kept.

    Raises:
      ValueError: there is no table, two have one name, or `max_to_keep` is below 1.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     table = mxrec.get_embedding_table("item", 8, 1000)
    ...     saver = mxrec.EmbeddingTableSaver([table], max_to_keep=3)
    ...     _ = sess.run(mxrec.get_init_hashtable_op())
    ...     saver.save(sess, "ckpt", 1000)
    ...     saver.load(sess, "ckpt")
    1000
    """

    def __init__(
        self, emb_tables: Sequence[StaticEmbTable], *, max_to_keep: int | None = None
    ) -> None:
        self._tables = check_tables(emb_tables)
        self._manager = CheckpointManager(max_to_keep=max_to_keep, evict_just_loaded=True)
        self._claim(self)

    def _claim(self, owner: EmbeddingTableSaver | None) -> None:
        for table in self._tables:
            if inner_of(table).graph is not None:
                coverage.claim(inner_of(table).graph, [table], owner)

    def save(
        self,
        sess: tf.Session | None,
        save_path: str | os.PathLike[str],
        global_step: int,
        *,
        incremental: bool = False,
        evict: bool = True,
        wait: bool = True,
    ) -> Future[None] | None:
        """Stores the tables as one step, which appears whole or not at all.

        Args:
          sess: the session that holds the tables, or None when eager.
          save_path: a folder or a URL, which is made if need be and may hold other files.
          global_step: from 0 to 2^32 - 1. An earlier save of this step is replaced.
          incremental: store only what changed since a table's last save or load, if that was of
            an earlier step in this folder.
          evict: first drop the rows that have been idle for over `max_cold_secs`.
          wait: if false, return once the step's contents are fixed, and write them beside training.

        Returns:
          With `wait=False`, a future of the write. The next save, `mxrec.shutdown()` and Python's
          exit wait for it. If it has failed and the program has not asked the future, the first of
          them raises its error, a save after it has stored its own step.

        Raises:
          ValueError: an argument is wrong, or differs between ranks.
          OSError: the disk or the server failed. Earlier steps are as they were.
        """

        def request() -> SaveRequest:
            return SaveRequest(
                save_path,
                global_step,
                incremental=checks.boolean("incremental", incremental),
                spared=() if checks.boolean("evict", evict) else self._tables,
                wait=checks.boolean("wait", wait),
            )

        self._claim(None)
        return self._manager.save(self._tables, sess, request)

    def load(
        self,
        sess: tf.Session | None,
        save_path: str | os.PathLike[str],
        global_step: int | None = None,
        *,
        missing: str = "error",
        rename: Mapping[str, str] | None = None,
        optimizer_state: str = "load",
        on_overflow: str = "error",
    ) -> int:
        """Replaces the tables' contents, initializing them if need be, and returns the step.

        Args:
          sess: the session that holds the tables, or None when eager.
          save_path: the folder that `save` was given, or a prefix that `mxrec.Saver` gave.
          global_step: by default, the step that was saved last.
          missing: with `"empty"`, a table that the checkpoint lacks starts as a new one.
          rename: from a table's name to the one that it is stored under.
          optimizer_state: with `"reset"`, the optimizer's state and step start anew. By default
            they are loaded, and those of another kind of optimizer are an error.
          on_overflow: with `"lru"` or `"lfu"`, a table that is too small for its stored rows takes
            the most recently or the most often used. By default that is an error.

        Returns:
          The step that was loaded.

        Raises:
          ValueError: the checkpoint is missing, damaged or does not fit. No table has changed.
          RuntimeError: loading failed after those checks. The message says what is left.
        """

        def request() -> LoadRequest:
            matching = self._manager.matching.in_call(missing, rename, optimizer_state, on_overflow)
            return LoadRequest(save_path, matching, global_step)

        step = self._manager.load(self._tables, sess, request)
        if sess is not None:
            warm_start.cancel(sess, self._tables)
        return step
