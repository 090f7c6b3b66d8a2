"""Two ranks on halves of each batch give the model that one rank gives."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
import mxrec.keras
from mxrec.keras import layers
from mxrec.keras.callbacks import Checkpoint
from tests.distributed.cases import start
from tests.distributed.launch import launch
from tests.driver import assert_close
from tests.keras_layers.any_keras import twins
from tests.keras_layers.models import assert_same_rows, rows_of, samples

IDS, LABELS = samples(1)


def bags(part):
    return tf.RaggedTensor.from_tensor(IDS[part], lengths=np.arange(16)[part] % 4)


def fit():
    rank, ranks = mxrec.get_rank_id(), mxrec.get_rank_size()
    ids = keras.Input((None,), dtype="int64", ragged=True, name="ids")
    arguments = {"optimizer": mxrec.AdagradOptimizer(0.5), "min_used_times": 2}
    sharded = layers.SquashedEmbedding(4, 64, name="sharded", **arguments)
    copied = layers.SquashedEmbedding(4, 64, name="copied", distribution_strategy="DP", **arguments)
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(rank))
    model = keras.Model(ids, dense(sharded(ids) + copied(ids)))
    model.compile(keras.optimizers.SGD(0.5, 0.9), "mse")
    own = slice(rank, None, ranks)
    batches = tf.data.Dataset.from_tensor_slices((bags(own), LABELS[own])).batch(8 // ranks)
    model.fit(batches, epochs=2, shuffle=False, verbose=0)
    return model


def outcome(model):
    rows = [rows_of(model.get_layer(name)) for name in ("sharded", "copied")]
    return rows, model(bags(slice(None))).numpy()


def two_tables(optimizer, stock=False, strategies=("MP", "DP")):
    """A model on two tables, or its oracle."""
    ids = keras.Input((3,), dtype="int64", name="ids")
    if stock:
        initializer = keras.initializers.Constant(twins.MATRIX)
        rows = [twins.Stock(4, 2, initializer)(ids) for _ in range(2)]
    else:
        each = zip("ab", strategies)
        found = {name: twins.our_layer(name=name, distribution_strategy=how) for name, how in each}
        rows = list(layers.EmbeddingCollection(found)({"a": ids, "b": ids}).values())
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.25))
    model = keras.Model(ids, dense(keras.layers.Flatten()(rows[0] * rows[1])))
    model.compile(optimizer, "mse")
    return model


def adam(option="global_clipnorm"):
    return keras.optimizers.Adam(0.1, epsilon=1.0, **{option: 1.5})


def followed(folder):
    """What models that follow their optimizer predict, by the steps that they should have taken."""
    own = slice(mxrec.get_rank_id(), None, 2)
    half, found = (twins.IDS[own], twins.LABELS[own]), {}
    model = two_tables(adam())
    mxrec.keras.export_saved_model(model, folder / "live", updatable=True)
    twins.fit(model, *half, callbacks=[Checkpoint(folder / "checkpoints")])
    found["resumed", "global_clipnorm", 2] = model(twins.IDS)
    model = keras.saving.load_model(folder / "followed.keras")
    twins.step(model, *half)
    found["loaded", "global_clipnorm", 2] = model(twins.IDS)

    model = two_tables(adam("clipvalue"), strategies=("DP", "DP"))
    twins.step(model, *half)
    model.save(folder / f"copied_{own.start}.keras")
    model = keras.saving.load_model(folder / f"copied_{own.start}.keras")
    twins.step(model, *half)
    found["saved on both", "clipvalue", 2] = model(twins.IDS)

    model = two_tables(keras.optimizers.LossScaleOptimizer(adam("clipnorm")))
    model.run_eagerly = True
    model.train_on_batch(half[0], half[1] * (1e35 if own.start else 1))  # One rank overflows.
    model.train_on_batch(*half)
    found["scaled", "clipnorm", 1] = model(twins.IDS)

    model = two_tables(keras.optimizers.SGD(), strategies=("MP", "MP"))
    model.optimizer.build(model.trainable_variables)
    graph = tf.function(twins.step).get_concrete_function(model).graph
    exchanges = [op for op in graph.get_operations() if op.type == "MxrecExchange"]
    assert len(exchanges) == 3 + 2  # The dense gradients take two.
    return {key: value.numpy() for key, value in found.items()}


def by_hand(halves, traced=False, combine=False, optimizer=keras.optimizers.SGD):
    """Two steps of a loop with an optimizer for each half of the weights, on this rank's data."""
    model = twins.around(twins.our_layer() if halves else twins.stock_layer())
    own = slice(mxrec.get_rank_id(), None, 2) if halves else slice(None)
    weights, (first, second) = model.trainable_variables, (optimizer(0.1), optimizer(0.1))
    weights[-1].assign_add([own.start or 0.0])

    def step():
        with tf.GradientTape() as tape:
            errors = model(twins.IDS[own], training=True) - twins.LABELS[own]
            loss = tf.reduce_mean(tf.square(errors))
        gradients = tape.gradient(loss, weights)
        if combine and halves:
            pairs = mxrec.distributed.allreduce_gradients(zip(gradients, weights), "mean")
            gradients = [gradient for gradient, _ in pairs]
        gradients = tf.clip_by_global_norm(gradients, 2.0)[0] if combine else gradients
        first.apply(gradients[:1], weights[:1]), second.apply(gradients[1:], weights[1:])

    step = tf.function(step, autograph=False) if traced else step
    step(), step()
    return twins.state(model)


