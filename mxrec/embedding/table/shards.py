"""Reaches this process's shards of a table from outside the graph, for checkpoints and exports."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from mxrec.config import checks
from mxrec.embedding.table.table import InnerTable
from mxrec.format.contents import Contents
from mxrec.runtime.ascend import adapter
from mxrec.runtime.ranks import world

_UNINITIALIZED = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)


def shard_of(table: InnerTable) -> tuple[int, int]:
    """This rank's shard number, and the number of shards. A "DP" table is one shard."""
    if table.servers:
        return 0, len(table.servers)
    ranks = world.communicator()
    return (ranks.rank, ranks.size) if table.spec.distribution_strategy == "MP" else (0, 1)


def shard_numbers(table: InnerTable) -> Sequence[int]:
    """Those of `Contents.shards()`: this rank's shard, or the shards of all parameter servers."""
    return range(len(table.servers)) or [shard_of(table)[0]]


def check_session(table: InnerTable, sess: Any) -> None:
    if table.graph is None:
        if sess is not None:
            raise checks.refuse(f"{table.about}it was made eagerly, so sess", "None", sess)
    elif not hasattr(sess, "run") or getattr(sess, "graph", None) is not table.graph:
        raise checks.refuse(f"{table.about}sess", "a session of the table's graph", sess)


def _contents(tables: Sequence[InnerTable], sess: tf.Session | None) -> list[Contents]:
    """In one run, as TensorFlow prunes the whole graph for each."""
    if sess is None:
        return [table.store.contents(None) for table in tables]
    handles = sess.run([table.store.locator for table in tables])
    return [table.store.contents(sess, handle.tolist()) for table, handle in zip(tables, handles)]


def is_initialized(table: InnerTable, sess: tf.Session | None) -> bool:
    try:
        table.store.contents(sess)
    except _UNINITIALIZED:
        return False
    return True


def live_contents(tables: Sequence[InnerTable], sess: tf.Session | None) -> list[Contents]:
    """The tables' shards in a session that has initialized them, if they are fit to be stored."""
    for table in tables:
        check_session(table, sess)
    try:
        shards = _contents(tables, sess)
    except _UNINITIALIZED:
        about = next(table.about for table in tables if not is_initialized(table, sess))
        raise RuntimeError(
            f"{about}this session has not initialized it, so there is nothing to save; "
            "run mxrec.get_init_hashtable_op() or load a checkpoint first"
        ) from None
    for table, shard in zip(tables, shards):
        if shard.is_interrupted():
            raise RuntimeError(
                f"{table.about}a load that did not finish has left it without the checkpoint's "
                "rows, so it is not saved; load it again, or call its clear() to start afresh"
            )
    return shards


def initialized_contents(tables: Sequence[InnerTable], sess: tf.Session | None) -> list[Contents]:
    """The tables' shards, which the session is given where it has none."""
    if sess is not None:
        with contextlib.suppress(*_UNINITIALIZED):
            return _contents(tables, sess)
        absent = tables
        if adapter.in_use():  # On Ascend the init op refuses a table with rows.
            absent = [table for table in tables if not is_initialized(table, sess)]
        sess.run([table.store.initializer for table in absent])
    return _contents(tables, sess)
