"""Tables beside a model that is on an accelerator: a GPU's scope, or the stand-in's NPU."""

import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.backends.device.matrix import Site
from mxrec.embedding.lookup.pooled import COMBINERS
from mxrec.runtime.scopes import HOST, is_on_host
from tests.driver import apply_to, assert_close
from tests.environment import needs_eager
from tests.retrieval.cases import assert_same, best

IDS = np.int64([[1, 2], [2, 3]])


def test_a_host_table_needs_no_gpu_inside_a_gpus_scope(start, graph, tmp_path):
    """This machine has no GPU, so a single op that is left on one fails the session."""
    start(backend="native")
    ones = tf.ones([2, 2, 3])
    with tf.device("/GPU:0"):
        table = mxrec.get_embedding_table("item", 3, 8, initializer=2.0, max_norm=9.0)
        mxrec.embedding_lookup(table, IDS, now=5, padding_id=0)
        pooled = [
            mxrec.safe_embedding_lookup_sparse(table, IDS, None, combiner, 1, training=False)
            for combiner in COMBINERS
        ]
        methods = [table.upsert([7], [[0.0] * 3]), table.remove([7]), table.evict(), table.clear()]
        reports = [table.export(), table.size(), table.summary(), table.sample(2)]
        reports.append(mxrec.top_k(table, np.ones((2, 3)), 2, IDS))
        plain = mxrec.get_embedding_table("plain", 3, 8, initializer=tf.orthogonal_initializer())
        rows = mxrec.embedding_lookup(plain, IDS)
    (embedding,) = mxrec.get_sparse_embedding(plain)
    (gradient,) = tf.gradients(rows, embedding, ones)
    with tf.device("/GPU:0"):
        step = mxrec.SGDOptimizer(0.5).apply_gradients([(gradient, embedding)])
        saver = mxrec.EmbeddingTableSaver([table, plain])
    with tf.Session(config=tf.ConfigProto(allow_soft_placement=False)) as sess:
        sess.run(mxrec.get_init_hashtable_op())
        before = sess.run([rows, step])[0]
        saver.save(sess, tmp_path, 1)
        sess.run([pooled, methods, reports])
        saver.load(sess, tmp_path)
        assert_close(before - sess.run(rows), np.repeat([0.5, 1, 1, 0.5], 3).reshape(2, 2, 3))


def train_a_model(device=None, config=None, finish=lambda *_: None):
    """Two steps, with a rate, a time and weights that are variables. Gives the model's output."""
    with tf.Graph().as_default() as graph, tf.device(device):
        with tf.variable_scope("", use_resource=True):
            tf.train.create_global_step()  # An update looks at it.
            rate = tf.get_variable("rate", initializer=0.1, trainable=False)
            now = tf.get_variable("now", initializer=np.int64(5), trainable=False)
            weights = tf.get_variable("weights", initializer=[[1.0, 2], [3, 4]])
            scale = tf.get_variable("scale", initializer=[1.0, -2, 3])
        table = mxrec.get_embedding_table("item", 3, 8, max_norm=1.5)
        ids = tf.placeholder(tf.int64, IDS.shape)
        rows = mxrec.embedding_lookup_sparse(table, ids, weights, now=now)
        with tf.name_scope("model"):
            output = rows * scale
            loss = tf.square(output - 1)
        optimizer = mxrec.AdamOptimizer(rate)
        step = optimizer.apply_gradients(optimizer.compute_gradients(loss), name="update")
        with tf.Session(config=mxrec.session_config(config)) as sess:
            sess.run(tf.global_variables_initializer())
            sess.run(mxrec.get_init_hashtable_op())
            for _ in range(2):
                sess.run(step, {ids: IDS})
            finish(sess, ids, output)
            return sess.run(output, {ids: IDS}), graph


@pytest.fixture
def on_the_cpu(start):
    start(backend="native")
    return train_a_model()[0]


def test_a_host_table_and_its_gradients_stay_on_the_host_beside_a_model_elsewhere(on_the_cpu):
    output, graph = train_a_model("/CPU:1", tf.ConfigProto(device_count={"CPU": 2}))
    assert_close(output, on_the_cpu)
    ours = [op for op in graph.get_operations() if op.type.startswith("Mxrec")]
    assert {"MxrecExpandUniqueRowsGradient", "MxrecUpdateTables"} <= {op.type for op in ours}
    handles = [op.inputs[3].op for op in ours if op.type == "MxrecLookupTables"]
    assert {op.device for op in ours + handles} == {HOST}
    assert graph.get_operation_by_name("model/mul").device == "/device:CPU:1"


