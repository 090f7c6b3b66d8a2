"""An Estimator trains on sampled negatives, and predicts and exports a top-k."""

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from tests.estimator.models import inputs, receiver
from tests.retrieval.cases import assert_same, best, small_numbers

ROWS = small_numbers(0, 12, 3)


def model_fn(features, labels, mode):
    table = mxrec.get_embedding_table("item", 3, 64, 2.0, weights=ROWS)
    rows = mxrec.embedding_lookup(table, features["id"])
    if labels is None:
        scores, ids = mxrec.top_k(table, rows, 4, features["id"][:, None])
        return tf.estimator.EstimatorSpec(mode, {"scores": scores, "ids": ids})
    negatives = mxrec.embedding_lookup(table, table.sample(2)[0], count=False)
    loss = tf.reduce_sum(negatives) - tf.reduce_sum(rows)
    step = mxrec.SGDOptimizer(1.0).minimize(loss, global_step=tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def test_its_predictions_and_its_live_export_are_the_best_rows(start, tmp_path):
    start()
    estimator, ids = mxrec.estimator.Estimator(model_fn, str(tmp_path / "run")), np.arange(4)

    def train(batch):
        estimator.train(inputs(batch, np.zeros(len(batch), np.float32)))
        rows = dict(zip(*mxrec.read_table(estimator.latest_checkpoint(), "item")))
        return best(rows, [rows[key] for key in ids], 4, ids[:, None])

    expected = train([0, 1, 2, 3] * 3)
    (given,) = estimator.predict(inputs(ids), yield_single_examples=False)
    assert_same([given["scores"], given["ids"]], expected)
    export = estimator.export_saved_model(str(tmp_path / "exports"), receiver, updatable=True)
    expected = train([20, 20, 20, 21] * 3)
    with mxrec.serving.LiveModel(export, tmp_path / "run") as model:
        given = model.predict(id=ids)
    assert_same([given["scores"], given["ids"]], expected)
