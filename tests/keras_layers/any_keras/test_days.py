"""The `Checkpoint` callback from one day to the next, and changes that are made by hand."""

import shutil

import numpy as np
import pytest

import mxrec
from mxrec.compat.keras.versions import keras
from mxrec.keras.callbacks import Checkpoint
from tests.keras_layers.any_keras.twins import (
    IDS,
    MATRIX,
    around,
    assert_twins,
    fit,
    optimizers,
    our_layer,
    step,
    twins,
)


def adam_twins():
    return twins(lambda: optimizers.Adam(0.1), run_eagerly=True)


def table_of(model):
    return model.get_layer("item").params


def test_each_day_goes_on_from_the_last_and_resumes_its_own(tmp_path, warnings_logged):
    def day(name, epochs, start_from=None):
        model, _ = adam_twins()
        checkpoint = Checkpoint(tmp_path / name, full_every=9, start_from=start_from)
        fit(model, initial_epoch=checkpoint.restore(model), epochs=epochs, callbacks=[checkpoint])
        return model

    monday = tmp_path / "monday"
    with pytest.raises(ValueError, match="no checkpoint.*start_from=None"):
        day("tuesday", 1, monday)
    with pytest.raises(ValueError, match="start_from must be another folder"):
        day("monday", 1, f"{monday}/")
    day("monday", 2)
    day("monday", 2)
    assert "no step" in warnings_logged.pop()
    day("tuesday", 1, monday)  # It is cut short, and then finished.
    shutil.rmtree(monday)
    model = day("tuesday", 2, monday)
    following = Checkpoint(tmp_path / "wednesday", start_from=tmp_path / "tuesday")
    fit(model, callbacks=[following])

    new, stock = adam_twins()
    fit(new, callbacks=[Checkpoint(tmp_path / "thursday", start_from=tmp_path / "wednesday")])
    for _ in range(6):
        step(stock)
    assert_twins(new, stock)
    assert warnings_logged == []

    other, _ = adam_twins()
    step(other)
    with pytest.raises(RuntimeError, match=r"not from start_from.*restore\(model\)"):
        fit(other, callbacks=[following])
    assert following.restore(other) == 1


def test_a_new_day_may_add_a_table_and_shrink_another(tmp_path):
    def model_of(*layers):
        ids = keras.Input((3,), dtype="int64")
        rows = keras.layers.Flatten()(sum(layer(ids) for layer in layers))
        model = keras.Model(ids, keras.layers.Dense(1)(rows))
        model.compile(optimizers.Adam(0.1), "mse", run_eagerly=True)
        return model

    first = model_of(our_layer())
    fit(first, callbacks=[Checkpoint(tmp_path / "1")])
    small, new = (mxrec.keras.layers.Embedding(2, 2, name=name) for name in ("film", "genre"))
    second = model_of(small, new)
    changes = {"missing": "empty", "rename": {"film": "item"}, "on_overflow": "lfu"}
    assert Checkpoint(tmp_path / "2", start_from=tmp_path / "1", **changes).restore(second) == 0
    assert [layer.params.top(9)[0].numpy().tolist() for layer in (small, new)] == [[1, 0], []]
    np.testing.assert_array_equal(small(np.arange(2)), first.get_layer("item")(np.arange(2)))
    assert int(second.optimizer.iterations.numpy()) == 1

    wider = keras.Model(first.input, keras.layers.Dense(5)(our_layer()(first.input)))
    with pytest.raises(ValueError, match=r"EmbeddingTableSaver\(mxrec.keras.get_tables"):
        Checkpoint(tmp_path / "1").restore(wider)
    mxrec.EmbeddingTableSaver(mxrec.keras.get_tables(wider)).load(None, tmp_path / "1")
    np.testing.assert_array_equal(wider.get_layer("item")(IDS), first.get_layer("item")(IDS))


def test_dense_layers_keep_their_weights_when_a_new_feature_reorders_them(tmp_path):
    def towers(has_genre):
        ids = keras.Input((3,), dtype="int64")
        rows = keras.layers.Flatten()(our_layer()(ids))
        dense = [keras.layers.Dense(1), keras.layers.Dense(1)]
        left, right = (layer(rows) for layer in dense)
        if has_genre:
            genre = mxrec.keras.layers.SquashedEmbedding(1, 8, name="genre")
            right = keras.layers.Add()([right, genre(ids)])
        model = keras.Model(ids, keras.layers.Subtract()([left, right]))
        model.compile(optimizers.Adam(0.1), "mse", run_eagerly=True)
        return model

    first, second = towers(False), towers(True)
    fit(first, callbacks=[Checkpoint(tmp_path)])
    with pytest.raises(ValueError, match='another order.*optimizer_state="reset"'):
        Checkpoint(tmp_path, missing="empty").restore(second)
    Checkpoint(tmp_path, missing="empty", optimizer_state="reset").restore(second)
    np.testing.assert_array_equal(second(IDS), first(IDS))


CHANGES = {
    "remove": lambda model: table_of(model).remove([1]),
    "clear": lambda model: table_of(model).clear(),
    "upsert": lambda model: table_of(model).upsert([1], [[7.0, 7.0]]),
    "set_weights": lambda model: model.set_weights(around(our_layer()).get_weights()),
    "dense": lambda model: model.layers[-1].set_weights([np.ones((6, 1)), np.ones(1)]),
}


def test_fit_undoes_no_change_and_save_stores_it(tmp_path):
    fit(adam_twins()[0], epochs=2, callbacks=[Checkpoint(tmp_path)])
    for change in CHANGES.values():
        model, checkpoint = adam_twins()[0], Checkpoint(tmp_path)
        change(model)
        with pytest.raises(RuntimeError, match=r'"(item|dense.*)".*restore\(model\) before'):
            fit(model, callbacks=[checkpoint])
        with pytest.raises(RuntimeError, match=r"restore\(model\) first"):
            checkpoint.save(model)
    assert checkpoint.restore(model) == 2
    table_of(model).remove([1])
    assert Checkpoint(tmp_path).save(model) == 2
    assert sorted(mxrec.read_table(tmp_path, "item")[0]) == [0, 2, 3]
    assert checkpoint.restore(model) == 2
    with pytest.raises(ValueError, match="compile the model"):
        checkpoint.save(around(our_layer()))


def test_a_job_that_writes_its_first_rows_by_hand_resumes(tmp_path):
    def run(rows):
        model = around(our_layer(weights=None))
        model.compile(optimizers.Adam(0.1), "mse", run_eagerly=True)
        table_of(model).remove([])
        model.layers[-1].set_weights(model.layers[-1].get_weights())
        table_of(model).upsert(np.arange(4), rows)
        fit(model, callbacks=[Checkpoint(tmp_path)])
        return model

    _, stock = adam_twins()
    for _ in range(3):
        step(stock)
        assert_twins(run(MATRIX), stock)
    with pytest.raises(RuntimeError, match="has written rows"):
        run(MATRIX[::-1])
