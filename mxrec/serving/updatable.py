"""A table of an export that can be written while it is read, in stock ops.

Changed and removed rows go into a stock hash table, the *overlay*, whose lock keeps each row whole.
It lies over the *base*, which is one variable that is never written, only replaced: a lookup goes
on with the value that it has read. A new base is staged in a second variable, then takes the old
one's place, and only then is the overlay emptied. A lookup asks the overlay first. So one that
finds a change gone has the base that holds it.

The hash table is slow, so a lookup asks it only for ids whose *mark* is set: one of many bytes, by
a hash of the id. Marks are set before a change goes in, and cleared after the overlay is emptied.

`updating` has the ops that write.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.embedding.table.table import InnerTable
from mxrec.serving import graphs, index, protocol, scan
from mxrec.serving.frozen import FrozenTable, Make, find, shift, take
from mxrec.serving.layouts import Arrays, Options, Source


def after(earlier: Any, tensor: Any) -> tf.Tensor:
    """A function's graph gives None for an op without outputs, and orders it by itself."""
    with tf.control_dependencies([] if earlier is None else [earlier]):
        return tf.identity(tensor)


def marks_for(lines: Any) -> Any:
    """The number of marks, chosen so that a full overlay sets about a tenth of them."""
    return lines + lines // 2 + 4096


def mark_of(ids: tf.Tensor, marks: tf.Tensor) -> tf.Tensor:
    """Each id's place among the marks, which an int32 holds."""
    count = tf.minimum(tf.size(marks, out_type=tf.int64), 2**31 - 1)
    return index.scattered(ids, count, shift)


