"""The one way in which every kind of lookup reads a table."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Request, Ticket, Watch
from mxrec.lookup.embeddings import collecting_watch
from mxrec.lookup.merging import Read, merge, separate
from mxrec.runtime import checks, compat, tensors
from mxrec.table.sets import look_up_tables
from mxrec.table.table import InnerTable

# A meta graph leaves out a collection whose key is no string.
_READS = ("mxrec", "reads")
_thread = threading.local()


def reads_in(graph: tf.Graph) -> list[tuple[Read, tf.Tensor]]:
    """A session graph's reads with their results, but for those in functions, branches or loops."""
    return graph.get_collection(_READS)


@contextlib.contextmanager
def substituting(substitute: Callable[[Read], tf.Tensor]) -> Iterator[None]:
    """A scope in which this thread's lookups call `substitute`, and leave their tables alone."""
    _thread.substitute = substitute
    try:
        yield
    finally:
        del _thread.substitute


def is_substituted() -> bool:
    return hasattr(_thread, "substitute")


def _unwatched(embedding: tf.Tensor, ticket: Ticket) -> tf.Tensor:
    return embedding


def check_id(what: str, value: Any) -> int | None:
    if value is None:
        return None
    return checks.integer(what, value, checks.INT64_MIN, checks.INT64_MAX)


class Reader:
    """A table, with the checked arguments that all lookups share. Make it in the table's scope."""

    def __init__(
        self,
        table: InnerTable,
        training: Any,
        now: Any,
        padding_id: Any,
        make_watch: Callable[[InnerTable], Watch] = collecting_watch,
    ) -> None:
        self.table = table
        self.training = checks.boolean(f"{table.about}training", training) and table.spec.trainable
        self.padding_id = check_id(f"{table.about}padding_id", padding_id)
        self.watch = make_watch(table) if self.training else _unwatched
        self.now = tensors.time(f"{table.about}now", now)

    def query(self, finish: Callable[[tf.Tensor], Any], *arguments: tf.Tensor | None) -> Query:
        """`arguments` are those of a `Read`, from its ids on."""
        return Query(self, Read(self.table, self.padding_id, *arguments), finish)


class Query(NamedTuple):
    """One feature's lookup, which is yet to be made."""

    reader: Reader
    read: Read
    finish: Callable[[tf.Tensor], Any]  # From the read's result to the lookup's.


def answer(queries: Sequence[Query]) -> list[Any]:
    """Makes the lookups together. The readers of one table must have the same arguments."""
    if is_substituted():
        found = [_thread.substitute(query.read) for query in queries]
    else:
        compat.refuse_stock_estimator_export(queries[0].reader.table.about)
        found = _read_together(queries)
        if compat.in_plain_graph():
            for query, result in zip(queries, found):
                tf.add_to_collection(_READS, (query.read, result))
    results = []
    for query, rows in zip(queries, found):
        with query.reader.table.backend.beside_rows():
            results.append(query.finish(rows))
    return results


def _read_together(queries: Sequence[Query]) -> list[tf.Tensor]:
    readers = {query.reader.table: query.reader for query in queries}
    reads = {table: [q.read for q in queries if q.reader.table is table] for table in readers}
    merged = _read_tables(readers, {table: merge(own) for table, own in reads.items()})
    results = {table: iter(separate(merged[table], own)) for table, own in reads.items()}
    return [next(results[query.reader.table]) for query in queries]


def _read_tables(
    readers: dict[InnerTable, Reader], reads: dict[InnerTable, Read]
) -> dict[InnerTable, tf.Tensor]:
    requests, copied = {}, {}
    for table, read in reads.items():
        training, now = readers[table].training, readers[table].now
        request = Request(read.ids, training, read.counts, read.padding_id, read.splits, now)
        if read.weights is not None or table.spec.max_norm is not None:
            # These gradients need the rows as they are now, and the table may have moved on by
            # then. So they work on a copy, of the distinct rows only.
            groups = copied[table] = table.backend.group(request)
            request = Request(groups.ids, training, groups.counts, now=now)
        requests[table] = request

    results = look_up_tables(requests, {table: each.watch for table, each in readers.items()})
    for table, groups in copied.items():
        rows, read = results[table], reads[table]
        if table.spec.max_norm is not None:
            with table.backend.beside_rows():
                rows = clip_rows(rows, table.spec.max_norm)
        results[table] = table.backend.expand(rows, groups.inverse, read.splits, read.weights)
    return results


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
