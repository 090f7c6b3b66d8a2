"""The lookup that gives one row per id."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from mxrec.embedding.lookup.reader import Query, Reader, answer, with_axes
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.runtime import tensors


def embedding_lookup(
    emb_table: StaticEmbTable,
    ids: Any,
    *,
    training: bool | None = None,
    now: Any = None,
    padding_id: int | Sequence[int] | None = None,
    count: bool = True,
) -> Any:
    """The row of each id, with shape `ids.shape + [dim]`.

    Args:
      emb_table: a table from `get_embedding_table`.
      ids: an int64 or int32 tensor of any shape. Ragged ids give a ragged result. A plan from
        `look_ahead` stands for its ids, in this and every other lookup.
      training: a training lookup counts, admits and touches its ids, and joins
        `get_sparse_embedding()`. Otherwise nothing changes, and absent ids read `default_value`.
        By default a lookup trains, except on an eager table and in an Estimator's evaluation and
        prediction.
      now: the time of this lookup, an integer scalar in Unix seconds. Default: the wall clock.
      padding_id: an id, or a list of ids, that reads zeros and never enters the table.
      count: with False, a training lookup trains the rows that exist, and neither counts, admits
        nor refreshes an id. It is for sampled negatives and for histories.

    Returns:
      The rows, as float32.

    Raises:
      ValueError: an argument is of another kind, or contradicts the plan.
      RuntimeError: a training lookup is made where no optimizer can reach it, as in `tf.cond`.

    >>> items = mxrec.get_embedding_table("item", 1, 100, weights=[[0.0], [1.0], [3.0]])
    >>> mxrec.embedding_lookup(items, [2, 1]).numpy().tolist()
    [[3.0], [1.0]]
    """
    table = inner_of(emb_table)
    with table.scope("lookup"):
        return read_each(Reader(table, training, now, padding_id, count=count), ids)


def read_each(reader: Reader, ids: Any) -> Any:
    return answer([each_query(reader, ids)])[0]


def each_query(reader: Reader, ids: Any) -> Query:
    reader, ids = reader.given(ids)
    if isinstance(ids, tf.RaggedTensor):
        flat = each_query(reader, ids.flat_values)
        return flat._replace(finish=lambda rows: ids.with_flat_values(flat.finish(rows)))
    with reader.beside_ids(ids):
        dense = tensors.ids(f"{reader.table.about}ids", ids)
        shape = None if dense.shape.ndims == 1 else tensors.shape(dense)
        return reader.query(lambda rows: with_axes(rows, shape, dense.shape), tensors.flat(dense))
