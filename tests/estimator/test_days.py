"""An Estimator that starts each day from the last equals one that has never stopped."""

import os

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import assert_close
from tests.estimator.models import ALL, examples, inputs, receiver
from tests.serving import stock as served


def model_fn(features, labels, mode, params):
    score = 0.0
    for name, size in params["sizes"].items():
        table = mxrec.get_embedding_table(name, 2, size, 0.5)
        score += tf.reduce_sum(mxrec.embedding_lookup(table, features["id"]), axis=1)
    score *= tf.get_variable("scale", initializer=1.0)
    if "newer" in params["sizes"]:
        score += tf.get_variable("tower/bias", initializer=0.0)
    if labels is None:
        return tf.estimator.EstimatorSpec(mode, {"score": score})
    loss = tf.reduce_sum(tf.square(score - labels))
    step = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def scores(estimator):
    return np.array([each["score"] for each in estimator.predict(inputs(ALL))])


def test_a_new_day_keeps_the_optimizers_state_also_with_a_new_and_a_smaller_table(start, tmp_path):
    start()

    def day(name, yesterday=None, sizes=None, **options):
        taken = ["(?!tower/)" if "newer" in (sizes or ()) else ".*"]
        source = yesterday and tf.estimator.WarmStartSettings(yesterday.model_dir, taken)
        config = tf.estimator.RunConfig(save_summary_steps=0, log_step_count_steps=None)
        params = {"sizes": sizes or {"item": 12}}
        return mxrec.estimator.Estimator(
            model_fn, str(tmp_path / name), config, params, warm_start_from=source, **options
        )

    data = examples(1), examples(2)
    monday = day("monday").train(inputs(*data[0]))
    tuesday = day("tuesday", monday).train(inputs(*data[1]))
    assert_close(scores(tuesday), scores(monday.train(inputs(*data[1]))))
    assert mxrec.latest_step(tuesday.model_dir) == 12

    changed = day("wednesday", tuesday, {"item": 5, "new": 12}, missing="empty", on_overflow="lfu")
    counts = np.bincount(np.concatenate([ids for ids, _ in data]))
    expected = scores(changed)
    assert np.sort(counts[expected != 0]).tolist() == np.sort(counts)[-5:].tolist()
    assert_close(expected[expected != 0], scores(tuesday)[expected != 0])
    export = os.fsdecode(changed.export_saved_model(str(tmp_path / "exports"), receiver))
    assert_close(served.by_session(export, {"id": ALL})["score"], expected)

    wider = day("thursday", tuesday, {"item": 12, "newer": 12}, missing="empty")
    assert_close(scores(wider), scores(tuesday))
