"""Tests on two logical CPUs, which only a process of its own can have: see `test_processes.py`."""

import pytest
import tensorflow as tf

import mxrec
from mxrec.compat.keras.versions import IS_KERAS_3, keras
from mxrec.keras import layers
from tests.driver import assert_close
from tests.keras_layers.any_keras.recommenders import train_a_model_of_tf_keras
from tests.keras_layers.any_keras.twins import (
    IDS,
    LABELS,
    around,
    assert_twins,
    fit,
    optimizers,
    our_layer,
    step,
    stock_layer,
)


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def test_two_replicas_equal_keras_on_the_whole_batch(strategy):
    stock = around(stock_layer())
    stock.compile(optimizers.Adagrad(0.5, global_clipnorm=2.0), "mse")
    with strategy.scope():
        ours = around(our_layer())
        ours.compile(optimizers.Adagrad(0.5, global_clipnorm=2.0), "mse")
    batches = tf.data.Dataset.from_tensors({"ids": IDS})
    (planned,) = mxrec.look_ahead(batches, {"ids": ours.get_layer("item").params})
    with pytest.raises(RuntimeError, match="cannot share a plan; leave out look_ahead"):
        strategy.run(lambda: ours(planned, training=True))
    fit(ours, epochs=2)
    step(stock), step(stock)
    assert_twins(ours, stock)


def test_admission_counts_all_replicas_first_and_the_model_exports(strategy, tmp_path):
    def build():
        model = around(layers.Embedding(2, 16, name="item", min_used_times=3))
        model.compile(optimizers.Nadam(0.1, clipnorm=1.0), "mse")
        return model

    one = build()
    with strategy.scope():
        two = build()
    fit(two, epochs=2)
    step(one), step(one)
    assert_twins(two, one)
    mxrec.keras.export_saved_model(two, tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(IDS), one(IDS))


def test_replicas_that_look_up_together_leave_uncounted_ids_uncounted(strategy):
    def build():
        ids, layer = (
            keras.Input(IDS.shape[1:], dtype="int64"),
            layers.SquashedEmbedding(1, 16, name="item", min_used_times=2),
        )
        model = keras.Model(ids, layer(ids) * layer(ids + 1, count=False))
        model.compile(optimizers.SGD(0.5), "mse")
        return model

    one = build()
    with strategy.scope():
        two = build()
    fit(two), step(one)
    assert_twins(two, one)
    table, asked = two.get_layer("item").params, list(range(IDS.max() + 2))
    assert list(table.describe(asked)["count"]) == [(each == IDS).sum() for each in asked]


def test_each_replica_penalizes_the_rows_that_it_reads(strategy):
    penalty = {"embeddings_regularizer": keras.regularizers.L2(0.25)}
    stock = around(stock_layer(**penalty))
    stock.compile(optimizers.SGD(0.05), "mse", run_eagerly=True)
    with strategy.scope():
        ours = around(our_layer(on_full="lru", **penalty))  # Its replicas look up together.
        ours.compile(optimizers.SGD(0.05), "mse")
    fit(ours), fit(stock)
    assert_twins(ours, stock)


def test_a_loop_of_ones_own_with_an_optimizer_in_the_layer(strategy):
    stock = around(stock_layer())
    stock.compile(optimizers.Adagrad(0.5), "mse")
    with strategy.scope():
        ours = around(our_layer(optimizer=mxrec.AdagradOptimizer(0.5)))
        ours.compile(optimizers.Adagrad(0.5), "mse")
        if IS_KERAS_3:
            ours.optimizer.build(ours.trainable_variables)

    def half_step():
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        ids, labels = (tf.constant(each)[own::2] for each in (IDS, LABELS))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(ours(ids, training=True) - labels)) / len(IDS)
        weights = ours.trainable_variables
        ours.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    tf.function(lambda: strategy.run(half_step))()
    step(stock)
    assert_twins(ours, stock)


def test_a_model_of_tf_keras_is_refused_under_keras_3():
    """It is here to keep `tf_keras` out of the main process. `recommenders.py` does as it says."""
    with pytest.raises(RuntimeError, match="set TF_USE_LEGACY_KERAS=1 in the environment"):
        train_a_model_of_tf_keras()
