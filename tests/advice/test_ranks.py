"""The advice that needs two ranks works. All of it shares one launch."""

import gc
import os
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec.keras import Optimizer, callbacks
from tests.advice.following import advised, follow, quiet
from tests.distributed.cases import held, session, start
from tests.distributed.launch import launch
from tests.driver import Driver, assert_close
from tests.keras_layers.any_keras.twins import (
    IDS,
    LABELS,
    MATRIX,
    around,
    assert_twins,
    fit,
    our_layer,
    step,
    stock_layer,
)
from tests.serving.stock import by_session


def join_once_nothing_is_in_the_way():
    """A process joins only once, so all that can prevent it shares one remedy."""
    with mock.patch.dict(os.environ, PMIX_RANK="1", clear=True), advised("with mpirun, mpiexec"):
        start()
    sizes = {name: "3" for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE") if name in os.environ}
    with mock.patch.dict(os.environ, sizes):
        start()
    with advised("of 2; start the job with"):
        mxrec.distributed.barrier()
    start()
    with mock.patch.dict(sys.modules, mpi4py=None), advised("pip install mpi4py mpich"):
        mxrec.distributed.barrier()
    with mock.patch("mpi4py.MPI.Query_thread", return_value=0), advised("thread_level at"):
        mxrec.distributed.barrier()
    assert mxrec.distributed.allreduce(1.0, "sum") == 2


def save_and_load(folder, size=6, own_folder=False):
    rank, ids, rows = mxrec.get_rank_id(), [0, 2, 4], [[1], [2], [3]]
    with session() as sess:
        old = Driver(sess, 1, 6, weights=(ids, rows))
        where = folder / str(rank * own_folder)
        mxrec.EmbeddingTableSaver([old.table]).save(sess, where, 1)
    with session() as sess:
        new = Driver(sess, 1, size)
        mxrec.EmbeddingTableSaver([new.table]).load(sess, where)
        new.assert_holds(held(dict(zip(ids, rows)), "MP"))


def export(folder, summed):
    with session() as sess:
        value = tf.compat.v1.placeholder(tf.float32, [])
        output = mxrec.distributed.allreduce(2 * value) if summed else 2 * value
        mxrec.export_saved_model(sess, folder / "export", {"x": value}, {"y": output})
    assert by_session(folder / "export", {"x": 3.0})["y"] == 6


def trained(_, **arguments):
    rank, ours, stock = mxrec.get_rank_id(), around(our_layer(**arguments)), around(stock_layer())
    ours.compile(keras.optimizers.SGD(0.05), "mse", run_eagerly=True)
    stock.compile(keras.optimizers.SGD(0.05), "mse")
    ours.train_on_batch(IDS[rank::2], LABELS[rank::2]), step(stock)
    assert_twins(ours, stock)
    return ours


def weighted(_, class_weight=None):
    own, labels = slice(mxrec.get_rank_id(), None, 2), np.float32(LABELS > 0)
    layer, weights = our_layer(), 1 + 2 * labels[:, 0]
    ids = keras.Input((3,), dtype="int64", name="ids")
    model = keras.Model({"ids": ids}, keras.layers.Flatten()(layer(ids)))
    model.compile(
        keras.optimizers.SGD(1.0),
        lambda _, rows: tf.reduce_sum(rows, 1),
        run_eagerly=True,
    )
    columns = {"ids": IDS[own]}, labels[own], weights[own]
    data = tf.data.Dataset.from_tensors(columns[:2] if class_weight else columns)
    plans = mxrec.look_ahead(data, {"ids": layer.params})
    model.fit(plans, verbose=0, shuffle=False, class_weight=class_weight)
    sums = np.bincount(IDS.ravel(), weights.repeat(3)) / len(IDS)
    assert_close(layer(np.arange(4)), MATRIX - sums[:, None])


def reduce_by_hand(_, reduce):
    layer = our_layer(weights=np.zeros((4, 2)), optimizer=mxrec.SGDOptimizer(1.0))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(np.int64([1]), training=True)) * (mxrec.get_rank_id() + 1)
    weights = layer.trainable_variables
    pairs = reduce(list(zip(tape.gradient(loss, weights), weights)))
    keras.optimizers.SGD().apply_gradients(pairs)
    assert_close(layer(np.int64([1])), [[-3, -3]])


def choose_an_op(_, ops):
    layer, dense = our_layer(weights=np.zeros((4, 2))), keras.Variable(0.0)
    optimizer = keras.optimizers.SGD(1.0)
    for op in ops:
        optimizer = Optimizer(optimizer, op)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(np.int64([1]), training=True)) + dense
            loss *= mxrec.get_rank_id() + 1
        weights = [*layer.trainable_variables, dense]
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    assert_close([*layer(np.int64([1]))[0], dense.numpy()], [{"mean": -3, "sum": -6}[op]] * 3)


def save_a_model(folder):
    model = trained(folder)
    with advised("save the model with mxrec.keras.callbacks.Checkpoint, or its tables alone"):
        model.save_weights(folder / f"{mxrec.get_rank_id()}.weights.h5")
    fit(model, callbacks=[callbacks.Checkpoint(folder / "model")])
    mxrec.EmbeddingTableSaver(mxrec.keras.get_tables(model)).save(None, folder / "tables", 1)
    whole, rows = (around(our_layer(weights=None)) for _ in range(2))
    callbacks.Checkpoint(folder / "model").restore(whole)
    mxrec.EmbeddingTableSaver(mxrec.keras.get_tables(rows)).load(None, folder / "tables")
    assert_twins(whole, model)
    assert_close(rows.get_layer("item")(IDS), model.get_layer("item")(IDS))


def on_each_rank(folder):
    gc.freeze()  # As `conftest.py` does.
    join_once_nothing_is_in_the_way()
    rows = [
        (save_and_load, "use a file system that all ranks have mounted", {"own_folder": True}, {}),
        (save_and_load, "raise device_vocabulary_size to at least 6", {"size": 4}, {"size": 6}),
        (export, "export the tensor that it is given", {"summed": True}, {"summed": False}),
        (weighted, "put sample weights in the dataset", {"class_weight": {0: 1, 1: 3}}, {}),
        (
            choose_an_op,
            'op="sum"; pass that again',
            {"ops": ("sum", "mean")},
            {"ops": ("sum",) * 2},
        ),
        (
            trained,
            'with mpiexec, and pass distribution_strategy="MP" or "DP"',
            {"distribute_strategy": object},
            *({"distribution_strategy": each} for each in ("MP", "DP")),
        ),
    ]
    for number, (scenario, *row) in enumerate(rows):
        follow(scenario, folder / str(number), *row)
    start()
    for arguments in ({"devices": ["/GPU:0"]}, {"mpi_size": 3}):  # `trained` has followed these.
        with advised("start one process for each shard with mpiexec"):
            our_layer(**arguments)
    with mock.patch.object(type(tf.distribute.get_strategy()), "num_replicas_in_sync", 2), advised(
        "Start one process for each with mpiexec"
    ):
        our_layer()
    with advised("Across ranks, use mxrec.distributed.allreduce_gradients"):
        reduce_by_hand(
            folder, lambda pairs: [(mxrec.distributed.allreduce(g), w) for g, w in pairs]
        )
    reduce_by_hand(folder, mxrec.distributed.allreduce_gradients)
    with quiet():
        save_a_model(folder)
    return True


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    assert launch(2, on_each_rank, tmp_path).results() == [True, True]
