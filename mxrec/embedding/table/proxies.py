"""The variables that stand for feature columns' tables in a session's graph.

A column has a variable of one row where TensorFlow's own has its matrix, and under that name. No
step reads it. A program that picks variables by scope or by layer, for an optimizer or a warm
start, thereby picks tables too.
"""

from __future__ import annotations

import hashlib
import re
from typing import Any, Iterable, Mapping, NamedTuple

import tensorflow.compat.v1 as tf

from mxrec.embedding.table.graphs import graph_dictionary
from mxrec.embedding.table.table import InnerTable

_LONGEST_NAME = 128


class Proxy(NamedTuple):
    variable: Any
    name: str  # The variable's in a checkpoint, which has no partition's suffix.
    names_table: bool  # False if the program has chosen the table's name.


def in_graph(graph: tf.Graph) -> dict[InnerTable, Proxy]:
    return graph_dictionary(graph, "proxy variables")


def table_name(path: str) -> str:
    """The name of the table for a variable's name, or for any other text."""
    path = re.sub(r"/(embedding_)?weights$", "", path)
    name = re.sub(r"[^0-9A-Za-z_.-]", "_", path.replace("/", "."))
    if len(name) <= _LONGEST_NAME and name == path.replace("/", "."):
        return name
    digest = hashlib.sha256(path.encode()).hexdigest()[:8]  # Other paths may give the same text.
    return f"{name[len(digest) + 1 - _LONGEST_NAME :]}-{digest}"


def tables_among(graph: tf.Graph, variables: Iterable[Any]) -> set[InnerTable]:
    """The tables whose proxies are among these variables."""
    given = set(map(id, variables))
    return {table for table, proxy in in_graph(graph).items() if id(proxy.variable) in given}


def left_out(graph: tf.Graph, variables: Iterable[Any]) -> set[InnerTable]:
    """The tables that have a proxy, which is not among these variables."""
    return set(in_graph(graph)) - tables_among(graph, variables)


def without_proxies(graph: tf.Graph, variables: Iterable[Any]) -> list[Any]:
    proxies = {id(proxy.variable) for proxy in in_graph(graph).values()}
    return [variable for variable in variables if id(variable) not in proxies]


def initial_values(graph: tf.Graph) -> dict[InnerTable, tf.Tensor]:
    """A warm start replaces those of the variables that it takes."""
    return {table: proxy.variable.initial_value for table, proxy in in_graph(graph).items()}


def warm_started(graph: tf.Graph, before: Mapping[InnerTable, tf.Tensor]) -> dict[str, str]:
    """For each table whose proxy a warm start has taken since `before`, its name in the source."""
    stored = {}
    for table, value in initial_values(graph).items():
        if value is not before[table] and value.op.type == "RestoreV2":
            (former,) = tf.get_static_value(value.op.inputs[1])
            own, follows = table.spec.name, in_graph(graph)[table].names_table
            stored[own] = table_name(former.decode()) if follows else own
    return stored
