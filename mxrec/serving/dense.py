"""The dense weights of an updatable export, which all change at once, in stock ops.

The weights of a step are one value, an *optional* that holds a tensor for each. It is the only
entry of a hash table. A request looks it up once, and keeps those tensors to its end, whatever
takes their place. That copies no weight. Until a first entry arrives, the lookup's default holds
the exported variables, which so stay in the export under their own names.
"""

from __future__ import annotations

import collections
from typing import Any, Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.compat import savers
from mxrec.format.tensor_bundle import TYPES, numpy_type
from mxrec.serving import graphs, protocol
from mxrec.serving.dense_layout import LINE_WORDS, VARIABLES, DenseLayout, Weight
from mxrec.serving.frozen import Make
from mxrec.serving.layouts import Arrays
from mxrec.serving.rewiring import Body, Edge, Rewiring, of_type

_SCOPE = "mxrec-dense"
# No table's name has a slash.
_SHARED_NAME = f"{graphs.OVERLAY_PREFIX}/dense"


def followed(
    body: Body, library: Any, variables: Mapping[str, Any]
) -> tuple[dict[str, Edge], list[str]]:
    """Those of the variables that are dense weights, and what keeps any from following.

    `variables` has them by the tensors of their handles. One that every request writes, such as a
    counter or a random generator, is the server's own state.
    """
    edges = {
        tensor: Edge(tensor, v.dtype.base_dtype, v.shape, _is_resource(v), tensor)
        for tensor, v in variables.items()
    }
    trial = Rewiring(tf.GraphDef(library=library).library)
    trial.apply(body.copy(), edges)
    chosen, obstacles = {}, []
    for tensor, edge in edges.items():
        about = f'the variable "{variables[tensor].name}"'
        if tensor in trial.written:
            if variables[tensor].trainable:
                obstacles.append(f"every request writes {about}; export outputs that only read it")
        elif tensor in trial.stuck:
            obstacles.append(
                f"{about} goes into the op {trial.stuck[tensor]}; give that op the variable's value"
            )
        elif tensor in trial.read:
            chosen[tensor] = edge
            if edge.dtype.name not in TYPES.values() or not edge.shape.is_fully_defined():
                obstacles.append(f"{about} must hold numbers, in a fixed shape; make it a constant")
    return chosen, obstacles


def _is_resource(variable: Any) -> bool:
    return variable.dtype == variable.dtype.base_dtype


class DenseWeights:
    """The dense weights of one export.

    Args:
      edges: one for each of the layout's weights, by the tensor of its handle.

    Attributes:
      variables: by part, as `values` fills them. A layout without weights has none.
    """

    def __init__(self, layout: DenseLayout, edges: Mapping[str, Edge]) -> None:
        if layout.obstacles:
            layout, edges = DenseLayout(layout.kind, obstacles=layout.obstacles), {}
        self.layout, self._edges = layout, edges
        self.variables: dict[str, Any] = {}

    def build(self, make: Make) -> None:
        shapes: dict[str, list[Any]] = {"staged": [None, LINE_WORDS], "state": [None]}
        for part, shape in shapes.items() if self._edges else ():
            self.variables[part] = make(tf.int64, shape, f"{_SCOPE}/{part}")

    def values(self) -> list[tuple[Any, np.ndarray]]:
        state = np.array(protocol.State.first(self.layout, "").words(), np.int64)
        first: Arrays = {"staged": np.zeros((0, LINE_WORDS), np.int64), "state": state}
        return [(variable, first[part]) for part, variable in self.variables.items()]

    def serve(self, lines: tf.Tensor) -> Any:
        """The op that makes later requests read the weights in these lines."""
        weights = self.layout.weights
        parts = tf.split(lines, np.array([weight.line_count for weight in weights], np.int64))
        return tf.raw_ops.LookupTableInsertV2(
            table_handle=tf.raw_ops.MutableHashTableV2(
                key_dtype=tf.int64, value_dtype=tf.variant, shared_name=_SHARED_NAME
            ),
            keys=np.int64(0),
            values=tf.raw_ops.OptionalFromValue(components=list(map(_decode, weights, parts))),
        )

    def rewire(
        self, body: Body, library: Any, renamed: Callable[[str], str] = str
    ) -> dict[str, str]:
        """Makes the body read the present weights. Gives a read of each exported variable."""
        if not self._edges:
            return {}
        edges = {renamed(tensor): edge for tensor, edge in self._edges.items()}

        def add(name: str, op: str, inputs: Iterable[str], output: str, **attrs: Any) -> str:
            return body.output(body.add(f"{_SCOPE}/{name}", op, inputs, **attrs), output)

        reads = {
            tensor: add(f"read_{n}", "ReadVariableOp", [tensor], "value", dtype=of_type(edge.dtype))
            if edge.is_resource
            else add(f"read_{n}", "Identity", [tensor], "output", T=of_type(edge.dtype))
            for n, (tensor, edge) in enumerate(edges.items())
        }
        types, shapes = tf.AttrValue(), tf.AttrValue()
        types.list.type.extend(edge.dtype.as_datatype_enum for edge in edges.values())
        shapes.list.shape.extend(edge.shape.as_proto() for edge in edges.values())
        int64, variant = of_type(tf.int64), of_type(tf.variant)
        name, zero = tf.AttrValue(s=_SHARED_NAME.encode()), tf.make_tensor_proto(0, tf.int64)
        of_table = {"key_dtype": int64, "value_dtype": variant, "shared_name": name}
        arguments = [
            add("table", "MutableHashTableV2", [], "table_handle", **of_table),
            add("key", "Const", [], "output", dtype=int64, value=tf.AttrValue(tensor=zero)),
            add("exported", "OptionalFromValue", reads.values(), "optional", Toutput_types=types),
        ]
        found = add("present", "LookupTableFindV2", arguments, "values", Tin=int64, Tout=variant)
        values = body.add(
            f"{_SCOPE}/weights",
            "OptionalGetValue",
            [found],
            output_types=types,
            output_shapes=shapes,
        )
        for n, (tensor, edge) in enumerate(edges.items()):
            edges[tensor] = edge._replace(value=body.output(values, "components", n))
        Rewiring(library).apply(body, edges)
        return reads


