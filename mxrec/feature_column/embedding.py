"""The embedding columns."""

from __future__ import annotations

import math
from typing import Any, Iterable, Mapping

import tensorflow.compat.v1 as tf

from mxrec.compat import columns
from mxrec.compat.keras.requirements import has_keras_2
from mxrec.config import checks
from mxrec.embedding.lookup.pooled import COMBINERS
from mxrec.embedding.table import proxies
from mxrec.embedding.table.table import StaticEmbTable
from mxrec.feature_column import graph_tables
from mxrec.feature_column.arguments import TableArguments, about
from mxrec.feature_column.categorical import RawIdColumn, ids_and_weights, innermost


def embedding_column(
    categorical_column: Any,
    dimension: int,
    device_vocabulary_size: int | None,
    combiner: str = "mean",
    **table_arguments: Any,
) -> Any:
    """`tf.feature_column.embedding_column`, with a table in place of its matrix.

    Each layer that uses the column makes a table of its own, where it would make a matrix.

    Args:
      categorical_column: one from `categorical_column_with_ids`, or any of TensorFlow's.
      dimension: the width of a row, 1 to 512.
      device_vocabulary_size: the most rows over all ranks. None leaves it to the config file.
      combiner: how an example's rows are pooled, as for `mxrec.embedding_lookup_sparse`.
      **table_arguments: those of `mxrec.get_embedding_table`, such as `max_norm`, `trainable` and
        `min_used_times`. The default `initializer` is TensorFlow's: a truncated normal with a
        deviation of `1 / √dimension`. The default `name` comes from the column's layer.

    Returns:
      A column for `input_layer`, `DenseFeatures` and the canned Estimators or, if it is of a
      sequence, for `SequenceFeatures`.

    Raises:
      ValueError: an argument is unknown or out of range.

    >>> user = mxrec.feature_column.categorical_column_with_ids("user")
    >>> column = mxrec.feature_column.embedding_column(user, 2, 1000, initializer=0.5)
    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     rows = tf.feature_column.input_layer({"user": [[2**60], [-1]]}, [column])
    ...     _ = sess.run(tf.tables_initializer())
    ...     sess.run(rows).tolist()
    [[0.5, 0.5], [0.0, 0.0]]
    """
    _check_categorical("categorical_column", categorical_column)
    sizes = {"dimension": dimension, "device_vocabulary_size": device_vocabulary_size}
    name = f"{categorical_column.name}_embedding"
    table = TableArguments.checked(name, {**sizes, **table_arguments})
    return TableColumn(categorical_column, combiner, table)


def shared_embedding_columns(
    categorical_columns: Iterable[Any],
    dimension: int,
    device_vocabulary_size: int | None,
    combiner: str = "mean",
    shared_embedding_collection_name: str | None = None,
    **table_arguments: Any,
) -> list[Any]:
    """Embedding columns that have one table between them, in all the layers that use them.

    Args:
      categorical_columns: columns whose ids mean the same. Each may be weighted, or a sequence.
      dimension, device_vocabulary_size, combiner, **table_arguments: as for `embedding_column`.
      shared_embedding_collection_name: TensorFlow's word for the table's `name`. The default joins
        the sorted names of the columns and `shared_embedding`.

    Returns:
      One column for each of `categorical_columns`, in their order.

    Raises:
      ValueError: an argument is unknown or out of range, or the columns differ in their kind or
        their number of buckets.

    >>> ids = [mxrec.feature_column.categorical_column_with_ids(key) for key in ("item", "seen")]
    >>> columns = mxrec.feature_column.shared_embedding_columns(ids, 8, 1000)
    >>> with tf.Graph().as_default():
    ...     rows = tf.feature_column.input_layer({"item": [[7]], "seen": [[7, 8]]}, columns)
    ...     [table.name for table in mxrec.get_existing_tables()]
    ['item_seen_shared_embedding']
    """
    is_list = isinstance(categorical_columns, Iterable) and not hasattr(categorical_columns, "name")
    given = list(categorical_columns) if is_list else []
    if not given:
        raise checks.refuse("categorical_columns", "a list of columns", categorical_columns)
    for column in given:
        _check_categorical("each of categorical_columns", column)
        if _kind(column) != _kind(given[0]):
            raise ValueError(
                f"{about(column.name)}it has {_kind(column)}, so it cannot share a table with "
                f'"{given[0].name}", which has {_kind(given[0])}; give each an embedding_column'
            )
    name = table_arguments.pop("name", None)
    if name is not None and shared_embedding_collection_name is not None:
        raise ValueError("pass name or shared_embedding_collection_name, not both")
    if name is None:
        joined = "_".join([*sorted(column.name for column in given), "shared_embedding"])
        name = proxies.table_name(shared_embedding_collection_name or joined)
    keywords = {"dimension": dimension, "device_vocabulary_size": device_vocabulary_size}
    table = TableArguments.checked(name, {**keywords, **table_arguments, "name": name}, True)
    return [TableColumn(column, combiner, table) for column in given]


