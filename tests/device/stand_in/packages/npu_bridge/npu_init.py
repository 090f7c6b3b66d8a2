"""Importing this sends every later session to the NPU, whatever its config."""

import tensorflow.compat.v1 as tf

from .estimator import npu_ops  # noqa: F401
from .estimator.npu.npu_config import decorator_tf_session
from .hccl import hccl_ops  # noqa: F401

for _kind in (tf.Session, tf.InteractiveSession):
    _kind.__init__ = decorator_tf_session(_kind.__init__)
