"""Feature columns whose rows are in tables. See docs/feature-columns.md."""

from mxrec import _api  # noqa: F401 (an Estimator's wraps must come before its model_fn is called)

# isort: split
from mxrec.compat.keras.requirements import has_keras_2 as _has_keras_2
from mxrec.feature_column import linear as _linear
from mxrec.feature_column.categorical import (
    categorical_column_with_ids,
    sequence_categorical_column_with_ids,
)
from mxrec.feature_column.embedding import embedding_column, shared_embedding_columns

__all__ = [
    "categorical_column_with_ids",
    "embedding_column",
    "sequence_categorical_column_with_ids",
    "shared_embedding_columns",
]

_linear.install()
if _has_keras_2():
    from mxrec.feature_column import keras_tables as _keras_tables

    _keras_tables.install()
