"""A Keras click model, in which only the source of the rows differs between contenders."""

from __future__ import annotations

from typing import Any, Callable, Dict, List

import numpy as np
import tensorflow as tf

from benchmarks import inputs
from benchmarks.case import Case
from benchmarks.contenders import Contender
from benchmarks.inputs import Batch

Rows = Callable[[Dict[str, tf.Tensor]], List[tf.Tensor]]


class ClickModel(Contender):
    """Each field has a table. Dense layers of 256 and 128 units follow, and Adagrad trains all.

    A subclass sets `step_function`, from a dict of ids to a sample of the logits and anything else.
    """

    step_function: Any

    def __init__(self, case: Case, keras: Any) -> None:
        self.case, self.size = case, case.keys // case.fields
        self.names = [f"f{field}" for field in range(case.fields)]
        self._keras = keras
        self.dense = keras.Sequential([keras.Input((case.fields * case.dim,))])
        random = np.random.default_rng(4)
        for units, activation in ((256, "relu"), (128, "relu"), (1, None)):
            layer = keras.layers.Dense(units, activation)
            self.dense.add(layer)
            shape = tuple(layer.kernel.shape)
            layer.kernel.assign(np.float32(random.normal(0, (2 / shape[0]) ** 0.5, shape)))
        self._labels = tf.constant(random.random((case.batch, 1)) < 0.25, tf.float32)

    def forward(self, rows: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits and the loss."""
        logits = self.dense(tf.concat(rows, 1))
        return logits, tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(self._labels, logits))

    def rows_of(self, field: int) -> tuple[np.ndarray, np.ndarray]:
        numbers = field * self.size + np.arange(self.size)
        return inputs.ids_of(numbers), inputs.first_rows(numbers, self.case.dim)

    def prepare(self, batch: Batch) -> dict[str, tf.Tensor]:
        hashes = self.case.library != "stock"
        ids = inputs.ids_of(batch.numbers) if hashes else np.int32(batch.numbers % self.size)
        return dict(zip(self.names, map(tf.constant, np.split(ids, self.case.fields))))

    def step(self, prepared: dict[str, tf.Tensor]) -> np.ndarray:
        return self.step_function(prepared)[0].numpy()

    def close(self) -> None:
        del self.step_function
        self._keras.backend.clear_session()