def refuse_weights_that_drift(traced):
    weight, optimizer = keras.Variable(1.0, name="drifting"), keras.optimizers.SGD(1.0)

    def step():
        ((gradient, _),) = mxrec.distributed.allreduce_gradients([(tf.ones([]), weight)])
        optimizer.apply([gradient + mxrec.get_rank_id()], [weight])

    step = tf.function(step, autograph=False) if traced else step
    step()
    with pytest.raises((RuntimeError, tf.errors.OpError), match="drifting"):
        step()


class Late(keras.Model):
    """It makes its dense weights in its first step, and they differ by rank."""

    def __init__(self, layer, seed):
        super().__init__()
        self.layer, self.norm = layer, keras.layers.BatchNormalization(momentum=0.5)
        self.dense = keras.layers.Dense(1, "sigmoid", True, keras.initializers.GlorotUniform(seed))

    def call(self, ids):
        rows = tf.reshape(self.layer(ids), [-1, 6])
        return self.dense(rows) + 0 * self.norm(rows)[:, :1]


def logged(halves):
    """The logs of an eager `fit` and an `evaluate`, and the moving mean that they leave."""
    own = slice(mxrec.get_rank_id(), None, 2) if halves else slice(None)
    model = Late(twins.our_layer() if halves else twins.stock_layer(), own.start or 0)
    model.compile("sgd", "mse", metrics=["auc"], run_eagerly=True)
    data, batches = (twins.IDS[own], twins.LABELS[own] > 2 - 5 * (twins.IDS[own, :1] == 2)), []
    note = {"on_train_batch_end": lambda _, logs: batches.append(logs["loss"])}
    callbacks = [keras.callbacks.LambdaCallback(**note)] * (not own.start)
    logs = twins.fit(model, *data, validation_data=data, callbacks=callbacks).history
    logs = [logs[name][0] for name in ("loss", "auc", "val_loss", "val_auc")]
    assert batches == ([] if own.start else [pytest.approx(logs[0])])
    return [*logs, *model.evaluate(*data, verbose=0), *model.norm.moving_mean.numpy()]


BY_HAND = [
    {},
    {"optimizer": keras.optimizers.Adamax, "traced": True},
    {
        "optimizer": functools.partial(keras.optimizers.SGD, gradient_accumulation_steps=2),
        "traced": True,
    },
    {"combine": True},
    {"combine": True, "traced": True},
]


def start_copies_alike_under_seeds_of_their_own():
    keras.utils.set_random_seed(mxrec.get_rank_id() + 1)
    both = [layers.Embedding(2, 8, distribution_strategy=each) for each in ("DP", "MP")]
    tf.random.set_seed(None)
    for layer in both:
        rows = tf.Variable(layer(np.arange(4), training=True))
        own = rows.numpy()
        mxrec.distributed.broadcast_variables([rows, *layer.weights])
        assert own.any() and np.array_equal(own, rows)


