"""Makes tables, and finds them again in their graph's collections."""

from __future__ import annotations

import itertools
import os
from typing import Any, Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.config import checks
from mxrec.config.table_spec import TableSpec, check_name
from mxrec.embedding.table.arguments import differences, make_spec
from mxrec.embedding.table.graphs import graph_dictionary
from mxrec.embedding.table.initial_values import Seeding, identity
from mxrec.embedding.table.table import InnerTable, StaticEmbTable, inner_of
from mxrec.runtime import state
from mxrec.sharding.servers.store import ServerStore

EMBEDDING_TABLE_COLLECTION = "EMBEDDING_TABLE_COLLECTION"
INIT_HASHTABLE_COLLECTION = "INIT_HASHTABLE_COLLECTION"

compat.export_collection_as_names(EMBEDDING_TABLE_COLLECTION)

_unlisted_ids = itertools.count()


class _Unset:
    """An argument that the call left out, so that the config file or the default fills it."""

    def __repr__(self) -> str:
        return "<config or default>"


_UNSET: Any = _Unset()


def get_embedding_table(
    name: str,
    dimension: int = _UNSET,
    device_vocabulary_size: int = _UNSET,
    initializer: Any = _UNSET,
    key_dtype: tf.DType = _UNSET,
    value_dtype: tf.DType = _UNSET,
    distribution_strategy: str = _UNSET,
    min_used_times: int | None = _UNSET,
    max_cold_secs: int | None = _UNSET,
    *,
    on_full: str = _UNSET,
    default_value: float | Sequence[float] = _UNSET,
    max_norm: float | None = _UNSET,
    trainable: bool = _UNSET,
    admission_capacity: int | None = _UNSET,
    weights: Any = _UNSET,
    host_vocabulary_size: int = _UNSET,
    ssd_vocabulary_size: int = _UNSET,
    ssd_data_path: str | os.PathLike[str] | None = _UNSET,
    storage_dtype: str = _UNSET,
    preallocate: bool = _UNSET,
    regularizer: Callable[[tf.Tensor], tf.Tensor | None] | None = None,
) -> StaticEmbTable:
    """Makes a table, or gives the one of this name that the graph already has.

    An argument that is left out comes from `[mxrec.tables.NAME]` in the config file, or else has
    the default given here. To get a table again, ask in the same variable scope, with the same
    arguments or with none.

    Args:
      name: 1 to 128 characters of `0-9 A-Z a-z _ . -`.
      dimension: the width of a row, 1 to 512.
      device_vocabulary_size: the most rows over all ranks, 1 to 10^9, besides those of the next
        two tiers. With those, the rows of the steps in flight must fit this size.
      initializer: a TensorFlow or Keras initializer, a callable `(shape, dtype)`, a number, a
        `[dimension]` array, or a matrix whose row `i` is id `i`'s from the start. Default: the
        variable scope's, or else the standard normal.
      key_dtype: `tf.int64`.
      value_dtype: `tf.float32`.
      distribution_strategy: `"MP"` (default) shards the table; `"DP"` copies it to each rank.
      min_used_times: an id gets a row once it has occurred this often. Default: at once.
      max_cold_secs: eviction drops a row that has been idle for longer. Default: never.
      on_full: a new id in a full table fails the run (`"error"`, the default), replaces a
        little-used row (`"lru"`, `"lfu"`) or reads `default_value` (`"default"`).
      default_value: what an id without a row reads, as a number or a `[dimension]` vector.
        Default: 0.
      max_norm: lookups scale down rows of a greater L2 norm. Default: none.
      trainable: if false, every lookup is read-only. Default: true.
      admission_capacity: how many admission candidates are counted exactly. Default: the table's
        size, and at least 65,536.
      weights: rows that the table has from init, as `(ids, rows)` or as a matrix whose row `i` is
        id `i`'s. Default: none.
      host_vocabulary_size: further rows in the host's memory, behind the device's. On the native
        back end they simply add to `device_vocabulary_size`. Default: 0.
      ssd_vocabulary_size: further rows in a scratch file. Default: 0.
      ssd_data_path: the folder for that file, on a local disk. It is created if need be.
      storage_dtype: `"float32"` (default) or, on the native back end, `"bfloat16"`, which halves
        the bytes of rows and optimizer state. Lookups and arithmetic stay float32.
      preallocate: if false, the host's memory is taken as rows come, not at init. Default: true.
      regularizer: gives a penalty for the `[k, dimension]` distinct rows that a step reads, which
        joins the graph's regularization losses. Default: the variable scope's.

    Returns:
      The table. In a session's graph, it is ready once `get_init_hashtable_op()` has run.

    Raises:
      ValueError: an argument is missing or out of range, or the back end cannot honour it. Or the
        graph has a table of this name from another variable scope, or with other arguments.
      RuntimeError: `mxrec.init` has not been called.

    Example:
      >>> with tf.Graph().as_default(), tf.Session() as sess:
      ...     table = mxrec.get_embedding_table(
      ...         "item", 2, 100, initializer=0.5, ssd_vocabulary_size=900, ssd_data_path="scratch"
      ...     )
      ...     _ = sess.run(mxrec.get_init_hashtable_op())
      ...     rows = sess.run(mxrec.embedding_lookup(table, [7]))
      ...     capacity = sess.run(table.stats()["capacity"])
      >>> rows.tolist(), int(capacity)
      ([[0.5, 0.5]], 1000)
    """
    # A copy, because a debugger that reads this frame adds to what `locals()` has given.
    passed = dict(locals())
    given = {key: value for key, value in passed.items() if value is not _UNSET}
    del given["regularizer"]
    arguments = configured_arguments(given.pop("name"), given)
    if regularizer is not None and not callable(regularizer):
        raise checks.refuse(f"{checks.about(name)}regularizer", "a callable or None", regularizer)
    scope = tf.get_variable_scope()
    with tf.init_scope():
        if tf.executing_eagerly():
            if regularizer is not None:
                raise ValueError(
                    f"{checks.about(name)}regularizer is for a session's graph; give a Keras layer "
                    "embeddings_regularizer"
                )
            return unlisted_table(make_spec(name, arguments))
        tables = _tables_by_name()
        if name in tables:
            _check_same(inner_of(tables[name]), scope.name, given, regularizer)
            return tables[name]
        if len(tf.get_collection_ref(EMBEDDING_TABLE_COLLECTION)) > len(tables):
            _keep_clear_of_imports(name)
        spec = make_spec(name, {"initializer": scope.initializer, **arguments})
        table = tables[name] = StaticEmbTable(spec, len(tables))
        inner_of(table).variable_scope = scope.name
        inner_of(table).regularizer = scope.regularizer if regularizer is None else regularizer
        tf.add_to_collection(EMBEDDING_TABLE_COLLECTION, table)
        store = inner_of(table).store
        tf.add_to_collection(INIT_HASHTABLE_COLLECTION, store.strict_initializer)
        # MonitoredTrainingSession runs these in each new session, and programs do at any time.
        lenient = store.opener if isinstance(store, ServerStore) else store.initializer
        tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, lenient)
        return table


