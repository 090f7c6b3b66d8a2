"""`TopK`, `count=False` and `sample` in Keras models."""

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec.compat.keras.versions import keras
from mxrec.keras import get_tables, layers
from tests.driver import assert_close
from tests.environment import TENSORFLOW
from tests.keras_layers.any_keras.twins import optimizers
from tests.retrieval.cases import assert_same, best, small_numbers

ROWS = small_numbers(0, 40, 3)
SEEN = np.int64([[1, 2], [7, 99], [30, 31]])


def test_a_model_with_top_k_is_copied_saved_and_exported_and_follows_its_rows(tmp_path):
    items = layers.SquashedEmbedding(3, 64, name="item", weights=ROWS)
    seen = keras.Input((2,), dtype="int64", name="seen")
    model = keras.Model(seen, layers.TopK(items, 5)(items(seen, count=False), exclude=seen))
    rows = dict(enumerate(ROWS))

    def expected():
        queries = [sum(rows.get(key, 0) for key in own) for own in SEEN]
        return best(rows, queries, 5, SEEN)

    assert_same(model.predict(SEEN, verbose=0), expected())
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    copies = [copy]
    if TENSORFLOW >= (2, 16):
        model.save(tmp_path / "model.keras")
        copies.append(keras.models.load_model(tmp_path / "model.keras"))
    for each in copies:
        assert len(get_tables(each)) == 1 and get_tables(each) != [items.params]
        assert_same(each(SEEN), expected())

    mxrec.keras.export_saved_model(model, tmp_path / "export", updatable=True)
    assert b"Mxrec" not in (tmp_path / "export" / "saved_model.pb").read_bytes()
    rows[500] = rows[2] = 5 * ROWS[7]
    items.params.upsert([500, 2], [rows[2]] * 2)
    mxrec.EmbeddingTableSaver([items.params]).save(None, tmp_path / "run", 1)
    with mxrec.serving.LiveModel(tmp_path / "export", tmp_path / "run") as live:
        given = live.predict(seen=SEEN)
    assert_same([given["output_0"], given["output_1"]], expected())
    assert_same(model(SEEN), expected())

    items.trainable = False
    assert model.trainable_weights == []
    with pytest.raises(ValueError, match="table must be one of mxrec's embedding layers"):
        layers.TopK(keras.layers.Dense(1), 5)
    with pytest.raises(ValueError, match='table "item": k must be an integer from 1'):
        layers.TopK(items, 0)


def test_histories_and_negatives_train_in_fit_and_are_not_counted():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.items = layers.Embedding(1, 64, initializer="zeros", min_used_times=2)
            self.features = layers.EmbeddingCollection({"a_seen": self.items, "item": self.items})

        def call(self, ids, training=False):
            found = self.features(ids, training=training, count={"a_seen": False})
            drawn, _ = self.items.params.sample(3)
            negatives = self.items(drawn, training=training, count=False)
            return found["item"] + 10 * found["a_seen"] + 100 * tf.reduce_sum(negatives)

    model = Model()
    model.compile(optimizers.SGD(1.0), lambda _, outputs: -tf.reduce_sum(outputs))
    ids = {"item": np.int64([5, 6, 5, 5]), "a_seen": np.int64([6, 6, 5, 7])}
    model.fit(ids, np.zeros(4), batch_size=1, shuffle=False, verbose=0)
    keys, rows = model.items.params.export()
    assert keys.numpy().tolist() == [5]
    assert_close(rows, [[2 + 10 + 600]])
    assert model.items.params.describe([5, 6, 7])["count"].numpy().tolist() == [3, 1, 0]
