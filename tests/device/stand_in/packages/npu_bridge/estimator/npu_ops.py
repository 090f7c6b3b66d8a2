import tensorflow.compat.v1 as tf

from tests.device.stand_in import npu


def initialize_system(name=None):
    return _in_graph(npu.current.npu_init)


def shutdown_system(name=None):
    return _in_graph(npu.current.npu_shutdown)


def _in_graph(make):
    if tf.executing_eagerly():
        raise RuntimeError("the system's ops cannot be eager")
    return make()
