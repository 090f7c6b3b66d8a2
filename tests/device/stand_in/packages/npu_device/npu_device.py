import tensorflow.compat.v1 as tf

from tests.device.stand_in import npu


def enable_v1():
    tf.disable_v2_behavior()
    npu.current.load()
