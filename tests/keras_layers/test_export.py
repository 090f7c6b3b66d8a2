"""An exported Keras model gives the model's outputs in a process without mxrec."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec.keras import export_saved_model, layers
from mxrec.serving.follower import Follower
from tests.driver import assert_close
from tests.keras_layers.models import (
    GRADIENT,
    IDS,
    OTHER_IDS,
    TwoFeatures,
    assert_took,
    compiled,
    modulo_three,
    on_ids,
    regression,
    rows_of,
    samples,
    sgd_layer,
    train,
)
from tests.serving.stock import Request, serve, stored_variables


def every_form():
    """A model on dense, ragged, sparse and string inputs, whose table knows some of their ids."""
    table = {"default_value": 2.0, "max_norm": 1.0, "initializer": keras.initializers.HeNormal()}
    plain = layers.Embedding(2, 8, padding_id=5, **table)
    pooled = layers.SquashedEmbedding(2, table=plain.params, combiner="sqrtn")
    fields = layers.FieldWiseEmbedding(2, 3, modulo_three, table=plain.params, combiner="max")
    plain(IDS, training=True)
    inputs = {
        "dense": keras.Input((3,), dtype="int64", name="dense"),
        "ragged": keras.Input((None,), dtype="int64", ragged=True, name="ragged"),
        "sparse": keras.Input((None,), dtype="int64", sparse=True, name="sparse"),
        "word": keras.Input((1,), dtype="string", name="word"),
    }
    word = keras.layers.StringLookup(vocabulary=list("abcdefg"))(inputs["word"])
    outputs = {
        "plain": keras.layers.Dense(1)(plain(inputs["dense"])),
        "pooled": pooled(inputs["ragged"]) + pooled(word),
        "fields": fields(inputs["sparse"]),
    }
    return keras.Model(inputs, outputs)


@pytest.mark.slow
def test_exports_give_the_outputs_of_their_models_without_mxrec(tmp_path):
    sequential, functional, subclassed = regression(), every_form(), TwoFeatures()
    train(sequential, 1)
    features = {"ids": OTHER_IDS, "scale": np.float32([[0.5], [2]])}
    subclassed({"ids": IDS[:1], "scale": features["scale"][:1]}, training=True)
    ragged = tf.ragged.constant([[7, 99, -3], []], tf.int64)
    sparse, word = ragged.to_sparse(), np.array([["g"], ["z"]], object)
    forms = {"ragged": ragged, "sparse": sparse}
    forms.update(dense=tf.constant(OTHER_IDS), word=tf.constant(word))
    pieces = {
        "dense": OTHER_IDS,
        "word": word,
        "ragged_values": ragged.values.numpy(),
        "ragged_row_splits_0": ragged.row_splits.numpy(),
        **{f"sparse_{k}": getattr(sparse, k).numpy() for k in ("indices", "values", "dense_shape")},
    }
    ids = samples(2)[0]
    for name, model in {"a": sequential, "b": functional, "c": subclassed}.items():
        export_saved_model(model, tmp_path / name)
    requests = [("a", {"ids": ids}), ("b", pieces), ("c", features)]
    answers = serve([Request(tmp_path / name, feeds) for name, feeds in requests])
    expected = [
        {"output_0": sequential(ids)},
        functional(forms),
        {"output_0": subclassed(features)},
    ]
    for ways, outputs in zip(answers, expected):
        for answer in ways:
            assert answer.keys() == outputs.keys()
            for key in outputs:
                assert_close(answer[key], outputs[key])

    loaded = tf.saved_model.load(tmp_path / "b")
    assert_close(loaded.serve(forms)["fields"], expected[1]["fields"])
    size = len(rows_of(sequential.layers[0]))
    table = [[size * 3 // 4 + 5], [size + 1], [size + 2, 4]]  # Its directory, ids and rows.
    assert stored_variables(tmp_path / "a") == sorted([[1], [4, 1], *table])


def test_an_updatable_export_follows_the_layers_saves(tmp_path, capfd):
    ids = keras.Input((), dtype="int64", name="ids")
    layer = layers.Embedding(2, 16, name="item", weights=([7, 8], [[1.0, 2.0], [3.0, 4.0]]))
    model, saver = keras.Model(ids, {"rows": layer(ids)}), mxrec.EmbeddingTableSaver([layer.params])
    saver.save(None, tmp_path / "ckpt", 1)
    (tmp_path / "notes").write_text("warm up")
    options = {"quantize": "bfloat16", "assets_extra": {"notes": tmp_path / "notes"}}
    export_saved_model(model, tmp_path / "export", updatable=True, **options)
    assert (tmp_path / "export/assets.extra/notes").read_text() == "warm up"
    loaded, asked = tf.saved_model.load(str(tmp_path / "export")), np.int64([7, 8, 9])

    def call(name, request):
        return loaded.signatures[name](request=tf.constant([request]))["answer"].numpy()[0]

    with mxrec.serving.LiveModel(tmp_path / "export", tmp_path / "ckpt", None) as live:
        assert live.step == 1
        for step in (2, 3, 4):
            layer.params.upsert([9], [[step, 0.5]])
            layer.params.remove([8])
            saver.save(None, tmp_path / "ckpt", step, incremental=step != 3)
            assert live.refresh() == Follower(call, "it", tmp_path / "ckpt").refresh() == step
            for rows in (live.predict(ids=asked)["rows"], loaded.serve(asked)["rows"]):
                assert_close(rows, [[1, 2], [0, 0], [step, 0.5]])
    assert "error: " not in capfd.readouterr().err  # From TensorFlow's optimizer.


class Traced(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    @tf.function(autograph=False)
    def look_up(self, ids):
        return mxrec.embedding_lookup(self.layer.params, ids, training=False)

    def call(self, ids, training=False):
        return self.layer(ids) + self.look_up(ids)


def test_an_export_is_of_its_moment_and_the_model_trains_on(tmp_path):
    model = compiled(Traced(sgd_layer()))
    with pytest.raises(ValueError, match="call it once, or pass input_signature"):
        export_saved_model(model, tmp_path)
    model.train_on_batch(IDS, GRADIENT)
    before = model(IDS)
    export_saved_model(model, tmp_path, tf.TensorSpec([None, None], tf.int64, "items"))
    model.train_on_batch(IDS, GRADIENT)
    assert_took(model.layer, (IDS, 2 * GRADIENT))
    assert_close(model(IDS), 2 * before)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.signatures["serving_default"](items=IDS)["output_0"], before)


def test_a_model_that_calls_a_table_method_is_refused(tmp_path):
    layer = sgd_layer()
    sized = keras.layers.Lambda(lambda rows: rows * tf.cast(layer.params.size(), tf.float32))
    with pytest.raises(ValueError, match="MxrecStats"):
        export_saved_model(on_ids(layer, sized), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_the_export_of_keras_takes_its_kinds_of_signature_and_no_other_format(tmp_path):
    model = on_ids(sgd_layer(weights=([7], [[1.0, 2.0]])))
    spec = keras.InputSpec("int64", (None, 3), name="items")
    model.export(tmp_path / "a", input_signature=[spec], verbose=False)
    loaded = tf.saved_model.load(tmp_path / "a")
    assert_close(loaded.signatures["serving_default"](items=IDS)["output_0"], model(IDS))
    with pytest.raises(ValueError, match="tf_saved_model.*onnx"):
        model.export(tmp_path / "b", "onnx")
    with pytest.raises(RuntimeError, match="mxrec.keras.export_saved_model"):
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", model.call, [tf.TensorSpec([None, 3], tf.int64)])
        archive.write_out(str(tmp_path / "c"), verbose=False)


class Vocabularies(keras.Model):
    def __init__(self):
        super().__init__()
        self.words = {"a": keras.layers.StringLookup(vocabulary=["x", "y"])}
        pairs = tf.lookup.KeyValueTensorInitializer(["y"], np.int64([2]))
        self.tables = [{"b": tf.lookup.StaticVocabularyTable(pairs, 1)}]
        self.layer = layers.Embedding(1, 8, weights=[[0.0], [10.0], [20.0]])

    def call(self, words):
        return self.layer(self.words["a"](words)) + self.layer(self.tables[0]["b"].lookup(words))


def test_an_export_finds_the_vocabularies_in_dicts_and_lists(tmp_path):
    model, words = Vocabularies(), tf.constant(["x", "y", "z"])
    model(words)
    export_saved_model(model, tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(words), [[20], [40], [10]])