def test_under_the_adapter_a_model_trains_in_float32_and_exports_on_the_host(
    on_the_cpu, npu, start, backend, tmp_path
):
    def export(sess, ids, output):
        mxrec.export_saved_model(sess, tmp_path / "export", {"ids": ids}, {"output": output})

    start(backend=backend, **{"npu-options": {"precision_mode": "allow_mix_precision"}})
    output, graph = train_a_model(finish=export)
    assert_close(output, on_the_cpu)
    assert {op.graph for op in npu.ran} == {graph}
    variables = {op.name for op in npu.ran if op.type == "VarHandleOp"}
    assert {"rate", "now", "weights", "scale"} <= variables
    assert any(name.startswith("mxrec_") for name in variables) == (backend == "device")
    assert all(is_on_host(op) for op in graph.get_operations() if op.type.startswith("Mxrec"))
    lowered = {op.name for op in npu.lowered if op.type not in ("VarHandleOp", "ReadVariableOp")}
    assert "model/mul" in lowered
    assert [name for name in lowered if name.startswith(("mxrec_", "update"))] == []


def test_under_the_adapter_negatives_are_sampled_and_trained_and_rows_are_searched(ascend, graph):
    table = mxrec.get_embedding_table("item", 1, 8, 1.0)
    rows = mxrec.embedding_lookup(table, np.int64([1, 2, 2]))
    with tf.control_dependencies([rows]):
        ids, _ = table.sample(3)
    loss = tf.reduce_sum(rows) + 10 * tf.reduce_sum(mxrec.embedding_lookup(table, ids, count=False))
    step, found = mxrec.SGDOptimizer(1.0).minimize(loss), mxrec.top_k(table, [[1.0]], 3)
    with tf.Session(config=mxrec.session_config()) as sess:
        sess.run(mxrec.get_init_hashtable_op())
        drawn = sess.run([ids, step])[0].tolist()
        trained = {1: [-10 * drawn.count(1)], 2: [-1 - 10 * drawn.count(2)]}
        assert_same(sess.run(found), best(trained, [[1.0]], 3))


@needs_eager
def test_an_eager_table_stays_on_the_host(npu, start):
    start()
    with tf.device("/GPU:0"):
        table = mxrec.get_embedding_table("item", 1, 4, initializer=2.0)
        table.upsert([1], [[3.0]])
        rows = mxrec.embedding_lookup(table, [1], training=False)
    assert rows.numpy().tolist() == [[3]]
    assert not npu.events


@pytest.mark.parametrize(
    "device, visible, in_host_memory",
    [
        (None, ["CPU", "XLA_CPU"], True),
        (None, ["CPU", "GPU"], False),
        ("/job:localhost", ["CPU", "GPU"], False),
        ("/CPU:0", ["CPU", "GPU"], True),
        ("/GPU:0", ["CPU"], False),
    ],
)
def test_rows_are_in_host_memory_only_where_tensorflow_puts_them_there(
    monkeypatch, device, visible, in_host_memory
):
    devices = [types.SimpleNamespace(device_type=kind) for kind in visible]
    monkeypatch.setattr(tf.config.experimental, "get_visible_devices", lambda: devices)
    assert Site(device, on_ascend=False).in_host_memory == in_host_memory


@pytest.mark.parametrize("rows, wide", [(2**22 - 3, False), (2**22, True)])
def test_a_matrix_that_int32_cannot_address_gets_int64_slots(start, graph, rows, wide):
    start(backend="device")
    table = mxrec.get_embedding_table("item", 512, rows)
    apply_to(mxrec.AdamOptimizer(), mxrec.embedding_lookup(table, [1]))
    table.upsert([1], np.ones([1, 512]))
    scatters = [op for op in graph.get_operations() if op.type == "ResourceScatterUpdate"]
    kinds = {op.inputs[1].dtype for op in scatters if op.inputs[2].shape[-1] == 512}
    assert kinds == {tf.int64 if wide else tf.int32}
