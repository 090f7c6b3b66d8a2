"""The layer that retrieves a table's best rows."""

from __future__ import annotations

from typing import Any, Mapping

import tensorflow as tf

from mxrec.compat.keras import versions
from mxrec.compat.keras.versions import keras
from mxrec.config import checks
from mxrec.embedding.lookup.reader import is_substituted
from mxrec.embedding.lookup.top_k import MOST_K, top_k
from mxrec.embedding.table.table import StaticEmbTable
from mxrec.keras import reading
from mxrec.keras.base import TableLayer


@versions.registered
class TopK(TableLayer):
    """`mxrec.top_k` as a layer: it gives `(scores, ids)` of the best rows for each query.

    It reads the table as it is at each call, so there is no index to build. It trains nothing.

    Args:
      table: an embedding layer, its `params`, or an eager table.
      k: how many rows to give for each query.
      name: the layer's name.

    Raises:
      ValueError: `table` is no such thing, or `k` is not a positive integer.

    >>> items = mxrec.keras.layers.Embedding(1, 100, weights=[[1.0], [3.0], [2.0]])
    >>> scores, ids = mxrec.keras.layers.TopK(items, 2)(np.array([[10.0]]))
    >>> scores.numpy().tolist(), ids.numpy().tolist()
    ([[30.0, 20.0]], [[1, 2]])
    """

    def __init__(self, table: TableLayer | StaticEmbTable, k: int, name: str | None = None) -> None:
        table = table.params if isinstance(table, TableLayer) else table
        if not isinstance(table, StaticEmbTable):
            raise checks.refuse("table", "one of mxrec's embedding layers, or a table", table)
        k = checks.integer(f"{checks.about(table.name)}k", k, 1, MOST_K)
        super().__init__(table.dim, table=table, name=name, trainable=False)
        self.k = k

    @property
    def trainable(self) -> bool:
        """Never, so that the table is frozen when its embedding layers are."""
        return False

    @trainable.setter
    def trainable(self, _: bool) -> None:
        pass

    @versions.unconverted
    def call(self, queries: Any, exclude: Any = None, training: Any = None) -> Any:
        """Searches the table.

        Args:
          queries: numbers of shape `[..., embedding_size]`.
          exclude: ids or strings to leave out, as for `mxrec.top_k`.
          training: makes no difference. Keras may pass it.
        """
        reading.check_context(self.rows.inner.about, queries)
        if exclude is not None and reading.is_guess(exclude):
            exclude = tf.cast(exclude, tf.int64)
        waits = not tf.executing_eagerly() and not is_substituted()
        with tf.control_dependencies([self.rows.proxy.earlier_updates()] if waits else []):
            return top_k(self.params, queries, self.k, exclude)

    def compute_mask(self, queries: Any, previous_mask: Any = None) -> Any:
        return previous_mask, previous_mask

    def compute_output_shape(self, input_shape: Any) -> Any:
        shape = (*input_shape[:-1], self.k)
        return shape, shape

    def compute_output_spec(self, queries: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        shape, _ = self.compute_output_shape(queries.shape)
        return keras.KerasTensor(shape, "float32"), keras.KerasTensor(shape, "int64")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k}

    @classmethod
    def _on_table(cls, table: StaticEmbTable, arguments: Mapping[str, Any]) -> TableLayer:
        layer = cls(table, arguments["k"], arguments["name"])
        layer.rows.join(layer, arguments["optimizer"])
        return layer
