"""Cuts a meta graph down to what a server runs."""

from __future__ import annotations

from typing import Any, Collection, Iterator, Mapping

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from mxrec.serving import graphs

_MAIN_OPS = ("saved_model_main_op", "legacy_init_op")
_VARIABLES = (
    tf.GraphKeys.GLOBAL_VARIABLES,
    tf.GraphKeys.LOCAL_VARIABLES,
    tf.GraphKeys.TRAINABLE_VARIABLES,
    tf.GraphKeys.GLOBAL_STEP,
)


def keep_what_is_served(meta_graph: tf.MetaGraphDef, skipped: Collection[str]) -> None:
    """Prunes in place, and removes control dependencies on the ops named in `skipped`."""
    graph, collections = meta_graph.graph_def, meta_graph.collection_def
    replaced: dict[str, list[str]] = {f"{name}:0": [] for name in skipped}
    nodes, _ = graphs.needed_nodes(graph, _entry_points(meta_graph), replaced)
    graphs.check_stock(graph, nodes)

    pruned = tf.GraphDef(versions=graph.versions, node=nodes)
    pruned.library.function.extend(graphs.called_functions(graph, nodes))
    names = {node.name for node in nodes}
    for node in pruned.node:
        node.input[:] = [name for name in node.input if graphs.node_name(name) in names]
    every_node = [*pruned.node, *(n for f in pruned.library.function for n in f.node_def)]
    for node in every_node:
        graphs.unplace(node)
    used, listed = {node.op for node in every_node}, meta_graph.meta_info_def.stripped_op_list
    listed.CopyFrom(type(listed)(op=[op for op in listed.op if op.name in used]))
    graph.CopyFrom(pruned)

    for key in list(collections):
        listing = collections[key].node_list
        if listing.value:
            listing.value[:] = [name for name in listing.value if graphs.node_name(name) in names]
        if not (listing.value or key in _VARIABLES or collections[key].HasField("any_list")):
            del collections[key]


def set_snapshots(meta_graph: tf.MetaGraphDef, reads: Mapping[str, str]) -> None:
    """Gives variables, by name, other tensors as their values. A loader needs true reads."""
    for key in meta_graph.collection_def.keys() & set(_VARIABLES):
        listed = meta_graph.collection_def[key].bytes_list.value
        for place, variable in enumerate([VariableDef.FromString(each) for each in listed]):
            variable.snapshot_name = reads.get(variable.variable_name, variable.snapshot_name)
            listed[place] = variable.SerializeToString()


def _entry_points(meta_graph: tf.MetaGraphDef) -> Iterator[str]:
    saver, collections = meta_graph.saver_def, meta_graph.collection_def
    yield from (saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name)
    for signature in meta_graph.signature_def.values():
        for info in [*signature.inputs.values(), *signature.outputs.values()]:
            yield from tensors_of(info)
    for key in collections.keys() & {*_MAIN_OPS, tf.GraphKeys.ASSET_FILEPATHS}:
        yield from collections[key].node_list.value
    for key in collections.keys() & set(_VARIABLES):
        for variable in map(VariableDef.FromString, collections[key].bytes_list.value):
            names = [variable.variable_name, variable.initializer_name, variable.snapshot_name]
            yield from filter(None, [*names, variable.initial_value_name])


def tensors_of(info: Any) -> list[str]:
    if info.HasField("coo_sparse"):
        return [value for _, value in info.coo_sparse.ListFields()]
    return [info.name] if info.name else [each.name for each in info.composite_tensor.components]