class UpdatableTable(FrozenTable):
    def _parts(self) -> dict[str, tuple[Any, ...]]:
        lines = (np.int64, self.layout.line_words)
        others = {"staged": lines, "marks": (np.int8,), "state": (np.int64,)}
        return {self.layout.lines_part: lines, **others, "reads": (np.int64,)}

    def _arranged(self, source: Source, saved_as: str) -> Arrays:
        state = np.array(protocol.State.first(self.layout, saved_as).words(), np.int64)
        lines = self.layout.lines(source, self._folder)
        marks = np.zeros(marks_for(len(lines)), np.int8)
        reads = np.zeros(2, np.int64)
        return dict(zip(self.variables, (lines, lines[:0].copy(), marks, state, reads)))

    def _overlay(self) -> tf.Tensor:
        """Ops of one shared name are one table, which is empty in each loaded copy of the model."""
        return tf.raw_ops.MutableHashTableOfTensorsV2(
            key_dtype=tf.int64,
            value_dtype=tf.int64,
            value_shape=[self.layout.line_words],
            shared_name=graphs.OVERLAY_PREFIX + self.layout.name,
        )

    def _gather(self, ids: tf.Tensor, left_out: tf.Tensor | None) -> tuple[list[Any], tf.Tensor]:
        words, marks = self.layout.line_words, self.variables["marks"].read_value()
        is_marked = tf.cast(take(marks, mark_of(ids, marks)), tf.bool)
        marked = tf.where_v2(is_marked if left_out is None else is_marked & ~left_out)
        changes = tf.raw_ops.LookupTableFindV2(
            table_handle=self._overlay(),
            keys=tf.gather_nd(ids, marked),
            default_value=np.zeros(words, np.int64),
        )
        changes.set_shape([None, words])
        base, size, first, slots = self._find_in_base(ids, changes)
        if left_out is not None:
            slots = compat.where(left_out, size + 1, slots)

        found = tf.reshape(tf.where_v2(changes[:, 0] > 0), [-1])
        changed, changes = tf.gather(marked, found), tf.gather(changes, found)
        lines = tf.tensor_scatter_nd_update(take(base, slots + first), changed, changes)
        as_slots = compat.where(tf.equal(changes[:, 0], protocol.REMOVED), size, size + 2)
        is_default = tf.equal(tf.tensor_scatter_nd_update(slots, changed, as_slots), size)
        lines = after(self._count(left_out, is_default), lines)
        return self._columns(lines), is_default

    def _find_in_base(self, ids: tf.Tensor, changes: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Reads the base after `changes`. Also gives its size, slot 0's line and the ids' slots."""
        with tf.control_dependencies([changes]):
            base = self.variables[self.layout.lines_part].read_value()
        flat, words = tf.reshape(base, [-1]), self.layout.line_words
        size, first = flat[2], (flat[1] + (index.HEADER + words - 1)) // words
        return base, size, first, find(ids, flat, lambda at: take(flat, (at + first) * words))

    def _all_rows(self) -> list[scan.Rows]:
        """The base's rows that a copy of the overlay does not hide, and that copy's."""
        words = self.layout.line_words
        ids, changes = tf.raw_ops.LookupTableExportV2(
            table_handle=self._overlay(), Tkeys=tf.int64, Tvalues=tf.int64
        )
        ids, changes = tf.reshape(ids, [-1]), tf.reshape(changes, [-1, words])
        base, size, first, slots = self._find_in_base(ids, changes)
        is_hidden = tf.scatter_nd(slots[:, None], tf.ones_like(slots, tf.int32), [size + 1])

        def scores(lines: tf.Tensor) -> Callable[..., tf.Tensor]:
            return lambda queries, *ends: self._score_lines(
                queries, scan.rows_between(lines, words, *ends)
            )

        def first_words(lines: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.reshape(lines, [-1]), at * words)

        of_base = scan.Rows(
            first,
            first + size,
            scores(base),
            lambda at: first_words(base, at),
            lambda at: tf.equal(tf.gather(is_hidden, at - first), 0),
        )
        of_overlay = scan.Rows(
            tf.zeros_like(first),
            tf.size(ids, out_type=tf.int64),
            scores(changes),
            lambda at: tf.gather(ids, at),
            lambda at: tf.equal(first_words(changes, at), protocol.HAS_ROW),
        )
        return [of_base, of_overlay]

    def _score_lines(self, queries: tf.Tensor, lines: tf.Tensor) -> tf.Tensor:
        """For one query, cutting the rows out of their lines would cost more than scoring them."""

        def cut_out(some: tf.Tensor = lines) -> tf.Tensor:
            return self._scores(queries, self._columns(some))

        def in_place() -> tf.Tensor:
            # An id counts as two more floats, times zero. That fails if they are not finite.
            width = 2 * self.layout.line_words
            padded = tf.pad(queries, [[0, 0], [2, width - 2 - self.layout.dim]])
            floats = tf.reshape(tf.bitcast(lines, tf.float32), [-1, width])
            scores = tf.matmul(padded, floats, transpose_b=True)[0]
            spoiled = tf.where_v2(tf.is_nan(scores))
            again = cut_out(tf.gather_nd(lines, spoiled))[0]
            return tf.tensor_scatter_nd_update(scores, spoiled, again)[None]

        if self.layout.quantize is not None or self._max_norm is not None:
            return cut_out()
        return tf.cond(tf.equal(tf.shape(queries)[0], 1), in_place, cut_out)

    def _columns(self, lines: tf.Tensor) -> list[tf.Tensor]:
        columns = []
        for column in self.layout.columns:
            values = tf.bitcast(lines[:, column.start : column.stop], column.dtype)
            padded = 8 * (column.stop - column.start) // np.dtype(column.dtype).itemsize
            columns.append(tf.reshape(values, [-1, padded])[:, : column.width])
        return columns

    def _count(self, left_out: tf.Tensor | None, is_default: tf.Tensor) -> Any:
        """Adds to the numbers of ids that were looked up, and of those that had no row."""
        is_id = tf.ones_like(is_default) if left_out is None else ~left_out
        counts = tf.reduce_sum(tf.cast(tf.stack([is_id, is_default]), tf.int64), 1)
        return self.variables["reads"].assign_add(counts, read_value=False)

    def handles(self) -> dict[str, tf.Tensor]:
        """Those of all that an update writes."""
        own = {part: self.variables[part].handle for part in ("staged", "marks", "state")}
        base = self.variables[self.layout.lines_part].handle
        return {**own, "base": base, "overlay": self._overlay()}


def exported_table(table: InnerTable, options: Options, make: Make) -> FrozenTable:
    return (UpdatableTable if options.updatable else FrozenTable)(table, options.quantize, make)
