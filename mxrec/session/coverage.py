"""Which tables go along with a saver's variables.

A table goes wherever all trainable variables go, as a variable in its place would. A feature
column's also goes wherever its proxy does. A stock saver leaves out the tables that one of mxrec's
savers or hooks has claimed, so rows are saved once.
"""

from __future__ import annotations

import weakref
from typing import Any, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.compat import savers
from mxrec.embedding.table import proxies
from mxrec.embedding.table.graphs import graph_dictionary
from mxrec.embedding.table.registry import EMBEDDING_TABLE_COLLECTION
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.runtime.ancestry import needed_ops
from mxrec.runtime.op_types import PROXY_VARIABLE

_ALL_TABLES = None
# It holds the arguments of `mxrec.Saver` that `mxrec.estimator` gives to a graph's stock savers.
# A meta graph leaves out a collection whose key is no string.
ESTIMATOR_OPTIONS = ("mxrec", "estimator options")


def tables_in(graph: tf.Graph) -> list[StaticEmbTable]:
    """In the order in which they are stored. An imported meta graph's are only names."""
    listed = graph.get_collection(EMBEDDING_TABLE_COLLECTION)
    tables = [table for table in listed if isinstance(table, StaticEmbTable)]
    return sorted(tables, key=lambda table: table.name)


class Coverage:
    """What a built saver holds of a graph.

    Attributes:
      is_whole: whether it has all trainable variables, or had them all when it was built.
      tables: the tables that go along, claimed or not.
      has_slots: false if the graph's optimizers have slots, and it holds none of them.
    """

    def __init__(self, saver: tf.train.Saver, graph: tf.Graph) -> None:
        # A saver may have only a `saver_def`, so its variables are read from its ops.
        restore = saver.saver_def and graph.as_graph_element(saver.saver_def.restore_op_name)
        held = {op.name for op in needed_ops([restore] if restore else [])}
        trainable = {v.op.name for v in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
        self.is_whole, self.tables = True, tables_in(graph)
        by_proxy = {t for t, p in proxies.in_graph(graph).items() if p.variable.op.name in held}
        _refuse_renamed_proxies(saver, graph)
        if trainable - held:
            names = [op.name for op in graph.get_operations()]
            earlier = set(names[: names.index(restore.name)] if restore else names)
            self.is_whole = not (trainable - held) & earlier
            self.tables = [
                table
                for table in self.tables
                if inner_of(table) in by_proxy
                or (self.is_whole and inner_of(table).store.locator.op.name in earlier)
            ]
        others = {
            v.op.name for v in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        } - trainable
        slots = {n for n in others if n.rpartition("/")[0] in trainable or PROXY_VARIABLE in n}
        self.has_slots = not slots or bool(slots & held)


def _refuse_renamed_proxies(saver: tf.train.Saver, graph: tf.Graph) -> None:
    """The variable would come from one place in a checkpoint, and the rows from another."""
    saved = savers.saved_variables(saver)
    for key, variables in saved.items() if isinstance(saved, Mapping) else ():
        for table in proxies.tables_among(graph, tf.nest.flatten(variables)):
            proxy = proxies.in_graph(graph)[table]
            if proxy.names_table and key not in (proxy.name, proxy.variable.op.name):
                raise ValueError(
                    f'{table.about}the saver calls its variable "{key}", but the rows are stored '
                    "under the table's name. To load it from another scope, use "
                    "tf.train.init_from_checkpoint, or give the column a name"
                )


def claim(graph: tf.Graph, tables: Sequence[StaticEmbTable] | None, owner: Any = None) -> None:
    """Keeps stock savers from these tables while `owner` lives, or without one for good.

    None stands for all tables of the graph, later ones included.
    """
    claims = graph_dictionary(graph, "claims")
    for table in [_ALL_TABLES] if tables is None else tables:
        claims.setdefault(table, weakref.WeakSet()).add(graph if owner is None else owner)


def unclaimed(graph: tf.Graph, tables: Sequence[StaticEmbTable]) -> list[StaticEmbTable]:
    claims = graph_dictionary(graph, "claims")
    return [table for table in tables if not (claims.get(table) or claims.get(_ALL_TABLES))]


def estimator_options(graph: tf.Graph) -> dict[str, Any]:
    """They are empty unless `mxrec.estimator` has built the graph."""
    return next(reversed(graph.get_collection(ESTIMATOR_OPTIONS)), {})
