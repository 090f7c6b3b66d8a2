"""A model of Keras 2 with columns trains as on TensorFlow's own, and keeps its rows."""

import re

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import feature_column as ours
from mxrec.compat.keras.models import HAS_KERAS_FILES
from mxrec.compat.keras.versions import keras
from tests.environment import ROOT, newest_only
from tests.feature_columns import twins
from tests.feature_columns.twins import OURS, RAW, STOCK, assert_alike, features, stock

LABELS = np.array([[1.0], [0.0], [2.0], [-1.0], [0.5]], np.float32)


def head(inputs):
    kernel = keras.initializers.Constant(twins.matrix("kernel", (inputs, 1)).tolist())
    return keras.layers.Dense(1, kernel_initializer=kernel)


class Subclassed(keras.Model):
    def __init__(self, side):
        super().__init__()
        self.dense = keras.layers.DenseFeatures(twins.every_kind(side, 2)[::5])
        self.steps = keras.experimental.SequenceFeatures([side.embedding(side.sequence("steps"))])
        self.head = head(3 * twins.DIM)

    def call(self, given):
        steps, lengths = self.steps(given)
        mean = tf.reduce_sum(steps, 1) / tf.cast(lengths + 1, tf.float32)[:, None]
        return self.head(tf.concat([self.dense(given), mean], 1))


def test_fit_gives_the_numbers_of_tensorflows_columns(native, tmp_path):
    def trained(side):
        model = Subclassed(side)
        model.compile(keras.optimizers.Adagrad(0.3), "mse")
        model.fit(tf.data.Dataset.from_tensors((features(side), LABELS)), epochs=3, verbose=0)
        return model

    model, expected = trained(OURS), trained(STOCK)(features(STOCK, 1)).numpy()
    assert_alike(model(features(OURS, 1)).numpy(), expected)

    model.save_weights(str(tmp_path / "weights"))
    unbuilt = Subclassed(OURS)
    unbuilt.load_weights(str(tmp_path / "weights")).expect_partial()
    assert_alike(unbuilt(features(OURS, 1)).numpy(), expected)

    mxrec.keras.export_saved_model(model, str(tmp_path / "export"))
    served = tf.saved_model.load(str(tmp_path / "export"))
    assert_alike(served.serve(features(OURS, 1)).numpy(), expected)


def functional(**options):
    """`item` and `seen` share a table across two layers, and `word` has one in each."""
    inputs = {key: keras.Input((2,), dtype="int64", name=key) for key in ("item", "seen")}
    inputs["word"] = keras.Input((1,), dtype="string", name="word")
    ids = [ours.categorical_column_with_ids(key) for key in ("item", "seen")]
    item, seen = ours.shared_embedding_columns(ids, 2, 50, **options)
    word = ours.embedding_column(ours.categorical_column_with_ids("word", tf.string), 1, 50)
    left = keras.layers.DenseFeatures([item, word], name="left")
    right = keras.layers.DenseFeatures([seen, word])
    model = keras.Model(inputs, head(6)(keras.layers.concatenate([left(inputs), right(inputs)])))
    model.compile("sgd", "mse")
    return model


def batch(ids=RAW[:2]):
    words = tf.constant([["Heat"], [""]])
    return {"item": np.array([ids, ids]), "seen": np.array([[ids[0], -1], RAW[2:4]]), "word": words}


def sizes(model):
    return [int(table.size()) for table in mxrec.keras.get_tables(model)]


def test_copies_and_files_have_the_rows_and_share_as_the_model_does(native, tmp_path):
    model = functional(regularizer=keras.regularizers.L2(0.1), initializer=tf.ones_initializer())
    model.train_on_batch(batch(), LABELS[:2])
    assert sorted(sizes(model)) == [1, 1, 4]
    expected = model(batch()).numpy()
    model(batch(RAW[4:6]))
    assert sorted(sizes(model)) == [1, 1, 4]

    clone = keras.models.clone_model(model)
    assert sizes(clone) == [0, 0, 0]
    clone.set_weights(model.get_weights())
    copies = [clone]
    if HAS_KERAS_FILES:
        model.save(str(tmp_path / "model.keras"))
        copies.append(keras.models.load_model(str(tmp_path / "model.keras")))
    before = sizes(model)
    for each in [*copies, model]:
        assert sizes(each) == before
        assert_alike(each(batch()).numpy(), expected)
        # The initializer and the regularizer have come along: these are two new rows of ones.
        each({**batch(RAW[4:6]), "seen": np.full((2, 2), -1)}, training=True)
        assert sum(each.losses).numpy() == pytest.approx(0.4)


@newest_only  # An older Keras cannot load such a model, whatever its columns.
def test_a_model_that_declares_no_inputs_comes_back_from_its_file(native, tmp_path):
    layer = keras.layers.DenseFeatures([ours.embedding_column(OURS.ids("item"), 2, 50)])
    model, given = keras.Sequential([layer]), {"item": RAW[:4, None]}
    expected = model(given, training=True).numpy()
    model.save(str(tmp_path / "model.keras"))
    assert_alike(keras.models.load_model(str(tmp_path / "model.keras"))(given).numpy(), expected)
    assert expected.all()


def test_a_graphs_model_can_be_called_after_an_eager_one_with_a_regularizer(native):
    keras.layers.DenseFeatures([OURS.embedding(OURS.ids("one"), regularizer=tf.nn.l2_loss)])
    with tf.Graph().as_default():
        assert keras.Sequential([head(2)])(tf.ones([3, 2])).shape == (3, 1)


def test_formats_that_cannot_hold_rows_raise(native, tmp_path):
    model = functional()
    with pytest.raises(ValueError, match="rows behind"):
        model.save(str(tmp_path / "model.h5"))
    with pytest.raises(Exception, match="export_saved_model"):
        model.save(str(tmp_path / "saved"))


def test_a_frozen_layer_keeps_its_rows(native):
    model = functional()
    model.get_layer("left").trainable = False
    model.compile("sgd", "mse", run_eagerly=True)
    model.train_on_batch(batch(), LABELS[:2])
    found = {table.name: int(table.size()) for table in mxrec.keras.get_tables(model)}
    assert found["left.word_embedding"] == 0 and found["item_seen_shared_embedding"] == 3


def test_ids_through_an_input_of_floats_and_input_layer_are_refused(native):
    column = OURS.embedding(OURS.ids("one"))
    with pytest.raises(ValueError, match="one.*int64, got float32"):
        keras.layers.DenseFeatures([column])({"one": keras.Input((1,))})
    with pytest.raises(RuntimeError, match="one_embedding.*DenseFeatures"):
        stock.input_layer({"one": [1]}, [column])
    with pytest.raises(RuntimeError, match="one.*DenseFeatures"):
        stock.linear_model({"one": [1]}, [OURS.ids("one")])


def test_the_guides_example_runs(native, tmp_path, monkeypatch):
    """The manual's own test has Keras 3 wherever it runs examples of Keras."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "feature-columns.md").read_text(encoding="utf-8")
    (example,) = (each for each in re.findall(r"(?ms)^```py\n(.*?)^```$", page) if "keras" in each)
    exec(example, {})
    assert tf.saved_model.contains_saved_model("export")
