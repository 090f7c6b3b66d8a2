"""Shares random draws among the shards of a table, by the shards' total weights."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import DRAW_BITS, Drawn


class Allotment:
    """Gives each draw to a shard. `totals` has each shard's `Drawn.total`.

    Attributes:
      bits: the draws' random numbers, in order of their shards.
      sizes: int64 `[shards]`, how many of them each shard has.
    """

    def __init__(self, totals: tf.Tensor, bits: tf.Tensor) -> None:
        totals, shards = tf.cast(totals, tf.float64), tf.size(totals)
        ends = tf.cumsum(totals)
        points = tf.cast(bits, tf.float64) * 2.0**-DRAW_BITS * ends[-1]
        owners = tf.minimum(tf.searchsorted(ends, points, side="right"), shards - 1)
        self._order = tf.math.top_k(-owners, tf.size(owners)).indices
        self._shares = tf.cast(tf.gather(tf.div_no_nan(totals, ends[-1]), owners), tf.float32)
        self._total = tf.cast(ends[-1], tf.float32)
        self.bits = tf.gather(bits, self._order)
        self.sizes = tf.unsorted_segment_sum(tf.ones_like(bits), owners, shards)

    def drawn(self, ids: tf.Tensor, probabilities: tf.Tensor) -> Drawn:
        """The table's draws, from what the shards have drawn for `bits`, joined."""
        places = tf.invert_permutation(self._order)
        probabilities = tf.gather(probabilities, places) * self._shares
        return Drawn(tf.gather(ids, places), probabilities, self._total)
