"""An Estimator's exports can be quantized and updatable, and each kind starts another model."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.io import paths, trees
from tests.driver import assert_close
from tests.environment import oldest_and_newest
from tests.estimator.models import ALL, DIM, FIRST, IDS, examples, inputs, make, receiver, scores

# The variables of an export with sorted ids, from before tables had a directory. Its model has the
# weights [1, -0.5], and the rows [id / 8, 1] for the ids 0 to 5.
SORTED = Path(__file__).parent / "stored" / "sorted_export"


def started_from(export, folder):
    """The rows that a warm start from an export gives."""
    estimator = make(folder, warm_start_from=export, params={"tables": ["item"]})
    estimator.train(inputs([IDS], np.float32([0])), steps=1)
    rows = dict(zip(*mxrec.read_table(estimator.latest_checkpoint(), "item")))
    return np.array([rows.get(key, [FIRST] * DIM) for key in ALL])


def test_an_export_follows_the_model_dir_and_starts_another(start, tmp_path, warnings_logged):
    start()
    estimator = make(tmp_path / "run", full_every=9, updatable=True, quantize="int8")
    estimator.train(inputs(*examples(1)))
    rows = dict(zip(*mxrec.read_table(estimator.latest_checkpoint(), "item")))
    exact = np.array([rows[key] for key in ALL])
    export = estimator.export_saved_model(str(tmp_path / "exports"), receiver, quantize=None)
    with mxrec.serving.LiveModel(export, tmp_path / "run", None) as model:
        assert model.step == 6
        assert_close(model.predict(id=ALL)["score"], scores(estimator))
        estimator.train(inputs(*examples(2)))
        assert model.refresh() == model.dense_step == 12
        assert_close(model.predict(id=ALL)["score"], scores(estimator))
    np.testing.assert_array_equal(started_from(export, tmp_path / "exact"), exact)
    assert warnings_logged == []

    exporter = tf.estimator.LatestExporter("latest", receiver)
    prefix = f"{estimator.model_dir}/model.ckpt-6"
    export = exporter.export(estimator, str(tmp_path / "latest"), prefix, {}, True)
    assert started_from(os.fsdecode(export), tmp_path / "rounded") == pytest.approx(exact, abs=1e-3)
    assert len(warnings_logged) == 1 and "rounded to int8" in warnings_logged[0]


def test_partitioned_cached_and_averaged_weights_follow(start, tmp_path):
    def model_fn(features, labels, mode):
        table = mxrec.get_embedding_table("item", DIM, 2 * IDS, FIRST)
        with tf.variable_scope("top", caching_device=lambda op: op.device):
            parts = tf.fixed_size_partitioner(2)
            kernel = tf.get_variable("kernel", [DIM, 3], partitioner=parts, use_resource=False)
            bias = tf.get_variable("bias", [], use_resource=True)
        rows = mxrec.embedding_lookup(table, features["id"])
        score = tf.reduce_sum(tf.matmul(rows, kernel), 1) + bias
        average = tf.train.ExponentialMovingAverage(0.5)
        if labels is None:
            names = {"top/kernel": kernel, average.average_name(bias): bias}
            saver = tf.train.Saver({**names, "global_step": tf.train.get_global_step()})
            return tf.estimator.EstimatorSpec(
                mode, {"score": score}, scaffold=tf.train.Scaffold(saver=saver)
            )
        loss = tf.reduce_mean(tf.square(score - labels))
        step = mxrec.SGDOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, None, loss, tf.group(step, average.apply([bias])))

    start()
    estimator = mxrec.estimator.Estimator(model_fn, str(tmp_path / "run"), updatable=True)
    estimator.train(inputs(*examples(1))).export_saved_model(str(tmp_path / "exports"), receiver)
    estimator.train(inputs(*examples(2)))
    with mxrec.serving.LiveModel(tmp_path / "exports", tmp_path / "run", None) as model:
        assert model.refresh() == 12
        assert_close(model.predict(id=ALL)["score"], scores(estimator))


def test_an_export_with_sorted_ids_starts_a_model(start, tmp_path):
    start()
    expected = [[key / 8, 1] if key < 6 else [FIRST] * DIM for key in ALL]
    np.testing.assert_array_equal(started_from(str(SORTED / "variables"), tmp_path), expected)


@oldest_and_newest  # Those have fsspec.
def test_an_export_with_a_sparse_input_goes_to_a_url(start, tmp_path):
    def sparse_receiver():
        ids = tf.sparse_placeholder(tf.int64, [None, None])
        return tf.estimator.export.ServingInputReceiver({"id": ids.values}, {"ids": ids})

    start()
    estimator = make(tmp_path, updatable=True).train(inputs(*examples(1)))
    base = f"memory://exports/{tmp_path.name}"
    first, second = (estimator.export_saved_model(base, sparse_receiver) for _ in range(2))
    assert first != second and first.startswith(base.encode())
    with mxrec.serving.LiveModel(first, tmp_path, None) as model:
        indices = np.stack([ALL, 0 * ALL], axis=1)
        answer = model.predict(ids_indices=indices, ids_values=ALL, ids_dense_shape=[IDS, 1])
    assert_close(answer["score"], scores(estimator))


@oldest_and_newest
def test_warm_starts_and_checkpoints_at_a_url(start, tmp_path):
    start()
    first, url = make(tmp_path / "run").train(inputs(*examples(1))), f"memory://{tmp_path.name}"
    trees.upload(tmp_path / "run", f"{url}/run")
    prefix, expected = f"{url}/run/model.ckpt-6", scores(first)
    other = make(tmp_path / "other")
    assert_close(scores(other, checkpoint_path=prefix), expected)
    export = other.export_saved_model(f"{url}/exports", receiver, checkpoint_path=prefix)
    for source in (f"{url}/run", export):
        assert_close(scores(make(tmp_path / "other", warm_start_from=source)), expected)

    second = make(tmp_path / "second", warm_start_from=tf.estimator.WarmStartSettings(prefix))
    weights = first.get_variable_value("weights")
    second.train(inputs([IDS], np.float32([FIRST * weights.sum()])), steps=1)  # With no error.
    paths.file_system(url).remove_tree(f"{url}/run")
    assert_close(scores(second), expected)  # It has its own checkpoint by now.
    with pytest.raises(ValueError, match="warm_start_from must be a checkpoint.*/run"):
        scores(make(tmp_path / "other", warm_start_from=f"{url}/run"))
