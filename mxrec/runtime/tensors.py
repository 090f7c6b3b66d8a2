"""Checks of tensor arguments. Each returns a tensor or raises `ValueError`."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.config import checks
from mxrec.runtime import strings


def is_dense(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, compat.Variable))


def _array(value: Any) -> np.ndarray:
    """Plain data as an array, and anything else as an array of one object."""
    if isinstance(value, (int, float, list, tuple, range, np.ndarray, np.generic)):
        try:
            return np.asarray(value)
        except (ValueError, TypeError, NotImplementedError):
            return np.array(None)
    return np.array(None)


def ids(what: str, value: Any) -> tf.Tensor:
    """An int64 tensor, from an int64 or int32 tensor or from plain integers."""
    if is_dense(value):
        if value.dtype.base_dtype in (tf.int64, tf.int32):
            return tf.cast(tf.convert_to_tensor(value), tf.int64)
    else:
        array = _array(value)
        if array.size == 0 or (array.dtype.kind in "iu" and int(array.max()) <= checks.INT64_MAX):
            return tf.constant(array.astype(np.int64))
    raise checks.refuse(what, "a dense int64 or int32 tensor", value)


def keys(what: str, value: Any) -> tf.Tensor:
    """As `ids`, but it also takes strings, and hashes them as the layers do."""
    try:
        return ids(what, value)
    except ValueError:
        text = strings.as_strings(value)
    if not is_dense(text):
        raise checks.refuse(what, "a dense int64 or int32 tensor, or one of strings", value)
    return strings.hashed(tf.convert_to_tensor(text), None)


def count(what: str, value: Any) -> tf.Tensor:
    """An int64 scalar. A plain number must not be negative, and the op must check a tensor."""
    if not is_dense(value):
        value = checks.integer(what, value, 0, checks.INT64_MAX)
    return scalar(what, ids(what, value))


def floats(what: str, value: Any) -> tf.Tensor:
    """A float32 tensor, from a numeric tensor or from plain numbers."""
    if is_dense(value):
        if value.dtype.is_floating or value.dtype.is_integer:
            return tf.cast(tf.convert_to_tensor(value), tf.float32)
    else:
        array = _array(value)
        if array.dtype.kind in "iuf":
            return tf.constant(array.astype(np.float32))
    raise checks.refuse(what, "a dense tensor of numbers", value)


def scalar(what: str, tensor: tf.Tensor) -> tf.Tensor:
    if not tensor.shape.is_compatible_with([]):
        raise ValueError(f"{what} must be a scalar, got shape {tensor.shape}")
    if tensor.shape.ndims == 0:
        return tensor
    checked = after_check(tf.equal(tf.rank(tensor), 0), f"{what} must be a scalar", tensor)
    return tf.reshape(checked, [])


def time(what: str, value: Any) -> tf.Tensor | None:
    """Unix seconds as an int64 scalar, or None."""
    if value is None:
        return None
    if not is_dense(value) and not isinstance(value, np.ndarray):
        value = checks.integer(what, value, checks.INT64_MIN, checks.INT64_MAX)
    return scalar(what, ids(what, value))


def flat(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape.ndims == 1 else tf.reshape(tensor, [-1])


def joined(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates along the first axis, with no op for one tensor."""
    return tensors[0] if len(tensors) == 1 else tf.concat(list(tensors), 0)


def shape(tensor: tf.Tensor) -> Any:
    """A tensor's shape: an int64 array where it is static, and otherwise an int64 tensor."""
    if tensor.shape.is_fully_defined():
        return np.array(tensor.shape.as_list(), np.int64)
    return tf.shape(tensor, out_type=tf.int64)


def after_check(holds: tf.Tensor, message: str, tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, unless a run finds that `holds` is false: that is an `InvalidArgumentError`."""
    with tf.control_dependencies([tf.Assert(holds, [message])]):
        return tf.identity(tensor)


def same_shape(first: Any, second: Any) -> tf.Tensor:
    """Whether two shapes, as int64 vectors, are equal. Their lengths may differ."""
    gap = tf.constant([-1], tf.int64)
    return tf.reduce_all(
        tf.equal(tf.concat([first, gap, second], 0), tf.concat([second, gap, first], 0))
    )
