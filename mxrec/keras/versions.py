"""The Keras that `tf.keras` is here, what differs between its releases, and its private names.

There are two generations of layers, Keras 3 and Keras 2, and three of optimizers: Keras 3's, those
of `tf_keras`, and the legacy ones, which are all that TensorFlow 2.6 has.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from mxrec.keras import requirements

keras: Any = requirements.chosen_keras()
IS_KERAS_3 = hasattr(keras, "KerasTensor")


def sublayers(layer: Any) -> list[Any]:
    """A layer and those in it, at any depth, each once. Only models list theirs openly."""
    return list(layer._flatten_layers())


def declared_input(model: Any) -> Any:
    """The `keras.Input`s of a functional or sequential model, or else None."""
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None)
        return inputs[0] if inputs else None
    if IS_KERAS_3:
        return model.input if isinstance(model, keras.Function) else None
    return model.input if model._is_graph_network else None


def spec_of(declared: Any) -> Any:
    """The `tf.TypeSpec` of a `keras.Input`."""
    if not IS_KERAS_3:
        return declared.type_spec
    shape = declared.shape
    if declared.ragged:
        ragged = max([1, *(axis for axis, length in enumerate(shape) if length is None)])
        return tf.RaggedTensorSpec(shape, declared.dtype, ragged)
    return (tf.SparseTensorSpec if declared.sparse else tf.TensorSpec)(shape, declared.dtype)