def _tables_by_name() -> dict[str, StaticEmbTable]:
    """The graph's index of its tables, which starts again if a script has cleared their list."""
    tables: dict[str, StaticEmbTable] = graph_dictionary(tf.get_default_graph(), "tables")
    if not tf.get_collection_ref(EMBEDDING_TABLE_COLLECTION):
        tables.clear()
    return tables


def configured_arguments(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The given arguments, over those that the config file has for this table."""
    return {**state.current().config.tables.get(check_name(name), {}), **given}


def unlisted_table(spec: TableSpec, seeding: Seeding | None = None) -> StaticEmbTable:
    """A table that is in no collection, so never found by name."""
    return StaticEmbTable(spec, next(_unlisted_ids), seeding)


def _check_same(table: InnerTable, scope: str, given: Mapping[str, Any], regularizer: Any) -> None:
    """Two parts of a model must not come to share rows by accident."""
    if scope != table.variable_scope:
        raise ValueError(
            f"{table.about}it was made in the variable scope {table.variable_scope!r}, and is "
            f"asked for in {scope!r}. Give each table a name of its own or, to share the rows, "
            "pass the table itself"
        )
    old = {key: value for key, value in vars(table.spec).items() if key != "name"}
    differing = differences(table.spec, make_spec(table.spec.name, {**old, **given}))
    faults = [f"{key}={old[key]!r} (not {given[key]!r})" for key in differing]
    if regularizer is not None and identity(regularizer) != identity(table.regularizer):
        faults.append(f"regularizer={table.regularizer!r} (not {regularizer!r})")
    if faults:
        raise ValueError(
            f"{table.about}it exists in this graph with {', '.join(faults)}. Give the other table "
            "a name of its own, or pass the same arguments"
        )


def get_existing_tables() -> list[StaticEmbTable]:
    """The tables of the current graph, in the order in which they were made.

    Raises:
      RuntimeError: the graph was imported from a meta graph, which brings no tables.

    >>> with tf.Graph().as_default():
    ...     _ = mxrec.get_embedding_table("item", 8, 1000)
    ...     [table.name for table in mxrec.get_existing_tables()]
    ['item']
    """
    listed = tf.get_collection(EMBEDDING_TABLE_COLLECTION)
    tables = [table for table in listed if isinstance(table, StaticEmbTable)]
    if listed and not tables:
        raise refuse_imported(listed)
    return tables


def _keep_clear_of_imports(name: str) -> None:
    imported = [
        each for each in tf.get_collection(EMBEDDING_TABLE_COLLECTION) if isinstance(each, str)
    ]
    if name in imported:
        raise refuse_imported([name])
    if any(each.endswith(f"/{name}") for each in imported):
        # An import_scope renames ops, but not the variables that they share with their namesakes.
        tf.get_default_graph().unique_name(f"mxrec_{name}")


def refuse_imported(names: Sequence[str]) -> RuntimeError:
    """An imported meta graph leaves only the names of its tables in their collection."""
    return RuntimeError(
        f"{checks.about(names[0])}it came with an imported meta graph, whose lookups cannot be "
        "given their rows. Build the model with its own code in a new graph, and restore it with "
        "mxrec.Saver, or with tf.train.Saver and mxrec.EmbeddingTableSaver. To serve a model "
        "without its code, use mxrec.export_saved_model"
    )


def get_init_hashtable_op() -> list[tf.Operation]:
    """One op per table, which gives a session a new table unless it has that table already.

    Its run fails if the session has trained that table. Run the table's `clear()` first to start it
    anew, or `tf.tables_initializer()` to leave it as it is.

    Raises:
      RuntimeError: the graph was imported from a meta graph, which brings no tables.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     table = mxrec.get_embedding_table("item", 8, 1000)
    ...     _ = sess.run(mxrec.get_init_hashtable_op())
    ...     int(sess.run(table.size()))
    0
    """
    get_existing_tables()  # It refuses an imported graph, whose tables would stay empty.
    return tf.get_collection(INIT_HASHTABLE_COLLECTION)
