"""Gives an optimizer the tables of feature columns, where a program has given it their proxies."""

from __future__ import annotations

from typing import Any, Collection

import tensorflow.compat.v1 as tf

from mxrec.embedding.lookup import modes
from mxrec.embedding.lookup.embeddings import source_of
from mxrec.embedding.lookup.reader import Read, reads_among
from mxrec.embedding.table import proxies
from mxrec.embedding.table.table import InnerTable


def tables_in(graph: tf.Graph, var_list: Any) -> set[InnerTable]:
    """The tables that a list has by their proxies, and not by their embeddings."""
    listed = tf.nest.flatten(var_list)
    named = {source.table for source in filter(None, map(source_of, listed))}
    return proxies.tables_among(graph, listed) - named


def with_embeddings(graph: tf.Graph, var_list: Any, embeddings: list[tf.Tensor]) -> list[Any]:
    return proxies.without_proxies(graph, tf.nest.flatten(var_list)) + embeddings


def check_loss(table: InnerTable, used: Collection[tf.Operation], is_looked_up: bool) -> None:
    """Raises if the loss would train a variable in the table's place otherwise than its rows.

    Args:
      used: the ops that the loss is computed from.
      is_looked_up: whether the table has a training lookup.
    """
    proxy = proxies.in_graph(table.graph).get(table)
    if proxy is None or not table.spec.trainable or modes.is_read_only_by_default():
        return
    if proxy.variable.op in used and table.regularizer is None:
        raise ValueError(
            f'{table.about}the loss reads its variable "{proxy.name}", which holds no rows. For a '
            "penalty on the rows, give the column a regularizer, and add "
            "tf.losses.get_regularization_loss() to the loss"
        )
    # Keras passes on the default of an outer layer's `training`, which the program may never set.
    if not is_looked_up and any(
        isinstance(read, Read) and read.table is table for read in reads_among(table.graph, used)
    ):
        raise ValueError(
            f"{table.about}its layer was called with training=False, so its rows have no gradient. "
            "Pass training=True to the model or layer, or trainable=False to the column"
        )
