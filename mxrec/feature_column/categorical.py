"""The categorical column of raw ids, and the ids that any categorical column gives a table."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, Mapping

import tensorflow.compat.v1 as tf

from mxrec.compat import columns
from mxrec.config import checks
from mxrec.feature_column.arguments import TableArguments, about
from mxrec.runtime import strings

MISSING = -1  # What a dense feature is padded with, and a vocabulary gives an unknown word.

# Each says whether Keras is calling with made-up floats, as it does to build a model from a file.
IS_GUESSING: list[Callable[[], bool]] = []

_thread = threading.local()


def categorical_column_with_ids(
    key: str, dtype: tf.DType = tf.int64, **table_arguments: Any
) -> Any:
    """A categorical column whose values are ids as they are, with no vocabulary and no buckets.

    Every int64 is an id, but for -1, which stands for a missing value. Strings are hashed to 64
    bits as `mxrec.string_ids` does, and the empty one is missing. Give the column to
    `embedding_column`, `weighted_categorical_column`, `crossed_column` or a linear model.

    Args:
      key: the name of the feature, which may be dense or sparse.
      dtype: `tf.int64` or `tf.string`.
      **table_arguments: those of `mxrec.get_embedding_table`, for the table of width `units` that a
        linear model makes for this column. By default it starts at zero and holds 2^20 rows.

    Returns:
      The column.

    Raises:
      ValueError: an argument is unknown or out of range.

    >>> user = mxrec.feature_column.categorical_column_with_ids("user", device_vocabulary_size=99)
    >>> with tf.Graph().as_default():
    ...     features = {"user": tf.constant([2**60, -7])}
    ...     logits = tf.feature_column.linear_model(features, [user], units=3)
    ...     [(table.name, table.dim) for table in mxrec.get_existing_tables()]
    [('linear_model.user', 3)]
    """
    if not isinstance(key, str) or not key:
        raise checks.refuse("a column's key", "the name of a feature", key)
    if not isinstance(dtype, (tf.DType, str, type)) or dtype not in (tf.int64, tf.string):
        raise checks.refuse(f"{about(key)}dtype", "tf.int64 or tf.string", dtype)
    if "dimension" in table_arguments:
        raise ValueError(
            f"{about(key)}it takes no dimension, as a linear model's units are its table's width. "
            "Give dimension to mxrec.feature_column.embedding_column"
        )
    return RawIdColumn(key, tf.as_dtype(dtype), TableArguments.checked(key, table_arguments))


def sequence_categorical_column_with_ids(key: str, dtype: tf.DType = tf.int64) -> Any:
    """`categorical_column_with_ids` for a sequence, to embed and give to `SequenceFeatures`.

    Args:
      key: the name of the feature, whose shape is `[batch, steps]` or `[batch, steps, ids]`.
      dtype: `tf.int64` or `tf.string`.

    Returns:
      The column.

    Raises:
      ValueError: an argument is of another kind.

    >>> seen = mxrec.feature_column.sequence_categorical_column_with_ids("seen")
    >>> mxrec.feature_column.embedding_column(seen, 8, 1000).name
    'seen_embedding'
    """
    return columns.as_sequence(categorical_column_with_ids(key, dtype))


@columns.register
class RawIdColumn(columns.CategoricalColumn):
    """`categorical_column_with_ids` makes one."""

    def __init__(self, key: str, dtype: tf.DType, table: TableArguments) -> None:
        self.key, self.dtype, self.table = key, dtype, table

    def __repr__(self) -> str:
        return f"RawIdColumn(key={self.key!r}, dtype={self.dtype!r})"

    @property
    def name(self) -> str:
        return self.key

    @property
    def parents(self) -> list[str]:
        return [self.key]

    @property
    def parse_example_spec(self) -> dict[str, Any]:
        return {self.key: tf.VarLenFeature(self.dtype)}

    @property
    def num_buckets(self) -> int:
        """Whatever asks for this would index a matrix by the ids."""
        if not getattr(_thread, "has_one_bucket", False):
            raise self.refusal()
        return 1

    def refusal(self) -> ValueError:
        return ValueError(
            f"{about(self.name)}its ids are raw, so it has no buckets for TensorFlow's own "
            "embedding or indicator columns. Give it to mxrec.feature_column.embedding_column"
        )

    def transform(self, features: columns.Features) -> tf.SparseTensor:
        return columns.as_sparse(self.ids(features))

    def ids(self, features: columns.Features) -> Any:
        """The feature as int64, dense if it is."""
        values = features.get(self.key)
        allowed = (tf.string,) if self.dtype == tf.string else (tf.int64, tf.int32)
        if values.dtype not in allowed and not any(asks() for asks in IS_GUESSING):
            cure = "Give the column dtype=tf.int64 for integers, or dtype=tf.string for strings"
            if values.dtype not in (tf.string, tf.int64, tf.int32):
                cure = f"Feed it, and declare any input for it, as {self.dtype.name}"
            raise ValueError(
                f"{about(self.name)}its feature must be {self.dtype.name}, got "
                f"{values.dtype.name}. {cure}"
            )
        return tf.cast(strings.hashed(values, MISSING), tf.int64)

    def get_config(self) -> dict[str, Any]:
        """Only a Keras layer asks for it, and those make no table for this column."""
        return {"key": self.key, "dtype": self.dtype.name}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], *_: Any, **__: Any) -> RawIdColumn:
        return categorical_column_with_ids(config["key"], config["dtype"])


@contextlib.contextmanager
def with_one_bucket() -> Iterator[None]:
    """A scope in which a linear model makes a proxy of one row for each column of raw ids."""
    before, _thread.has_one_bucket = getattr(_thread, "has_one_bucket", False), True
    try:
        yield
    finally:
        _thread.has_one_bucket = before


def innermost(column: Any) -> Any:
    """What is inside weighted, sequence, embedding and indicator columns."""
    while hasattr(column, "categorical_column"):
        column = column.categorical_column
    return column


def ids_and_weights(column: Any, features: columns.Features) -> tuple[Any, Any]:
    """A categorical column's ids for a table, with `MISSING` for those that it is to leave out."""
    if isinstance(column, RawIdColumn):  # Dense ids stay dense, which saves a step many ops.
        return column.ids(features), None
    ids, weights = features.ids_and_weights(column)
    if not isinstance(innermost(column), RawIdColumn):  # TensorFlow leaves out all negative ids.
        values = tf.maximum(tf.cast(ids.values, tf.int64), MISSING)
        ids = tf.SparseTensor(ids.indices, values, ids.dense_shape)
    if weights is not None:
        weights = tf.SparseTensor(weights.indices, weights.values, ids.dense_shape)
    return ids, weights
