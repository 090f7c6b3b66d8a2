"""Keras's feature layers and optimizers in a session's graph, as in the Estimators of TF 2."""

import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

import mxrec
from mxrec import feature_column as ours
from tests.environment import HAS_KERAS_3, TENSORFLOW
from tests.feature_columns import twins
from tests.feature_columns.twins import OURS, assert_twins_train_alike, features, loss_of, stock

pytestmark = pytest.mark.skipif(not twins.HAS_FEATURE_LAYERS, reason="Keras 3 has no columns")


def optimizer(name, *arguments, **keywords):
    module = tf2.keras.optimizers.legacy if HAS_KERAS_3 else tf2.keras.optimizers
    return getattr(module, name)(*arguments, **keywords)


def test_dense_and_sequence_features(native):
    def build(side):
        dense = tf2.keras.layers.DenseFeatures(twins.every_kind(side, 1)[2:6])
        in_steps = tf2.keras.experimental.SequenceFeatures([side.embedding(side.sequence("steps"))])
        given = features(side)
        rows, (steps, lengths) = dense(given), in_steps(given)
        variables = dense.trainable_variables + in_steps.trainable_variables
        train = optimizer("Adagrad", 0.3).get_updates(loss_of(rows, steps), variables)
        return [rows, steps, lengths], train

    assert_twins_train_alike(build)


def falling():
    return tf2.keras.optimizers.schedules.ExponentialDecay(0.3, 1, 0.5)


OPTIMIZERS = {
    "SGD": lambda: optimizer("SGD", 0.3, decay=0.5, clipnorm=0.7),
    "momentum": lambda: optimizer("SGD", falling(), momentum=0.9, nesterov=True),
    "Adam": lambda: optimizer("Adam", falling(), epsilon=0.01),
    "RMSprop": lambda: optimizer("RMSprop", 0.1),
    "Ftrl": lambda: optimizer("Ftrl", 0.3, l2_shrinkage_regularization_strength=0.2),
}


def one_layer(side):
    layer = tf2.keras.layers.DenseFeatures([side.embedding(side.ids("dense"))])
    return layer, layer(features(side))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_kerass_optimizers_train_rows(native, name):
    def build(side):
        layer, rows = one_layer(side)
        # Only some have a variable besides the rows, which their count of steps must not need.
        others = [tf.Variable(1.5, use_resource=True)] if name in ("SGD", "Ftrl") else []
        loss = loss_of(rows * others[0] if others else rows)
        train = OPTIMIZERS[name]().get_updates(loss, layer.trainable_variables + others)
        return [rows, others], train

    assert_twins_train_alike(build, steps=3)


@pytest.mark.parametrize(
    "name, options, named", [("Nadam", {}, "Nadam.*Ftrl"), ("SGD", {"clipvalue": 1}, "clipvalue")]
)
def test_an_optimizer_that_cannot_train_rows_is_refused(native_sess, name, options, named):
    layer, rows = one_layer(OURS)
    train = optimizer(name, **options).get_updates(loss_of(rows), layer.trainable_variables)
    native_sess.run([tf.global_variables_initializer(), tf.tables_initializer()])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"dense_embedding.*{named}"):
        native_sess.run(train)


@pytest.mark.skipif(TENSORFLOW < (2, 0), reason="there DenseFeatures takes no `training`")
def test_training_false_is_read_only_and_no_optimizer_passes_over_it(native_sess):
    layer = tf2.keras.layers.DenseFeatures([ours.embedding_column(OURS.ids("one"), 1, 9)])
    rows = layer({"one": tf.constant([7, 8])}, training=False)
    with pytest.raises(ValueError, match="one_embedding.*training=True"):
        tf.train.AdagradOptimizer(0.1).minimize(loss_of(rows * tf.Variable(1.0)))
    trained = layer({"one": tf.constant([7])}, training=True)
    train = tf.train.AdagradOptimizer(0.1).minimize(loss_of(trained))
    native_sess.run([tf.global_variables_initializer(), tf.tables_initializer()])
    native_sess.run(train)
    assert (native_sess.run(rows)[:, 0] != 0).tolist() == [True, False]


@pytest.mark.skipif(TENSORFLOW < (2, 0), reason="there DenseFeatures takes no `training`")
def test_a_read_only_columns_table_is_searched_beside_an_optimizer(native_sess):
    column = ours.embedding_column(OURS.ids("one"), 1, 9, weights=[[1.0], [3.0]])
    tf2.keras.layers.DenseFeatures([column])({"one": tf.constant([0])}, training=False)
    query = tf.Variable([1.0])
    best = mxrec.top_k(*mxrec.get_existing_tables(), query, 1)
    train = tf.train.GradientDescentOptimizer(2.0).minimize(tf.reduce_sum(query))
    native_sess.run([tf.global_variables_initializer(), tf.tables_initializer()])
    native_sess.run(train)
    assert [each.tolist() for each in native_sess.run(best)] == [[-1], [0]]


def test_a_keras_model_without_eager_execution_is_refused(native_sess, tmp_path):
    inputs = {"one": tf2.keras.Input((1,), dtype="int64", name="one")}
    columns = [OURS.embedding(OURS.ids("one")), stock.numeric_column("one")]
    model = tf2.keras.Model(inputs, tf2.keras.layers.DenseFeatures(columns)(inputs))
    with pytest.raises(RuntimeError, match="one_embedding.*eager"):
        model.predict({"one": twins.RAW[:2]})
    with pytest.raises(RuntimeError, match="one_embedding.*eager"):
        model.get_weights()
    with pytest.raises(RuntimeError, match="one_embedding.*Saver"):
        model.save_weights(str(tmp_path / "weights"))
