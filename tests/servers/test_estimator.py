"""Estimators whose TF_CONFIG has parameter servers."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import assert_close
from tests.servers.cluster import CHIEF, FAR_WORKER, Task

pytestmark = pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs Estimators")

IDS = np.int64([[1, 2, 2], [-3, 4, 1]])


def model_fn(features, mode):
    table = mxrec.get_embedding_table("item", 2, 100, tf.random_normal_initializer(seed=1))
    scores = tf.reduce_sum(mxrec.embedding_lookup(table, features["ids"]), -1)
    scores += tf.get_variable("bias", initializer=0.0)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"scores": scores})
    loss = tf.reduce_mean(tf.square(scores - 1))
    update = tf.train.AdagradOptimizer(0.3).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)


def batches(count):
    return lambda: tf.data.Dataset.from_tensor_slices({"ids": IDS}).repeat().take(count)


def scores(estimator):
    return [each["scores"] for each in estimator.predict(batches(2))]


def work(view, report, folder):
    with view.as_task(FAR_WORKER):
        tf.estimator.Estimator(model_fn, folder).train(batches(2))
    report("trained")


class Once(tf.train.SessionRunHook):
    """Calls a function after that many steps."""

    def __init__(self, steps, function):
        self._left, self._function = steps, function

    def after_run(self, *_):
        self._left -= 1
        if self._left == 0:
            self._function()


def test_a_job_with_a_worker_and_a_lost_server_equals_one_process(cluster, view, tmp_path):
    def let_the_worker_train():
        worker = Task(view, FAR_WORKER, work, str(tmp_path / "run"))
        try:
            assert worker.next_report() == "trained"
        finally:
            worker.kill()

    def train_alone(steps):
        return scores(
            tf.estimator.Estimator(model_fn, str(tmp_path / "alone")).train(batches(steps))
        )

    with view.as_task(CHIEF):
        chief = mxrec.estimator.Estimator(model_fn, str(tmp_path / "run"), full_every=2)
    chief.train(batches(4), [Once(2, let_the_worker_train)])
    assert_close(scores(chief), train_alone(6))

    # The session that follows the restart has the checkpoint's state, and reads its input anew.
    chief.train(batches(2), [Once(1, lambda: cluster.restart_server(0))])
    expected = train_alone(2)
    assert_close(scores(chief), expected)
    assert chief.evaluate(batches(1))["global_step"] == 8

    requests = {"ids": tf.TensorSpec([None], tf.int64)}

    def receiver():
        fed = {key: tf.placeholder(spec.dtype, spec.shape) for key, spec in requests.items()}
        return tf.estimator.export.ServingInputReceiver(fed, fed)

    export = chief.export_saved_model(str(tmp_path / "exports"), receiver).decode()
    for source in (chief.model_dir, export):
        with view.as_task(CHIEF):
            folder = str(tmp_path / f"warm{len(source)}")
            warm = tf.estimator.Estimator(model_fn, folder, warm_start_from=source)
        assert_close(scores(warm.train(batches(0))), expected)


def test_a_table_that_would_stay_in_a_worker_is_refused(view, tmp_path):
    def unplaced(features, mode):
        with tf.device(None):
            return model_fn(features, mode)

    with view.as_task(CHIEF):
        estimator = tf.estimator.Estimator(unplaced, str(tmp_path))
    with pytest.raises(ValueError, match='"item".*Make it outside tf.device'):
        estimator.train(batches(1))
