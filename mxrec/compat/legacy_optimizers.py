"""The private parts of Keras's `OptimizerV2` that a session's graph needs, on any TensorFlow."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator

import tensorflow.compat.v1 as tf

from mxrec.compat.graphs import Variable

_CLIPPINGS = ("clipvalue", "clipnorm", "global_clipnorm", "gradient_transformers")


def present_rate(optimizer: Any) -> tf.Tensor:
    return tf.convert_to_tensor(optimizer._decayed_lr(tf.float32))


def initial_argument(optimizer: Any, name: str) -> float:
    """What it was made with: 0 if it has no such argument, and NaN if only a run could tell.

    Reading the attribute would make the optimizer's variables, under other names than Keras's.
    """
    held = vars(optimizer)
    value = optimizer._hyper.get(name, held.get(name, held.get(f"_{name}", 0)))
    if isinstance(value, Variable):
        value = value.initial_value
    if isinstance(value, tf.Tensor):
        value = tf.get_static_value(value)
    return math.nan if value is None or callable(value) else float(value)


def clippings(optimizer: Any) -> list[str]:
    """The names of the arguments by which it changes gradients."""
    return [name for name in _CLIPPINGS if getattr(optimizer, name, None) not in (None, [])]


@contextlib.contextmanager
def clipping_first(optimizer: Any, pairs: list[Any]) -> Iterator[list[Any]]:
    """Gives the pairs as `apply_gradients` would clip them, which then does not clip again."""
    # On TensorFlow 1.15, `get_gradients` has clipped them.
    if not (clippings(optimizer) and hasattr(optimizer, "_transform_gradients")):
        yield pairs
        return
    given = [pair for pair in pairs if pair[0] is not None]
    clipped = [*optimizer._transform_gradients(given), *(p for p in pairs if p[0] is None)]
    vars(optimizer)["_transform_gradients"] = list
    try:
        yield clipped
    finally:
        del vars(optimizer)["_transform_gradients"]
