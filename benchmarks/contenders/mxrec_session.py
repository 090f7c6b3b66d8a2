"""mxrec in a session."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
import toml

import mxrec
from benchmarks import inputs
from benchmarks.case import FIRST_ACCUMULATOR, INITIAL_VALUE_BOUND, LEARNING_RATE, Case
from benchmarks.contenders.session import SessionContender
from mxrec.runtime.native import core


@functools.lru_cache(maxsize=1)
def configure(backend: str, threads: int) -> None:
    """Restarts the runtime, unless it already has these settings."""
    mxrec.shutdown()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.toml")
        settings = {"backend": backend, "threads": threads, "log_level": "WARNING"}
        path.write_text(toml.dumps({"mxrec": settings}))
        mxrec.init(path)


def optimizer(case: Case) -> tf.train.Optimizer:
    if case.click_model:
        # Its gradients can be as small as epsilon, which the two Adams place differently.
        return mxrec.AdamOptimizer(LEARNING_RATE)
    if case.rule == "adam":
        return mxrec.AdamWOptimizer(LEARNING_RATE, weight_decay=0.0)
    rule = mxrec.AdagradOptimizer if case.rule == "adagrad" else mxrec.RowWiseAdagradOptimizer
    return rule(LEARNING_RATE, FIRST_ACCUMULATOR)


class MxrecSession(SessionContender):
    def __init__(self, case: Case) -> None:
        configure(case.backend, case.threads)
        self.takes_splits = case.fused
        super().__init__(case)

    def lookup(self, ids: Any) -> list[tf.Tensor]:
        case, training = self.case, self.case.rule is not None
        with tf.device(tf.train.replica_device_setter(case.servers)):
            self.tables = [
                mxrec.get_embedding_table(
                    f"table{index}",
                    case.dim,
                    case.capacity // case.tables,
                    tf.random_uniform_initializer(-INITIAL_VALUE_BOUND, INITIAL_VALUE_BOUND),
                    **case.options,
                )
                for index in range(case.tables)
            ]
        self._admitted = [table.stats()["admitted"] for table in self.tables]
        if case.together:
            tables, fields = (
                dict(enumerate(self.tables)),
                dict(enumerate(tf.split(ids, case.tables))),
            )
            return list(mxrec.embedding_lookup_many(tables, fields, training=training).values())
        if case.bags is None:
            return [
                mxrec.embedding_lookup(table, part, training=training)
                for table, part in zip(self.tables, tf.split(ids, case.tables))
            ]
        [table] = self.tables
        if case.fused:
            return [mxrec.embedding_lookup_sparse(table, ids, combiner="sum")]
        return [tf.segment_sum(mxrec.embedding_lookup(table, ids.values), ids.value_rowids())]

    def update(self, outputs: list[tf.Tensor], gradients: list[tf.Tensor]) -> tf.Operation:
        embeddings = mxrec.get_sparse_embedding()
        pairs = zip(tf.gradients(outputs, embeddings, gradients), embeddings)
        return optimizer(self.case).apply_gradients(pairs)

    def config(self) -> tf.ConfigProto:
        return mxrec.session_config()

    def fill(self) -> None:
        case = self.case
        self.session.run(mxrec.get_init_hashtable_op())
        ids, rows = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None, case.dim])
        share = case.filled // case.tables
        for index, write in enumerate([table.upsert(ids, rows) for table in self.tables]):
            # Last to first, so that a full table's unused ids are its oldest.
            for chunk in reversed(list(inputs.chunks(index * share, (index + 1) * share))):
                values = inputs.first_rows(chunk, case.dim)
                self.session.run(write, {ids: inputs.ids_of(chunk), rows: values})
        if case.candidates:
            count = mxrec.embedding_lookup(self.tables[0], ids)
            for chunk in inputs.chunks(case.capacity, case.capacity + case.candidates):
                self.session.run(count, {ids: inputs.ids_of(chunk)})

    def step(self, prepared: dict[tf.Tensor, np.ndarray]) -> np.ndarray:
        core.profile_for(self.case.profiled_cores)
        return super().step(prepared)

    def counters(self) -> dict[str, float]:
        admitted = int(sum(self.session.run(self._admitted)))
        return {"admitted": admitted, **core.profile_totals()}

    def versions(self) -> dict[str, str]:
        return {"mxrec": f"{mxrec.__version__} ({core.simd_level()})", "TensorFlow": tf.__version__}
