"""The replicas of a `MirroredStrategy`, which share each table."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Sequence, TypeVar

import tensorflow as tf

from mxrec.backends.interface import Expansion, Request
from mxrec.embedding.lookup.penalties import DistinctRows
from mxrec.embedding.lookup.reader import Query, Read, clip_rows, substituting
from mxrec.embedding.table.sets import look_up_tables

Result = TypeVar("Result")


def count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def once(function: Callable[[list[Any]], Result], own: Any) -> Result:
    """Calls `function` on the list of every replica's `own`, and gives its result to all."""
    context = tf.distribute.get_replica_context()
    if count() == 1 or context is None:
        return function([own])

    # In closures, or TensorFlow would take their structures apart.
    def merged(strategy: Any, each: Any) -> Callable[[], Result]:
        result = function([give() for give in strategy.experimental_local_results(each)])
        return lambda: result

    return context.merge_call(merged, (lambda: own,))()


def summed(gradients: Sequence[Any]) -> list[Any]:
    """The sums of dense gradients over the replicas."""
    dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
    if count() == 1 or not dense:
        return dense
    return tf.distribute.get_replica_context().all_reduce("SUM", dense)


def admitting_together(queries: Sequence[Query]) -> ContextManager[None]:
    """A scope for `answer`, in which a table counts all replicas' ids before it admits any.

    Most tables need none: replicas that read them in turn get what one lookup would have got.
    """

    def needs_it(query: Query) -> bool:
        spec = query.read.table.spec
        return query.reader.training and ((spec.min_used_times or 0) > 1 or spec.on_full[0] == "l")

    in_replica = count() > 1 and tf.distribute.get_replica_context() is not None
    if not in_replica or not any(map(needs_it, queries)):
        return contextlib.nullcontext()
    results: dict[int, tf.Tensor] = {}
    for reader in {query.read.table: query.reader for query in queries}.values():
        reads = [query.read for query in queries if query.read.table is reader.table]
        rows, context, starts = once(_look_up, (reader, reads))
        rows = reader.watch(rows, context) if reader.training else rows
        if reader.on_rows is not None:
            for read in reads:
                reader.on_rows(_distinct_rows(read, rows, starts[id(read)]))
        results.update({id(read): _own_part(read, rows, starts[id(read)]) for read in reads})
    return substituting(lambda read: results[id(read)])


def _look_up(asked: list[Any]) -> tuple[tf.Tensor, Any, dict[int, tf.Tensor]]:
    """One row for each id of all reads, the context of that lookup, and where each read starts."""
    reader, reads = asked[0][0], [read for _, own in asked for read in own]
    contexts = [None]

    def keep(rows: tf.Tensor, context: Any) -> tf.Tensor:
        contexts.append(context)
        return rows

    with reader.table.scope("lookup"):
        times = [each.now for each, _ in asked if each.now is not None]
        request = Request(
            tf.concat([read.ids for read in reads], 0),
            reader.training,
            tf.concat([tf.ones_like(r.ids) if r.counts is None else r.counts for r in reads], 0),
            reader.padding_id,
            now=tf.reduce_max(times) if times else None,
            counted=reader.counted,
        )
        starts = tf.unstack(tf.cumsum([tf.size(read.ids) for read in reads], exclusive=True))
        rows = look_up_tables({reader.table: request}, {reader.table: keep})[reader.table]
    return rows, contexts[-1], dict(zip(map(id, reads), starts))


def _distinct_rows(read: Read, rows: tf.Tensor, start: tf.Tensor) -> DistinctRows:
    counts = tf.ones_like(read.ids) if read.counts is None else read.counts
    if read.padding_id is not None:
        counts *= tf.cast(read.ids != read.padding_id, counts.dtype)
    ids, inverse = tf.unique(read.ids)
    # An occurrence that does not count reads zeros, so each id takes the row of one that does.
    counted = tf.range(tf.size(read.ids)) * tf.cast(counts > 0, tf.int32)
    places = start + tf.math.unsorted_segment_max(counted, inverse, tf.size(ids))
    counts = tf.math.unsorted_segment_sum(counts, inverse, tf.size(ids))
    return DistinctRows(
        read.table, read.table.backend.expand([Expansion(rows, places)])[0], ids, counts
    )


def _own_part(read: Read, rows: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    if read.table.spec.max_norm is not None:
        rows = clip_rows(rows, read.table.spec.max_norm)
    places = tf.ensure_shape(start + tf.range(tf.size(read.ids)), read.ids.shape)
    return read.table.backend.expand([Expansion(rows, places, read.splits, read.weights)])[0]
