"""Makes `tf.train.Saver` take tables along, and so `MonitoredTrainingSession` and Estimators."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref
from typing import Any, Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.dense.variables import has_tables
from mxrec.checkpoint.load.matching import State
from mxrec.checkpoint.manager import CheckpointManager
from mxrec.compat import savers
from mxrec.config import checks
from mxrec.embedding.table.shards import is_initialized
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.runtime import ancestry, op_types
from mxrec.runtime.ascend import scaffolding
from mxrec.runtime.ranks import world
from mxrec.serving import pruning
from mxrec.session import coverage, warm_start
from mxrec.session.coverage import Coverage
from mxrec.session.pairs import Pairs, leave_unloaded

_pairs: weakref.WeakKeyDictionary[tf.train.Saver, Pairs] = weakref.WeakKeyDictionary()
_saved_without_tables: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


def install() -> None:
    savers.wrap_savers(build=_build, save=_save, restore=_restore)
    savers.wrap_saved_model_builder(_add_to_saved_model)
    warm_start.install()


def has_left_tables(graph: tf.Graph) -> bool:
    """Whether a stock saver has saved this graph's variables without a table that is claimed."""
    return graph in _saved_without_tables


def _coverage(saver: tf.train.Saver, sess: Any) -> Coverage | None:
    """None if the call is no concern of mxrec's."""
    if not savers.is_session(sess):
        return None
    graph = sess.graph
    # Under `mxrec.estimator` the ranks share their checkpoints even if the model has no table.
    is_shared = coverage.estimator_options(graph)
    if not (is_shared or coverage.tables_in(graph)):
        return None
    found = Coverage(saver, graph)
    return found if found.tables or (is_shared and found.is_whole) else None


def _carried(graph: tf.Graph, found: Coverage) -> list[StaticEmbTable] | None:
    """The tables that a stock saver takes along, or None if it leaves all that to TensorFlow."""
    if coverage.estimator_options(graph):
        return found.tables
    return coverage.unclaimed(graph, found.tables) or None


def _pairs_of(saver: tf.train.Saver, graph: tf.Graph) -> Pairs:
    if saver not in _pairs:
        manager = CheckpointManager(**coverage.estimator_options(graph))
        _pairs[saver] = Pairs(manager, prunes_earlier_runs=False)
    return _pairs[saver]


def _build(stock: Callable[[], None], saver: tf.train.Saver) -> None:
    stock()

    def initializers() -> Iterator[tf.Operation | None]:
        for table in Coverage(saver, tf.get_default_graph()).tables:
            yield inner_of(table).store.initializer

    scaffolding.initialize_only_when_fresh(initializers())


def _save(stock: Callable[..., Any], saver: Any, sess: Any, *args: Any, **kwargs: Any) -> Any:
    found = _coverage(saver, sess)
    tables = None if found is None else _carried(sess.graph, found)
    if found and tables != found.tables:
        _saved_without_tables.add(sess.graph)
    if tables is None:
        return stock(sess, *args, **kwargs)
    _require_variables(saver, tables)
    try:
        return _pairs_of(saver, sess.graph).save(stock, saver, tables, sess, *args, **kwargs)
    except (tf.errors.DeadlineExceededError, tf.errors.FailedPreconditionError) as error:
        if not (tables and world.communicator().size > 1 and "checkpoint: " in error.message):
            raise
        raise RuntimeError(
            f"{checks.about(tables[0].name)}tf.train.Saver saves its rows too, so every rank must "
            "make the call, at the same step. To save the variables on rank 0 alone, first make an "
            f"mxrec.EmbeddingTableSaver for the tables. The ranks reported: {error.message}"
        ) from None


def _restore(stock: Callable[..., None], saver: Any, sess: Any, save_path: Any) -> None:
    found = _coverage(saver, sess)
    if found is None:
        stock(sess, save_path)
        return
    graph, loaded = sess.graph, []
    tables, has_options = _carried(graph, found), bool(coverage.estimator_options(graph))
    if tables is not None and (has_options or has_tables(save_path)):
        _require_variables(saver, tables)
        pairs, loaded = _pairs_of(saver, graph), tables
        matching = pairs.manager.matching
        if not has_options:
            matching = dataclasses.replace(matching, missing="unloaded")
        if not found.has_slots:  # The optimizer's state stays behind for the variables as well.
            _require_no_state(tables, sess)
            matching = dataclasses.replace(matching, state=State.RESET)
        pairs.restore(functools.partial(stock, sess), tables, sess, save_path, lambda: matching)
    else:
        with savers.variables_only():
            stock(sess, save_path)
    left, stale = [t for t in found.tables if t not in loaded], _pairs_of(saver, graph).loaded
    leave_unloaded(left, sess, os.fsdecode(save_path or ""), stale if tables else ())


def _require_no_state(tables: Sequence[StaticEmbTable], sess: tf.Session) -> None:
    """Variables would keep their present slots, but a load replaces a row with its state."""
    for table in (inner for inner in map(inner_of, tables) if is_initialized(inner, sess)):
        unloaded = contextlib.suppress(tf.errors.FailedPreconditionError)
        with unloaded, table.store.contents(sess).shards()[0].snapshot() as snapshot:
            if snapshot.progress.first_state and snapshot.progress.counters["step"]:
                raise ValueError(
                    f"{table.about}this saver leaves the optimizer's state as it is, but rows "
                    "cannot be restored without theirs. Use a saver of all variables, restore in a "
                    'new session, or call mxrec.Saver.restore with optimizer_state="reset"'
                )


def _require_variables(saver: tf.train.Saver, tables: Sequence[StaticEmbTable]) -> None:
    if saver.saver_def is None:
        raise RuntimeError(
            "this tf.train.Saver is not built or has no variables, so it has no checkpoint for the "
            f"tables {[table.name for table in tables]} to go with; use mxrec.Saver"
        )


def _add_to_saved_model(
    stock: Callable[..., None],
    builder: Any,
    sess: Any,
    tags: Any,
    signature_def_map: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    tables = coverage.tables_in(sess.graph) if savers.is_session(sess) else []
    signatures = list((signature_def_map or {}).values())
    if tables and (not signatures or any(_reads_tables(sess.graph, s) for s in signatures)):
        raise RuntimeError(
            f"{checks.about(tables[0].name)}TensorFlow's SavedModel of this graph would lack its "
            "rows; use mxrec.export_saved_model(sess, export_dir, inputs, outputs)"
        )
    with savers.variables_only():
        stock(sess, tags, signature_def_map, *args, **kwargs)


def _reads_tables(graph: tf.Graph, signature: Any) -> bool:
    fed, fetched = (
        [name for info in infos.values() for name in pruning.tensors_of(info)]
        for infos in (signature.inputs, signature.outputs)
    )
    ops = [
        graph.get_operation_by_name(name.partition(":")[0]) for name in fetched if name not in fed
    ]
    return any(op_types.is_ours(op.type) for op in ancestry.needed_ops(ops, fed))
