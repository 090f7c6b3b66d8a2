"""An updatable export of a Keras model follows the callback's checkpoints, dense weights too."""

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec.compat.keras.versions import keras
from mxrec.keras import export_saved_model, layers
from mxrec.keras.callbacks import Checkpoint
from mxrec.serving import LiveModel
from mxrec.serving.follower import Follower
from tests.driver import assert_close
from tests.environment import newest_only
from tests.serving.jobs import damage

IDS = np.arange(12).reshape(4, 3)
LABELS = np.float32([[1], [0], [2], [-1]])


def fit(model, folder):
    model.fit(IDS, LABELS, verbose=0, callbacks=[Checkpoint(folder, full_every=2)])


def assert_follows(live, model):
    assert live.refresh() == live.dense_step is not None
    (served,) = live.predict(ids=IDS).values()
    assert_close(served, np.float32(model(IDS)))


class Loop(keras.layers.Layer):
    """It reads its weight inside a loop and a branch."""

    def build(self, shape):
        self.kernel = self.add_weight(name="kernel", shape=(3, shape[-1]), initializer="ones")

    def call(self, x):
        def step(at, total):
            row = tf.cond(at > 0, lambda: tf.gather(self.kernel, at), lambda: self.kernel[0] * 2)
            return at + 1, total * row

        return tf.while_loop(lambda at, _: at < 3, step, (0, x), maximum_iterations=3)[1]

    def compute_output_shape(self, shape):
        return shape


def test_the_whole_model_follows_in_both_loaders(tmp_path, capfd):
    ids, run = keras.Input((3,), dtype="int64", name="ids"), tmp_path / "run"
    rows = layers.Embedding(2, 16, name="item")(ids) + keras.layers.Embedding(12, 2)(ids)
    rows = keras.layers.Concatenate()([rows, layers.Embedding(5, 16, name="user")(ids)])
    hidden = keras.layers.BatchNormalization(momentum=0.5)(keras.layers.Flatten()(rows))
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Dropout(0.1)(Loop()(hidden))))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    export_saved_model(model, tmp_path / "export", updatable=True)
    loaded = tf.saved_model.load(str(tmp_path / "export"))

    def call(name, request):
        return loaded.signatures[name](request=tf.constant([request]))["answer"].numpy()[0]

    with LiveModel(tmp_path / "export", run, None) as live:
        assert_close(loaded.serve(IDS), model(IDS))
        fit(model, run)
        damage(run, 1, "*.npz")
        with pytest.raises(ValueError, match="keras.npz is damaged"):
            live.refresh()
        damage(run, 1, "*.npz")
        assert_follows(live, model)
        assert live.stats() == dict.fromkeys(
            ["item", "user"], {"read_lookups": 12, "read_misses": 0}
        )
    Follower(call, "it", run).refresh()
    assert_close(loaded.serve(IDS), model(IDS))
    assert "tfg" not in capfd.readouterr().err


@pytest.mark.slow
@newest_only
def test_bfloat16_weights_follow_and_a_random_generator_goes_on(tmp_path):
    ids = keras.Input((3,), dtype="int64", name="ids")
    stock = keras.layers.Embedding(12, 3, dtype="bfloat16")
    rows = layers.Embedding(8, 16, name="item", initializer="ones")(ids)
    noisy = keras.layers.Dropout(0.5, seed=1)(rows, training=True)
    model = keras.Model(ids, {"stock": keras.layers.Activation(None)(stock(ids)), "noisy": noisy})
    model.compile("sgd")
    export_saved_model(model, tmp_path / "export", updatable=True)
    model(IDS, training=True)
    stock.set_weights([np.arange(36).reshape(12, 3) / 7])
    Checkpoint(tmp_path / "run").save(model)
    with LiveModel(tmp_path / "export", tmp_path / "run", 3600) as live:
        first, second = (live.predict(ids=IDS) for _ in range(2))
    np.testing.assert_array_equal(first["stock"], model(IDS)["stock"])
    assert (first["noisy"] != second["noisy"]).any()


def towers(names=(None, None)):
    """A model, and a part of it. Its dense layers have weights of one shape."""
    ids = keras.Input((3,), dtype="int64", name="ids")
    rows = layers.SquashedEmbedding(2, 16, name="item")(ids)
    first, second = (keras.layers.Dense(1, name=name)(rows) for name in names)
    model = keras.Model(ids, first - 2 * second)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model, keras.Model(ids, second)


@pytest.mark.slow
@newest_only
def test_a_tower_takes_its_own_weights_or_none(tmp_path):
    def served(model, name, run):
        export_saved_model(model, tmp_path / name, updatable=True)
        return LiveModel(tmp_path / name, tmp_path / run, None)

    model, tower = towers()
    with served(tower, "early", "run") as live:
        fit(model, tmp_path / "run")
        with pytest.raises(ValueError, match='"dense#0/." cannot be told.*same name in both'):
            live.refresh()
    with served(tower, "late", "run") as live:
        model, tower = towers()  # A trainer that restarts, and whose layers get other names.
        fit(model, tmp_path / "run")
        assert_follows(live, tower)

    model, tower = towers(["left", "right"])
    with served(tower, "named", "other") as live:
        fit(model, tmp_path / "other")
        assert_follows(live, tower)
        with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
            mxrec.get_embedding_table("item", 2, 16)
            sess.run([tf.Variable(1.0).initializer, mxrec.get_init_hashtable_op()])
            mxrec.Saver().save(sess, tmp_path / "other/model", 5)
        with pytest.raises(ValueError, match="those of a session.*from a Keras model"):
            live.refresh()
