"""Embedding layers for Keras, keyed by raw int64 ids.

layer = mxrec.keras.layers.SquashedEmbedding(16, 1_000_000)
model = keras.Sequential([keras.Input((26,), dtype="int64"), layer, keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(ids, labels)
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import tensorflow as tf

from mxrec.compat.keras.versions import keras, registered
from mxrec.config import checks
from mxrec.embedding.lookup.plain import each_query
from mxrec.embedding.lookup.plans import Plan
from mxrec.embedding.lookup.pooled import pooled_query
from mxrec.embedding.lookup.reader import Query, Reader
from mxrec.keras import config, inputs
from mxrec.keras.base import TableLayer
from mxrec.keras.collection import EmbeddingCollection
from mxrec.keras.matrix import Matrix
from mxrec.keras.top_k import TopK
from mxrec.runtime import tensors

__all__ = [
    "AllToAllEmbedding",
    "BasicEmbedding",
    "Embedding",
    "EmbeddingCollection",
    "FieldWiseEmbedding",
    "HvdAllToAllEmbedding",
    "SquashedEmbedding",
    "TopK",
]


@registered
class Embedding(TableLayer):
    """The row of each id, with shape `ids.shape + [embedding_size]`.

    Ragged ids give a ragged result. Sparse ids are pooled along their last axis, by `combiner`.
    Strings are hashed to ids. The layer inserts and counts ids only in training.

    Args:
      embedding_size: the width of a row, 1 to 512.
      device_vocabulary_size: the most rows over all ranks. Without it, here or in the config file,
        the table holds 2^20 rows and being full is an error.
      optimizer: one of mxrec's, which updates the rows whenever the Keras optimizer takes a step.
        Without it they follow the model's optimizer.
      combiner: how ids are pooled, as for `mxrec.embedding_lookup_sparse`.
      initializer: as for `mxrec.get_embedding_table`, or Keras's name for one. Default:
        `keras.initializers.RandomNormal()`.
      padding_id: an id that reads zeros, is left out of bags and never enters the table. With one,
        the empty string is padding too.
      name: the name of the layer and of its table.
      table: another layer's `params`, or an eager table, to use in place of a new one.
      evict_on_save: whether a save of the model first drops cold rows, if the table has been
        trained since it was loaded.
      mask_zero: the same as `padding_id=0, mask_padding=True`.
      mask_padding: whether the result of dense ids has a Keras mask, which leaves out the padding.
      embeddings_initializer: Keras's name for `initializer`.
      keras_seed: whether initial values follow Keras's or TensorFlow's random seed, where neither
        the initializer nor the config file has one.
      embeddings_regularizer: a Keras regularizer, whose penalty on the distinct rows that a step
        reads is among the model's `losses`.
      **table_arguments: those of `mxrec.get_embedding_table`, and Keras's `trainable` and `dtype`.

    Raises:
      ValueError: an argument is unknown or out of range, or differs from that of a shared table.
      RuntimeError: the layer is made in a session's graph.

    >>> layer = mxrec.keras.layers.Embedding(2, 100, initializer="ones", mask_zero=True)
    >>> layer(np.array([[2**60, 0]]), training=True).numpy().tolist()
    [[[1.0, 1.0], [0.0, 0.0]]]
    """

    @property
    def embeddings(self) -> Matrix:
        """As in Keras, the matrix whose row `i` is id `i`'s, if all ids are below the size."""
        return Matrix(self)

    def query(self, reader: Reader, ids: Any, weights: Any) -> Query:
        if isinstance(ids, tf.SparseTensor):
            return pooled_query(reader, ids, weights, self.combiner)
        if weights is not None:
            raise ValueError(
                f"{reader.table.about}weights are for pooling; pass sparse ids, or use "
                "SquashedEmbedding"
            )
        return each_query(reader, ids)

    def compute_mask(self, ids: Any, previous_mask: Any = None) -> Any:
        """Only dense ids have padding to mask: ragged ones keep their lengths, and bags lose it."""
        ids = ids.ids if isinstance(ids, Plan) else ids
        if not self.mask_padding or getattr(ids, "ragged", False) or getattr(ids, "sparse", False):
            return None
        if isinstance(ids, (tf.RaggedTensor, tf.SparseTensor)):
            return None
        return inputs.mask(ids, self.padding_id)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape, self.embedding_size)

    def result_spec(self, ids: Any) -> Any:
        shape = self.compute_output_shape(ids.shape[:-1] if ids.sparse else ids.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ids.ragged)


@registered
class AllToAllEmbedding(Embedding):
    """`Embedding`, under the name that says what every layer does when there are several ranks.

    Args:
      embedding_size, device_vocabulary_size, optimizer, combiner, initializer, padding_id, name,
        table, evict_on_save, mask_zero, mask_padding, embeddings_initializer, keras_seed,
        embeddings_regularizer: as for `Embedding`.

    Raises:
      ValueError: as `Embedding` does.

    >>> mxrec.keras.layers.AllToAllEmbedding(4, 100)(np.array([7, 8]), training=True).shape
    TensorShape([2, 4])
    """


@registered
class SquashedEmbedding(TableLayer):
    """Pools `[batch, ...]` ids to `[batch, embedding_size]`, and `[n]` ids to `[embedding_size]`.

    Args:
      embedding_size, device_vocabulary_size, optimizer, combiner, initializer, padding_id, name,
        table, evict_on_save, mask_zero, mask_padding, embeddings_initializer, keras_seed,
        embeddings_regularizer: as for `Embedding`.

    Raises:
      ValueError: as `Embedding` does.

    >>> layer = mxrec.keras.layers.SquashedEmbedding(2, 100, initializer="ones", padding_id=-1)
    >>> layer(np.array([[5, 9, -1]]), training=True).numpy().tolist()
    [[2.0, 2.0]]
    """

    def query(self, reader: Reader, ids: Any, weights: Any) -> Query:
        about = reader.table.about
        ids, weights = _as_matrix(f"{about}ids", ids), _as_matrix(f"{about}weights", weights)
        return pooled_query(reader, ids, weights, self.combiner)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[:-1][:1], self.embedding_size)


@registered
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

    Raises:
      ValueError: as `Embedding` does, or `slot_map_fn` is no function.

    >>> layer = mxrec.keras.layers.FieldWiseEmbedding(1, 2, lambda ids: ids % 2, initializer="ones")
    >>> layer(np.array([[4, 6, 7]]), training=True).numpy().tolist()
    [[[2.0], [1.0]]]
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

    def query(self, reader: Reader, ids: Any, weights: Any) -> Query:
        about = reader.table.about
        if ids.shape.rank is None or ids.shape.rank < 2:
            raise ValueError(f"{about}ids must have a batch axis and another, got {ids.shape}")
        values, examples, batch = _by_example(ids)
        values = tensors.ids(f"{about}ids", values)
        raw = values if reader.plan is None else _by_example(reader.plan.ids)[0]
        bags = examples * self.nslots + self._fields(about, tensors.ids(f"{about}ids", raw))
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
        pooled = pooled_query(reader, bagged, weights, self.combiner)

        def finish(rows: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(pooled.finish(rows), [-1, self.nslots, self.embedding_size])
            return tf.ensure_shape(rows, self.compute_output_shape(ids.shape))

        return pooled._replace(finish=finish)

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