def _check_categorical(what: str, column: Any) -> None:
    if not isinstance(column, columns.CATEGORICAL):
        wanted = "a categorical column, such as mxrec.feature_column.categorical_column_with_ids"
        raise checks.refuse(what, wanted, column)


def _kind(column: Any) -> str:
    inner = innermost(column)
    if isinstance(inner, RawIdColumn):
        return f"raw ids of {inner.dtype.name}"
    return f"{columns.buckets_of(inner)} buckets of a {inner.__class__.__name__.lstrip('_')}"


@columns.register
class TableColumn(columns.DenseColumn):
    """`embedding_column` and `shared_embedding_columns` make these."""

    def __init__(self, categorical_column: Any, combiner: str, table: TableArguments) -> None:
        self.categorical_column, self.table = categorical_column, table
        self.combiner = checks.choice(f"{about(self.name)}combiner", combiner, COMBINERS)

    def __repr__(self) -> str:
        return f"TableColumn(name={self.name!r}, dimension={self.dimension})"

    @property
    def name(self) -> str:
        """It is TensorFlow's, as layers put columns in the order of their names."""
        ending = "embedding" if self.table.group is None else "shared_embedding"
        return f"{self.categorical_column.name}_{ending}"

    @property
    def scope_name(self) -> str:
        if self.table.group is None:
            return self.name
        return str(self.table.name).lstrip("_-") or self.name  # No op's name starts with these.

    @property
    def dimension(self) -> int:
        return self.table.given["dimension"]

    @property
    def variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.dimension])

    @property
    def defaults(self) -> dict[str, Any]:
        """The table's arguments for which TensorFlow's column has another default."""
        return {"initializer": tf.truncated_normal_initializer(0.0, 1 / math.sqrt(self.dimension))}

    def make_table(self, place: columns.Place) -> Any:
        """The table in a session's graph, and otherwise the Keras layer that has it."""
        if not graph_tables.is_eager():
            return graph_tables.for_embedding(self.table, self.defaults, place)
        return _keras_tables(self.name).sublayer(place.layer, self)

    def look_up(
        self,
        features: columns.Features,
        tables: Mapping[Any, Any],
        training: Any,
        as_sequence: bool,
    ) -> tf.Tensor:
        if self._is_sequence() != as_sequence:
            kind = "no sequence, so give it to DenseFeatures or input_layer"
            if self._is_sequence():
                kind = "a sequence, so give it to SequenceFeatures"
            raise ValueError(f"{about(self.name)}it is {kind}")
        if (self, tables[self]) not in features.results:
            # The first column looks up the whole layer's, in as few ops and exchanges as can be.
            joint = [pair for pair in tables.items() if pair[0]._is_sequence() == as_sequence]
            lookups = [
                graph_tables.Lookup(
                    table, *ids_and_weights(c.categorical_column, features), c.combiner
                )
                for c, table in joint
            ]
            in_graph = isinstance(tables[self], StaticEmbTable)
            read = graph_tables.read if in_graph else _keras_tables(self.name).read
            # A layer that is not told passes Keras's learning phase, which says nothing of tables.
            rows = read(lookups, training if isinstance(training, bool) else None)
            features.results.update(zip(joint, rows))
        return features.results[self, tables[self]]

    def _is_sequence(self) -> bool:
        return isinstance(self.categorical_column, columns.SEQUENCES)

    def get_config(self) -> dict[str, Any]:
        return {
            "categorical_column": columns.serialize(self.categorical_column),
            "combiner": self.combiner,
            "table": _keras_tables(self.name).to_config(self.table),
        }

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Any = None, columns_by_name: Any = None
    ) -> TableColumn:
        known = {} if columns_by_name is None else columns_by_name
        categorical = columns.deserialize(config["categorical_column"], custom_objects, known)
        table = _keras_tables(categorical.name).from_config(
            categorical.name, config["table"], known
        )
        return cls(categorical, config["combiner"], table)


def _keras_tables(column_name: str) -> Any:
    if not has_keras_2():
        raise RuntimeError(
            f"{about(column_name)}outside a session's graph it needs Keras 2, on TensorFlow 2.6 or "
            "later. From TensorFlow 2.16 on, install tf_keras, and set TF_USE_LEGACY_KERAS=1 in "
            "the environment before TensorFlow is imported"
        )
    from mxrec.feature_column import keras_tables

    return keras_tables
