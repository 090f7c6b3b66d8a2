"""Merges what several shards say of their most used rows."""

from __future__ import annotations

import tensorflow.compat.v1 as tf


def most_used_of(ids: tf.Tensor, counts: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """What `Store.most_used(k)` gives for a table, from all of its shards' results, joined."""
    # `top_k` keeps equal values in their order. Inverting orders all ids, and negating would not.
    by_id = tf.math.top_k(tf.bitwise.invert(ids), tf.size(ids)).indices
    wanted = tf.cast(tf.minimum(k, tf.size(ids, out_type=tf.int64)), tf.int32)
    greatest, places = tf.math.top_k(tf.gather(counts, by_id), wanted)
    return tf.gather(ids, tf.gather(by_id, places)), greatest
