"""Exact top-k in stock ops, for exports.

A loop scores the rows a block at a time, so memory does not grow with queries times rows. Sorting
is what would cost most, so a score is sorted only if it beats the query's k-th best so far:

1. A block's scores are cut into groups. Only groups whose maximum reaches that bar are read again.
2. Their rows that beat the bar are *candidates*. They pile up until some query has k of them.
3. The candidates are merged into the best rows, which raises the bar.

Blocks start small and grow, since at first every row is a candidate.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.backends import ranking
from mxrec.backends.interface import NO_ID, Best

# A multiple of 16, so that a block of any array starts on a cache line and is not copied.
_GROUP = 64
# The most numbers in a block's rows, and in its scores.
_BLOCK_FLOATS = 2**22
# The first block has at least this many scores, as sorting fewer would cost less than a turn does.
_FIRST_SCORES = 2048


class Rows(NamedTuple):
    """The rows at the int64 places from `begin` up to `end` of some array."""

    begin: tf.Tensor
    end: tf.Tensor
    scores: Callable[..., tf.Tensor]  # From the queries and a range of places, as `[queries, n]`.
    ids: Callable[[tf.Tensor], tf.Tensor]  # At some places.
    is_served: Callable[[tf.Tensor], tf.Tensor] | None = None  # The same. By default all are.


class _Candidates(NamedTuple):
    counts: tf.Tensor  # For each query.
    places: tf.Tensor  # [n, 2]: each one's query, and its number among that query's.
    scores: tf.Tensor
    ids: tf.Tensor


def rows_between(matrix: tf.Tensor, width: int, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """`matrix[start:stop]`. A slice of a vector shares its memory whatever the matrix's width."""
    flat = tf.slice(tf.reshape(matrix, [-1]), [start * width], [(stop - start) * width])
    return tf.reshape(flat, [-1, width])


def top_k(parts: Sequence[Rows], queries: tf.Tensor, k: tf.Tensor) -> Best:
    """What `Store.top_k` gives, for the rows of all the parts."""
    best = _nothing(_length(queries), tf.cast(k, tf.int64))
    for rows in parts:
        best = _Scan(rows, queries, k).improve(best)
    return best


def _length(tensor: tf.Tensor) -> tf.Tensor:
    return tf.shape(tensor, out_type=tf.int64)[0]


def _nothing(queries: tf.Tensor, width: tf.Tensor) -> Best:
    shape = tf.stack([queries, width])
    return Best(tf.fill(shape, -np.inf), tf.fill(shape, np.int64(NO_ID)))


