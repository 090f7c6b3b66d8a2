"""Finds the part of a `GraphDef` that a model's outputs need, and checks that it can be served."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mxrec.compat.graphs import COLOCATION
from mxrec.runtime import op_types

# How the shared names of an updatable export's hash tables begin. They are meant to start empty.
OVERLAY_PREFIX = "mxrec_overlay_"

# Each reason goes with a test of an op's type.
_NOT_STOCK: dict[Callable[[str], bool], str] = {
    op_types.talks_to_ranks: "it talks to other ranks; export the tensor that it is given",
    op_types.is_ours: (
        "it is mxrec's. Only lookups and top_k can be exported, and in a session's graph only "
        "those outside tf.cond, loops and functions; table methods and updates cannot"
    ),
}
_UNSERVABLE = {
    **_NOT_STOCK,
    lambda kind: kind.startswith(("PyFunc", "EagerPyFunc")): "it calls Python",
    lambda kind: kind.startswith(("MutableHashTable", "MutableDenseHashTable")): (
        "its contents would be left behind"
    ),
}


def tensor_name(reference: str) -> str:
    """A node's input, in the form of `Tensor.name`. A control input stays as it is."""
    return reference if ":" in reference or reference.startswith("^") else f"{reference}:0"


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def needed_nodes(
    graph: tf.GraphDef, wanted: Iterable[str], replaced: Mapping[str, Sequence[str]]
) -> tuple[list[tf.NodeDef], set[str]]:
    """The nodes that `wanted` depend on, and the tensors in `replaced` that they reach.

    A tensor in `replaced` depends on those listed for it, in place of its node. Nothing waits for
    such a node any more, either.
    """
    nodes = {node.name: node for node in graph.node}
    dropped = {f"^{node_name(name)}" for name in replaced}
    needed, reached, pending = set(), set(), list(wanted)
    while pending:
        name = tensor_name(pending.pop())
        if name in replaced:
            if name not in reached:
                reached.add(name)
                pending += replaced[name]
        elif name not in dropped and node_name(name) not in needed:
            needed.add(node_name(name))
            pending += nodes[node_name(name)].input
    return [node for node in graph.node if node.name in needed], reached


def called_functions(graph: tf.GraphDef, nodes: Iterable[tf.NodeDef]) -> list[Any]:
    """The functions of the graph's library that these nodes call, at any depth."""
    library = {function.signature.name: function for function in graph.library.function}
    called: dict[str, Any] = {}
    pending = list(nodes)
    while pending:
        for name in _names_in(pending.pop()):
            if name in library and name not in called:
                called[name] = library[name]
                pending += library[name].node_def
    return list(called.values())


def _names_in(node: tf.NodeDef) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        yield value.func.name
        yield from (function.name for function in value.list.func)


def check_servable(graph: tf.GraphDef, nodes: Sequence[tf.NodeDef]) -> None:
    """Refuses nodes that a stock TensorFlow could not run, or would run wrongly."""
    _refuse(graph, nodes, _UNSERVABLE)


def check_stock(graph: tf.GraphDef, nodes: Sequence[tf.NodeDef]) -> None:
    """Refuses nodes that a stock TensorFlow does not know."""
    _refuse(graph, nodes, _NOT_STOCK)


def _refuse(graph: tf.GraphDef, nodes: Sequence[tf.NodeDef], reasons: Mapping[Any, str]) -> None:
    inner = [node for function in called_functions(graph, nodes) for node in function.node_def]
    for applies, reason in reasons.items():
        for node in [*nodes, *inner]:
            if applies(node.op) and not _is_overlay(node):
                raise ValueError(
                    f'the outputs need the op "{node.name}" ({node.op}), which cannot be exported: '
                    + reason
                )


def _is_overlay(node: tf.NodeDef) -> bool:
    name = node.attr["shared_name"].s if "shared_name" in node.attr else b""
    return name.startswith(OVERLAY_PREFIX.encode())


def unplace(node: tf.NodeDef) -> None:
    """Frees a node from the devices of the machine that trained it."""
    node.ClearField("device")
    if COLOCATION in node.attr:
        del node.attr[COLOCATION]
