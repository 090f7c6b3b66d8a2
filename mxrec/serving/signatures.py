"""A signature has dense tensors only, which is all that a server's requests can carry."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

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


def signature_def(inputs: Mapping[str, tf.Tensor], outputs: Mapping[str, tf.Tensor]) -> Any:
    """As `tf.saved_model.predict_signature_def`, which would log that it is deprecated."""

    def infos(tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.TensorInfo]:
        return {
            key: tf.TensorInfo(
                name=tensor.name,
                dtype=tensor.dtype.base_dtype.as_datatype_enum,
                tensor_shape=tensor.shape.as_proto(),
            )
            for key, tensor in tensors.items()
        }

    method = tf.saved_model.PREDICT_METHOD_NAME
    return tf.saved_model.build_signature_def(infos(inputs), infos(outputs), method)


def dense_infos(infos: Mapping[str, tf.TensorInfo]) -> dict[str, tf.TensorInfo]:
    """A stored signature's dense tensors. An Estimator's may have sparse or ragged ones."""
    dense = {}
    for key, info in infos.items():
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                name = getattr(info.coo_sparse, f"{part}_tensor_name")
                dtype = info.dtype if part == "values" else tf.int64.as_datatype_enum
                dense[f"{key}_{part}"] = tf.TensorInfo(name=name, dtype=dtype)
        elif info.name:
            dense[key] = info
        else:
            dense[f"{key}_values"], *splits = info.composite_tensor.components
            dense.update((f"{key}_row_splits_{i}", each) for i, each in enumerate(splits))
    return dense


def _names_in(name: str, value: Any) -> list[str]:
    if isinstance(value, (tf.SparseTensor, tf.SparseTensorSpec)):
        return [f"{name}_indices", f"{name}_values", f"{name}_dense_shape"]
    if isinstance(value, (tf.RaggedTensor, tf.RaggedTensorSpec)):
        return [f"{name}_values", *(f"{name}_row_splits_{i}" for i in range(value.ragged_rank))]
    return [name]