def _where(holds: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    kept = tf.where_v2(holds)
    return [tf.gather_nd(vector, kept) for vector in vectors]


def _loop(goes_on: Any, body: Any, first: Sequence[tf.Tensor], ranks: Sequence[int]) -> Any:
    """With `back_prop`, a session's graph may keep every turn's scores for a gradient."""
    shapes = [tf.TensorShape([None] * rank) for rank in ranks]
    return tf.while_loop(goes_on, body, list(first), shapes, back_prop=False)


class _Scan:
    def __init__(self, rows: Rows, queries: tf.Tensor, k: tf.Tensor) -> None:
        self._rows, self._queries, self._k = rows, queries, k
        self._count, self._enough = _length(queries), tf.cast(k, tf.int64)
        dim = tf.shape(queries, out_type=tf.int64)[1]
        self._longest = _BLOCK_FLOATS // tf.maximum(self._count, dim)
        self._shortest = tf.maximum(_FIRST_SCORES // tf.maximum(self._count, 1), self._enough)

    def improve(self, best: Best) -> Best:
        def turn(start: tf.Tensor, scores: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
            stop, found = self._pile_up(start, Best(scores[:, -1], ids[:, -1]))
            blank = _nothing(self._count, tf.maximum(tf.reduce_max(found.counts), 1))
            scores, ids = [
                tf.concat([old, tf.tensor_scatter_nd_update(empty, found.places, new)], 1)
                for old, empty, new in zip((scores, ids), blank, (found.scores, found.ids))
            ]
            return [stop, *ranking.best_of(scores, ids, self._k)]

        # With no query there is nothing to find.
        end = self._rows.end * tf.minimum(self._count, 1)
        first = [self._rows.begin, *best]
        return Best(*_loop(lambda start, *_: start < end, turn, first, [0, 2, 2])[1:])

    def _pile_up(self, start: tf.Tensor, bar: Best) -> tuple[tf.Tensor, _Candidates]:
        """The candidates of the blocks from `start` on, and where those blocks end."""
        rows = self._rows

        def goes_on(start: tf.Tensor, counts: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
            return tf.logical_and(start < rows.end, tf.reduce_max(counts) < self._enough)

        def turn(start: tf.Tensor, counts: tf.Tensor, *earlier: tf.Tensor) -> list[tf.Tensor]:
            length = tf.minimum(tf.maximum(3 * (start - rows.begin), self._shortest), self._longest)
            stop = tf.minimum(((start + length) // _GROUP + 1) * _GROUP, rows.end)
            queries, scores, ids = self._candidates(start, stop, bar)
            added = tf.unsorted_segment_sum(tf.ones_like(queries), queries, self._count)
            firsts = counts - tf.cumsum(added, exclusive=True)
            numbers = tf.range(_length(queries)) + tf.gather(firsts, queries)
            new = tf.stack([queries, numbers], 1), scores, ids
            return [stop, counts + added, *(tf.concat(pair, 0) for pair in zip(earlier, new))]

        none = tf.zeros([0, 2], tf.int64), tf.zeros([0]), tf.zeros([0], tf.int64)
        first = [start, tf.zeros_like(bar.ids), *none]
        stop, *found = _loop(goes_on, turn, first, [0, 1, 2, 1, 1])
        return stop, _Candidates(*found)

    def _candidates(self, start: tf.Tensor, stop: tf.Tensor, bar: Best) -> list[tf.Tensor]:
        """The query, score and id of each of a block's candidates, in order of their queries."""
        rows = self._rows
        scores = rows.scores(self._queries, start, stop)
        scores = tf.pad(scores, [[0, 0], [0, (start - stop) % _GROUP]], constant_values=-np.inf)
        scores = tf.reshape(scores, tf.stack([self._count, -1, _GROUP]))

        def places_of(groups: tf.Tensor, members: Any) -> tf.Tensor:
            return tf.minimum(start + groups * _GROUP + members, stop - 1)

        # A NaN spoils its group's maximum. A row that is not finite shows in any query's scores.
        is_sound = tf.is_finite(tf.reduce_sum(scores[0], 1))
        maxima = tf.where_v2(is_sound, tf.reduce_max(scores, 2), np.inf)
        reached = tf.where_v2(maxima >= bar.scores[:, None])
        queries, groups = tf.unstack(reached, 2, axis=1)
        # A query of zeros ties with every row, so a group that only ties must have a lower id.
        is_tie = tf.equal(tf.gather_nd(maxima, reached), tf.gather(bar.scores, queries))
        tied, which = tf.unique(groups * tf.cast(is_tie, tf.int64))
        lowest = tf.reduce_min(rows.ids(places_of(tied[:, None], np.arange(_GROUP))), 1)
        has_lower = tf.gather(lowest, which) < tf.gather(bar.ids, queries)
        (reached,) = _where(tf.logical_or(tf.logical_not(is_tie), has_lower), reached)

        scores = tf.gather_nd(scores, reached)
        at = tf.where_v2(scores >= tf.gather(bar.scores, reached[:, :1]))
        queries, groups = tf.unstack(tf.gather(reached, at[:, 0]), 2, axis=1)
        scores, places = tf.gather_nd(scores, at), places_of(groups, at[:, 1])
        ids = rows.ids(places)
        wins_tie = tf.logical_and(scores > -np.inf, ids < tf.gather(bar.ids, queries))
        beats = tf.logical_or(scores > tf.gather(bar.scores, queries), wins_tie)
        if rows.is_served is not None:
            beats = tf.logical_and(beats, rows.is_served(places))
        return _where(beats, queries, scores, ids)
