"""The one way in which every kind of lookup reads a table."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from typing import (
    Any,
    Callable,
    Container,
    ContextManager,
    Hashable,
    Iterator,
    NamedTuple,
    Sequence,
)

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.interface import Best, Expansion, LookupContext, Request, Watch
from mxrec.backends.plans import PADDING
from mxrec.config import checks
from mxrec.embedding.lookup import modes, padding, penalties, planned, taps
from mxrec.embedding.lookup.embeddings import collecting_watch
from mxrec.embedding.lookup.merging import Read, merge, separate
from mxrec.embedding.lookup.penalties import DistinctRows
from mxrec.embedding.lookup.plans import Plan
from mxrec.embedding.table.sets import look_up_tables
from mxrec.embedding.table.table import InnerTable
from mxrec.runtime import tensors

# A meta graph leaves out a collection whose key is no string.
_READS = ("mxrec", "reads")
_thread = threading.local()


class Search(NamedTuple):
    """All that a `top_k` asks of its table. Exports replace it, as they do a `Read`."""

    table: InnerTable
    queries: tf.Tensor  # float32 [n, dim]
    k: tf.Tensor  # int32 []


def reads_in(graph: tf.Graph) -> list[tuple[Read | Search, Any]]:
    """A session graph's reads and searches with their results, outside functions and loops."""
    return graph.get_collection(_READS)


def reads_among(graph: tf.Graph, ops: Container[tf.Operation]) -> list[Read | Search]:
    """Those of `reads_in` of which one of these ops gives a result."""
    listed = reads_in(graph)
    return [read for read, result in listed if any(t.op in ops for t in tf.nest.flatten(result))]


@contextlib.contextmanager
def substituting(substitute: Callable[[Any], Any]) -> Iterator[None]:
    """A scope in which this thread's lookups call `substitute`, and leave their tables alone."""
    _thread.substitute = substitute
    try:
        yield
    finally:
        del _thread.substitute


def is_substituted() -> bool:
    return hasattr(_thread, "substitute")


def search(asked: Search) -> Best:
    if is_substituted():
        return _thread.substitute(asked)
    best = asked.table.store.top_k(asked.queries, asked.k, asked.table.spec.max_norm or 0.0)
    if compat.in_plain_graph():
        tf.add_to_collection(_READS, (asked, best))
    return best


def _unwatched(embedding: tf.Tensor, context: LookupContext) -> tf.Tensor:
    return embedding


def check_id(what: str, value: Any) -> int | None:
    if value is None:
        return None
    return checks.integer(what, value, checks.INT64_MIN, checks.INT64_MAX)


class Reader:
    """A table, with the checked arguments that all lookups share. Make it in the table's scope.

    `on_rows`, if given, is called with the distinct rows that each lookup reads, for a penalty.
    """

    def __init__(
        self,
        table: InnerTable,
        training: Any,
        now: Any,
        padding_id: Any,
        make_watch: Callable[[InnerTable], Watch] = collecting_watch,
        on_rows: Callable[[DistinctRows], None] | None = None,
        count: Any = True,
    ) -> None:
        self.table = table
        if training is None and is_substituted():
            training = False
        self.training = modes.is_training(table, training)
        self.counted = checks.boolean(f"{table.about}count", count) or not self.training
        if on_rows is None and table.regularizer is not None and compat.in_plain_graph():
            on_rows = functools.partial(penalties.add_to_losses, training=self.training)
        self.on_rows = on_rows
        self.padding_ids = padding.check(f"{table.about}padding_id", padding_id)
        self.now = tensors.time(f"{table.about}now", now)
        self.plan: Plan | None = None  # If its training lookup was given one.
        self._make_watch = make_watch

    @property
    def padding_id(self) -> int | None:
        """The one that stands for all in the ids that `given` gives."""
        return padding.first(self.padding_ids)

    @property
    def is_planned(self) -> bool:
        """Whether it reads a plan's unique rows, and not the table."""
        return self.plan is not None and bool(self.plan.parts)

    @property
    def is_collected(self) -> bool:
        """Whether it joins `get_sparse_embedding()`."""
        return self.training and self._make_watch is collecting_watch

    @property
    def watch(self) -> Watch:
        if not self.training:
            return _unwatched
        if self._make_watch is collecting_watch:
            return collecting_watch(self.table, self.is_planned)
        return self._make_watch(self.table)

    def given(self, ids: Any) -> tuple[Reader, Any]:
        """The reader for ids that may be a plan, and what it is to read in their place."""
        if not isinstance(ids, Plan):
            return self, padding.unified(f"{self.table.about}ids", ids, self.padding_ids)
        if not self.counted:
            raise ValueError(
                f"{self.table.about}a lookup with count=False was given {ids}, but look_ahead "
                "counts and admits every id that it plans. Leave that feature out of look_ahead"
            )
        plan = planned.agreed(ids, self.table, self.padding_ids, self.now)
        if not is_substituted():
            planned.note_lookup(plan, self.table, self.training)
        reader = copy.copy(self)
        reader.padding_ids = plan.origin.padding_ids
        reader.now = plan.time if plan.origin.is_timed else None
        reader.plan = plan if self.training else None
        if not reader.is_planned:
            return reader.given(plan.ids)
        reader.padding_ids = (PADDING,) if reader.padding_ids else ()
        return reader, plan.inverse()

    def beside_ids(self, ids: Any) -> ContextManager[Any]:
        """The scope for ops on what it reads. Those that check ragged ids need the host."""
        if self.is_planned and tensors.is_dense(ids):
            return self.table.backend.beside_plans()
        return contextlib.nullcontext()

    def query(self, finish: Callable[[tf.Tensor], Any], *arguments: tf.Tensor | None) -> Query:
        """`arguments` are those of a `Read`, from its ids on."""
        return Query(self, Read(self.table, self.padding_id, *arguments), finish)


