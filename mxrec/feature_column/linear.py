"""Gives a linear model a table for each column of raw ids, in place of its matrix of weights."""

from __future__ import annotations

import functools
from typing import Any, ContextManager, Sequence

import tensorflow.compat.v1 as tf

from mxrec.compat import column_layers, columns
from mxrec.compat.column_layers import WeightedSum
from mxrec.feature_column import graph_tables
from mxrec.feature_column.arguments import about
from mxrec.feature_column.categorical import (
    RawIdColumn,
    ids_and_weights,
    innermost,
    with_one_bucket,
)
from mxrec.feature_column.embedding import TableColumn

_DEFAULTS = {"device_vocabulary_size": 2**20, "initializer": 0.0}


@functools.lru_cache(maxsize=None)
def install() -> None:
    column_layers.wrap_linear_models(_building, _weighted_sum, _refuse_sdca)


def _has_raw_ids(column: Any) -> bool:
    return isinstance(column, columns.CATEGORICAL) and isinstance(innermost(column), RawIdColumn)


def _building(given: Sequence[Any]) -> ContextManager[None]:
    for column in given:
        inner = innermost(column)
        if isinstance(column, TableColumn) or _has_raw_ids(column):
            if graph_tables.is_eager():
                raise RuntimeError(
                    f"{about(column.name)}a linear model needs a session's graph for its table. In "
                    'Keras, give DenseFeatures an embedding_column with combiner="sum"'
                )
        elif isinstance(inner, RawIdColumn):
            raise inner.refusal()
    return with_one_bucket()


def _weighted_sum(request: WeightedSum) -> tf.Tensor | None:
    column, features, combiner, variables = request
    if not _has_raw_ids(column):
        return None
    joint = [(each, variable) for each, variable in variables() if _has_raw_ids(each)]
    (own,) = (variable for each, variable in joint if each.name == column.name)
    if own.name not in features.results:  # The first column looks up the whole model's.
        lookups = []
        for each, variable in joint:
            table = graph_tables.for_variable(variable, innermost(each).table, _DEFAULTS)
            ids, weights = map(_by_example, ids_and_weights(each, features))
            lookups.append(graph_tables.Lookup(table, ids, weights, combiner))
        names = [variable.name for _, variable in joint]
        features.results.update(zip(names, graph_tables.read(lookups, None)))
    return features.results[own.name]


def _by_example(values: Any) -> Any:
    """One bag for each example, whatever axes it has."""
    if values is None or values.shape.ndims == 2:
        return values
    shape = tf.shape(values, out_type=tf.int64)
    reshape = tf.sparse.reshape if isinstance(values, tf.SparseTensor) else tf.reshape
    return reshape(values, tf.stack([shape[0], tf.reduce_prod(shape[1:])]))


def _refuse_sdca(given: Sequence[Any]) -> None:
    for column in given:
        if isinstance(column, TableColumn) or _has_raw_ids(column):
            raise ValueError(
                f'{about(column.name)}LinearSDCA cannot train a table; use optimizer="Ftrl"'
            )
