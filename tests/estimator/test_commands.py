"""The commands on an Estimator's model_dir, with the exports in it."""

import json

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from tests.commands import stored
from tests.commands.conftest import erase, no_waits, run  # noqa: F401
from tests.commands.stored import BIG
from tests.commands.test_erase_exports import assert_serves_all_but, served

FIRST = BIG[:6], np.float32(np.random.RandomState(0).randn(6, 4))


def model_fn(features, mode, params):
    table = mxrec.get_embedding_table("item", 4, params["size"], weights=params.get("weights"))
    scale = tf.get_variable(
        "scale", [4], initializer=tf.ones_initializer(), partitioner=tf.fixed_size_partitioner(2)
    )
    rows = mxrec.embedding_lookup(table, features["ids"]) * scale
    loss = tf.reduce_sum(tf.square(rows - 1))
    train = (
        mxrec.AdamOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        if mode == "train"
        else None
    )
    return tf.estimator.EstimatorSpec(mode, {"item": rows}, loss, train)


def batches(ids):
    """From a generator, so that the ids are no constants of the graph."""
    return lambda: tf.data.Dataset.from_generator(
        lambda: [{"ids": ids}], {"ids": tf.int64}, {"ids": [None]}
    )


def test_a_model_dir_is_erased_from_shrunk_and_trained_on(start, tmp_path, run, erase):  # noqa: F811
    start(backend="native")
    folder = tmp_path / "model"
    estimator = tf.estimator.Estimator(model_fn, str(folder), params={"size": 9, "weights": FIRST})
    estimator.train(batches([*BIG[:3], BIG[2]]))
    inputs = tf.estimator.export.build_raw_serving_input_receiver_fn
    with tf.Graph().as_default():
        receiver = inputs({"ids": tf.placeholder(tf.int64, [None])})
    export = estimator.export_saved_model(str(folder / "export"), receiver).decode()
    before, rows = stored.everything(folder), served(export, BIG[:6])
    assert json.loads(run("inspect", folder, "--top", 1, "--json"))["top"][0]["id"] == str(BIG[2])

    erase(folder, BIG[:1])
    assert stored.everything(folder) == stored.without(before, BIG[:1])
    assert stored.holding(folder, stored.traces(before, BIG[:1])) == []
    assert_serves_all_but([0], rows, served(export, BIG[:6]), default=0)
    predicted = [each["item"] for each in estimator.predict(batches(BIG[:6]))]
    assert_serves_all_but([0], rows, {"item": np.array(predicted)}, default=0)

    run("convert", folder, tmp_path / "small", "--keep-top", 2)
    small = tf.estimator.Estimator(model_fn, str(tmp_path / "small"), params={"size": 2})
    for each in (estimator, small):
        each.train(batches(BIG[1:3]))
    kept, whole = (stored.everything(each)[2, "item"]["rows"] for each in (small.model_dir, folder))
    assert [kept[key]["values"] for key in BIG[1:3]] == [whole[key]["values"] for key in BIG[1:3]]
