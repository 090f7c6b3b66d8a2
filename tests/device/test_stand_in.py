"""The stand-in objects to what the real adapter would get wrong."""

import importlib

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.device.stand_in.npu import Abort
from tests.device.stand_in.partition import Fault
from tests.driver import apply_to


def config_with(**options):
    config = tf.ConfigProto()
    optimizer = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
    for name, value in options.items():
        field = {bool: "b", int: "i", bytes: "s"}[type(value)]
        setattr(optimizer.parameter_map[name], field, value)
    return config


@pytest.fixture
def weight(npu, graph):
    importlib.import_module("npu_bridge.npu_init")
    return tf.Variable(1.0, use_resource=True)


def test_a_plain_session_goes_to_the_npu_and_the_first_start_wins(npu, weight):
    tf.Session(config=config_with(use_off_line=False)).run(weight.initializer)
    assert npu.start_options is None
    tf.Session().run(weight.initializer)
    assert weight.op in npu.ran
    tf.Session(config=config_with(op_execute_timeout=7)).run(weight.initializer)
    assert npu.start_options == {}


def test_a_variable_that_changes_sides_is_a_fault(graph, weight):
    with graph._attr_scope({"_without_npu_compile": tf.AttrValue(b=True)}):
        read = weight.read_value()
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(1))
    with tf.Session(config=config_with(mix_compile_mode=True)) as sess:
        sess.run(weight.initializer)
        for fetches in (read, [weight.initializer, iterator.initializer]):
            with pytest.raises(Fault, match="one copy on the host"):
                sess.run(fetches)


def test_profiles_of_shapes_abort_in_mixed_mode(weight):
    profiles = {"input_shape": b"x:-1", "dynamic_dims": b"1;2", "dynamic_node_type": 1}
    tf.Session(config=config_with(**profiles)).run(weight.initializer)
    for options in ({**profiles, "mix_compile_mode": True}, {"dynamic_dims": b"1;2"}):
        with pytest.raises(Abort):
            tf.Session(config=config_with(**options)).run(weight.initializer)


def test_a_step_without_mixed_mode_is_a_fault(ascend, graph):
    table = mxrec.get_embedding_table("item", 1, 4)
    step = apply_to(mxrec.SGDOptimizer(1.0), mxrec.embedding_lookup(table, [1]))
    with tf.Session() as sess:
        sess.run(mxrec.get_init_hashtable_op())
        with pytest.raises(Fault, match="without mixed mode"):
            sess.run(step)