class Query(NamedTuple):
    """One feature's lookup, which is yet to be made."""

    reader: Reader
    read: Read
    finish: Callable[[tf.Tensor], Any]  # From the read's result to the lookup's.


def answer(queries: Sequence[Query]) -> list[Any]:
    """Makes the lookups together. The readers of one table may differ only in `count`."""
    if is_substituted():
        found = [_thread.substitute(query.read) for query in queries]
    else:
        found = _read_together(queries)
        if compat.in_plain_graph():
            for query, result in zip(queries, found):
                if not query.reader.is_planned:
                    tf.add_to_collection(_READS, (query.read, result))
    results = []
    for query, rows in zip(queries, found):
        with query.reader.table.backend.beside_rows():
            results.append(query.finish(rows))
    return results


def _read_together(queries: Sequence[Query]) -> list[tf.Tensor]:
    rounds: dict[Hashable, list[int]] = {}
    for place, (reader, read, _) in enumerate(queries):
        # Reads of one table are merged, for which they must have one padding_id.
        others = (q.read.padding_id for q in queries if q.reader.table is reader.table)
        padding = () if next(others) == read.padding_id else (read.padding_id,)
        key = planned.batch_of(reader.plan), reader.is_planned, padding, reader.counted
        rounds.setdefault(key, []).append(place)
    results: dict[int, tf.Tensor] = {}
    for places in sorted(rounds.values(), key=lambda places: not queries[places[0]].reader.counted):
        own = [queries[place] for place in places]
        # Lookups that do not count go last, and so find the rows that the others have admitted.
        tables = {query.reader.table for query in own if not query.reader.counted}
        earlier = [rows for place, rows in results.items() if queries[place].reader.table in tables]
        with tf.control_dependencies(earlier):
            results.update(zip(places, _read_round(own)))
    return [results[place] for place in range(len(queries))]


def _read_round(queries: Sequence[Query]) -> list[tf.Tensor]:
    readers = {query.reader.table: query.reader for query in queries}
    watches = {table: reader.watch for table, reader in readers.items()}
    reads = {table: [q.read for q in queries if q.reader.table is table] for table in readers}
    first = queries[0].reader
    plans = [query.reader.plan for query in queries if query.reader.plan is not None]
    read_tables = _read_plans if first.is_planned else _read_tables
    with tf.control_dependencies(planned.check_one_batch(plans)):
        with first.beside_ids(queries[0].read.ids):
            merged = {table: merge(own) for table, own in reads.items()}
        found = read_tables(readers, merged, watches)
    with first.beside_ids(queries[0].read.ids):
        results = {table: iter(separate(found[table], own)) for table, own in reads.items()}
    return [_tapped(query, next(results[query.reader.table])) for query in queries]


def _tapped(query: Query, result: tf.Tensor) -> tf.Tensor:
    """Lets clipping find the result's gradient, unless a penalty adds to that of the rows."""
    if not query.reader.is_collected or query.reader.on_rows:
        return result
    return taps.after_read(query.read, result)


