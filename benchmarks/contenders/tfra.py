"""TensorFlow Recommenders Addons: cuckoo hash tables for the rows and for each moment."""

from __future__ import annotations

import tensorflow.compat.v1 as tf
import tensorflow_recommenders_addons as tfra
from tensorflow_recommenders_addons import dynamic_embedding as de

from benchmarks import cluster, inputs
from benchmarks.case import INITIAL_VALUE_BOUND, LEARNING_RATE
from benchmarks.contenders.session import SessionContender


class Tfra(SessionContender):
    def lookup(self, ids: tf.Tensor) -> list[tf.Tensor]:
        case, self._state = self.case, []
        random = tf.random_uniform_initializer(-INITIAL_VALUE_BOUND, INITIAL_VALUE_BOUND)
        self._table = de.get_variable(
            "table",
            dim=case.dim,
            devices=cluster.devices(case.servers) or ["/CPU:0"],
            # TFRA draws initial values for present ids too, which a reader does not need.
            initializer=random if case.rule else 0.0,
            init_size=case.capacity,
        )
        if case.rule:
            output, self._looked_up = de.embedding_lookup_unique(
                self._table, ids, return_trainable=True
            )
            return [output]
        if not case.unique:
            return [self._table.lookup(ids)]
        distinct, which = tf.unique(ids)
        return [tf.gather(self._table.lookup(distinct), which)]

    def update(self, outputs: list[tf.Tensor], gradients: list[tf.Tensor]) -> tf.Operation:
        optimizer = de.DynamicEmbeddingOptimizer(tf.train.AdamOptimizer(LEARNING_RATE))
        [gradient] = tf.gradients(outputs, [self._looked_up], gradients)
        update = optimizer.apply_gradients([(gradient, self._looked_up)])
        self._state = [optimizer.get_slot(self._looked_up, name).params for name in ("m", "v")]
        return update

    def fill(self) -> None:
        """Fills the moments' tables too, so that a timed step inserts nothing."""
        ids, rows = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None, None])
        write = [self._table.upsert(ids, rows)]
        write += [table.upsert(ids, tf.zeros_like(rows)) for table in self._state]
        for chunk in inputs.chunks(0, self.case.filled):
            values = inputs.first_rows(chunk, self.case.dim)
            self.session.run(write, {ids: inputs.ids_of(chunk), rows: values})

    def versions(self) -> dict[str, str]:
        return {"TFRA": f"{tfra.__version__} (on TensorFlow {tf.__version__})"}
