"""Embedding layers for Keras 3, keyed by raw int64 ids.

layer = mxrec.keras.layers.SquashedEmbedding(16, 1_000_000, optimizer=mxrec.AdamOptimizer())
model = keras.Sequential([keras.Input((26,), dtype="int64"), layer, keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(ids, labels)
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import keras
import tensorflow as tf

from mxrec.keras import config
from mxrec.keras.base import TableLayer
from mxrec.lookup.plain import read_each
from mxrec.lookup.pooled import read_pooled
from mxrec.lookup.reader import Reader
from mxrec.runtime import checks, tensors

__all__ = [
    "AllToAllEmbedding",
    "BasicEmbedding",
    "Embedding",
    "FieldWiseEmbedding",
    "HvdAllToAllEmbedding",
    "SquashedEmbedding",
]

_registered = keras.saving.register_keras_serializable("mxrec")


@_registered
class Embedding(TableLayer):
    """The row of each id, with shape `ids.shape + [embedding_size]`.

    Ragged ids give a ragged result. Sparse ids are pooled along their last axis, by `combiner`.
    The layer inserts and counts ids only when it is called with `training=True`.

    Args:
      embedding_size: the width of a row, 1 to 512.
      device_vocabulary_size: the most rows over all ranks. Without it, here or in the config file,
        the table holds 2^20 rows and being full is an error.
      optimizer: one of mxrec's, which updates the rows whenever the Keras optimizer takes a step.
      combiner: how ids are pooled, as for `mxrec.embedding_lookup_sparse`.
      initializer: as for `mxrec.get_embedding_table`, or Keras's name for one. Default:
        `keras.initializers.RandomNormal()`.
      padding_id: an id that reads zeros, is left out of bags and never enters the table.
      name: the name of the layer and of its table.
      table: another layer's `params`, or an eager table, to use in place of a new one.
      evict_on_save: whether a save of the model first drops cold rows, if the table has been
        trained since it was loaded.
      **table_arguments: those of `mxrec.get_embedding_table`, and Keras's `trainable` and `dtype`.
    """

    def look_up(self, reader: Reader, ids: Any, weights: Any) -> Any:
        if isinstance(ids, tf.SparseTensor):
            return read_pooled(reader, ids, weights, self.combiner)
        if weights is not None:
            raise ValueError(
                f"{reader.table.about}weights are for pooling; pass sparse ids, or use "
                "SquashedEmbedding"
            )
        return read_each(reader, ids)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape, self.embedding_size)

    def result_spec(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        shape = self.compute_output_shape(ids.shape[:-1] if ids.sparse else ids.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ids.ragged)


@_registered
class AllToAllEmbedding(Embedding):
    """`Embedding`, under the name that says what every layer does when there are several ranks."""


@_registered
class SquashedEmbedding(TableLayer):
    """Pools `[batch, ...]` ids to `[batch, embedding_size]`, and `[n]` ids to `[embedding_size]`.

    The arguments are those of `Embedding`.
    """

    def look_up(self, reader: Reader, ids: Any, weights: Any) -> Any:
        about = reader.table.about
        ids, weights = _as_matrix(f"{about}ids", ids), _as_matrix(f"{about}weights", weights)
        return read_pooled(reader, ids, weights, self.combiner)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[:-1][:1], self.embedding_size)


@_registered
class FieldWiseEmbedding(TableLayer):
    """Pools `[batch, ...]` ids to `[batch, nslots, embedding_size]`, by the field of each id.

    Args:
      embedding_size: the width of a row.
      nslots: the number of fields.
      slot_map_fn: from a tensor of ids to their fields, 0 to `nslots - 1`, in the same shape. Of
        ragged and sparse ids it is given the values. To load a saved model, make it a function
        with `keras.saving.register_keras_serializable`.
      *arguments: as for `Embedding`.
      **keywords: as for `Embedding`.
    """

    def __init__(
        self,
        embedding_size: int,
        nslots: int,
        slot_map_fn: Callable[[tf.Tensor], tf.Tensor],
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        nslots = checks.integer("nslots", nslots, 1, 2**31 - 1)
        if not callable(slot_map_fn):
            raise checks.refuse("slot_map_fn", "a function from ids to fields", slot_map_fn)
        super().__init__(embedding_size, *arguments, **keywords)
        self.nslots = nslots
        self.slot_map_fn = slot_map_fn

    def look_up(self, reader: Reader, ids: Any, weights: Any) -> Any:
        about = reader.table.about
        if ids.shape.rank is None or ids.shape.rank < 2:
            raise ValueError(f"{about}ids must have a batch axis and another, got {ids.shape}")
        values, examples, batch = _by_example(ids)
        values = tensors.ids(f"{about}ids", values)
        bags = examples * self.nslots + self._fields(about, values)
        order = tf.argsort(bags, stable=True)
        lengths = tf.math.unsorted_segment_sum(tf.ones_like(bags), bags, batch * self.nslots)
        bagged = tf.RaggedTensor.from_row_lengths(
            tf.gather(tensors.flat(values), order), lengths, validate=False
        )
        if weights is not None:
            message = f"{about}weights must have the same kind and positions as ids"
            numbers, of_examples, _ = _by_example(weights)
            same = tensors.same_shape(examples, of_examples)
            numbers = tensors.after_check(same, message, tensors.flat(numbers))
            weights = bagged.with_values(tf.gather(numbers, order))
        rows = read_pooled(reader, bagged, weights, self.combiner)
        rows = tf.reshape(rows, [-1, self.nslots, self.embedding_size])
        return tf.ensure_shape(rows, self.compute_output_shape(ids.shape))

    def _fields(self, about: str, ids: tf.Tensor) -> tf.Tensor:
        """The checked field of each id, as a vector."""
        fields = tensors.ids(f"{about}the result of slot_map_fn", self.slot_map_fn(ids))
        message = f"{about}slot_map_fn must give each id a field from 0 to {self.nslots - 1}"
        same = tensors.same_shape(*tf.shape_n([ids, fields], tf.int64))
        fields = tensors.after_check(same, message, fields)
        if self.padding_id is not None:
            fields = tf.where(ids == self.padding_id, tf.zeros_like(fields), fields)
        in_range = tf.reduce_all((fields >= 0) & (fields < self.nslots))
        return tensors.flat(tensors.after_check(in_range, message, fields))

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (input_shape[0], self.nslots, self.embedding_size)

    def get_config(self) -> dict[str, Any]:
        function = config.from_callable(self.slot_map_fn)
        return {**super().get_config(), "nslots": self.nslots, "slot_map_fn": function}

    @classmethod
    def from_config(cls, saved: Mapping[str, Any]) -> TableLayer:
        function = config.to_callable(saved["slot_map_fn"])
        return super().from_config({**saved, "slot_map_fn": function})


BasicEmbedding = Embedding
HvdAllToAllEmbedding = AllToAllEmbedding


def _as_matrix(what: str, tensor: Any) -> Any:
    """Merges all axes but the first."""
    if tensor is None:
        return None
    if not tf.is_tensor(tensor) or tensor.shape.rank is None:
        raise checks.refuse(what, "a tensor with a known number of axes", tensor)
    if tensor.shape.rank <= 2:
        return tensor
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.merge_dims(1, -1)
    shape = tf.shape(tensor, out_type=tf.int64)
    reshape = tf.sparse.reshape if isinstance(tensor, tf.SparseTensor) else tf.reshape
    return reshape(tensor, tf.stack([shape[0], tf.reduce_prod(shape[1:])]))


def _by_example(tensor: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A batch's values, the example of each as a vector, and the number of examples."""
    if isinstance(tensor, tf.SparseTensor):
        return tensor.values, tensor.indices[:, 0], tensor.dense_shape[0]
    if isinstance(tensor, tf.RaggedTensor):
        matrix = tensor.merge_dims(1, -1).with_row_splits_dtype(tf.int64)
        return matrix.values, matrix.value_rowids(), matrix.nrows()
    shape = tf.shape(tensor, out_type=tf.int64)
    return tensor, tf.repeat(tf.range(shape[0]), tf.reduce_prod(shape[1:])), shape[0]
