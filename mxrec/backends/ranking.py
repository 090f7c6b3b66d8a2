"""Merges what several shards say of their most used rows, or of their best ones."""

from __future__ import annotations

from typing import Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Best


def order_of_ids(ids: tf.Tensor) -> tf.Tensor:
    """The places that sort ids along their last axis. Negating would not order all of them."""
    return tf.math.top_k(tf.bitwise.invert(ids), tf.shape(ids)[-1]).indices


def best_of(scores: tf.Tensor, ids: tf.Tensor, k: tf.Tensor) -> Best:
    """The best `k` of each query's rows, which are at least that many and in any order."""
    by_id = order_of_ids(ids)  # `top_k` keeps equal values in their order.
    greatest, places = tf.math.top_k(tf.gather(scores, by_id, batch_dims=1), k)
    return Best(greatest, tf.gather(ids, tf.gather(by_id, places, batch_dims=1), batch_dims=1))


def best_among(parts: Sequence[Best], k: tf.Tensor) -> Best:
    """What `Store.top_k` gives for a table, from what it gives for each part of its rows."""
    if len(parts) == 1:
        return parts[0]
    scores, ids = (tf.concat(columns, 1) for columns in zip(*parts))
    return best_of(scores, ids, k)


def most_used_of(ids: tf.Tensor, counts: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """What `Store.most_used(k)` gives for a table, from all of its shards' results, joined."""
    by_id = order_of_ids(ids)
    wanted = tf.cast(tf.minimum(k, tf.size(ids, out_type=tf.int64)), tf.int32)
    greatest, places = tf.math.top_k(tf.gather(counts, by_id), wanted)
    return tf.gather(ids, tf.gather(by_id, places)), greatest
