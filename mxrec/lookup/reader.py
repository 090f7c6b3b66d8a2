"""The one way in which every kind of lookup reads a table."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from typing import Any, Callable, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Request, Ticket, Watch
from mxrec.lookup.embeddings import collecting_watch
from mxrec.runtime import checks, compat, tensors
from mxrec.table.table import InnerTable

# A meta graph leaves out a collection whose key is no string.
_READS = ("mxrec", "reads")
_thread = threading.local()


class Read(NamedTuple):
    """All that the result of `Reader.read` depends on, were the table to stand still.

    No other part of a lookup has ops that are not TensorFlow's own, so exports replace just this.
    """

    table: InnerTable
    padding_id: int | None
    ids: tf.Tensor
    counts: tf.Tensor | None
    splits: tf.Tensor | None
    weights: tf.Tensor | None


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
        self._watch = make_watch(table) if self.training else _unwatched
        with table.backend.host():
            self._now = tensors.time(f"{table.about}now", now)

    def read(
        self,
        ids: tf.Tensor,
        counts: tf.Tensor | None = None,
        splits: tf.Tensor | None = None,
        weights: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """The rows of `[n]` ids or, given `splits`, each bag's weighted sum: see `Request`."""
        read = Read(self.table, self.padding_id, ids, counts, splits, weights)
        if is_substituted():
            return _thread.substitute(read)
        compat.refuse_stock_estimator_export(self.table.about)
        request = Request(ids, self.training, counts, self.padding_id, splits, self._now)
        result = self._from_store(request, weights)
        if compat.in_plain_graph():
            tf.add_to_collection(_READS, (read, result))
        return result

    def _from_store(self, request: Request, weights: tf.Tensor | None) -> tf.Tensor:
        table, max_norm = self.table, self.table.spec.max_norm
        if weights is None and max_norm is None:
            return table.store.lookup(request, self._watch)

        # These gradients need the rows as they are now, and the table may have moved on by then.
        # So they work on a copy, of the distinct rows only.
        groups = table.backend.group(request)
        distinct = dataclasses.replace(
            request, ids=groups.ids, counts=groups.counts, padding_id=None, splits=None
        )
        rows = table.store.lookup(distinct, self._watch)
        if max_norm is not None:
            rows = clip_rows(rows, max_norm)
        return table.backend.expand(rows, groups.inverse, request.splits, weights)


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
