"""A signature has dense tensors only, which is all that a server's requests can carry."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow.compat.v1 as tf


def dense_components(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The dense tensors that make up named tensors or specs, in the order of `tf.nest`."""
    components = [
        pair
        for name, value in named
        for pair in zip(_names_in(name, value), tf.nest.flatten(value, expand_composites=True))
    ]
    if len(dict(components)) < len(components):
        names = [name for name, _ in components]
        raise ValueError(f"the model's inputs, and its outputs, need distinct names, got {names}")
    return dict(components)


def _names_in(name: str, value: Any) -> list[str]:
    if isinstance(value, (tf.SparseTensor, tf.SparseTensorSpec)):
        return [f"{name}_indices", f"{name}_values", f"{name}_dense_shape"]
    if isinstance(value, (tf.RaggedTensor, tf.RaggedTensorSpec)):
        return [f"{name}_values", *(f"{name}_row_splits_{i}" for i in range(value.ragged_rank))]
    return [name]
