"""The click model on TFRA's layers, which need Keras 2."""

from __future__ import annotations

import tensorflow as tf
import tf_keras
from tensorflow_recommenders_addons import dynamic_embedding as de

from benchmarks.case import FIRST_ACCUMULATOR, INITIAL_VALUE_BOUND, LEARNING_RATE, Case
from benchmarks.contenders import tfra
from benchmarks.contenders.click_model import ClickModel


class TfraModel(ClickModel):
    def __init__(self, case: Case) -> None:
        super().__init__(case, tf_keras)
        random = tf_keras.initializers.RandomUniform(-INITIAL_VALUE_BOUND, INITIAL_VALUE_BOUND, 0)
        layers = {}
        for field, name in enumerate(self.names):
            layers[name] = de.keras.layers.Embedding(
                case.dim,
                initializer=random,
                devices=["/CPU:0"],
                name=f"{name}_of_{case.batch}",
                init_capacity=case.capacity // case.fields,
            )
            layers[name].params.upsert(*self.rows_of(field))
        adagrad = tf_keras.optimizers.legacy.Adagrad(LEARNING_RATE, FIRST_ACCUMULATOR)
        optimizer = de.DynamicEmbeddingOptimizer(adagrad)
        weights = [weight for layer in layers.values() for weight in layer.trainable_variables]
        weights += self.dense.trainable_variables

        @tf.function(autograph=False)
        def step(ids: dict[str, tf.Tensor]) -> tuple[tf.Tensor]:
            with tf.GradientTape() as tape:
                logits, loss = self.forward([layers[name](ids[name]) for name in layers])
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return (logits[:: case.stride],)

        self.step_function = step

    versions = tfra.Tfra.versions
