"""The step that all contenders in a TensorFlow session share, so that none has an easier one."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks import cluster, inputs
from benchmarks.case import Case
from benchmarks.contenders import Contender
from benchmarks.inputs import Batch
from examples import criteo_model


class SessionContender(Contender):
    """Feeds only ids, and fetches only a sample of the output.

    The sample keeps the forward pass from being pruned. The gradient lives in a variable, so it is
    neither fed nor folded, and is read after the forward pass, as a model's would be.
    """

    hashes = True  # else it is fed int32 row numbers
    takes_splits = True  # else ragged bags come as a segment per id

    def __init__(self, case: Case) -> None:
        self.case = case
        self._held: dict[tf.Tensor, np.ndarray] = {}
        self._target = cluster.worker(case.library, case.servers).target if case.servers else ""
        with tf.Graph().as_default(), tf.device(cluster.WORKER if case.servers else None):
            count = case.batch * case.width if case.bags != "ragged" else None
            self._ids = tf.placeholder(tf.int64 if self.hashes else tf.int32, [count])
            self._bags = tf.placeholder(tf.int64, [case.batch + 1 if self.takes_splits else None])
            outputs = self.lookup(self._shaped_ids())
            self._fetches = self._click_step(*outputs) if case.click_model else self._step(outputs)
            self.session = tf.Session(self._target, config=self.config())
            self.session.run(tf.global_variables_initializer(), self._held)
            self._held.clear()
            self.fill()

    def lookup(self, ids: Any) -> list[tf.Tensor]:
        """Makes the tables and returns one `[rows, dim]` output for each."""
        raise NotImplementedError

    def update(self, outputs: list[tf.Tensor], gradients: list[tf.Tensor]) -> tf.Operation:
        raise NotImplementedError

    def fill(self) -> None:
        raise NotImplementedError

    def config(self) -> tf.ConfigProto | None:
        return None

    def prepare(self, batch: Batch) -> dict[tf.Tensor, np.ndarray]:
        ids = inputs.ids_of(batch.numbers) if self.hashes else batch.numbers.astype(np.int32)
        feed = {self._ids: inputs.aligned(ids)}
        if self.case.bags == "ragged":
            bags = batch.splits if self.takes_splits else batch.segments()
            feed[self._bags] = inputs.aligned(bags)
        return feed

    def step(self, prepared: dict[tf.Tensor, np.ndarray]) -> np.ndarray:
        return self.session.run(self._fetches, prepared)[0]

    def close(self) -> None:
        self.session.close()
        if self._target:
            tf.Session.reset(self._target)

    def _shaped_ids(self) -> Any:
        if self.case.bags == "dense":
            return tf.reshape(self._ids, [self.case.batch, self.case.width])
        if self.case.bags is None:
            return self._ids
        if self.takes_splits:
            return tf.RaggedTensor.from_row_splits(self._ids, self._bags, validate=False)
        return tf.RaggedTensor.from_value_rowids(
            self._ids, self._bags, self.case.batch, validate=False
        )

    def _step(self, outputs: list[tf.Tensor]) -> list[Any]:
        sample = tf.concat([output[:: self.case.stride] for output in outputs], 0)
        if self.case.rule is None:
            return [sample]
        given = [self._hold(part) for part in np.split(inputs.gradient(self.case), len(outputs))]
        with tf.control_dependencies([sample]):
            gradients = [variable.read_value() for variable in given]
        return [sample, self.update(outputs, gradients)]

    def _click_step(self, output: tf.Tensor) -> list[Any]:
        case, random = self.case, np.random.default_rng(4)
        counts = self._hold(random.poisson(3, (case.batch, 13)).astype(np.float32))
        labels = self._hold((random.random(case.batch) < 0.25).astype(np.float32))
        logits = criteo_model.logits(counts, tf.reshape(output, [case.batch, case.width, case.dim]))
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))
        weights = tf.get_collection(criteo_model.WEIGHTS)
        gradient, *dense = tf.gradients(loss, [output, *weights])
        dense_update = tf.train.AdamOptimizer(0.001).apply_gradients(zip(dense, weights))
        return [logits[:: case.stride], tf.group(dense_update, self.update([output], [gradient]))]

    def _hold(self, array: np.ndarray) -> tf.Variable:
        value = tf.placeholder(array.dtype, array.shape)
        self._held[value] = array
        return tf.Variable(value, trainable=False, use_resource=True)
