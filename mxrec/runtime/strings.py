"""The one hash by which strings become ids."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from mxrec import compat  # First, as it says what to install.

# isort: split
import tensorflow.compat.v1 as tf

from mxrec.config import checks
from mxrec.runtime.ascend.session_options import host_config


def string_ids(strings: Any) -> Any:
    """The ids that layers and tables give strings: the 64-bit FarmHash fingerprints of their bytes.

    Args:
      strings: a dense, ragged or sparse tensor of strings, or an array or list of them.

    Returns:
      An int64 tensor of the same kind and shape.

    Raises:
      ValueError: `strings` holds something else.

    >>> mxrec.string_ids(["Heat", "Up"]).shape
    TensorShape([2])
    """
    tensor = as_strings(strings)
    if tensor is None:
        raise checks.refuse("strings", "a tensor of strings", strings)
    return hashed(tensor, None)


def ids_of_strings(strings: Sequence[str]) -> np.ndarray:
    """`string_ids` for the commands, which have no graph and no session."""
    with tf.Graph().as_default(), tf.Session(config=host_config()) as sess:
        fed = tf.placeholder(tf.string, [None])
        encoded = np.array([text.encode() for text in strings], object)
        return sess.run(string_ids(fed), {fed: encoded})


def as_strings(value: Any) -> Any:
    """A tensor of strings, or None if `value` holds anything else."""
    if _is_tensor(value):
        return value if value.dtype.base_dtype == tf.string else None
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        return None
    try:
        array = np.asarray(value, object)  # Any other type would turn numbers into text.
    except (ValueError, TypeError, NotImplementedError):
        return None
    if not all(isinstance(each, (str, bytes)) for each in array.flat):
        return None
    encoded = [tf.compat.as_bytes(each) for each in array.flat]
    return tf.constant(encoded, tf.string, array.shape)


def hashed(ids: Any, padding_id: int | None) -> Any:
    """Strings as ids, of which the empty one is padding if there is any. Others pass through."""
    if not _is_tensor(ids) or ids.dtype != tf.string:
        return ids
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_values(hashed(ids.values, padding_id))
    if isinstance(ids, tf.SparseTensor):
        values = hashed(ids.values, padding_id)
        if hasattr(ids, "with_values"):  # It keeps a static shape. TensorFlow 1.15 lacks it.
            return ids.with_values(values)
        return tf.SparseTensor(ids.indices, values, ids.dense_shape)
    found = tf.bitcast(tf.fingerprint(tf.reshape(ids, [-1])), tf.int64)
    found = tf.ensure_shape(tf.reshape(found, tf.shape(ids)), ids.shape)
    if padding_id is None:
        return found
    return compat.where(tf.equal(ids, ""), np.int64(padding_id), found)


def _is_tensor(value: Any) -> bool:
    return tf.is_tensor(value) or isinstance(value, (tf.RaggedTensor, tf.SparseTensor))