def _read_plans(
    readers: dict[InnerTable, Reader],
    reads: dict[InnerTable, Read],
    watches: dict[InnerTable, Watch],
) -> dict[InnerTable, tf.Tensor]:
    plans = {table: each.plan for table, each in readers.items() if each.plan is not None}
    results = planned.read_unique_rows(plans, watches)
    for table, read in reads.items():
        with table.backend.beside_plans():
            inverse = tf.cast(read.ids, tf.int32)
        on_rows = readers[table].on_rows
        if on_rows is not None:
            on_rows(_of_plan(table, results[table], inverse, planned.batch_of(plans[table])))
        rows = _within_norm(readers[table], results[table], inverse)
        expansion = Expansion(rows, inverse, read.splits, read.weights)
        (results[table],) = table.backend.expand_plans([expansion])
    return results


def _of_plan(
    table: InnerTable, rows: tf.Tensor, inverse: tf.Tensor, batch: Hashable
) -> DistinctRows:
    """A plan has the rows of all the table's features in its batch, after one for padding."""
    keys = tf.range(tf.shape(rows, out_type=tf.int64)[0])
    is_id = tf.cast(tf.not_equal(inverse, PADDING), tf.int64)
    counts = tf.unsorted_segment_sum(is_id, inverse, tf.size(keys))
    return DistinctRows(table, rows, keys, counts, batch)


def _read_tables(
    readers: dict[InnerTable, Reader],
    reads: dict[InnerTable, Read],
    watches: dict[InnerTable, Watch],
) -> dict[InnerTable, tf.Tensor]:
    requests, copied = {}, {}
    first = next(iter(readers.values()))
    for table, read in reads.items():
        training, now = readers[table].training, (first if first.plan else readers[table]).now
        request = Request(
            read.ids,
            training,
            read.counts,
            read.padding_id,
            read.splits,
            now,
            counted=first.counted,
        )
        if read.weights is not None or table.spec.max_norm is not None or readers[table].on_rows:
            # These gradients need the rows as they are now, and the table may have moved on by
            # then. So they work on a copy, of the distinct rows only.
            groups = copied[table] = table.backend.group([request])[0]
            request = Request(groups.ids, training, groups.counts, now=now, counted=first.counted)
        requests[table] = request

    results = look_up_tables(requests, watches)
    for table, groups in copied.items():
        on_rows = readers[table].on_rows
        if on_rows is not None:
            on_rows(DistinctRows(table, results[table], groups.ids, groups.counts))
        rows, read = _within_norm(readers[table], results[table], groups.inverse), reads[table]
        results[table] = table.backend.expand(
            [Expansion(rows, groups.inverse, read.splits, read.weights)]
        )[0]
    return results


def _within_norm(reader: Reader, rows: tf.Tensor, inverse: tf.Tensor) -> tf.Tensor:
    table = reader.table
    if table.spec.max_norm is None:
        return rows
    if reader.is_collected:
        taps.note_unclipped(table, rows, inverse)
    with table.backend.beside_rows():
        return clip_rows(rows, table.spec.max_norm)


def clip_rows(rows: tf.Tensor, max_norm: float) -> tf.Tensor:
    """Scales down the rows whose norm exceeds `max_norm`, and leaves the rest to the bit."""
    norms = safe_sqrt(tf.reduce_sum(tf.square(rows), axis=1, keepdims=True))
    return rows * (max_norm / compat.where(norms > max_norm, norms, max_norm))


def safe_sqrt(values: tf.Tensor) -> tf.Tensor:
    """A square root whose gradient at 0 is 0, not infinite."""
    zero = tf.equal(values, 0.0)
    return compat.where(zero, 0.0, tf.sqrt(compat.where(zero, 1.0, values)))


def with_axes(rows: tf.Tensor, shape: Any, static_shape: tf.TensorShape) -> tf.Tensor:
    """Gives `[n, dim]` rows the leading axes `shape`, as `tensors.shape` gives one."""
    if static_shape.ndims == 1:
        result = rows
    elif static_shape.is_fully_defined():
        result = tf.reshape(rows, static_shape.concatenate(rows.shape[1:]).as_list())
    else:
        result = tf.reshape(rows, tf.concat([shape, rows.shape[1:].as_list()], 0))
    result.set_shape(static_shape.concatenate(rows.shape[1:]))
    return result
