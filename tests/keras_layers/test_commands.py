"""The commands on a folder of Keras's callback, and on a Keras export."""

import json

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.commands import stored
from tests.commands.conftest import erase, no_waits, run  # noqa: F401

NAMES = ["ann", "bob", "żuk", "dan", "dan", "bob", "dan"]


def build(size=10):
    from mxrec.compat.keras.versions import keras

    names = keras.Input((), dtype="string", name="names")
    rows = mxrec.keras.layers.Embedding(4, size, name="item")(names)
    model = keras.Model(names, keras.layers.Dense(1, name="score")(rows))
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("updatable", [False, True])
def test_strings_are_found_erased_and_shrunk_away(start, tmp_path, run, erase, updatable):  # noqa: F811
    start(backend="native")
    folder, model, names = tmp_path / "ckpt", build(), tf.constant(NAMES)
    callback = mxrec.keras.callbacks.Checkpoint(folder, full_every=2)
    model.fit(names, np.arange(7.0), epochs=2, callbacks=[callback], verbose=0)
    mxrec.keras.export_saved_model(model, folder / "export", updatable=updatable)
    scores, (key,) = model(names).numpy(), mxrec.string_ids(["żuk"]).numpy().tolist()
    unknown = model(tf.constant(["nobody"])).numpy()[0]

    (told,) = json.loads(run("inspect", folder, "--id", "żuk", "--strings", "--json"))["ids"]
    assert told["id"] == str(key) and [step["count"] for step in told["steps"]] == [1, 2]
    marks = stored.traces(stored.everything(folder), [key])
    assert "erased 1 id from the export" in erase(folder, ["żuk"], "--strings")
    assert stored.holding(folder, marks) == []
    scores[2] = unknown
    exported = tf.saved_model.load(str(folder / "export"))
    np.testing.assert_allclose(exported.serve(names), scores, atol=1e-6)

    run("convert", folder, tmp_path / "small", "--keep-top", 2)
    for source, size in ((folder, 10), (tmp_path / "small", 2)):
        mxrec.shutdown()
        mxrec.init()
        model = build(size)
        assert mxrec.keras.callbacks.Checkpoint(source).restore(model) == 2
        np.testing.assert_allclose(model(names), scores, atol=1e-6)
        scores[0] = unknown


def test_fit_goes_on_after_an_erase(tmp_path, erase):  # noqa: F811
    model, names, others = build(), tf.constant(NAMES), tf.constant(NAMES[3:])
    callback = mxrec.keras.callbacks.Checkpoint(tmp_path / "ckpt", full_every=5)
    model.fit(names, np.arange(7.0), epochs=1, callbacks=[callback], verbose=0)
    mxrec.keras.get_tables(model)[0].remove(["ann"])
    callback.save(model)
    erase(tmp_path / "ckpt", ["ann"], "--strings")
    model.fit(others, np.arange(4.0), initial_epoch=1, epochs=3, callbacks=[callback], verbose=0)
    ids, counts = mxrec.read_table(tmp_path / "ckpt", "item", columns=("ids", "counts"))
    ann, dan = mxrec.string_ids(["ann", "dan"]).numpy().tolist()
    assert counts[ids == dan].tolist() == [9]
    assert stored.holding(tmp_path / "ckpt", stored.traces({}, [ann])) == []
