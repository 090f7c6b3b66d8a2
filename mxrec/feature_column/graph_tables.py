"""Columns' tables in a session's graph.

There is one table for each variable that TensorFlow's column would have, and it is named after that
variable. So a model finds its rows in every graph in which it would find its variables.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.compat import column_layers
from mxrec.compat.columns import Place
from mxrec.config import checks
from mxrec.embedding.lookup.pooled import pooled_query
from mxrec.embedding.lookup.reader import Reader, answer, reads_among
from mxrec.embedding.table import proxies
from mxrec.embedding.table.arguments import differences, make_spec
from mxrec.embedding.table.graphs import graph_dictionary
from mxrec.embedding.table.registry import get_embedding_table, get_existing_tables
from mxrec.embedding.table.table import InnerTable, StaticEmbTable, inner_of
from mxrec.feature_column.arguments import TableArguments
from mxrec.feature_column.categorical import MISSING
from mxrec.runtime.ancestry import ancestors


class Lookup(NamedTuple):
    """One column's part of a layer's call."""

    table: Any
    ids: Any
    weights: Any
    combiner: str


def is_eager() -> bool:
    """Whether new tables and variables would belong to no graph."""
    with tf.init_scope():
        return bool(tf.executing_eagerly())


def for_embedding(
    arguments: TableArguments, defaults: Mapping[str, Any], place: Place
) -> StaticEmbTable:
    """An embedding column's table. Of the columns that share one, the first makes the proxy."""
    with tf.init_scope():
        shared = graph_dictionary(tf.get_default_graph(), "tables of shared columns")
    if arguments.group is not None and arguments.name in shared:
        table, first = shared[arguments.name]
        _check_same(table.name, first, arguments, defaults)
    else:
        given = arguments.given
        variable = place.variable([1, given["dimension"]], given.get("trainable", True))
        table = for_variable(variable, arguments, defaults)
        if arguments.group is not None:
            shared[arguments.name] = table, arguments
    place.keep(table)
    if place.layer is not None:
        column_layers.wrap_keras_sessions(place.layer, _keras_function, _keras_values)
    return table


def for_variable(
    variable: Any, arguments: TableArguments, defaults: Mapping[str, Any]
) -> StaticEmbTable:
    """The table for which this variable is the proxy. A new variable gets a new table."""
    path, part = variable.name.partition(":")[0], _only_part(variable)
    name = arguments.name or proxies.table_name(path)
    with tf.init_scope():
        known = proxies.in_graph(tf.get_default_graph())
        tables = {inner_of(table): table for table in get_existing_tables()}
    for inner, proxy in known.items():
        if proxy.name == path:
            return tables[inner]
    if any(inner.spec.name == name for inner in tables):
        raise ValueError(
            f'{checks.about(name)}the graph has a table of this name already, and "{path}" needs '
            "one of its own. Leave out the column's name, or make a column for each use. To share "
            "the rows, use mxrec.feature_column.shared_embedding_columns"
        )
    keywords = {**arguments.resolved(name, defaults), "dimension": int(variable.shape[1])}
    if not part.trainable:
        keywords["trainable"] = False
    table = get_embedding_table(name, **keywords)
    inner_of(table).variable_scope = path  # What picks that variable by name then picks the table.
    known[inner_of(table)] = proxies.Proxy(part, path, arguments.name is None)
    return table


def _only_part(variable: Any) -> Any:
    """A partitioner cannot cut one row."""
    is_whole = isinstance(variable, (compat.Variable, tf.Tensor))
    parts = [variable] if is_whole else list(variable)
    if len(parts) != 1 or not isinstance(parts[0], compat.Variable):
        raise ValueError(
            f'"{variable.name}" stands for a table, which a custom getter cannot replace and a '
            "partitioner cannot cut by columns; make its layer outside their scope"
        )
    return parts[0]


def _check_same(
    name: str, first: TableArguments, other: TableArguments, defaults: Mapping[str, Any]
) -> None:
    def spec(arguments: TableArguments) -> Any:
        keywords = arguments.resolved(name, defaults)
        return make_spec(name, {key: v for key, v in keywords.items() if key != "regularizer"})

    for key in () if first.group == other.group else differences(spec(first), spec(other)):
        raise ValueError(
            f"{checks.about(name)}two calls of shared_embedding_columns ask for it, and differ in "
            f"{key}. Give each a name of its own, or pass the same arguments"
        )


def read(lookups: Sequence[Lookup], training: bool | None) -> list[tf.Tensor]:
    """Only `training=False` counts, as a model may run its dropout in an Estimator's prediction."""
    with inner_of(lookups[0].table).scope("lookup"):
        queries = []
        for table, ids, weights, combiner in lookups:
            reader = Reader(inner_of(table), False if training is False else None, None, MISSING)
            queries.append(pooled_query(reader, ids, weights, combiner, safe=True))
        return answer(queries)


def _keras_function(function: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    outputs = tf.nest.flatten(args[1] if len(args) > 1 else kwargs.get("outputs"))
    tensors = [each for each in outputs if isinstance(each, tf.Tensor) and hasattr(each, "graph")]
    if tensors and not tensors[0].graph.building_function:
        graph = tensors[0].graph
        for each in reads_among(graph, set(ancestors(tensors))):
            if each.table in proxies.in_graph(graph):
                raise _refuse_keras_model(each.table)
    return function(*args, **kwargs)


def _keras_values(get_values: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    variables = args[0] if args else kwargs["tensors"]
    if not is_eager():
        for graph in {each.graph for each in variables if hasattr(each, "graph")}:
            for table in proxies.tables_among(graph, variables):
                raise _refuse_keras_model(table)
    return get_values(*args, **kwargs)


def _refuse_keras_model(table: InnerTable) -> RuntimeError:
    return RuntimeError(
        f"{table.about}Keras's own loops and weights cannot reach a table of a session's graph. "
        "Use the layer in an Estimator's model_fn or a session of your own, or use Keras with "
        "eager execution, on TensorFlow 2.6 or later"
    )