def operated(folder):
    """One rank's change stops both, and the next day starts from this one in smaller tables."""

    def model_of(size):
        ids = keras.Input((3,), dtype="int64")
        both = [layers.Embedding(2, size, name=n, distribution_strategy=n) for n in ("MP", "DP")]
        model = keras.Model(ids, keras.layers.Flatten()(both[0](ids) + both[1](ids)))
        model.compile("sgd", "mse", run_eagerly=True)
        for layer in both:
            layer.params.upsert([0, 1], np.ones((2, 2)))
        return model, both

    for _ in range(2):  # The second run writes the same first rows, and resumes.
        twins.fit(model_of(8)[0], callbacks=[Checkpoint(folder / "monday")])
    checkpoint = Checkpoint(folder / "tuesday", start_from=folder / "monday", on_overflow="lfu")
    model, both = model_of(2)
    if mxrec.get_rank_id() == 1:
        both[0].params.remove([1])
    with pytest.raises(RuntimeError, match='"MP": the program has removed rows'):
        twins.fit(model, callbacks=[checkpoint])
    assert checkpoint.restore(model) == 0 and checkpoint.save(model) == 2
    assert [layer.params.top(9)[0].numpy().tolist() for layer in both] == [[1, 0], [1, 0]]
    assert sorted(mxrec.read_table(folder / "tuesday", "MP")[0]) == [0, 1]


def on_each_rank(folder):
    start(log_level="WARNING")
    start_copies_alike_under_seeds_of_their_own()
    own_steps = [by_hand(True, **each) for each in BY_HAND], logged(True)
    refuse_weights_that_drift(False), refuse_weights_that_drift(True)
    model = fit()
    stopping = mxrec.keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    stopping.set_model(model)
    stopping.on_train_begin()
    stopping.on_epoch_end(0, {"loss": 1.0})
    table = model.get_layer("sharded").params
    best = table.stats()
    model(bags(slice(None)) + 100, training=True)
    stopping.on_train_end()
    assert table.stats() == best
    trained = outcome(model)
    own = folder / str(mxrec.get_rank_id())
    for save in (
        lambda: model.save(f"{own}.keras"),
        lambda: model.save_weights(f"{own}.weights.h5"),
        lambda: tf.train.Checkpoint(model=model).save(str(own)),
    ):
        with pytest.raises(RuntimeError, match="only one of its shards.*EmbeddingTableSaver"):
            save()
    mxrec.keras.export_saved_model(model, folder / "export")
    outcomes = trained, outcome(keras.saving.load_model(folder / "whole.keras"))
    operated(folder)
    return outcomes, followed(folder), own_steps


def test_two_ranks_train_export_and_load_what_one_does(tmp_path):
    model = fit()
    model.save(tmp_path / "whole.keras")
    (sharded, copied), outputs = outcome(model)
    first = two_tables(adam())
    twins.step(first)
    first.save(tmp_path / "followed.keras")
    saving = Checkpoint(tmp_path / "checkpoints")
    twins.fit(two_tables(adam()), callbacks=[saving])

    def expected(option, steps):
        stock = two_tables(adam(option), stock=True)
        for _ in range(steps):
            twins.step(stock)
        return stock(twins.IDS)

    states, logs = [by_hand(False, **{**each, "traced": False}) for each in BY_HAND], logged(False)
    results = launch(2, on_each_rank, tmp_path).results()
    for rank, (outcomes, found, (own_states, own_logs)) in enumerate(results):
        for pair in zip(own_states, states):
            twins.assert_equal_states(*pair)
        assert_close(own_logs, logs)
        for (case, *oracle), predicted in found.items():
            np.testing.assert_allclose(predicted, expected(*oracle), 1e-4, err_msg=case)
        for (shard, copy), own_outputs in outcomes:
            assert_same_rows(shard, {key: sharded[key] for key in sharded if key % 2 == rank})
            assert_same_rows(copy, copied)
            assert_close(own_outputs, outputs)
    loaded = tf.saved_model.load(tmp_path / "export")
    assert_close(loaded.serve(bags(slice(None))), outputs)
    with mxrec.serving.LiveModel(tmp_path / "live", tmp_path / "checkpoints") as live:
        (served,) = live.predict(ids=twins.IDS).values()
        assert_close(served, expected("global_clipnorm", 2))
    saving.restore(first)
    twins.step(first)
    assert_close(first(twins.IDS), expected("global_clipnorm", 3))
