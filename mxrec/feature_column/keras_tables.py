"""Columns' tables in Keras 2.

A `DenseFeatures` or `SequenceFeatures` gets one of mxrec's layers for each column, as a sublayer.
Training, files and exports then find the tables as they do in any model.
"""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence
from urllib.parse import quote

from mxrec.compat import column_layers
from mxrec.compat.keras import models
from mxrec.compat.keras.versions import keras
from mxrec.embedding.lookup.pooled import pooled_query
from mxrec.embedding.lookup.reader import Query, Reader
from mxrec.embedding.table import proxies
from mxrec.feature_column.arguments import TableArguments, about
from mxrec.feature_column.categorical import IS_GUESSING, MISSING
from mxrec.feature_column.embedding import TableColumn
from mxrec.feature_column.graph_tables import Lookup, is_eager
from mxrec.keras import config, reading, tables
from mxrec.keras.base import TableLayer
from mxrec.keras.holder import has_automatic_name


@functools.lru_cache(maxsize=None)
def install() -> None:
    column_layers.wrap_feature_layers(keras, _add_sublayers)
    IS_GUESSING.append(models.is_guessing_inputs)


def _add_sublayers(layer: Any, given: Sequence[Any]) -> None:
    """A layer has its tables before it is built, so that no load can pass them over."""
    for column in given:
        if isinstance(column, TableColumn) and is_eager():
            sublayer(layer, column)


class ColumnRows(TableLayer):
    """Pools as TensorFlow's columns do, which leave out an id whose weight is not positive."""

    def query(self, reader: Reader, ids: Any, weights: Any) -> Query:
        return pooled_query(reader, ids, weights, self.combiner, safe=True)


def sublayer(layer: Any, column: TableColumn) -> ColumnRows:
    """The one that has this column's table for this layer. The first call makes it."""
    if not isinstance(layer, keras.layers.Layer):
        raise RuntimeError(
            f"{about(column.name)}with eager execution, give it to tf.keras.layers.DenseFeatures. "
            "input_layer needs a session's graph"
        )
    # Every kind of file stores an attribute by its name, whatever the other columns are.
    attribute = "column_" + quote(column.name, safe="")
    if not hasattr(layer, attribute):
        setattr(layer, attribute, _new_sublayer(layer, column))
    return getattr(layer, attribute)


def _new_sublayer(layer: Any, column: TableColumn) -> ColumnRows:
    tables.start()
    arguments, regularizer = column.table, None
    is_named = arguments.name is not None or not has_automatic_name(layer)
    table = arguments.eager_table
    if table is None:
        name = arguments.name or proxies.table_name(f"{layer.name}/{column.name}")
        given = arguments.resolved(name, column.defaults)
        regularizer = given.pop("regularizer", None)
        table = tables.new_table(name, given, tables.new_seeding(name, given, True, is_named))
    if arguments.group is not None:
        arguments.eager_table = table
    rows = ColumnRows(
        column.dimension,
        table=table,
        combiner=column.combiner,
        padding_id=MISSING,
        embeddings_regularizer=regularizer,
        name=proxies.table_name(column.name),
        trainable=layer.trainable,
        dtype="float32",
    )
    rows.rows.is_named = is_named
    rows.build()
    return rows


def read(lookups: Sequence[Lookup], training: bool | None) -> list[Any]:
    features = [reading.Feature(layer, ids, weights) for layer, ids, weights, _ in lookups]
    return reading.read(features, None, training)


def to_config(arguments: TableArguments) -> dict[str, Any]:
    """Like those of a layer, the weights go into a saved file and not into a config."""
    left_out = ("weights", "key_dtype", "value_dtype")
    given = {key: value for key, value in arguments.given.items() if key not in left_out}
    writers = {
        "initializer": config.from_initializer,
        "regularizer": keras.regularizers.serialize,
        "ssd_data_path": config.OwnPath,
        "default_value": lambda value: list(value) if isinstance(value, tuple) else value,
    }
    given.update({key: write(given[key]) for key, write in writers.items() if _has(given, key)})
    return {**given, "name": arguments.name, "group": arguments.group}


def from_config(
    column_name: str, saved: Mapping[str, Any], of_layer: dict[Any, Any]
) -> TableArguments:
    """Columns that shared a table do so again, within one layer or one copied model."""
    given = dict(saved)
    group = given.pop("group")
    if not isinstance(given.get("ssd_data_path"), config.OwnPath):
        given.pop("ssd_data_path", None)  # A file does not choose where this process writes.
    folder = keras.utils.get_registered_object("ssd_data_path")
    given.update({"ssd_data_path": folder} if folder else {})
    readers = {"initializer": config.to_callable, "regularizer": keras.regularizers.get}
    given.update({key: parse(given[key]) for key, parse in readers.items() if _has(given, key)})
    arguments = TableArguments.checked(column_name, given, group is not None)
    if group is None:
        return arguments
    key = f"mxrec's shared columns: {group} {arguments.name}"
    with config.one_copy() as of_model:
        return of_model.setdefault(key, of_layer.setdefault(key, arguments))


def _has(given: Mapping[str, Any], key: str) -> bool:
    return given.get(key) is not None