def _decode(weight: Weight, lines: tf.Tensor) -> tf.Tensor:
    dtype = tf.as_dtype(weight.dtype)
    if weight.nbytes == 8 * LINE_WORDS * weight.line_count and dtype != tf.bool:
        return tf.reshape(tf.bitcast(lines, dtype), weight.shape)
    # Every TensorFlow can slice integers.
    flat = tf.reshape(tf.bitcast(lines, f"int{8 * numpy_type(weight.dtype).itemsize}"), [-1])
    bits = tf.reshape(tf.slice(flat, [0], [weight.size]), np.array(weight.shape, np.int64))
    return tf.cast(bits, dtype) if dtype == tf.bool else tf.bitcast(bits, dtype)


def of_graph(
    graph: tf.Graph,
    source: tf.GraphDef,
    nodes: Sequence[tf.NodeDef],
    saving: Sequence[tf.NodeDef],
    fed: Collection[str] = (),
) -> DenseWeights:
    """The dense weights that some nodes of a session's graph read, but for those `fed`.

    The savers among the nodes `saving` tell under which names checkpoints have them.
    """
    keys = _saved_names(saving)
    listed = graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    listed += [v for v in graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES) if v.op.name in keys]
    variables = {variable.name: variable for variable in listed if variable.name not in fed}
    edges, obstacles = followed(Body(source, nodes), source.library, variables)
    taken, weights = {key for each in keys.values() for key in each}, []
    for tensor, edge in () if obstacles else edges.items():
        own, whole, start = savers.default_place(variables[tensor])
        name = graphs.node_name(tensor)
        names = sorted(keys.get(name) or {own} - taken)
        weights.append(Weight(name, edge.dtype.name, edge.shape.as_list(), names, whole, start))
    return DenseWeights(DenseLayout(VARIABLES, weights, obstacles), edges)


def _saved_names(nodes: Sequence[tf.NodeDef]) -> dict[str, set[str]]:
    """By the name of a variable's node."""
    by_name, found = {node.name: node for node in nodes}, collections.defaultdict(set)

    def origin(tensor: str) -> tf.NodeDef:
        node = by_name[graphs.node_name(tensor)]
        return origin(node.input[0]) if node.op in ("Identity", "ReadVariableOp") else node

    for save in (node for node in nodes if node.op == "SaveV2"):
        names = origin(save.input[1])
        if names.op == "Const":
            for name, tensor in zip(tf.make_ndarray(names.attr["value"].tensor), save.input[3:]):
                found[origin(tensor).name].add(name.decode(errors="replace"))
    return dict(found)
