"""The search for the rows that have the greatest inner products with some queries."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends import ranking
from mxrec.backends.interface import NO_ID, Best
from mxrec.config import checks
from mxrec.embedding.lookup.bags import make_bags
from mxrec.embedding.lookup.reader import Search, search
from mxrec.embedding.table.table import InnerTable, StaticEmbTable, inner_of
from mxrec.runtime import strings, tensors

MOST_K = 2**24


def top_k(
    table: StaticEmbTable, queries: Any, k: Any, exclude: Any = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """For each query, the `k` rows of a table that have the greatest inner products with it.

    The search is exact, and changes nothing. It covers the whole table, so if ranks share the
    table's rows, all of them must call it, each with any queries. An export has it in stock ops.

    Args:
      table: a table from `get_embedding_table`, or a Keras layer's `params`.
      queries: numbers of shape `[..., dim]`.
      k: how many rows to give for each query, as an integer or a scalar tensor.
      exclude: ids or strings to leave out. A vector holds for all queries. A dense, ragged or
        sparse tensor of shape `[..., any]` has a list for each query.

    Returns:
      `(scores, ids)`, float32 and int64 of shape `[..., k]`, the greatest score first. Of equal
      scores, the lower id comes first. If there are too few rows, the rest of the scores are
      `-inf`, and their ids are -1. The scores have no gradient.

    Raises:
      ValueError: an argument is of another kind or shape.

    >>> items = mxrec.get_embedding_table("item", 1, 100, weights=[[1.0], [3.0], [2.0]])
    >>> scores, ids = mxrec.top_k(items, [[10.0]], 2, exclude=[1])
    >>> scores.numpy().tolist(), ids.numpy().tolist()
    ([[20.0, 10.0]], [[2, 0]])
    """
    inner = inner_of(table, "table")
    with inner.scope("top_k"):
        queries, k = _checked_queries(inner, queries), _checked_k(inner, k)
        matrix = tf.reshape(tf.stop_gradient(queries), [-1, inner.spec.dimension])
        if exclude is None:
            best = search(Search(inner, matrix, k))
        else:
            lists, lengths = _lists(inner.about, exclude, queries)
            longest = tf.shape(lists)[1] - 1
            best = _without(search(Search(inner, matrix, k + longest)), lists, lengths, k)

        shape = tf.concat([tf.shape(queries)[:-1], [k]], 0)
        static = queries.shape[:-1].concatenate([tf.get_static_value(k)])
        scores, ids = (tf.stop_gradient(tf.reshape(each, shape)) for each in best)
        scores.set_shape(static)
        ids.set_shape(static)
        return scores, ids


def _checked_queries(table: InnerTable, value: Any) -> tf.Tensor:
    what, dim = f"{table.about}queries", table.spec.dimension
    queries = tensors.floats(what, value)
    message = f"{what} must have a last axis of {dim}, like its rows"
    if queries.shape.ndims == 0 or not queries.shape[-1:].is_compatible_with([dim]):
        raise ValueError(f"{message}, got shape {queries.shape}")
    if queries.shape[-1:].is_fully_defined():
        return queries
    fits = tensors.same_shape(tensors.shape(queries)[-1:], tf.constant([dim], tf.int64))
    return tensors.after_check(fits, message, queries)


def _checked_k(table: InnerTable, k: Any) -> tf.Tensor:
    what = f"{table.about}k"
    if not tensors.is_dense(k):
        return tf.constant(checks.integer(what, k, 1, MOST_K))
    k = tensors.scalar(what, tensors.ids(what, k))
    fits = tf.logical_and(k >= 1, k <= MOST_K)
    return tf.cast(tensors.after_check(fits, f"{what} must be from 1 to {MOST_K}", k), tf.int32)


def _lists(about: str, exclude: Any, queries: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A sorted row of ids for each query, or one for all, and how many each has.

    Each row is filled up with the greatest id, of which it has at least one.
    """
    what = f"{about}exclude"
    if isinstance(exclude, (tf.RaggedTensor, tf.SparseTensor)):
        exclude = strings.hashed(exclude, None)
        if exclude.dtype not in (tf.int64, tf.int32):
            raise checks.refuse(what, "a tensor of int64, int32 or strings", exclude.dtype)
    else:
        exclude = tensors.keys(what, exclude)
    message = f"{what} must be a vector for all queries, or have a list for each query"
    is_shared = exclude.shape.ndims == 1
    fits = is_shared or exclude.shape[:-1].is_compatible_with(queries.shape[:-1])
    if exclude.shape.ndims == 0 or not fits:
        raise ValueError(f"{message}, got shape {exclude.shape} for queries of {queries.shape}")

    bags = make_bags(about, exclude, None)
    splits = bags.splits
    if not is_shared:
        count = tf.reduce_prod(tf.shape(queries)[:-1])
        fits = tf.equal(tf.size(splits) - 1, count)
        if tensors.is_dense(exclude) and exclude.shape.ndims is None:
            fits = tf.logical_or(fits, tf.equal(tf.rank(exclude), 1))
        splits = tensors.after_check(fits, message, splits)
    lengths = (splits[1:] - splits[:-1])[:, None]
    columns = tf.range(tf.maximum(tf.reduce_max(lengths), 0) + 1)
    places = compat.where(columns < lengths, splits[:-1, None] + columns, splits[-1])
    lists = tf.gather(tf.concat([bags.ids, [np.int64(checks.INT64_MAX)]], 0), places)
    return tf.gather(lists, ranking.order_of_ids(lists), batch_dims=1), lengths


def _without(best: Best, lists: tf.Tensor, lengths: tf.Tensor, k: tf.Tensor) -> Best:
    """The first `k` of each query's results that are not in its list."""
    count = tf.shape(lists)[0]
    ids = tf.reshape(best.ids, [count, tf.size(best.ids) // tf.maximum(count, 1)])
    places = tf.raw_ops.LowerBound(sorted_inputs=lists, values=ids, out_type=tf.int64)
    is_listed = tf.logical_and(
        places < lengths, tf.equal(tf.gather(lists, places, batch_dims=1), ids)
    )
    is_listed = tf.reshape(is_listed, tf.shape(best.ids))
    scores, kept = tf.math.top_k(compat.where(is_listed, -np.inf, best.scores), k)
    ids = compat.where(is_listed, np.int64(NO_ID), best.ids)
    return Best(scores, tf.gather(ids, kept, batch_dims=1))
