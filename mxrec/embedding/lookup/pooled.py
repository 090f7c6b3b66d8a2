"""The lookups that give one row per bag of ids."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.plans import PADDING
from mxrec.config import checks
from mxrec.embedding.lookup.bags import Bags, make_bags
from mxrec.embedding.lookup.plans import Plan
from mxrec.embedding.lookup.reader import Query, Reader, answer, check_id, safe_sqrt
from mxrec.embedding.table.table import StaticEmbTable, inner_of

_SUMS = ("sum", "mean", "sqrtn")
_REDUCTIONS = {
    "min": tf.unsorted_segment_min,
    "max": tf.unsorted_segment_max,
    "prod": tf.unsorted_segment_prod,
}
COMBINERS = (*_SUMS, *_REDUCTIONS, "std")


def embedding_lookup_sparse(
    emb_table: StaticEmbTable,
    sp_ids: Any,
    sp_weights: Any = None,
    combiner: str = "mean",
    *,
    training: bool | None = None,
    now: Any = None,
    padding_id: int | Sequence[int] | None = None,
    count: bool = True,
) -> Any:
    """Pools the rows of the ids along their last axis, giving `sp_ids.shape[:-1] + [dim]`.

    With weights `w` (default 1), `"sum"` is `Σ w·row`; `"mean"` divides that by `Σ w`, and
    `"sqrtn"` by `√Σ w²`. An empty bag gives zeros, and so does a divisor of zero.

    Args:
      emb_table: a table from `get_embedding_table`.
      sp_ids: a `SparseTensor`, `RaggedTensor` or dense tensor of int64 or int32.
      sp_weights: None, or numbers of the same kind and positions. They get their gradient.
      combiner: one of the three above or, without weights, `"min"`, `"max"`, `"prod"` or `"std"`
        (the population's).
      training: as for `embedding_lookup`.
      now: as for `embedding_lookup`.
      padding_id: an id, or a list of ids, that is left out of its bag and never enters the table.
      count: as for `embedding_lookup`.

    Returns:
      A float32 row for each bag.

    Raises:
      ValueError, RuntimeError: as `embedding_lookup` does, or the weights do not fit the ids.

    >>> items = mxrec.get_embedding_table("item", 1, 100, weights=[[0.0], [1.0], [3.0]])
    >>> mxrec.embedding_lookup_sparse(items, [[2, 1]], training=False).numpy().tolist()
    [[2.0]]
    """
    table = inner_of(emb_table)
    with table.scope("lookup"):
        reader = Reader(table, training, now, padding_id, count=count)
        return read_pooled(reader, sp_ids, sp_weights, combiner)


def safe_embedding_lookup_sparse(
    emb_table: StaticEmbTable,
    sp_ids: Any,
    sp_weights: Any = None,
    combiner: str = "mean",
    default_id: int | None = None,
    *,
    training: bool | None = None,
    now: Any = None,
    padding_id: int | Sequence[int] | None = -1,
    count: bool = True,
) -> Any:
    """`embedding_lookup_sparse` that drops ids of weight ≤ 0, unless it sums, and fills empty bags.

    An empty bag reads, and trains, the row of `default_id` if there is one. Unlike the function in
    `tf.nn`, this one keeps negative ids other than `padding_id`: half of all hashes are negative.

    Args:
      emb_table, sp_ids, sp_weights, combiner, training, now: as for `embedding_lookup_sparse`.
      count: as for `embedding_lookup`.
      padding_id: an id that is left out. The default is what a vocabulary gives an unknown word.
      default_id: the id that stands in for an empty bag. With None, that gives zeros.

    Returns:
      A float32 row for each bag.

    Raises:
      ValueError, RuntimeError: as `embedding_lookup` does, or the weights do not fit the ids.

    >>> items = mxrec.get_embedding_table("item", 1, 100, weights=[[0.0], [1.0], [3.0]])
    >>> bags = tf.ragged.constant([[1], []], tf.int64)
    >>> rows = mxrec.safe_embedding_lookup_sparse(items, bags, default_id=2, training=False)
    >>> rows.numpy().tolist()
    [[1.0], [3.0]]
    """
    table = inner_of(emb_table)
    with table.scope("lookup"):
        reader = Reader(table, training, now, padding_id, count=count)
        default_id = check_id(f"{table.about}default_id", default_id)
        if default_id == -1 and -1 in reader.padding_ids:
            raise ValueError(
                f"{table.about}default_id=-1 is the padding, which reads zeros; pass "
                "padding_id=None, or another default_id"
            )
        if default_id in reader.padding_ids:
            default_id = reader.padding_id
        if reader.training and isinstance(sp_ids, Plan) and sp_ids.parts:
            return _read_plan_safely(reader, sp_ids, sp_weights, combiner, default_id)
        return answer([pooled_query(reader, sp_ids, sp_weights, combiner, True, default_id)])[0]


def _read_plan_safely(
    reader: Reader, plan: Plan, weights: Any, combiner: Any, default_id: int | None
) -> Any:
    """Pools a plan's rows. The plan lacks `default_id`, so that id gets a lookup of its own."""
    about = reader.table.about
    if weights is not None and combiner != "sum":
        raise ValueError(
            f"{about}a plan has admitted its ids already, so a lookup cannot drop those of weight "
            "0 or less. Drop them in the dataset, and call embedding_lookup_sparse"
        )
    pooled = read_pooled(reader, plan, weights, combiner)
    if default_id is None:
        return pooled
    bags = make_bags(about, plan.inverse(), None)
    empty = tf.equal(bags.keeping(tf.not_equal(bags.ids, PADDING)).lengths(), 0)
    times = tf.reduce_sum(tf.cast(empty, tf.int64), keepdims=True)
    reader.padding_ids, reader.now = (
        plan.origin.padding_ids,
        plan.time if plan.origin.is_timed else None,
    )

    def fill(row: tf.Tensor) -> Any:
        return pooled + bags.arrange(compat.where(empty[:, None], row, 0.0))

    return answer([reader.query(fill, tf.constant([default_id], tf.int64), times)])[0]


def read_pooled(reader: Reader, ids: Any, weights: Any, combiner: Any) -> Any:
    return answer([pooled_query(reader, ids, weights, combiner)])[0]


def pooled_query(
    reader: Reader,
    ids: Any,
    weights: Any,
    combiner: Any,
    safe: bool = False,
    default_id: int | None = None,
) -> Query:
    reader, ids = reader.given(ids)
    with reader.beside_ids(ids):
        return _pooled_query(reader, ids, weights, combiner, safe, default_id)


def _pooled_query(
    reader: Reader, ids: Any, weights: Any, combiner: Any, safe: bool, default_id: int | None
) -> Query:
    table = reader.table
    checks.choice(f"{table.about}combiner", combiner, COMBINERS)
    if weights is not None and combiner not in _SUMS:
        raise checks.refuse(f"{table.about}with sp_weights, combiner", " or ".join(_SUMS), combiner)

    bags = make_bags(table.about, ids, weights)
    if safe and combiner != "sum" and bags.weights is not None:
        bags = bags.keeping(bags.weights > 0)
    if reader.padding_id is not None:
        bags = bags.keeping(tf.not_equal(bags.ids, reader.padding_id))
    filled = None
    if default_id is not None:
        filled = tf.equal(bags.lengths(), 0)[:, None]
        bags = bags.with_fallback(default_id)
    counts = None if bags.present is None else tf.cast(bags.present, tf.int64)
    if combiner in _SUMS:
        return _sum(reader, bags, counts, combiner)

    # What is left out goes to one more bag, which is dropped at the end.
    count = bags.count()
    segments = bags.bag_of_each()
    if bags.present is not None:
        segments = compat.where(bags.present, segments, count)
    lengths = tf.cast(tf.pad(bags.lengths(), [[0, 1]]), tf.float32)[:, None]

    def finish(rows: tf.Tensor) -> Any:
        return bags.arrange(_reduce(rows, combiner, segments, count, lengths, filled))

    return reader.query(finish, bags.ids, counts)


def _sum(reader: Reader, bags: Bags, counts: tf.Tensor | None, combiner: str) -> Query:
    """The store sums each bag, so no tensor here has a row per id."""
    weights = bags.weights
    if weights is not None and bags.present is not None:
        weights = compat.where(bags.present, weights, 0.0)
    if combiner == "sum":
        divisors = None
    elif weights is None:
        divisors = tf.cast(bags.lengths(), tf.float32)
    else:
        terms = weights if combiner == "mean" else tf.square(weights)
        divisors = tf.unsorted_segment_sum(terms, bags.bag_of_each(), bags.count())
    if divisors is not None:
        divisors = (safe_sqrt(divisors) if combiner == "sqrtn" else divisors)[:, None]

    def finish(sums: tf.Tensor) -> Any:
        return bags.arrange(sums if divisors is None else tf.div_no_nan(sums, divisors))

    return reader.query(finish, bags.ids, counts, bags.splits, weights)


def _reduce(
    rows: tf.Tensor,
    combiner: str,
    segments: tf.Tensor,
    count: Any,
    lengths: tf.Tensor,
    filled: tf.Tensor | None,
) -> tf.Tensor:
    if combiner in _REDUCTIONS:
        reduced = _REDUCTIONS[combiner](rows, segments, count + 1)
        return compat.where(lengths > 0, reduced, 0.0)[:-1]

    def mean(values: tf.Tensor) -> tf.Tensor:
        return tf.div_no_nan(tf.unsorted_segment_sum(values, segments, count + 1), lengths)

    means = mean(rows)
    # Deviations from the mean sum to zero, so no gradient flows through the mean.
    centered = rows - tf.gather(tf.stop_gradient(means), segments)
    deviations = safe_sqrt(mean(tf.square(centered)))[:-1]
    return deviations if filled is None else compat.where(filled, means[:-1], deviations)
