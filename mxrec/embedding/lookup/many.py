"""The lookup of many features in one call."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, Sequence, TypeVar

from mxrec.config import checks
from mxrec.embedding.lookup.plain import each_query
from mxrec.embedding.lookup.pooled import pooled_query
from mxrec.embedding.lookup.reader import Reader, answer
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.runtime import tensors

Feature = TypeVar("Feature", bound=Hashable)


def embedding_lookup_many(
    tables: Mapping[Feature, StaticEmbTable],
    ids: Mapping[Feature, Any],
    *,
    combiners: Mapping[Feature, str] | None = None,
    weights: Mapping[Feature, Any] | None = None,
    training: bool | None = None,
    now: Any = None,
    padding_id: int | Sequence[int] | None = None,
    count: bool | Mapping[Feature, bool] = True,
) -> dict[Feature, Any]:
    """Looks up every feature in its table, with few ops and exchanges however many they are.

    Features that share a table count as one training lookup of it, and `get_sparse_embedding()`
    gains one tensor for each table.

    Args:
      tables: each feature's table.
      ids: each feature's dense, ragged or sparse ids. Sparse ones need a combiner.
      combiners: for each feature that is pooled, its `combiner` in `embedding_lookup_sparse`.
      weights: for any of those, its `sp_weights`.
      training: as for `embedding_lookup`.
      now: as for `embedding_lookup`.
      padding_id: as for `embedding_lookup`, in every feature.
      count: as for `embedding_lookup`, or a dict of that for some features. Those that do not count
        are a second lookup, which comes after that of the others.

    Returns:
      For each feature, what `embedding_lookup_sparse` gives if it has a combiner, and otherwise
      what `embedding_lookup` gives.

    Raises:
      ValueError, RuntimeError: as the single lookups do, or the dicts' keys do not agree.

    >>> items = mxrec.get_embedding_table("item", 1, 100, weights=[[0.0], [1.0], [3.0]])
    >>> tables, ids = {"item": items, "seen": items}, {"item": [2], "seen": [[1, 2]]}
    >>> rows = mxrec.embedding_lookup_many(tables, ids, combiners={"seen": "sum"}, training=False)
    >>> rows["item"].numpy().tolist(), rows["seen"].numpy().tolist()
    ([[3.0]], [[4.0]])
    """
    if not isinstance(tables, Mapping):
        raise checks.refuse("tables", "a dict from features to tables", tables)
    inner = {key: inner_of(table, f"tables[{key!r}]") for key, table in tables.items()}
    ids = _by_feature("ids", ids, tables)
    combiners = _by_feature("combiners", {} if combiners is None else combiners, tables)
    weights = _by_feature("weights", {} if weights is None else weights, tables)
    counted = (
        _by_feature("count", count, tables)
        if isinstance(count, Mapping)
        else dict.fromkeys(tables, count)
    )
    for key in tables:
        if key not in ids:
            raise ValueError(f"ids lacks the feature {key!r}, which tables has")
        if key in weights and key not in combiners:
            raise ValueError(f"the feature {key!r} has weights, so it needs an entry in combiners")
    if not tables:
        return {}

    first, *others = inner.values()
    for table in others:
        if table.graph is not first.graph:
            raise ValueError(
                f'{table.about}it is not in the same graph as the table "{first.spec.name}", so '
                "one call cannot look up both"
            )
    with first.scope("lookup_many"):
        now = tensors.time("now", now)
        queries = []
        for key, table in inner.items():
            reader = Reader(table, training, now, padding_id, count=counted.get(key, True))
            try:
                if key in combiners:
                    queries.append(pooled_query(reader, ids[key], weights.get(key), combiners[key]))
                else:
                    queries.append(each_query(reader, ids[key]))
            except ValueError as error:
                hint = "" if key in combiners else ", which has no entry in combiners"
                raise ValueError(f"{error} (the feature {key!r}{hint})") from None
        return dict(zip(inner, answer(queries)))


def _by_feature(what: str, values: Any, tables: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries that are not None."""
    if not isinstance(values, Mapping):
        raise checks.refuse(what, "a dict whose keys are those of tables", values)
    for key in values:
        if key not in tables:
            raise ValueError(f"{what} has the feature {key!r}, which tables lacks")
    return {key: value for key, value in values.items() if value is not None}
