"""The click model on Keras 3: with mxrec's layers, with Keras's own, or with its rows for free."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

import mxrec
from benchmarks.case import FIRST_ACCUMULATOR, LEARNING_RATE, Case
from benchmarks.contenders import mxrec_session
from benchmarks.contenders.click_model import ClickModel, Rows
from mxrec.keras.layers import Embedding, EmbeddingCollection


class WholeModel(ClickModel):
    def __init__(self, case: Case) -> None:
        mxrec_session.configure(case.backend, case.threads)
        super().__init__(case, keras)
        optimizer = keras.optimizers.Adagrad(LEARNING_RATE, FIRST_ACCUMULATOR)
        if case.library == "mxrec":
            optimizer = mxrec.keras.Optimizer(optimizer)
        free = []
        if case.whole_model == "free":
            shape = case.batch, case.dim
            free = [tf.Variable(tf.random.uniform(shape, -0.05, 0.05)) for _ in self.names]
            look_up, weights = (lambda _: list(map(tf.identity, free))), []
        else:
            look_up, weights = self._stock() if case.library == "stock" else self._tables()
        weights += self.dense.trainable_variables
        optimizer.build(weights)

        @tf.function(autograph=False)
        def step(ids: dict[str, tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            with tf.GradientTape() as tape:
                logits, loss = self.forward(look_up(ids))
            # Free rows get their gradient too, which is then fetched and not applied.
            gradients, unused = tape.gradient(loss, [weights, free])
            optimizer.apply(gradients, weights)
            return logits[:: case.stride], unused

        self.step_function = step

    def _stock(self) -> tuple[Rows, list[Any]]:
        layers = {}
        for field, name in enumerate(self.names):
            _, rows = self.rows_of(field)
            layers[name] = keras.layers.Embedding(self.size, self.case.dim, weights=rows)
        weights = [weight for layer in layers.values() for weight in layer.trainable_variables]
        return lambda ids: [layers[name](ids[name]) for name in layers], weights

    def _tables(self) -> tuple[Rows, list[Any]]:
        case, size = self.case, self.case.capacity // self.case.fields
        layers = {
            name: Embedding(case.dim, size, weights=self.rows_of(field))
            for field, name in enumerate(self.names)
        }
        weights = [weight for layer in layers.values() for weight in layer.trainable_variables]
        if case.whole_model == "collection":
            collection = EmbeddingCollection(layers)
            return lambda ids: list(map(collection(ids, training=True).get, layers)), weights
        return lambda ids: [layers[name](ids[name], training=True) for name in layers], weights

    def versions(self) -> dict[str, str]:
        return {"Keras": keras.__version__}
